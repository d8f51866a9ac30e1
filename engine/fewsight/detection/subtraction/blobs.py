"""Classify connected regions of the foreground: objects, changes of light, and ghosts of removed objects."""

import enum

import cv2
import numpy as np

from fewsight.detection.subtraction.filters import dilate_mask
from fewsight.detection.subtraction.foreground import Difference, Foreground

# Fractions of a blob's outline. An object adds edges along it, and a ghost has lost them.
_MIN_EDGE_FRACTION, _MIN_WEAK_EDGE_FRACTION, _MIN_CLOSED_EDGE_FRACTION = 0.4, 0.15, 0.75
_MIN_EDGE_DOMINANCE = 2  # The ratio of added to lost edges, or its inverse.
_MAX_BORDER_FRACTION = 0.4
# Fractions of a blob's pixels.
_MIN_TRACKED_FRACTION = 0.25  # On a recent object.
_MIN_LIGHT_FRACTION, _MIN_GRAY_FRACTION = 0.8, 0.5  # Achromatic.
# Fractions of the frame.
_MIN_FAINT_AREA, _MIN_SUDDEN_LIGHT_AREA = 0.008, 0.04

_MIN_STRONG_CONTRAST = 2  # In thresholds.
# The ratio of a blob's contrast to that around it. A knot in a seam or a crease is one of many gray differences.
_MIN_SIGNAL_TO_CLUTTER, _MIN_GRAY_SIGNAL_TO_CLUTTER = 4, 8
_MAX_GLARE_SHARPNESS = 0.5  # The strongest edge, as a fraction of the highest contrast.
_MAX_LIGHT_TEXTURE_CHANGE = 0.6  # Of the background's texture, all of which an object would hide.
_MARGIN = 4
_FRINGE_KERNEL, _INTERIOR_KERNEL, _MARGIN_KERNEL = (np.ones((side, side), np.uint8) for side in (3, 7, 2 * _MARGIN + 1))


class BlobKind(enum.Enum):
    OBJECT = enum.auto()
    WEAK = enum.auto()  # It continues a recent object, on too little evidence to start one.
    UNDECIDED = enum.auto()
    STALE = enum.auto()  # The background is wrong here: the light has changed, or an object has been removed.


class Blob:
    """One region of `foreground.mask`.

    Attributes:
        contour: All points of its outline, shape (n, 1, 2).
        window: The slices of its bounding box, with a margin.
        hull_mask: Its filled convex hull, within `window`.
    """

    def __init__(self, contour: np.ndarray, difference: Difference, foreground: Foreground) -> None:
        self.contour, self._difference, self._foreground = contour, difference, foreground
        x, y, width, height = cv2.boundingRect(contour)
        left, top = max(x - _MARGIN, 0), max(y - _MARGIN, 0)
        self.window = np.s_[top : y + height + _MARGIN, left : x + width + _MARGIN]
        self.hull_mask = np.zeros(foreground.mask[self.window].shape, np.uint8)
        cv2.fillConvexPoly(self.hull_mask, cv2.convexHull(contour) - (left, top), (255,))
        self._pixel_mask = self.hull_mask & foreground.changed_mask[self.window]
        self._area_fraction = cv2.countNonZero(self._pixel_mask) / foreground.mask.size

    def classify(
        self, background_edges: np.ndarray, object_mask: np.ndarray, previous_mask: np.ndarray | None
    ) -> BlobKind:
        """Decide what the blob is.

        Args:
            background_edges: See `compute_edges`.
            object_mask: The objects of the last frames.
            previous_mask: The `changed_mask` of the last frame, or None if an object can have arrived since.
        """
        added, lost, border_fraction = self._measure_outline(background_edges)
        if lost >= max(_MIN_EDGE_DOMINANCE * added, _MIN_EDGE_FRACTION):
            return BlobKind.STALE
        achromatic_fraction = self._compute_mean(self._foreground.achromatic_mask) / 255
        if achromatic_fraction >= _MIN_LIGHT_FRACTION:
            if self._is_light_patch(background_edges, previous_mask):
                return BlobKind.STALE
            if self._is_glare():
                return BlobKind.UNDECIDED
        is_outlined = added >= max(_MIN_EDGE_DOMINANCE * lost, _MIN_EDGE_FRACTION)
        if is_outlined and border_fraction < _MAX_BORDER_FRACTION and self._is_salient(added, achromatic_fraction):
            return BlobKind.OBJECT
        is_tracked = self._compute_mean(object_mask) / 255 >= _MIN_TRACKED_FRACTION
        return BlobKind.WEAK if is_tracked and added > max(lost, _MIN_WEAK_EDGE_FRACTION) else BlobKind.UNDECIDED

    def _measure_outline(self, background_edges: np.ndarray) -> tuple[float, float, float]:
        """Return the fractions of the contour with an added edge and with a lost one, and that on the frame's border.

        The first two leave out the points on the border.
        """
        rows, columns = background_edges.shape
        points = self.contour[:, 0]
        indices = (points @ (1, columns))[((points > 0) & (points < (columns - 1, rows - 1))).all(axis=1)]
        gains = np.subtract(self._foreground.frame_edges.take(indices), background_edges.take(indices), dtype=np.int16)
        min_gains, count = self._foreground.edge_threshold.take(indices) // 2, max(len(indices), 1)
        added_count, lost_count = np.count_nonzero(gains > min_gains), np.count_nonzero(-gains > min_gains)
        return added_count / count, lost_count / count, 1 - len(indices) / len(points)

    def _is_light_patch(self, background_edges: np.ndarray, previous_mask: np.ndarray | None) -> bool:
        """Light leaves the background's texture visible. On a plain one it appears at once, where an object enters."""
        interior_mask = cv2.erode(self._pixel_mask, _INTERIOR_KERNEL, borderValue=(0,))
        texture, texture_change, edge_threshold = (
            self._compute_mean(image, interior_mask)
            for image in (background_edges, self._difference.edges, self._foreground.edge_threshold)
        )
        new_fraction = 0 if previous_mask is None else 1 - self._compute_mean(previous_mask) / 255
        is_sudden = new_fraction > 1 - _MIN_TRACKED_FRACTION and self._area_fraction >= _MIN_SUDDEN_LIGHT_AREA
        return texture_change < max(_MAX_LIGHT_TEXTURE_CHANGE * texture, edge_threshold / 2 if is_sudden else 0)

    def _is_glare(self) -> bool:
        """Glare and soft shadows have no edge that is comparable to their contrast."""
        edges = cv2.min(self._difference.edges[self.window], self._foreground.frame_edges[self.window])
        max_edge, max_contrast = (
            cv2.minMaxLoc(image, self._pixel_mask)[1] for image in (edges, self._difference.contrast[self.window])
        )
        return max_edge < _MAX_GLARE_SHARPNESS * max_contrast

    def _is_salient(self, added_edge_fraction: float, achromatic_fraction: float) -> bool:
        """The blob must stand out from the differences around it. A faint one also needs a size and a full outline."""
        contrast = self._compute_mean(self._difference.contrast)
        is_strong = contrast >= _MIN_STRONG_CONTRAST * self._compute_mean(self._foreground.threshold)
        is_closed = added_edge_fraction >= _MIN_CLOSED_EDGE_FRACTION and self._area_fraction >= _MIN_FAINT_AREA
        excluded_mask = dilate_mask(self.hull_mask | self._foreground.mask[self.window], _FRINGE_KERNEL)
        ring_mask = dilate_mask(self.hull_mask, _MARGIN_KERNEL) & ~excluded_mask
        clutter_pixels = self._difference.contrast[self.window] & self._foreground.changed_mask[self.window]
        min_ratio = _MIN_GRAY_SIGNAL_TO_CLUTTER if achromatic_fraction >= _MIN_GRAY_FRACTION else _MIN_SIGNAL_TO_CLUTTER
        return (is_strong or is_closed) and contrast >= min_ratio * cv2.mean(clutter_pixels, ring_mask)[0]

    def _compute_mean(self, image: np.ndarray, mask: np.ndarray | None = None) -> float:
        """Return the mean of a full-size image over `mask`, or else over the blob's changed pixels."""
        return cv2.mean(image[self.window], self._pixel_mask if mask is None else mask)[0]
