"""The daemon's writer of the event store: events, counters and sink cursors, committed together."""

import logging
import time
from collections.abc import Mapping, Sequence

from fewsight.config.settings import Settings
from fewsight.core.messages import EventMessage
from fewsight.sinks.feed import EventPosition
from fewsight.storage.camera_counters import CameraCounters
from fewsight.storage.database import STORAGE_ERRORS
from fewsight.storage.event_builder import EventBuilder
from fewsight.storage.event_retention import RETENTION_INTERVAL_S, EventRetention
from fewsight.storage.event_schema import DAEMON_SLOT
from fewsight.storage.event_store import EventStore, NewEvent, ObjectJpegs, ObjectKey
from fewsight.storage.nearest_images import ClassifierProvider
from fewsight.storage.sink_cursors import SinkCursors
from fewsight.storage.state_directory import create_state_error
from fewsight.storage.unknown_clustering import UnknownClusterer

log = logging.getLogger(__name__)


class DaemonStore:
    """The constructor writes nothing, so the daemon starts on a full disk. Call the methods from one thread.

    Attributes:
        initial_position: That of the last event of earlier runs.
        recovered_events: A `left` for each object that was in view when the previous run was killed.
        write_error: Why the last transaction failed, or None.
    """

    def __init__(self, settings: Settings, classifiers: ClassifierProvider, clusterer: UnknownClusterer) -> None:
        assert settings.state
        self._store = store = EventStore(settings.state, is_daemon=True)
        self.allocate_event_id = store.allocate_event_id
        self._builder = EventBuilder(store, settings.gallery, classifiers, clusterer)
        self.build_event = self._builder.build_event
        self._unsaved_jpegs: dict[ObjectKey, ObjectJpegs] = {}
        self._retention, self._next_retention_time = EventRetention(store, settings.retention), 0.0
        try:
            self.counters = CameraCounters(store)
            self.initial_position = EventPosition(store.last_event_id, store.last_sequence)
            self.cursors = SinkCursors(store.database, settings.sinks, self.initial_position)
            self.recovered_events = store.create_left_events(DAEMON_SLOT)
        except STORAGE_ERRORS as error:
            raise create_state_error(store.state_directory, error) from error
        for event in self.recovered_events:
            event.message["number"] = self.counters.allocate_event_number(event.message["camera"])
        self._has_recovered_writers = self._is_marked_running = False
        self.write_error: Exception | None = None
        self._maintenance_error: Exception | None = None
        self._is_failure_logged = False

    @property
    def error(self) -> str | None:
        """Why events or images cannot be stored, or old ones cannot be deleted."""
        error = self.write_error or self._store.image_error or self._maintenance_error
        return str(error) if error else None

    @property
    def size_bytes(self) -> int:
        return self._retention.size_bytes

    def save_events(
        self, events: Sequence[NewEvent], cursors: Mapping[str, EventPosition]
    ) -> list[EventMessage] | None:
        """Commit `events` and whatever else has changed. Returns their messages, or None if that failed."""
        cursors = self.cursors.select_unsaved(cursors)
        jpegs = self._unsaved_jpegs = self._unsaved_jpegs or self._builder.encode_open_images()
        if self._is_marked_running and not (events or jpegs or cursors or self.counters.has_unsaved):
            return []
        try:
            with self._store.database.open_transaction(is_write=True) as connection:
                messages = self._store.append_events(events)
                self._store.update_open_images(jpegs)
                counters = self.counters.write_counters(connection)
                self.cursors.write_positions(connection, cursors)
        except STORAGE_ERRORS as error:
            self._store.discard_events(events)
            self.write_error = error
            self._log_changes()
            return None
        self.counters.mark_saved(counters)
        self.cursors.mark_saved(cursors)
        self.write_error, self._is_marked_running, self._unsaved_jpegs = None, True, {}
        self._log_changes()
        return messages

    def run_maintenance(self) -> bool:
        """Apply retention if it is due. Returns whether more is to be deleted."""
        if time.monotonic() < self._next_retention_time:
            return False
        has_excess = False
        try:
            has_excess = self._retention.delete_excess()
            if not self._has_recovered_writers:
                self._store.recover_interrupted_writers()
            self._maintenance_error, self._has_recovered_writers = None, True
        except STORAGE_ERRORS as error:
            self._maintenance_error = error
        self._log_changes()
        self._next_retention_time = 0 if has_excess else time.monotonic() + RETENTION_INTERVAL_S
        return has_excess

    def close(self) -> None:
        try:
            if self.write_error is None:
                self._store.mark_stopped()
        except STORAGE_ERRORS as error:
            log.warning("cannot close the event store in %s: %s", self._store.state_directory, error)
        self._store.close()

    def _log_changes(self) -> None:
        if self.error and not self._is_failure_logged:
            message = "cannot write the event store in %s: %s. Recognition and delivery continue"
            log.warning(message, self._store.state_directory, self.error)
        elif self._is_failure_logged and not self.error:
            log.info("the event store is writable again")
        self._is_failure_logged = bool(self.error)
