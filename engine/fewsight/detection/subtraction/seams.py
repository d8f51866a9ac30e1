"""Remove a belt's seams, edges and creases from a mask, and keep the objects that lie on them."""

import cv2
import numpy as np

from fewsight.detection.subtraction.filters import dilate_mask

# A structure is thin if an opening with the kernel removes it. Lengths are fractions of the frame's width or height.
_SEAM_KERNEL, _MIN_SEAM_LENGTH = np.ones((7, 7), np.uint8), 0.6
_BAND_KERNEL, _MIN_BAND_LENGTH, _MIN_BAND_PIECE_LENGTH = np.ones((13, 13), np.uint8), 0.9, 0.4
_JOIN_KERNEL = np.ones((5, 5), np.uint8)


def remove_seams(mask: np.ndarray) -> np.ndarray:
    """Return `mask` without the thin structures that cross most of the frame, or that run out of it.

    A thin object is therefore kept only while it is fully in view.
    """
    rows, columns = mask.shape

    def compute_length(rectangle: cv2.typing.Rect) -> float:
        return max(rectangle[2] / columns, rectangle[3] / rows)

    def is_on_border(rectangle: cv2.typing.Rect) -> bool:
        x, y, width, height = rectangle
        return min(x, y, columns - x - width, rows - y - height) == 0

    components = _find_components(mask)
    long_contours = [contour for contour, rectangle in components if compute_length(rectangle) >= _MIN_SEAM_LENGTH]
    if not long_contours and not any(is_on_border(rectangle) for _, rectangle in components):
        return mask
    thin_mask = _extract_thin_parts(mask, _SEAM_KERNEL)
    border_contours = [contour for contour, rectangle in _find_components(thin_mask) if is_on_border(rectangle)]
    mask = mask & ~_select_pixels(thin_mask, long_contours + border_contours)
    if bands := [contour for contour, rectangle in components if compute_length(rectangle) >= _MIN_BAND_LENGTH]:
        # A seam that is wider than the kernel leaves long pieces. A short piece is an object that lies on it.
        pieces = _find_components(_select_pixels(mask, bands))
        bands = [contour for contour, rectangle in pieces if compute_length(rectangle) >= _MIN_BAND_PIECE_LENGTH]
        mask &= ~_select_pixels(_extract_thin_parts(mask, _BAND_KERNEL), bands)
    return mask


def _extract_thin_parts(mask: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    return cv2.morphologyEx(mask, cv2.MORPH_TOPHAT, kernel, borderValue=(0,))


def _find_components(mask: np.ndarray) -> list[tuple[np.ndarray, cv2.typing.Rect]]:
    """Return each contour with its (x, y, width, height). The dilation joins the pieces of a broken line."""
    contours, _ = cv2.findContours(dilate_mask(mask, _JOIN_KERNEL), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return [(contour, cv2.boundingRect(contour)) for contour in contours]


def _select_pixels(mask: np.ndarray, contours: list[np.ndarray]) -> np.ndarray:
    """Return the part of `mask` inside any of `contours`, which may overlap."""
    selection = np.zeros(mask.shape, np.uint8)
    for contour in contours:
        cv2.fillPoly(selection, [contour], (255,))
    return mask & selection
