"""Classify pixels: which differences from the background are evidence of an object."""

from typing import NamedTuple

import cv2
import numpy as np

from fewsight.detection.subtraction.filters import (
    compute_contrast,
    compute_edges,
    dilate_mask,
    find_pixels_above,
    find_pixels_within,
)
from fewsight.detection.subtraction.seams import remove_seams

# The minimum contrast is a fraction of the frame's highest intensity, within limits, so that it follows dim light.
_MIN_CONTRAST_FRACTION, _MIN_CONTRAST_RANGE = 0.1, (6, 16)
_CONTRAST_PER_NOISE_LEVEL, _EDGE_PER_NOISE_LEVEL = 1.5, 2.5
_MAX_LIGHT_CHROMA = 0.6  # Of the minimum contrast.
_MAX_LIGHT_GAIN = 2  # Of a shadow or a highlight, in either direction.
_GAIN_UNIT = 64  # Gains are fixed-point numbers in uint8.
_MAX_SHADOW_EDGE = 0.2  # Of the background's intensity. A penumbra is softer than an object's outline.
_MIN_THIN_CONTRAST = 3  # In thresholds. A scratch is faint, and a gray wire or pen is not.
_GAP_KERNEL, _THIN_KERNEL, _FILL_KERNEL = (np.ones((side, side), np.uint8) for side in (3, 5, 11))
_ZERO_DIFFERENCE = 128


class Difference(NamedTuple):
    """A frame against its expected background. Images but `frame` and `expected` have shape (rows, columns).

    Attributes:
        contrast: See `compute_contrast`.
        edges: The edges of the signed difference. Static texture has none.
        min_contrast: The threshold where there is no noise, in intensity levels.
    """

    frame: np.ndarray
    expected: np.ndarray
    contrast: np.ndarray
    edges: np.ndarray
    min_contrast: int


class Foreground(NamedTuple):
    """Images of shape (rows, columns).

    Attributes:
        mask: The regions that may be objects.
        evidence_mask: The changed pixels that illumination does not explain, including seams and scratches.
        changed_mask: The pixels whose contrast is above `threshold`.
        achromatic_mask: The pixels that are the background times one gain for all channels.
        threshold, edge_threshold: The contrast and the edge strength that noise does not reach.
        frame_edges: See `compute_edges`.
    """

    mask: np.ndarray
    evidence_mask: np.ndarray
    changed_mask: np.ndarray
    achromatic_mask: np.ndarray
    threshold: np.ndarray
    edge_threshold: np.ndarray
    frame_edges: np.ndarray


def compute_difference(frame: np.ndarray, expected: np.ndarray) -> Difference:
    half_edges = compute_edges(cv2.addWeighted(frame, 0.5, expected, -0.5, _ZERO_DIFFERENCE))
    lowest, highest = _MIN_CONTRAST_RANGE
    min_contrast = min(max(round(_MIN_CONTRAST_FRACTION * int(frame.max())), lowest), highest)
    return Difference(frame, expected, compute_contrast(frame, expected), cv2.add(half_edges, half_edges), min_contrast)


def segment_foreground(difference: Difference, noise: np.ndarray) -> Foreground:
    """Separate objects from changes of light, given the `noise` of `BackgroundModel.estimate_noise`.

    A shadow or a highlight scales all channels by one moderate gain. Such pixels count only along a sharp new edge,
    which is the outline of a gray object, and inside such an outline.
    """
    frame, expected, contrast, difference_edges, min_contrast = difference
    threshold = _scale_with_floor(noise, _CONTRAST_PER_NOISE_LEVEL, min_contrast)
    edge_threshold = _scale_with_floor(noise, _EDGE_PER_NOISE_LEVEL, min_contrast)
    changed_mask = find_pixels_above(contrast, threshold)

    gray, expected_gray = (cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (frame, expected))
    gain = cv2.divide(gray, expected_gray, scale=_GAIN_UNIT)
    relit = cv2.multiply(expected, cv2.cvtColor(gain, cv2.COLOR_GRAY2RGB), scale=1 / _GAIN_UNIT)
    max_chroma = _scale_with_floor(noise, 1, round(_MAX_LIGHT_CHROMA * min_contrast))
    achromatic_mask = ~find_pixels_above(compute_contrast(frame, relit), max_chroma)
    light_mask = achromatic_mask & find_pixels_within(gain, _GAIN_UNIT / _MAX_LIGHT_GAIN, _GAIN_UNIT * _MAX_LIGHT_GAIN)

    frame_edges = compute_edges(frame)
    shadow_edges = cv2.copyTo(
        cv2.convertScaleAbs(expected_gray, alpha=_MAX_SHADOW_EDGE), find_pixels_above(expected_gray, gray)
    )
    sharp_mask = find_pixels_above(cv2.min(frame_edges, difference_edges), cv2.max(edge_threshold, shadow_edges))
    evidence_mask = changed_mask & (sharp_mask | ~light_mask)

    shape_mask = remove_seams(cv2.morphologyEx(changed_mask, cv2.MORPH_CLOSE, _GAP_KERNEL))
    distinct_mask = find_pixels_above(contrast, cv2.convertScaleAbs(threshold, alpha=_MIN_THIN_CONTRAST))
    distinct_mask = dilate_mask(distinct_mask | (changed_mask & ~light_mask), _GAP_KERNEL)
    shape_mask &= cv2.bitwise_or(distinct_mask, cv2.morphologyEx(shape_mask, cv2.MORPH_OPEN, _THIN_KERNEL))
    mask = shape_mask & _fill_outlines(shape_mask & evidence_mask)
    return Foreground(mask, evidence_mask, changed_mask, achromatic_mask, threshold, edge_threshold, frame_edges)


def sample_noise(difference: Difference, foreground: Foreground) -> np.ndarray:
    """Return each pixel's noise level in one frame: its edges for fine texture, or its contrast for coarse texture.

    It is clipped, so that only a difference that persists raises the thresholds by much.
    """
    return cv2.min(cv2.max(difference.edges, difference.contrast), foreground.edge_threshold)


def _fill_outlines(mask: np.ndarray) -> np.ndarray:
    """Join nearby parts of `mask`, and fill their convex hulls, because the frame's border cuts an outline open."""
    filled = cv2.morphologyEx(mask, cv2.MORPH_CLOSE, _FILL_KERNEL)
    for contour in cv2.findContours(filled, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        cv2.fillConvexPoly(filled, cv2.convexHull(contour), (255,))
    return filled


def _scale_with_floor(image: np.ndarray, factor: float, floor: int) -> np.ndarray:
    return cv2.max(cv2.convertScaleAbs(image, alpha=factor), floor)
