"""Detect a camera that is silent, frozen or dark, so that none passes for an empty scene."""

import math
from collections import deque
from collections.abc import Hashable

from fewsight.capture.freeze_detector import FreezeDetector
from fewsight.core.messages import CameraStatus
from fewsight.imaging.image import DecodedImage

SILENCE_TIMEOUT_S = 5.0  # Or `_SILENT_INTERVALS` of the camera's own frame interval, if that is longer.
DARK_TIMEOUT_S = 2.0

_SILENT_INTERVALS = 3
_DARK_LEVEL = 16  # Of 255, for the brightest pixel of a thumbnail.
_MIN_CONFLICTS, _CONFLICT_WINDOW_S = 3, 10.0


class CameraHealth:
    """Times are `perf_counter` arrival times."""

    def __init__(self) -> None:
        self.last_arrival_time = self._last_image_time = self._last_sample_time = -math.inf
        self.is_frozen_at_sender: bool | None = None
        self._gaps_s = (0.0, 0.0)
        self._freeze_detector = FreezeDetector()
        self._dark_since = math.inf
        self._sender: Hashable = None
        self._previous_sender: Hashable = None
        self._seq: int | None = None
        self._conflict_times: deque[float] = deque(maxlen=_MIN_CONFLICTS)

    def record_arrival(self, sender: Hashable, seq: int | None, now: float) -> None:
        """A restart changes the sender and `seq` once. Two senders under one name keep alternating."""
        gap_s = now - self.last_arrival_time
        if gap_s > SILENCE_TIMEOUT_S and self._is_overdue(gap_s):  # It has one more timeout to send a valid image.
            self._last_image_time = now
        self._gaps_s, self.last_arrival_time = (self._gaps_s[1], gap_s if gap_s < math.inf else 0.0), now
        is_conflict = seq is not None and self._seq is not None and seq < self._seq
        if sender != self._sender:
            is_conflict |= sender == self._previous_sender
            self._previous_sender, self._sender = self._sender, sender
        if is_conflict and seq != 0:
            self._conflict_times.append(now)
        self._seq = seq

    def record_image(self, image: DecodedImage, now: float) -> None:
        if now > self._last_image_time:
            self._last_image_time = now
        if now < self._freeze_detector.next_sample_time:
            return
        self._last_sample_time = now
        self._freeze_detector.add_image(image, now)
        is_dark = self._freeze_detector.thumbnail.max() < _DARK_LEVEL
        self._dark_since = min(self._dark_since, now) if is_dark else math.inf

    def is_silent(self, now: float) -> bool:
        """Invalid frames count as silence."""
        return self._is_overdue(now - self._last_image_time)

    def get_status(self, now: float) -> CameraStatus:
        if self.is_silent(now):
            return "silent"
        if self._last_sample_time - self._dark_since >= DARK_TIMEOUT_S:
            return "dark"
        return "frozen" if self._freeze_detector.is_frozen or self.is_frozen_at_sender else "online"

    def has_duplicate_sender(self, now: float) -> bool:
        window_s = max(_CONFLICT_WINDOW_S, (_MIN_CONFLICTS + 1) * max(self._gaps_s))
        return len(self._conflict_times) == _MIN_CONFLICTS and now - self._conflict_times[0] < window_s

    def _is_overdue(self, elapsed_s: float) -> bool:
        return elapsed_s > max(SILENCE_TIMEOUT_S, _SILENT_INTERVALS * min(self._gaps_s))
