"""Record the events of `scan` and `Recognizer` in the event store, on the caller's thread."""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from fewsight.config.settings import Settings
from fewsight.core.events import Event
from fewsight.gallery.scanner import escape_surrogates
from fewsight.storage.database import STORAGE_ERRORS
from fewsight.storage.event_builder import EventBuilder, SourceEvent
from fewsight.storage.event_retention import RETENTION_INTERVAL_S, EventRetention
from fewsight.storage.event_store import EventStore, ObjectKey, remove_image_paths
from fewsight.storage.nearest_images import ClassifierProvider
from fewsight.storage.unknown_clustering import UnknownClusterer
from fewsight.tracking.observations import EventRecord

log = logging.getLogger(__name__)


class EventRecorder:
    """It works beside a daemon, whose sinks never get its events. Not thread-safe.

    Attributes:
        lost_count: How many events could not be stored. The cause is logged.
    """

    def __init__(self, settings: Settings, classifiers: ClassifierProvider, clusterer: UnknownClusterer) -> None:
        assert settings.state
        self._store = EventStore(settings.state)
        self._builder = EventBuilder(self._store, settings.gallery, classifiers, clusterer)
        self._retention, self._next_retention_time = (
            EventRetention(self._store, settings.retention),
            0.0,
        )
        self._open_keys: set[ObjectKey] = set()
        self._is_failing = self._is_closed = False
        self.lost_count = 0
        with self._log_errors():
            self._store.recover_interrupted_writers()

    def record_events(self, camera: str, records: Sequence[EventRecord], time_offset_s: float = 0) -> list[Event]:
        """Store the events, with `time_offset_s` added to their time. Returns them with `id`, `picture` and `group`."""
        if not records:
            return []
        camera = escape_surrogates(camera)
        self._update_open_objects(camera, records)
        events = [self._builder.build_event(SourceEvent(camera, r), self._store.allocate_event_id()) for r in records]
        for event in events:
            event.message["time"] += time_offset_s
        messages = None
        with self._log_errors():
            messages = self._store.append_events(events)
            self._store.update_open_images(self._builder.encode_open_images())
            if time.monotonic() >= self._next_retention_time:
                self._apply_retention()
            if self._store.image_error:
                raise self._store.image_error
        if messages is None:
            self.lost_count += len(events)
            messages = [remove_image_paths(event.message) for event in events]
        return [
            replace(record.event, id=message["id"], picture=message.get("picture"), group=message.get("group"))
            for record, message in zip(records, messages, strict=True)
        ]

    def close(self) -> None:
        """Store a `left` event for each object that is still in view."""
        if self._is_closed:
            return
        self._is_closed = True
        with self._log_errors():
            self._store.append_events(self._store.create_left_events(self._store.slot))
            self._store.mark_stopped()
            self._apply_retention()
        self._store.close()

    def _update_open_objects(self, camera: str, records: Sequence[EventRecord]) -> None:
        """A new stream reuses the track ids of one that was abandoned, whose objects must end first."""
        for event in (record.event for record in records):
            key = camera, event.track
            if event.event == "appeared" and key in self._open_keys:
                with self._log_errors():
                    self._store.append_events(self._store.create_left_events(self._store.slot, key))
            (self._open_keys.discard if event.event == "left" else self._open_keys.add)(key)

    def _apply_retention(self) -> None:
        self._next_retention_time = time.monotonic() + RETENTION_INTERVAL_S
        while self._retention.delete_excess():
            pass

    @contextlib.contextmanager
    def _log_errors(self) -> Iterator[None]:
        """A disk error never stops recognition."""
        try:
            yield
        except STORAGE_ERRORS as error:
            if not self._is_failing:
                log.warning("cannot store events in %s: %s", self._store.state_directory, error)
            self._is_failing = True
