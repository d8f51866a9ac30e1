"""Conversions between masks, contours and boxes."""

from collections.abc import Sequence

import cv2
import numpy as np

from fewsight.core.geometry import Box, Polygon, Size
from fewsight.core.typing import UInt8Array
from fewsight.imaging.image import DecodedImage

_CLOSING_KERNEL = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5))
_MIN_FRAGMENT_FRACTION = 0.25  # Of the minimum object area.
_MERGE_MARGIN = 0.15  # Of the larger contour's longer side.
_MIN_MERGE_OVERLAP = 0.5


def find_object_contours(mask: np.ndarray, min_area_fraction: float) -> list[np.ndarray]:
    """Return all points of each object's contour, shape (n, 1, 2), by descending area.

    A mask breaks apart where an object matches its background, so fragments that nearly touch, or that lie mostly
    within a larger fragment's box, are merged.
    """
    closed = cv2.morphologyEx(mask, cv2.MORPH_CLOSE, _CLOSING_KERNEL)
    fragments = cv2.findContours(closed, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
    min_area = min_area_fraction * mask.size
    with_areas = [(area, f) for f in fragments if (area := cv2.contourArea(f)) >= _MIN_FRAGMENT_FRACTION * min_area]
    contours: list[np.ndarray] = []
    for area, fragment in sorted(with_areas, key=lambda pair: pair[0], reverse=True):
        parent = next((index for index, contour in enumerate(contours) if _is_fragment_of(fragment, contour)), None)
        if parent is not None:
            contours[parent] = np.concatenate([contours[parent], fragment])
        elif area >= min_area:
            contours.append(fragment)
    return contours


def _is_fragment_of(fragment: np.ndarray, contour: np.ndarray) -> bool:
    x, y, width, height = cv2.boundingRect(contour)
    fragment_x, fragment_y, fragment_width, fragment_height = cv2.boundingRect(fragment)
    margin = _MERGE_MARGIN * max(width, height)
    overlap_x = min(x + width + margin, fragment_x + fragment_width) - max(x - margin, fragment_x)
    overlap_y = min(y + height + margin, fragment_y + fragment_height) - max(y - margin, fragment_y)
    min_overlap = _MIN_MERGE_OVERLAP * fragment_width * fragment_height
    return min(overlap_x, overlap_y) > 0 and overlap_x * overlap_y > min_overlap


def compute_bounding_box(contour: np.ndarray, mask_size: Size, image: DecodedImage) -> Box:
    """Return the box, in the image's pixels, of a contour on a mask that covers the image. It is rounded outwards."""
    x, y, width, height = cv2.boundingRect(contour)
    columns, rows = mask_size
    return (
        x * image.width // columns,
        y * image.height // rows,
        -(-(x + width) * image.width // columns),
        -(-(y + height) * image.height // rows),
    )


def rasterize_polygons(polygons: Sequence[Polygon], box: Box, size: Size) -> UInt8Array:
    """Return a mask of `size` over the part `box` of a frame, with 255 inside the polygons."""
    mask = np.zeros(size[::-1], np.uint8)
    scale = np.divide(size, (box[2] - box[0], box[3] - box[1]))
    for polygon in polygons:
        cv2.fillPoly(mask, [((np.array(polygon) - box[:2]) * scale).round().astype(np.int32)], (255,))
    return mask
