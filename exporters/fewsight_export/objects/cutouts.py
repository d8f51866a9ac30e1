"""Separate the object of a photo from its background."""

import cv2
import numpy as np

from fewsight_export.objects.synthesis.drawing import create_grid, create_mask, get_size

_MAX_PLAIN_DEVIATION = 3  # In levels. Only an edited image has a background this uniform.
_MIN_PLAIN_FRACTION = 0.6  # Of the pixels on the image's border.
_PLAIN_THRESHOLD = 8
_GRABCUT_ITERATION_COUNT = 3
_MIN_AREA_FRACTION = 0.03
_MAX_SINGLE_OBJECT_CONCAVITY = 0.06


def extract_cutout(image: np.ndarray) -> np.ndarray:
    """Return the object of an RGB image as RGBA, cropped to it. If none stands out, the whole image is the object."""
    border = np.vstack([image[0], image[-1], image[:, 0], image[:, -1]])
    border_color = np.median(border, axis=0)
    if np.mean(abs(border - border_color).max(axis=1) <= _MAX_PLAIN_DEVIATION) >= _MIN_PLAIN_FRACTION:
        is_foreground = abs(cv2.medianBlur(image, 5) - border_color).max(axis=2) > _PLAIN_THRESHOLD
    else:
        is_foreground = _segment_with_grabcut(image)
    closed = cv2.morphologyEx(is_foreground.view(np.uint8), cv2.MORPH_CLOSE, np.ones((5, 5), np.uint8))
    alpha = create_mask(get_size(image))
    if (outline := _find_outline(closed)) is not None:
        cv2.drawContours(alpha, [outline], -1, 255, cv2.FILLED)
        alpha = cv2.blur(cv2.erode(alpha, np.ones((5, 5), np.uint8), borderValue=0), (3, 3))  # Removes the fringe.
    if np.count_nonzero(alpha) < _MIN_AREA_FRACTION * alpha.size:
        alpha[:] = 255
    x, y, width, height = cv2.boundingRect(alpha)
    return np.dstack([image, alpha])[y : y + height, x : x + width].copy()


def is_convex(cutout: np.ndarray) -> bool:
    """Whether the outline has no deep notch. A catalogue picture of several fruits has one between each two."""
    stem_width = min(cutout.shape[:2]) // 7 + 1
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (stem_width, stem_width))
    outline = _find_outline(cv2.morphologyEx(cv2.extractChannel(cutout, 3), cv2.MORPH_OPEN, kernel))
    if outline is None:
        return False
    hull = cv2.convexHull(outline)
    depth = max(cv2.pointPolygonTest(hull, point.tolist(), True) for point in outline.reshape(-1, 2).astype(float))
    return depth <= _MAX_SINGLE_OBJECT_CONCAVITY * max(cutout.shape[:2])


def _find_outline(mask: np.ndarray) -> np.ndarray | None:
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return max(contours, key=cv2.contourArea, default=None)


def _segment_with_grabcut(image: np.ndarray) -> np.ndarray:
    """Assume that the object covers the center and not the corners, which holds for tight crops too."""
    x, y = create_grid(get_size(image))
    radii = np.hypot(x, y)
    priors = {cv2.GC_FGD: radii < 0.1, cv2.GC_PR_FGD: radii < 0.75, cv2.GC_PR_BGD: radii < 1.3}
    labels = np.select(list(priors.values()), list(priors), cv2.GC_BGD).astype(np.uint8)
    cv2.setRNGSeed(0)
    cv2.grabCut(image, labels, (0, 0, 0, 0), np.empty(0), np.empty(0), _GRABCUT_ITERATION_COUNT, cv2.GC_INIT_WITH_MASK)
    return np.isin(labels, (cv2.GC_FGD, cv2.GC_PR_FGD))
