"""Store events on a thread of their own, and then publish them in order."""

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from fewsight.core.messages import EventMessage
from fewsight.server.event_log import MAX_CACHED_EVENTS
from fewsight.sinks.feed import EventPosition
from fewsight.storage.daemon_store import DaemonStore
from fewsight.storage.event_builder import SourceEvent
from fewsight.storage.event_store import NewEvent, remove_image_paths

MAX_WAITING_EVENTS = 1024
MAX_UNSTORED_EVENTS = MAX_CACHED_EVENTS  # Above `MAX_WAITING_EVENTS`, so only a published event is dropped.
STORE_TIMEOUT_S = 5.0

_MAX_BATCH_EVENTS = 256
_MIN_COMMIT_INTERVAL_S = 0.05  # Frequent events share a transaction. An isolated one does not wait.
_IDLE_INTERVAL_S = 0.25
_RETRY_INTERVAL_S = 1.0

log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class _Entry:
    """`content` is a `NewEvent` once it is built or published, which releases its crop."""

    position: EventPosition
    content: SourceEvent | NewEvent
    deadline: float


class EventWriter:
    """The disk never blocks `put_event`. An event that cannot be stored in time is published first, and stored later.

    Args:
        store: Only the thread of `run` does I/O on it.
        publish: Receives each event's sequence and message.
        collect_progress: Advances the track counters, and returns the sinks' cursors. It is called periodically.

    Attributes:
        skipped_snapshot_count: How many `left` events were published without a snapshot because the disk was slow.
        dropped_count: How many events were published, but will never be stored.
    """

    def __init__(
        self,
        store: DaemonStore,
        publish: Callable[[int, EventMessage], None],
        collect_progress: Callable[[], Mapping[str, EventPosition]],
    ) -> None:
        self._store, self._publish, self._collect_progress = store, publish, collect_progress
        self._condition = threading.Condition()
        self._unstored: deque[_Entry] = deque()
        self._unpublished: deque[_Entry] = deque()  # The last entries of `_unstored`.
        self._sequences = itertools.count(store.initial_position.sequence + 1)
        self._last_position = store.initial_position
        self._next_retry_time = self._next_progress_time = 0.0
        self._is_closing, self._closed = False, threading.Event()
        self.skipped_snapshot_count = self.dropped_count = 0
        for event in store.recovered_events:
            self._append_entry(event.message["id"], event)

    @property
    def unstored_count(self) -> int:
        return len(self._unstored)

    def put_event(self, source: SourceEvent) -> None:
        with self._condition:
            self._append_entry(self._store.allocate_event_id(), source)
            if len(self._unpublished) > MAX_WAITING_EVENTS:
                self._publish_oldest_unstored()
            if len(self._unstored) > MAX_UNSTORED_EVENTS:
                self._unstored.popleft()
                self.dropped_count += 1
            if len(self._unpublished) == 1:
                self._condition.notify_all()

    def publish_overdue(self) -> None:
        with self._condition:
            while self._unpublished and self._unpublished[0].deadline <= time.monotonic():
                self._publish_oldest_unstored()

    def run(self) -> None:
        while not self._is_closing:
            start_time, has_events = time.monotonic(), bool(self._unstored)
            self._write_batch()
            has_excess = self._store.run_maintenance()
            if has_events or has_excess:
                time.sleep(max(0.0, start_time + _MIN_COMMIT_INTERVAL_S - time.monotonic()))
            with self._condition:
                if not (has_excess or (self._unstored and not self._store.write_error)):
                    self._condition.wait_for(lambda: self._unpublished or self._is_closing, _IDLE_INTERVAL_S)
        self._next_retry_time = self._next_progress_time = 0
        while self._write_batch() and self._unstored:
            pass
        self._store.close()
        self._closed.set()

    def flush(self) -> None:
        """Publish all waiting events, within the timeout."""
        with self._condition:
            self._condition.wait_for(lambda: not self._unpublished, STORE_TIMEOUT_S)
            while self._unpublished:
                self._publish_oldest_unstored()

    def close(self) -> None:
        """Make the last commit, within the timeout. `run` then returns."""
        with self._condition:
            self._is_closing = True
            self._condition.notify_all()
        self._closed.wait(STORE_TIMEOUT_S)
        if lost_count := self.dropped_count + len(self._unstored):
            log.warning("%d events were published, but could not be stored", lost_count)

    def _append_entry(self, event_id: int, content: SourceEvent | NewEvent) -> None:
        self._last_position = position = EventPosition(event_id, next(self._sequences))
        if isinstance(content, NewEvent):
            content = replace(content, sequence=position.sequence)
        entry = _Entry(position, content, time.monotonic() + STORE_TIMEOUT_S)
        self._unstored.append(entry)
        self._unpublished.append(entry)

    def _write_batch(self) -> bool:
        """Store the oldest entries or, while that fails, publish the waiting ones. Returns whether it stored them."""
        if time.monotonic() >= self._next_retry_time:
            with self._condition:
                entries = list(itertools.islice(self._unstored, _MAX_BATCH_EVENTS))
            messages = self._store.save_events(self._build_events(entries), self._collect_due_progress())
            if messages is not None:
                with self._condition:
                    for entry, message in zip(entries, messages, strict=True):
                        if self._unstored and self._unstored[0] is entry:
                            self._unstored.popleft()
                        else:
                            self.dropped_count -= 1
                        self._publish_entry(entry, message)
                    self._condition.notify_all()
                return True
            self._next_retry_time = time.monotonic() + _RETRY_INTERVAL_S
        self._publish_from_memory()
        return False

    def _collect_due_progress(self) -> Mapping[str, EventPosition]:
        if time.monotonic() < self._next_progress_time:
            return {}
        self._next_progress_time = time.monotonic() + _IDLE_INTERVAL_S
        return self._collect_progress()

    def _publish_from_memory(self) -> None:
        with self._condition:
            entries, last_position = list(self._unpublished), self._last_position
        events = self._build_events(entries)
        self._store.counters.save_fallback(*last_position)
        with self._condition:
            for entry, event in zip(entries, events, strict=True):
                message = remove_image_paths(event.message)
                if len(self._unstored) > MAX_WAITING_EVENTS:  # Bounds the memory of the images.
                    entry.content = replace(event, message=message, images=())
                self._publish_entry(entry, message)
            self._condition.notify_all()

    def _build_events(self, entries: list[_Entry]) -> list[NewEvent]:
        events = []
        for entry in entries:
            if isinstance(content := entry.content, SourceEvent):
                entry.content = content = self._store.build_event(content, *entry.position)
            self._store.counters.count_event(content.message)
            events.append(content)
        return events

    def _publish_entry(self, entry: _Entry, message: EventMessage) -> None:
        """Nothing happens if it was published while the disk blocked."""
        if self._unpublished and self._unpublished[0] is entry:
            self._unpublished.popleft()
            self._publish(entry.position.sequence, message)

    def _publish_oldest_unstored(self) -> None:
        entry = self._unpublished[0]
        if isinstance(content := entry.content, SourceEvent):
            event_id, sequence = entry.position
            entry.content = content = NewEvent(content.serialize(event_id), sequence=sequence)
        if content.message["event"] == "left":
            self.skipped_snapshot_count += 1
            if self.skipped_snapshot_count.bit_count() == 1:  # At exponentially growing intervals.
                log.warning("the state directory is too slow: %d events have no snapshot", self.skipped_snapshot_count)
        self._store.counters.count_event(content.message)
        self._publish_entry(entry, remove_image_paths(content.message))
