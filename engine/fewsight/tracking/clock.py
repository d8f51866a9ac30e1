"""Monotonic stream time, derived from frame timestamps."""

import math

from msgspec import Struct

NOMINAL_FRAME_INTERVAL_S = 1 / 25
_MAX_GAP_S = 86_400


class FrameTiming(Struct, frozen=True):
    timestamp: float  # As the camera gave it.
    stream_time: float
    frame_interval: float  # Ignores one outlier. Infinite for the first frame.


class StreamClock:
    """Follows the timestamps, and advances by one nominal frame where they stall or go back."""

    def __init__(self) -> None:
        self._stream_time = 0.0
        self._last_timestamp: float | None = None
        self._last_gap = math.inf

    def advance(self, timestamp: float) -> FrameTiming:
        previous_gap = self._last_gap
        if self._last_timestamp is not None:
            gap = timestamp - self._last_timestamp
            self._last_gap = min(gap, _MAX_GAP_S) if gap > 0 else NOMINAL_FRAME_INTERVAL_S
            self._stream_time += self._last_gap
        self._last_timestamp = timestamp
        return FrameTiming(timestamp, self._stream_time, min(previous_gap, self._last_gap))
