"""Replace the predictions of a stream's objects and events by those of their key crops."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from fewsight.config.thresholds import TRACKING
from fewsight.core.events import Event, TrackedObject
from fewsight.core.prediction import Prediction
from fewsight.pipeline.cascade.key_crops import KeyCrop, KeyCropSelection, TrackView
from fewsight.tracking.clock import FrameTiming
from fewsight.tracking.observations import EventRecord

Predict = Callable[[KeyCrop], Prediction | None]  # None for the empty scene.


@dataclass(slots=True)
class _ConfirmedTrack:
    appearance: EventRecord
    last_emitted: Prediction | None = None  # None while the refiner finds the scene empty.
    change_start_time: float = math.inf  # The stream time since which the label has differed from `last_emitted`.


class VerdictTracker:
    """The embedder's tracks decide when objects appear, cross and leave. The refiner decides their labels."""

    def __init__(self) -> None:
        self._tracks: dict[int, _ConfirmedTrack] = {}  # By track id.
        self._event_numbers = itertools.count(1)

    def refine_events(
        self, records: Sequence[EventRecord], selection: KeyCropSelection, predict: Predict
    ) -> list[EventRecord]:
        """Return the embedder's events with refined verdicts, and without its `changed` events."""
        refined = []
        for record, key_crop in zip(records, selection.event_crops, strict=True):
            event, prediction = record.event, predict(key_crop)
            if event.event == "appeared":
                track = self._tracks[event.track] = _ConfirmedTrack(record, prediction)
            elif event.event == "left":
                track = self._tracks.pop(event.track)
                if record.best.crop.detection.is_static:  # Its last frames show the object being removed.
                    prediction = None
            else:
                track = self._tracks[event.track]
            if track.last_emitted and event.event != "changed":
                refined.append(self._create_record(record, prediction or track.last_emitted))
        return refined

    def refine_views(
        self, views: Sequence[TrackView], selection: KeyCropSelection, timing: FrameTiming, predict: Predict
    ) -> tuple[list[TrackedObject], list[EventRecord]]:
        """Return a frame's objects and `changed` events. An object without a key crop keeps its prediction."""
        objects, records = [], []
        for view, key_crop in zip(views, selection.view_crops, strict=True):
            if key_crop is None:
                objects += [view.tracked] if view.tracked else []
            elif prediction := predict(key_crop):
                objects.append(TrackedObject.from_prediction(prediction, view.observation.detection, view.track_id))
                if view.track_id in self._tracks and (record := self._update_label(view, prediction, timing)):
                    records.append(record)
        return objects, records

    def _update_label(self, view: TrackView, prediction: Prediction, timing: FrameTiming) -> EventRecord | None:
        track = self._tracks[view.track_id]
        emitted, record = track.last_emitted, track.appearance
        if emitted and emitted.label != prediction.label:
            track.change_start_time = min(track.change_start_time, timing.stream_time)
            if timing.stream_time - track.change_start_time + timing.frame_interval < TRACKING.change_confirmation_s:
                return None
        track.last_emitted, track.change_start_time = prediction, math.inf
        if emitted and emitted.label == prediction.label:
            return None
        event: Event = replace(record.event, box=view.observation.detection.box)
        if emitted:
            event = replace(event, event="changed", time=timing.timestamp, previous=emitted.label)
        best = view.embedded if view.embedded.crop.quality >= record.best.crop.quality else record.best
        return self._create_record(EventRecord(event, best), prediction)

    def _create_record(self, record: EventRecord, verdict: Prediction) -> EventRecord:
        return EventRecord(replace(record.event, number=next(self._event_numbers), verdict=verdict), record.best)
