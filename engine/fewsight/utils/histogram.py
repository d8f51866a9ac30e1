"""A histogram of durations that is cheap enough for the frame path."""

import bisect
import itertools
import threading
from collections.abc import Iterable

BUCKET_BOUNDS_S = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, float("inf"))


class DurationHistogram:
    """Thread-safe. Unlike prometheus_client's, it takes one lock for a batch of durations."""

    def __init__(self) -> None:
        self.total_s = 0.0
        self._counts = [0] * len(BUCKET_BOUNDS_S)
        self._lock = threading.Lock()

    def add_durations(self, durations_s: Iterable[float]) -> None:
        with self._lock:
            for duration_s in durations_s:
                self._counts[bisect.bisect_left(BUCKET_BOUNDS_S, duration_s)] += 1
                self.total_s += duration_s

    def get_cumulative_counts(self) -> list[int]:
        """Return the number of durations up to each of `BUCKET_BOUNDS_S`."""
        with self._lock:
            return list(itertools.accumulate(self._counts))
