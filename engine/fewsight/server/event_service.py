"""A running daemon's events: their storage, publication, history and correction."""

import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from cachetools import LRUCache
from msgspec.structs import replace

from fewsight.core.events import Event
from fewsight.core.messages import EventMessage
from fewsight.pipeline.pipeline import Pipeline
from fewsight.server.event_log import EventLog
from fewsight.server.event_writer import EventWriter
from fewsight.server.publisher import MessagePublisher
from fewsight.sinks.base import Sink
from fewsight.sinks.feed import EventPosition
from fewsight.storage.camera_counters import MAX_REMEMBERED_CAMERAS
from fewsight.storage.corrections import CorrectionEditor
from fewsight.storage.daemon_store import DaemonStore
from fewsight.storage.event_history import EventHistory, StoredObject
from fewsight.storage.unknown_clustering import UnknownClusterer
from fewsight.tracking.identity_tracker import IdentityTracker
from fewsight.tracking.multi_camera import MultiCameraTracker

Tracker = IdentityTracker | MultiCameraTracker


class EventService:
    """Thread-safe.

    Attributes:
        history: Queries on the store.
        log: The daemon's events in order.
        writer: It takes new events.
        crossing_counts: Since the start, by (camera, line, direction).
    """

    def __init__(self, pipeline: Pipeline, clusterer: UnknownClusterer, publisher: MessagePublisher) -> None:
        settings, self._classifiers, self._publisher = pipeline.settings, pipeline.classifiers, publisher
        assert settings.state
        self._store = DaemonStore(settings, pipeline.classifiers, clusterer)
        # Each has its own connection, so that a slow query delays no sink.
        self.history = EventHistory(settings.state)
        self.log = EventLog(EventHistory(settings.state), self._store.initial_position)
        self._corrections = CorrectionEditor(settings.gallery, settings.state, self.history)
        self.writer = EventWriter(self._store, self._publish_event, self._collect_progress)
        self.crossing_counts: Counter[tuple[str, str, str]] = Counter()
        self._anomaly_counts: LRUCache[str, int] = LRUCache(MAX_REMEMBERED_CAMERAS)
        self._sinks: list[Sink] = []
        self._trackers: weakref.WeakValueDictionary[str, Tracker] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def attach_sinks(self, sinks: Iterable[Sink]) -> None:
        for sink in sinks:
            sink.attach_event_source(self.log, self._store.cursors.positions[sink.name])
            self._sinks.append(sink)

    def attach_tracker(self, camera: str, tracker: Tracker) -> None:
        """Make a new tracker continue the track ids of its camera or station. It does no I/O."""
        tracker.last_track_id = self._store.counters.get_last_track_id(camera)
        with self._lock:
            self._trackers[camera] = tracker

    def assign_number(self, camera: str, event: Event) -> Event:
        """Return `event` with the next number of its camera or station, which continues across restarts."""
        return replace(event, number=self._store.counters.allocate_event_number(camera))

    def correct_object(self, event_id: int, label: str | None, enroll: bool | None) -> StoredObject:
        stored = self._corrections.correct_object(event_id, label, enroll)
        self._classifiers.reload_if_changed()
        return stored

    def undo_correction(self, event_id: int) -> None:
        self._corrections.undo_correction(event_id)
        self._classifiers.reload_if_changed()

    def get_anomaly_count(self, camera: str) -> int:
        """Return how many anomalous objects have left a camera or station since the start."""
        with self._lock:
            return self._anomaly_counts.get(camera, 0)

    def describe_store(self) -> dict[str, Any]:
        error = self._store.error
        return {
            "is_up": error is None,
            "error": error,
            "size_bytes": self._store.size_bytes,
            "queued": self.writer.unstored_count,
            "lost": self.writer.dropped_count,
        }

    def _publish_event(self, sequence: int, message: EventMessage) -> None:
        if message["event"] == "crossed":
            self.crossing_counts[message["camera"], str(message["line"]), str(message["direction"])] += 1
        elif message["event"] == "left" and message.get("anomalous"):
            with self._lock:
                self._anomaly_counts[message["camera"]] = self._anomaly_counts.get(message["camera"], 0) + 1
        self.log.append_event(sequence, message)
        self._publisher.publish("event", message)

    def _collect_progress(self) -> Mapping[str, EventPosition]:
        with self._lock:
            trackers = list(self._trackers.items())
        for camera, tracker in trackers:  # A track can appear in results and never have an event.
            self._store.counters.advance_counters(camera, 0, tracker.last_track_id)
        return {sink.name: sink.cursor for sink in self._sinks}
