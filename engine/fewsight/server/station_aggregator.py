"""Replace the events and trigger results of a station's cameras by fused ones."""

import functools
import threading
import time
from collections.abc import Mapping

from msgspec.structs import asdict, replace

from fewsight.classification.decision import fuse_predictions
from fewsight.config.thresholds import TRACKING
from fewsight.core.events import Event, Subject, TrackedObject, attach_metadata, fuse_anomalies
from fewsight.core.messages import ObjectMessage, serialize_object
from fewsight.pipeline.pipeline import Pipeline
from fewsight.server.event_service import EventService
from fewsight.server.timers import TimerQueue
from fewsight.storage.event_builder import SourceEvent
from fewsight.tracking.multi_camera import MultiCameraTracker, StationEvent, select_primary_view
from fewsight.tracking.observations import EmbeddedCrop, EventRecord
from fewsight.tracking.rules import apply_rules


class StationAggregator:
    """The event writer receives the events of stations, and those of cameras that are in none."""

    def __init__(self, pipeline: Pipeline, timers: TimerQueue, events: EventService) -> None:
        self._pipeline, self._timers, self._events = pipeline, timers, events
        stations = pipeline.settings.stations
        self._trackers = {name: MultiCameraTracker(station.cameras) for name, station in stations.items()}
        for name, tracker in self._trackers.items():
            events.attach_tracker(name, tracker)
        self._station_names = {camera: name for name, station in stations.items() for camera in station.cameras}
        self._lock = threading.Lock()

    def get_station_name(self, camera: str) -> str | None:
        return self._station_names.get(camera)

    def add_event(self, camera: str, record: EventRecord) -> None:
        record = replace(record, event=self._events.assign_number(camera, record.event))
        station = self._station_names.get(camera)
        if station is None:
            self._events.writer.put_event(SourceEvent(camera, record))
            return
        with self._lock:
            self._trackers[station].add_event(camera, record, time.monotonic())
        self._publish_due_events(station)
        if record.event.event == "appeared":
            for timeout_s in (TRACKING.gather_timeout_s, TRACKING.displacement_timeout_s):
                self._timers.call_later(timeout_s, functools.partial(self._publish_due_events, station))

    def flush_events(self) -> None:
        for station in self._trackers:
            self._publish_due_events(station, time_offset_s=TRACKING.displacement_timeout_s)

    def fuse_objects(self, station: str, objects_by_camera: Mapping[str, list[TrackedObject]]) -> list[ObjectMessage]:
        """Fuse simultaneous views. Several objects in one view cannot be paired, so that view is returned unfused."""
        largest_view = max(objects_by_camera.values(), key=len)
        if len(largest_view) != 1:
            return [serialize_object(tracked_object) for tracked_object in largest_view]
        settings = self._pipeline.settings
        views = {camera: objects[0] for camera, objects in objects_by_camera.items() if objects}
        prediction = fuse_predictions(list(views.values()), settings.get_unknown_threshold(station))
        primary = list(views.values())[select_primary_view(views.values(), prediction)]
        fused = self._attach_metadata(replace(primary, found_as=None, **asdict(prediction)))
        fused = apply_rules(fused, [(settings.get_camera(camera), view.box) for camera, view in views.items()])
        message = serialize_object(fuse_anomalies(fused, views.values()))
        message["views"] = {camera: serialize_object(view) for camera, view in views.items()}
        return [message]

    def _publish_due_events(self, station: str, time_offset_s: float = 0) -> None:
        settings = self._pipeline.settings
        with self._lock:
            now = time.monotonic() + time_offset_s
            for fused in self._trackers[station].collect_events(now, settings.get_unknown_threshold(station)):
                boxes = [(settings.get_camera(camera), view.best.crop.box) for camera, view in fused.views.items()]
                event = apply_rules(self._events.assign_number(station, fused.record.event), boxes)
                event = self._attach_metadata(fuse_anomalies(event, [view.event for view in fused.views.values()]))
                record = replace(fused.record, event=event, best=_select_crop(event, fused))
                self._events.writer.put_event(SourceEvent(station, record, fused.views))

    def _attach_metadata(self, subject: Subject) -> Subject:
        """The fused label can differ from that of the primary view."""
        return attach_metadata(subject, self._pipeline.classifiers.metadata.by_label)


def _select_crop(event: Event, fused: StationEvent) -> EmbeddedCrop:
    """Return the crop that the event's heat map covers, or else that of the primary view."""
    if event.anomaly is None or event.anomaly.heat_map is None:
        return fused.record.best
    return next(view.best for view in (fused.record, *fused.views.values()) if view.event.anomaly is event.anomaly)
