"""The bounded queue that isolates recognition from a slow or unreachable consumer."""

import threading
from collections import deque
from typing import NamedTuple

from fewsight.sinks.message import OutboundMessage

MAX_QUEUED_MESSAGES = 10_000
MAX_QUEUED_BYTES = 16 * 2**20


class _Entry(NamedTuple):
    sequence_number: int
    size_bytes: int
    message: OutboundMessage


class BoundedMessageQueue:
    """A FIFO queue that, when full, drops its oldest untriggered results and then its oldest other messages."""

    def __init__(self) -> None:
        self.dropped_count = 0
        self._low_priority: deque[_Entry] = deque()
        self._high_priority: deque[_Entry] = deque()
        self._put_count = 0
        self._queued_bytes = 0
        self._is_interrupted = False
        self._not_empty = threading.Condition()

    def put(self, message: OutboundMessage) -> None:
        """Append `message` without blocking."""
        entries = self._low_priority if message.is_untriggered_result else self._high_priority
        size_bytes = message.estimated_bytes
        with self._not_empty:
            self._put_count += 1
            self._queued_bytes += size_bytes
            entries.append(_Entry(self._put_count, size_bytes, message))
            while len(self) > MAX_QUEUED_MESSAGES or self._queued_bytes > MAX_QUEUED_BYTES:
                self._queued_bytes -= (self._low_priority or self._high_priority).popleft().size_bytes
                self.dropped_count += 1
            self._not_empty.notify()

    def interrupt_wait(self) -> None:
        """Make the current or the next `take` return at once."""
        with self._not_empty:
            self._is_interrupted = True
            self._not_empty.notify()

    def take(self, timeout_s: float) -> OutboundMessage | None:
        """Remove and return the oldest message, or return None if the queue stays empty for `timeout_s`."""
        with self._not_empty:
            self._not_empty.wait_for(lambda: self._is_interrupted or len(self), timeout_s)
            self._is_interrupted = False
            if not len(self):
                return None
            non_empty_queues = filter(None, (self._low_priority, self._high_priority))
            entry = min(non_empty_queues, key=lambda entries: entries[0].sequence_number).popleft()
            self._queued_bytes -= entry.size_bytes
            return entry.message

    def __len__(self) -> int:
        return len(self._low_priority) + len(self._high_priority)
