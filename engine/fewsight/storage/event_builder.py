"""Complete an event with its images, its evidence and its unknown group."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from cachetools import FIFOCache

from fewsight.core.messages import EventMessage, serialize_event
from fewsight.core.typing import UInt8Array
from fewsight.storage.event_store import EventImage, EventStore, NewEvent, ObjectJpegs, ObjectKey, create_image_name
from fewsight.storage.heat_map_images import encode_heat_map
from fewsight.storage.nearest_images import ClassifierProvider, NearestImageFinder
from fewsight.storage.snapshots import encode_snapshot, encode_snapshot_fast
from fewsight.storage.unknown_clustering import UnknownClusterer
from fewsight.tracking.observations import EventRecord

_NEAREST_IMAGE_COUNT = 3
_MAX_OPEN_OBJECTS = 1024
_OPEN_IMAGES_PER_SECOND, _MAX_OPEN_IMAGE_BURST = 20, 64


class SourceEvent(NamedTuple):
    """An event of a camera or a station. At a station, `views` has each camera's latest event."""

    camera: str
    record: EventRecord
    views: Mapping[str, EventRecord] | None = None

    def serialize(self, event_id: int) -> EventMessage:
        message: EventMessage = {"camera": self.camera, **serialize_event(self.record.event), "id": event_id}
        if self.views:
            message["views"] = {camera: serialize_event(view.event) for camera, view in self.views.items()}
        return message


class EventBuilder:
    """It encodes images and may block on the disk, so call it outside a stream's ordered stages. Not thread-safe."""

    def __init__(
        self, store: EventStore, gallery: Path, classifiers: ClassifierProvider, clusterer: UnknownClusterer
    ) -> None:
        self._store, self._clusterer = store, clusterer
        self._finder = NearestImageFinder(gallery, classifiers)
        # Of the objects in view: those whose latest crop has no JPEG yet, and the JPEGs of the others.
        self._pending_records: FIFOCache[ObjectKey, EventRecord] = FIFOCache(_MAX_OPEN_OBJECTS)
        self._jpegs: FIFOCache[ObjectKey, tuple[EventRecord, ObjectJpegs]] = FIFOCache(_MAX_OPEN_OBJECTS)
        self._open_image_budget, self._budget_time = float(_MAX_OPEN_IMAGE_BURST), time.monotonic()

    def build_event(self, source: SourceEvent, event_id: int, sequence: int | None = None) -> NewEvent:
        """Only a `left` has images. Call `encode_open_images` for those of the other events."""
        message, record, images = source.serialize(event_id), source.record, []
        key = source.camera, record.event.track
        previous, jpegs = self._jpegs.get(key, (None, None))
        is_encoded = previous and _has_same_images(previous, record)
        self._pending_records.pop(key, None)
        if message["event"] == "left":
            self._jpegs.pop(key, None)
            images = (jpegs if jpegs and is_encoded else _encode_images(record)).create_images(event_id)
            self._add_final_fields(source, message, images)
        elif message["event"] == "appeared" or not is_encoded:
            self._pending_records[key] = record
        labels = [candidate.label for candidate in record.event.verdict.candidates[:_NEAREST_IMAGE_COUNT]]
        return NewEvent(message, images, self._finder.find_images(record.best, labels), sequence)

    def encode_open_images(self) -> dict[ObjectKey, ObjectJpegs]:
        """Return new JPEGs of objects in view, at a limited rate: on a fast line, their `left` soon replaces them."""
        now = time.monotonic()
        budget = min(
            self._open_image_budget + _OPEN_IMAGES_PER_SECOND * (now - self._budget_time), _MAX_OPEN_IMAGE_BURST
        )
        jpegs: dict[ObjectKey, ObjectJpegs] = {}
        while self._pending_records and len(jpegs) + 1 <= budget:
            key, record = self._pending_records.popitem()
            jpegs[key] = _encode_images(record)
            self._jpegs[key] = record, jpegs[key]
        self._open_image_budget, self._budget_time = budget - len(jpegs), now
        return jpegs

    def _add_final_fields(self, source: SourceEvent, message: Any, images: list[EventImage]) -> None:
        """Set `picture` and `group` in a `left` event, and in its views that have left. Their images are appended."""
        message["picture"] = self._store.format_image_path(images[0].file_name)
        for camera, view in (source.views or {source.camera: source.record}).items():
            if view.event.event != "left":
                continue
            if view.best is source.record.best:
                image = images[0]
            else:
                file_name = create_image_name(message["id"], len(images))
                images.append(image := EventImage(f"view {camera}", _encode_crop(view), file_name))
            fields: dict[str, object] = {"picture": self._store.format_image_path(image.file_name)}
            if view.event.verdict.unknown:
                fields["group"] = self._clusterer.add_object(camera, view.event.verdict, view.best, image.jpeg)
            if source.views:
                message["views"][camera] |= fields
            if image is images[0]:
                message |= fields


def _is_reject(record: EventRecord) -> bool:
    return record.event.verdict.unknown or record.event.unexpected or bool(record.event.anomalous)


def _get_heat_map(record: EventRecord) -> UInt8Array | None:
    return record.event.anomaly.heat_map if record.event.anomaly else None


def _has_same_images(first: EventRecord, second: EventRecord) -> bool:
    is_same_heat_map = _get_heat_map(first) is _get_heat_map(second)
    return first.best is second.best and is_same_heat_map and _is_reject(first) == _is_reject(second)


def _encode_images(record: EventRecord) -> ObjectJpegs:
    heat_map = _get_heat_map(record)
    return ObjectJpegs(_encode_crop(record), None if heat_map is None else encode_heat_map(record.best.crop, heat_map))


def _encode_crop(record: EventRecord) -> bytes:
    """Encoding is most of an event's cost, and the crops of the other objects are seldom enrolled."""
    return encode_snapshot(record.best.crop) if _is_reject(record) else encode_snapshot_fast(record.best.crop)
