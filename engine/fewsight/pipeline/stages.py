"""The stages, each from one batch to the next.

decode -> gate -> detect -> associate and crop -> embed -> classify -> track

From `gate_frame` on, a stage changes its streams' state. Its batch must then have at most one frame of each stream,
and successive batches must have a stream's frames in order.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import cv2
import numpy as np
from msgspec.structs import replace

from fewsight.classification.classifier import OpenSetClassifier
from fewsight.core.detections import CropMode, Detection
from fewsight.core.errors import BadFrame, FewsightError
from fewsight.core.events import ClassMetadata, attach_metadata
from fewsight.core.geometry import Size
from fewsight.core.typing import UInt8Array
from fewsight.detection.base import ModelDetector
from fewsight.detection.change_gate import compute_frame_signature
from fewsight.detection.contours import rasterize_polygons
from fewsight.detection.filtering import drop_ignored_detections
from fewsight.detection.static import ExternalBoxDetector
from fewsight.imaging.image import DecodedImage
from fewsight.imaging.thumbnails import compute_thumbnail, crop_with_thumbnails
from fewsight.inference.backends.base import ModelOutputs
from fewsight.pipeline.batches import (
    ClassifiedFrame,
    CroppedFrame,
    DecodedFrame,
    DetectedFrame,
    EmbeddedFrame,
    EndResult,
    EndTask,
    FrameError,
    FrameResult,
    FrameTask,
    PassThrough,
    Result,
)
from fewsight.pipeline.query_context import QueryContext
from fewsight.pipeline.stream_state import StreamState
from fewsight.tracking.identity_tracker import ClassifiedQuery, Query
from fewsight.tracking.observations import EmbeddedCrop
from fewsight.tracking.rules import apply_rules

_MASKED_VALUE = 128
_ABRUPT_DIFFERENCE = 12  # Mean intensity levels between consecutive frames. Objects on a belt cause about 3.

_TrackResult = TypeVar("_TrackResult", FrameResult, EndResult)


def decode_frames(tasks: Sequence[FrameTask], input_size: Size) -> list[DecodedFrame | FrameError]:
    """Decode each frame at the smallest size that its detector allows."""
    decoded: list[DecodedFrame | FrameError] = []
    for task in tasks:
        frame = task.frame
        detector = task.stream.detector if frame.boxes is None else ExternalBoxDetector(frame.boxes)
        try:
            image = frame.decode(*detector.get_decode_size(task.stream.inspection_size or input_size))
        except BadFrame as error:
            decoded.append(FrameError(task, str(error)))
            continue
        is_gated = isinstance(detector, ModelDetector) and not task.stream.is_still
        decoded.append(DecodedFrame(task, image, detector, compute_frame_signature(image) if is_gated else None))
    return decoded


def gate_frame(item: DecodedFrame | PassThrough) -> DecodedFrame | PassThrough:
    """Mark a model detector's frame as unchanged or as abrupt. It takes every task of a stream, in order."""
    stream = item.task.stream
    if not isinstance(item, DecodedFrame) or item.signature is None:
        stream.gated_detector = None
        return item
    previous, stream.last_signature = stream.last_signature, item.signature
    if item.detector is not stream.gated_detector or item.task.is_triggered or not stream.uses_frame_gate:
        stream.gated_detector = item.detector
        stream.frame_gate.reset()
    if not stream.frame_gate.has_changed(item.signature, item.task.frame.time):
        return replace(item, is_unchanged=True)
    thumbnail = item.signature.thumbnail
    is_abrupt = previous and cv2.norm(previous.thumbnail, thumbnail, cv2.NORM_L1) > _ABRUPT_DIFFERENCE * thumbnail.size
    return replace(item, is_abrupt=True) if is_abrupt else item


def detect_objects(frame: DecodedFrame, model_outputs: ModelOutputs | None = None) -> DetectedFrame | FrameError:
    """`model_outputs` are those of the frame's `ModelDetector`, if a batcher has already run it."""
    task, image, detector = frame.task, frame.image, frame.detector
    if frame.is_unchanged:
        last = task.stream.last_detections
        return FrameError(task, last) if isinstance(last, str) else DetectedFrame(task, image, detector.crop_mode, last)
    try:
        if model_outputs is not None and isinstance(detector, ModelDetector):
            detections = detector.postprocess(image, model_outputs)
        else:
            detections = detector.detect(image, task.frame.time)
    except BadFrame as error:
        return FrameError(task, str(error))
    if (polygons := task.stream.settings.ignore) and task.frame.boxes is None:
        detections = drop_ignored_detections(detections, polygons)
    return DetectedFrame(task, image, detector.crop_mode, detections, frame.is_abrupt)


def crop_objects(frames: Sequence[DetectedFrame], input_size: Size, *, use_gate: bool) -> list[CroppedFrame]:
    """Associate detections with tracklets, crop those that have one, and apply the change gate."""
    associated = []
    for frame in frames:
        task, timing = frame.task, frame.task.stream.clock.advance(frame.task.frame.time)
        tracklets = task.stream.box_tracker.associate(
            frame.detections,
            frame.image,
            timing,
            is_external=task.frame.boxes is not None,
            is_triggered=task.is_triggered,
        )
        associated.append((frame, timing, tracklets))
    images = [frame.image for frame, _, tracklets in associated for _ in tracklets]
    crop_boxes = [tracklet.detection.crop_box for _, _, tracklets in associated for tracklet in tracklets]
    crops = zip(*crop_with_thumbnails(images, crop_boxes, input_size), strict=True)
    cropped = []
    for frame, timing, tracklets in associated:
        task, image, crop_mode, box_tracker = frame.task, frame.image, frame.crop_mode, frame.task.stream.box_tracker
        now, observations = timing.stream_time, []
        is_gated = use_gate and not frame.is_abrupt  # Association may have linked the boxes of two scenes.
        for tracklet in tracklets:
            pixels, thumbnail = next(crops)
            if tracklet.detection.mask:
                pixels = _mask_crop(pixels, tracklet.detection, input_size)
                thumbnail = compute_thumbnail(pixels)
            observations.append(
                tracklet.observe(pixels, thumbnail, crop_mode, now, is_triggered=task.is_triggered, use_gate=is_gated)
            )
        new_crops = [observation.crop for observation in observations if observation.is_new_crop]
        cropped.append(
            CroppedFrame(
                task, image, crop_mode, timing, observations, new_crops, box_tracker.active_ids, frame.is_abrupt
            )
        )
    return cropped


def crop_detection(image: DecodedImage, size: Size, detection: Detection) -> UInt8Array:
    """Return what `crop_objects` would for one detection, at another model's input size."""
    pixels = image.crop_padded(size, detection.crop_box)
    return _mask_crop(pixels, detection, size) if detection.mask else pixels


def _mask_crop(pixels: UInt8Array, detection: Detection, input_size: Size) -> UInt8Array:
    mask = rasterize_polygons([detection.mask or ()], detection.crop_box, input_size)
    return np.asarray(cv2.copyTo(pixels, mask, np.full_like(pixels, _MASKED_VALUE)), np.uint8)


def classify_objects(
    frames: Sequence[EmbeddedFrame], get_classifier: Callable[[CropMode], OpenSetClassifier], unknown_threshold: float
) -> list[ClassifiedFrame | FrameError]:
    """Score the crops that the trackers ask for, with one call of each classifier.

    `unknown_threshold` applies to the cameras without a miss cost of their own.
    """
    classified: list[ClassifiedFrame | FrameError] = []
    requests: dict[OpenSetClassifier, list[tuple[Query, QueryContext, ClassifiedFrame]]] = {}
    for frame in frames:
        stream = frame.task.stream
        try:
            _store_embeddings(stream, frame)
            context = stream.get_query_context(get_classifier(frame.cropped.crop_mode))
        except FewsightError as error:
            classified.append(FrameError(frame.task, str(error)))
            continue
        stream.identity_tracker.set_unknown_threshold(stream.get_unknown_threshold(unknown_threshold))
        classified.append(output := ClassifiedFrame(frame, {}))
        for query in stream.identity_tracker.select_queries(frame.cropped.observations, stream.embedded_crops):
            requests.setdefault(context.classifier, []).append((query, context, output))

    for classifier, batch in requests.items():
        # `np.stack` would release the GIL for each row.
        embeddings = np.frombuffer(b"".join([query.embedded.embedding.data for query, _, _ in batch]), np.float32)
        all_probabilities, slots = classifier.classify(
            embeddings.reshape(len(batch), -1),
            [context.window for _, context, _ in batch],
            [query.window_slot for query, _, _ in batch],
            [query.embedded.crop.thumbnail for query, _, _ in batch],
        )
        for (query, context, output), probabilities, slot in zip(batch, all_probabilities, slots, strict=True):
            context.queries_by_slot[slot] = (query.embedded.embedding, query.embedded.crop.thumbnail)
            output.queries[query.observation.tracklet_id] = ClassifiedQuery(query, probabilities, slot)
    return classified


def _store_embeddings(stream: StreamState, frame: EmbeddedFrame) -> None:
    """Update the embedded crop of each tracklet. Raises `BadFrame` if any in view is not finite."""
    crops, embeddings, active_ids = stream.embedded_crops, iter(frame.embeddings), frame.cropped.active_tracklet_ids
    norm_sum = 0.0
    for observation in frame.cropped.observations:
        if observation.is_new_crop:
            crops[observation.tracklet_id] = EmbeddedCrop.create(observation.crop, next(embeddings))
        norm_sum += crops[observation.tracklet_id].norm
    if len(crops) > len(active_ids):
        stream.embedded_crops = {key: crop for key, crop in crops.items() if key in active_ids}
    if not math.isfinite(norm_sum):
        raise BadFrame("the model returned NaN or infinity for this frame")


def track_objects(frames: Sequence[ClassifiedFrame]) -> list[FrameResult]:
    """Update each stream's tracks, and apply its camera's rules."""
    results = []
    for frame in frames:
        task, cropped = frame.embedded.task, frame.embedded.cropped
        objects, events = task.stream.identity_tracker.update(
            cropped.observations,
            frame.queries,
            cropped.active_tracklet_ids,
            cropped.timing,
            is_triggered=task.is_triggered,
            lines=task.stream.settings.lines,
            frame_size=(cropped.image.width, cropped.image.height),
        )
        crops = [task.stream.embedded_crops[observation.tracklet_id] for observation in cropped.observations]
        results.append(apply_camera_rules(FrameResult(task, frame.embedded, objects, events, crops)))
    return results


def end_tracks(task: EndTask) -> EndResult:
    stream = task.stream
    events = stream.identity_tracker.end_tracks(task.reason)
    stream.embedded_crops = {}
    if task.releases_window:
        stream.release_window()
    return apply_camera_rules(EndResult(task, events))


def attach_class_metadata(result: Result, metadata_by_label: Mapping[str, ClassMetadata]) -> Result:
    if isinstance(result, FrameError):
        return result
    events = [replace(record, event=attach_metadata(record.event, metadata_by_label)) for record in result.events]
    if isinstance(result, EndResult):
        return replace(result, events=events)
    return replace(result, objects=[attach_metadata(o, metadata_by_label) for o in result.objects], events=events)


def apply_camera_rules(result: _TrackResult) -> _TrackResult:
    """An event's size is that of its best crop, because the last box may be truncated."""
    camera = result.task.stream.settings
    if not camera.has_rules:
        return result
    events = [replace(r, event=apply_rules(r.event, [(camera, r.best.crop.box)])) for r in result.events]
    if isinstance(result, EndResult):
        return replace(result, events=events)
    return replace(result, objects=[apply_rules(o, [(camera, o.box)]) for o in result.objects], events=events)
