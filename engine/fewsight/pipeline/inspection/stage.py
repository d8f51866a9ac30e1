"""Inspection as a `DeferredStage`."""

import functools
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

import cv2
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from fewsight.core.anomaly import Inspection
from fewsight.core.errors import BadFrame
from fewsight.core.events import NOT_INSPECTED, TrackedObject, attach_anomaly
from fewsight.imaging.image import DecodedImage
from fewsight.inference.backends import Backend
from fewsight.pipeline.batches import EndResult, FrameError, FrameResult, Result
from fewsight.pipeline.cascade.key_crops import is_partial_crop
from fewsight.pipeline.inspection.anomalies import create_anomaly
from fewsight.pipeline.inspection.selection import (
    GetClassModel,
    InspectionRequest,
    InspectionSelection,
    ObjectView,
)
from fewsight.pipeline.stages import crop_detection
from fewsight.tracking.observations import EmbeddedCrop

if TYPE_CHECKING:
    from fewsight.inspection.inspector import Inspector

_FAILED_INSPECTION = Inspection(1.0, True, np.full((1, 1), 255, np.uint8), (0, 0, 1, 1))

log = logging.getLogger(__name__)


class InspectedFrame(Struct, frozen=True):
    """`selection` is None if the stream is not inspected."""

    result: Result
    selection: InspectionSelection | None = None

    @property
    def inputs(self) -> Sequence[InspectionRequest]:
        return self.selection.requests if self.selection else ()


class InspectionStage:
    name, has_own_workers = "inspect", False

    def __init__(self, inspector: "Inspector", get_model: GetClassModel) -> None:
        self.inspector, self._get_model = inspector, get_model

    @property
    def backend(self) -> Backend:
        return self.inspector.backend

    def select_inputs(self, result: Result) -> InspectedFrame:
        stream = result.task.stream
        if isinstance(result, FrameError):
            return InspectedFrame(result)
        if stream.inspection_size is None:
            stream.inspection.selector.clear_tracks()  # In case it was switched off.
            return InspectedFrame(result)
        selection, selector = InspectionSelection(), stream.inspection.selector
        if isinstance(result, EndResult):
            selector.select_for_events(selection, result.events, self._enlarge_crop, self._get_model, 0)
            selector.clear_tracks()
            return InspectedFrame(result, selection)
        cropped, views = result.embedded.cropped, _list_views(result)
        now, is_exhaustive = cropped.timing.stream_time, stream.is_still or result.task.is_triggered
        create_crop = functools.partial(self._create_crop, cropped.image)
        selector.select_for_objects(selection, views, create_crop, self._get_model, now, is_exhaustive=is_exhaustive)
        selector.select_for_events(selection, result.events, self._enlarge_crop, self._get_model, now)
        selector.remove_ended_tracks(views, cropped.active_tracklet_ids)
        return InspectedFrame(result, selection)

    def run_batch(self, inputs: Sequence[InspectionRequest], *, is_idle: bool = False) -> list[Inspection]:
        crops = [request.embedded.crop.pixels for request in inputs]
        try:
            return self.inspector.inspect_batch(crops, [request.model for request in inputs], is_idle=is_idle)
        except BadFrame as error:  # An error in place of the result would lose the frame's events.
            if len(inputs) > 1:
                return [self.run_batch([request])[0] for request in inputs]
            log.warning("%s, so an object is flagged as anomalous", error)
            return [_FAILED_INSPECTION]

    def apply_outputs(self, frame: InspectedFrame, outputs: Sequence[Inspection]) -> Result:
        result, selection = frame.result, frame.selection
        if isinstance(result, FrameError):
            return result
        anomalies, threshold = result.task.stream.inspection.anomalies, result.task.stream.anomaly_threshold
        if selection is None:
            anomalies.clear_tracks()
            return (
                replace(result, events=list(map(anomalies.renumber_event, result.events))) if result.events else result
            )
        anomalies.add_inspections(selection.requests, outputs)
        pairs = zip(result.events, selection.event_evidence, strict=True)
        events = [anomalies.update_event(record, evidence, threshold) for record, evidence in pairs]
        if isinstance(result, EndResult):
            return replace(result, events=events)
        objects = []
        for tracked, evidence in zip(result.objects, selection.object_evidence, strict=True):
            inspected, crop = anomalies.apply_evidence(tracked, evidence, threshold)
            objects.append((inspected, evidence, crop))
        return replace(
            result,
            objects=[tracked for tracked, _, _ in objects],
            events=events + anomalies.collect_changes(objects, result.embedded.cropped.timing),
            inspected_crops=[crop for _, _, crop in objects],
        )

    def inspect_object(self, tracked: TrackedObject, crop: EmbeddedCrop, threshold: float) -> TrackedObject:
        """Inspect a still's object on the caller's thread. `crop` is from `recut_crop`."""
        model = self._get_model(crop.crop.crop_mode, tracked.label) if tracked.label else None
        if model is None:
            return attach_anomaly(tracked, NOT_INSPECTED)
        (inspection,) = self.run_batch([InspectionRequest(crop, model)])
        return attach_anomaly(tracked, create_anomaly(inspection, crop, tracked.box, threshold))

    def recut_crop(self, image: DecodedImage, embedded: EmbeddedCrop) -> EmbeddedCrop:
        """Return `embedded` with its pixels cut from `image` at the inspector's input size."""
        pixels = crop_detection(image, self.inspector.input_size, embedded.crop.detection)
        return replace(embedded, crop=replace(embedded.crop, pixels=pixels))

    def _create_crop(self, image: DecodedImage, view: ObjectView) -> EmbeddedCrop:
        """The embedded crop may be from an earlier frame, in which the box was elsewhere."""
        crop = replace(view.embedded.crop, detection=view.observation.detection)
        return self.recut_crop(image, replace(view.embedded, crop=crop))

    def _enlarge_crop(self, embedded: EmbeddedCrop) -> EmbeddedCrop:
        pixels = cv2.resize(embedded.crop.pixels, self.inspector.input_size, interpolation=cv2.INTER_CUBIC)
        return replace(embedded, crop=replace(embedded.crop, pixels=pixels))


def _list_views(result: FrameResult) -> list[ObjectView]:
    cropped, views = result.embedded.cropped, []
    for tracked, index in zip(result.objects, result.list_object_indices(), strict=True):
        embedded, area = result.crops[index], cropped.image.width * cropped.image.height
        views.append(
            ObjectView(
                tracked, cropped.observations[index], embedded, is_partial_crop(embedded, area), cropped.is_abrupt
            )
        )
    return views
