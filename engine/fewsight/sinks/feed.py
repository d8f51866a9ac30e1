"""The ordered messages of one consumer: events from the event log, and all other messages from a queue in memory."""

import dataclasses
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from fewsight.sinks.message import OutboundMessage
from fewsight.sinks.queue import BoundedMessageQueue

_PAGE_EVENT_COUNT = 256


class EventPosition(NamedTuple):
    """Of one of the daemon's events. Unlike ids, sequences are consecutive, so their difference is a count."""

    event_id: int
    sequence: int


class EventSource(Protocol):
    @property
    def last_position(self) -> EventPosition: ...

    def read_events(self, after_id: int, limit: int) -> Sequence[tuple[int, Mapping[str, Any]]]:
        """Return (sequence, message) of the next events. It may block on the disk, and raise `OSError`."""


class MessageFeed:
    """Any thread may call `put`, and one thread `take`. Without a source, events are queued like other messages.

    Attributes:
        position: Of the last event that was taken.
    """

    def __init__(self) -> None:
        self._queue = BoundedMessageQueue()
        self._source: EventSource | None = None
        self._page: deque[tuple[int, Mapping[str, Any]]] = deque()
        self._next_message: OutboundMessage | None = None  # It waits for the events that precede it.
        self._skipped_event_count = 0
        self.position = EventPosition(0, 0)

    def attach_source(self, source: EventSource, position: EventPosition) -> None:
        """Continue with the event after `position`."""
        self._source, self.position = source, position

    @property
    def lost_count(self) -> int:
        """Messages that the queue dropped, and events that were deleted before they were taken."""
        return self._queue.dropped_count + self._skipped_event_count

    @property
    def is_empty(self) -> bool:
        return not (self._queue or self._next_message) and self.position.event_id >= self._get_last_position().event_id

    @property
    def message_count(self) -> int:
        event_count = max(0, self._get_last_position().sequence - self.position.sequence)
        return event_count + len(self._queue) + (self._next_message is not None)

    def put(self, message: OutboundMessage) -> None:
        """It never blocks."""
        if self._source is None:
            self._queue.put(message)
        elif message.kind == "event":
            self.wake_consumer()
        else:
            self._queue.put(dataclasses.replace(message, preceding_event_id=self._source.last_position.event_id))

    def wake_consumer(self) -> None:
        self._queue.interrupt_wait()

    def take(self, timeout_s: float) -> OutboundMessage | None:
        """Return the next message, or None after at most `timeout_s`. Raises `OSError` if events cannot be read."""
        last_position = self._get_last_position()  # First, so that no message which precedes it can still be queued.
        has_events = self.position.event_id < last_position.event_id
        self._next_message = self._next_message or self._queue.take(0 if has_events else timeout_s)
        max_id = self._next_message.preceding_event_id if self._next_message else last_position.event_id
        if self.position.event_id < max_id and (event := self._take_event(max_id)):
            return event
        message, self._next_message = self._next_message, None
        return message

    def _get_last_position(self) -> EventPosition:
        return self._source.last_position if self._source else self.position

    def _take_event(self, max_id: int) -> OutboundMessage | None:
        assert self._source
        if not self._page:
            last_position = self._source.last_position
            self._page.extend(self._source.read_events(self.position.event_id, _PAGE_EVENT_COUNT))
            if not self._page:
                self._skipped_event_count += max(0, last_position.sequence - self.position.sequence)
                self.position = last_position
                return None
        if self._page[0][1]["id"] > max_id:
            return None
        sequence, message = self._page.popleft()
        self._skipped_event_count += max(0, sequence - self.position.sequence - 1)
        self.position = EventPosition(message["id"], sequence)
        return OutboundMessage("event", message)
