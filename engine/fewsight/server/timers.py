"""Run delayed callbacks on one thread."""

import heapq
import itertools
import threading
import time
from collections.abc import Callable


class TimerQueue:
    """Callbacks run in order of their deadlines, and must not block. There is no cancellation."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Callable[[], None]]] = []
        self._tie_breakers = itertools.count()
        self._condition = threading.Condition()
        self._is_closed = False

    def call_later(self, delay_s: float, callback: Callable[[], None]) -> None:
        with self._condition:
            heapq.heappush(self._heap, (time.monotonic() + delay_s, next(self._tie_breakers), callback))
            self._condition.notify()

    def call_periodically(self, interval_s: float, callback: Callable[[], None]) -> None:
        def run_and_repeat() -> None:
            callback()
            self.call_later(interval_s, run_and_repeat)

        self.call_later(interval_s, run_and_repeat)

    def run(self) -> None:
        """Return after `close`, which discards the remaining callbacks."""
        while callback := self._wait_for_callback():
            callback()

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify()

    def _wait_for_callback(self) -> Callable[[], None] | None:
        with self._condition:
            while not self._is_closed:
                timeout_s = self._heap[0][0] - time.monotonic() if self._heap else None
                if timeout_s is not None and timeout_s <= 0:
                    return heapq.heappop(self._heap)[-1]
                self._condition.wait(timeout_s)
        return None
