"""The cascade's stages on either side of the refiner. Each takes a stream's results in order."""

import functools
from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from fewsight.classification.decision import decide_prediction
from fewsight.core.geometry import Size
from fewsight.core.prediction import Prediction
from fewsight.core.typing import Float32Array, UInt8Array
from fewsight.inference.backends import Backend
from fewsight.inference.embedder import Embedder
from fewsight.pipeline.batches import EndResult, FrameError, Result
from fewsight.pipeline.cascade.fused_scores import GetClassifier
from fewsight.pipeline.cascade.key_crops import FrameContext, KeyCrop, KeyCropSelection, TrackView
from fewsight.pipeline.classifier_registry import ClassifierRegistry
from fewsight.pipeline.stages import apply_camera_rules, attach_class_metadata, crop_detection


class KeyFrame(Struct, frozen=True):
    """The embedder's result, with the crops that the refiner must embed."""

    result: Result
    selection: KeyCropSelection
    views: Sequence[TrackView] = ()

    @property
    def inputs(self) -> Sequence[UInt8Array]:
        return self.selection.inputs


class RefinementStage:
    """The cascade as a `DeferredStage`. It must be the first, because its selection reads the stream's tracks."""

    name, has_own_workers = "refine", True

    def __init__(self, refiner: Embedder, classifiers: ClassifierRegistry, get_threshold: Callable[[], float]) -> None:
        self._refiner, self._classifiers, self._get_threshold = refiner, classifiers, get_threshold

    @property
    def backend(self) -> Backend:
        return self._refiner.backend

    def select_inputs(self, result: Result) -> KeyFrame:
        return select_key_crops(result, self._refiner.input_size)

    def run_batch(self, inputs: Sequence[UInt8Array], *, is_idle: bool = False) -> list[Float32Array]:
        return list(self._refiner.embed_batch(inputs, is_idle=is_idle))

    def apply_outputs(self, frame: KeyFrame, outputs: Sequence[Float32Array]) -> Result:
        result = refine_result(frame, outputs, self._classifiers.get_fused_classifier, self._get_threshold())
        metadata_by_label = self._classifiers.metadata.by_label
        return attach_class_metadata(result, metadata_by_label) if metadata_by_label else result


def select_key_crops(result: Result, input_size: Size) -> KeyFrame:
    """It reads the stream's tracks, so it must run before the stream's next frame is tracked."""
    stream = result.task.stream
    if isinstance(result, FrameError):
        return KeyFrame(result, KeyCropSelection())
    if isinstance(result, EndResult):
        return KeyFrame(result, stream.cascade.selector.end_tracks(result.events))
    task, cropped, tracker = result.task, result.embedded.cropped, stream.identity_tracker
    objects_by_track, views = {tracked.track: tracked for tracked in result.objects}, []
    for observation, embedded in zip(cropped.observations, result.crops, strict=True):
        track_id = tracker.get_track_id(observation.tracklet_id)
        views.append(TrackView(observation, embedded, track_id, objects_by_track.get(track_id)))
    frame = FrameContext(
        stream_time=cropped.timing.stream_time,
        area=cropped.image.width * cropped.image.height,
        is_exhaustive=task.is_triggered or stream.is_still,
        is_abrupt=cropped.is_abrupt,
        has_sender_boxes=task.frame.boxes is not None,
        create_input=functools.partial(crop_detection, cropped.image, input_size),
    )
    selection = stream.cascade.selector.select_crops(
        frame, views, result.events, tracker.list_track_ids(), cropped.active_tracklet_ids
    )
    return KeyFrame(result, selection, views)


def refine_result(
    frame: KeyFrame, embeddings: Sequence[Float32Array], get_classifier: GetClassifier, unknown_threshold: float
) -> Result:
    """`embeddings` are those of `frame.inputs`. `unknown_threshold` applies unless the camera has a miss cost."""
    stream, result, selection = frame.result.task.stream, frame.result, frame.selection
    if isinstance(result, FrameError):
        return result
    scorer, verdicts = stream.cascade.scorer, stream.cascade.verdicts
    threshold = stream.get_unknown_threshold(unknown_threshold)

    def predict(key_crop: KeyCrop) -> Prediction | None:
        return decide_prediction(scorer.get_probabilities(key_crop, get_classifier), threshold)

    for key_crop, embedding in zip(selection.new_crops, embeddings, strict=True):
        scorer.add_embedding(key_crop, embedding)
    events = verdicts.refine_events(result.events, selection, predict)
    if isinstance(result, EndResult):
        if result.task.releases_window:
            scorer.release_window()
        return apply_camera_rules(replace(result, events=events))
    objects, changes = verdicts.refine_views(frame.views, selection, result.embedded.cropped.timing, predict)
    return apply_camera_rules(replace(result, objects=objects, events=events + changes, refined_embeddings=embeddings))
