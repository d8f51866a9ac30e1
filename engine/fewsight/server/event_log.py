"""The daemon's published events, in order, for sinks and for subscribers that catch up."""

import itertools
import sqlite3
import threading
from collections import deque

import msgspec

from fewsight.core.messages import EventMessage
from fewsight.sinks.feed import EventPosition
from fewsight.storage.event_history import EventHistory
from fewsight.storage.event_rows import encode_message

MAX_CACHED_EVENTS = 10_000


class EventLog:
    """Thread-safe. The latest events are read from memory, so they are delivered whatever the state of the disk."""

    def __init__(self, history: EventHistory, last_position: EventPosition) -> None:
        self._history, self.last_position = history, last_position
        self._cached: deque[tuple[EventPosition, bytes]] = deque()
        self._last_uncached_id = last_position.event_id
        self._lock = threading.Lock()

    def append_event(self, sequence: int, message: EventMessage) -> None:
        position, encoded = EventPosition(message["id"], sequence), encode_message(message)
        with self._lock:
            self._cached.append((position, encoded))
            if len(self._cached) > MAX_CACHED_EVENTS:
                self._last_uncached_id = self._cached.popleft()[0].event_id
            self.last_position = position

    def read_events(self, after_id: int, limit: int) -> list[tuple[int, EventMessage]]:
        """Return (sequence, message) of up to `limit` events with an id above `after_id`. It may block on the disk."""
        with self._lock:
            last_uncached_id = self._last_uncached_id
            is_cached = after_id >= last_uncached_id
            newest_first = reversed(self._cached) if is_cached else iter(())
            newer = list(itertools.takewhile(lambda entry: entry[0].event_id > after_id, newest_first))
        if is_cached:
            return [(position.sequence, msgspec.msgpack.decode(encoded)) for position, encoded in newer[::-1][:limit]]
        try:
            stored = self._history.read_daemon_events(after_id, limit)
        except sqlite3.Error as error:
            raise OSError(f"cannot read the event store: {error}") from error
        # A later stored event may not be published yet.
        stored = [(sequence, message) for sequence, message in stored if message["id"] <= last_uncached_id]
        return stored or self.read_events(last_uncached_id, limit)
