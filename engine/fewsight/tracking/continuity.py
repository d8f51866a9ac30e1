"""Decide from pixels and time whether a tracklet still holds the object of its previous frame."""

import cv2

from fewsight.config.thresholds import TRACKING
from fewsight.core.typing import UInt8Array
from fewsight.imaging.thumbnails import compare_thumbnails
from fewsight.tracking.observations import GateInput

_CORRELATION_SIZE = (8, 8)  # So coarse that a box's jitter does not matter.


def are_correlated(first: UInt8Array, second: UInt8Array) -> bool:
    """Return whether two thumbnails have the same coarse layout, as one object has under any light."""
    rows = [
        cv2.resize(image, _CORRELATION_SIZE, interpolation=cv2.INTER_AREA).reshape(1, -1) for image in (first, second)
    ]
    return bool(cv2.matchTemplate(rows[0], rows[1], cv2.TM_CCOEFF_NORMED).item() >= TRACKING.min_pixel_correlation)


class ContinuityMonitor:
    """Look-alikes differ by less than any fixed threshold allows, so it also detects a jump in the frame difference."""

    __slots__ = ("_mean_difference", "_similar_frame_count", "_time", "_was_complete", "_was_truncated", "thumbnail")

    def __init__(self) -> None:
        self.thumbnail: UInt8Array | None = None  # Of the last frame.
        self._time, self._was_truncated, self._was_complete = 0.0, False, False
        self._mean_difference: float | None = None
        self._similar_frame_count = 0

    def check_frame(self, current: GateInput) -> bool:
        """Return whether `current` continues the previous frame."""
        previous, gap_s, was_truncated = self.thumbnail, current.stream_time - self._time, self._was_truncated
        self.thumbnail, self._time, self._was_truncated = current.thumbnail, current.stream_time, current.is_truncated
        self._was_complete |= not current.is_truncated
        if previous is None or gap_s > TRACKING.max_continuous_gap_s:
            return False
        difference, is_similar = compare_thumbnails(previous, current.thumbnail)
        is_smooth = self._update_mean_difference(difference)
        if current.is_triggered and not current.detection.is_segmented:  # A trigger usually announces the next part.
            return False
        if current.link == "appearance":
            return is_smooth
        if not current.is_external:
            is_passing_edge = current.link == "trajectory" and (current.is_truncated or was_truncated)
            # A detector's box jitters, so its crops need not be similar. Unrelated frames have no outliers either.
            return is_passing_edge or (is_smooth and (is_similar or are_correlated(previous, current.thumbnail)))
        self._similar_frame_count += is_similar
        # A part of an object need not resemble all of it.
        if current.is_truncated and self._similar_frame_count >= TRACKING.initial_crop_count:
            return is_smooth or self._was_complete
        return is_smooth and is_similar

    def _update_mean_difference(self, difference: float) -> bool:
        """Return whether `difference` is no outlier. An outlier is clipped, so that it does not hide the next one."""
        mean = difference if self._mean_difference is None else self._mean_difference
        limit = max(TRACKING.min_swap_difference, TRACKING.swap_difference_ratio * mean)
        momentum = TRACKING.difference_momentum
        self._mean_difference = momentum * mean + (1 - momentum) * min(difference, limit)
        return difference <= limit
