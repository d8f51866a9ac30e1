"""The immutable values that stages take and return. A batch is a list of them, from any streams."""

import itertools
from collections.abc import Sequence

from msgspec import Struct

from fewsight.core.detections import CropMode, Detection
from fewsight.core.events import EndReason, TrackedObject
from fewsight.core.typing import Float32Array
from fewsight.detection.base import Detector
from fewsight.detection.change_gate import FrameSignature
from fewsight.imaging.frame import Frame
from fewsight.imaging.image import DecodedImage
from fewsight.pipeline.stream_state import StreamState
from fewsight.tracking.clock import FrameTiming
from fewsight.tracking.identity_tracker import ClassifiedQuery
from fewsight.tracking.observations import EmbeddedCrop, EventRecord, ObjectCrop, Observation


class FrameTask(Struct, frozen=True, eq=False):
    """A frame with its position in its stream. A triggered one has priority, and bypasses the change gate."""

    stream: StreamState
    index: int
    frame: Frame
    is_triggered: bool

    @classmethod
    def create(cls, stream: StreamState, frame: Frame, *, is_triggered: bool = False) -> "FrameTask":
        return cls(stream, next(stream.task_indices), frame, is_triggered)


class EndTask(Struct, frozen=True, eq=False):
    """Ends a stream's tracks, in order with its frames. It passes through the stages unchanged."""

    stream: StreamState
    index: int
    reason: EndReason
    releases_window: bool
    is_triggered: bool = False

    @classmethod
    def create(cls, stream: StreamState, reason: EndReason, *, releases_window: bool = False) -> "EndTask":
        return cls(stream, next(stream.task_indices), reason, releases_window)

    @property
    def task(self) -> "EndTask":
        return self


class FrameError(Struct, frozen=True):
    """A frame that a stage rejected. It passes through the later stages unchanged."""

    task: FrameTask
    error: str


class DecodedFrame(Struct, frozen=True):
    task: FrameTask
    image: DecodedImage
    detector: Detector
    signature: FrameSignature | None = None  # For a model detector, in a stream.
    is_unchanged: bool = False  # Whether the detections of the stream's previous frame apply.
    is_abrupt: bool = False  # Whether it differs so much from the previous frame that it may show another scene.


class DetectedFrame(Struct, frozen=True):
    task: FrameTask
    image: DecodedImage
    crop_mode: CropMode
    detections: list[Detection]
    is_abrupt: bool = False


class CroppedFrame(Struct, frozen=True):
    task: FrameTask
    image: DecodedImage
    crop_mode: CropMode
    timing: FrameTiming
    observations: list[Observation]
    new_crops: list[ObjectCrop]  # Those that passed the change gate, in the order of `observations`.
    active_tracklet_ids: frozenset[int]
    is_abrupt: bool = False


class EmbeddedFrame(Struct, frozen=True):
    task: FrameTask
    cropped: CroppedFrame
    embeddings: Sequence[Float32Array]  # One for each of `cropped.new_crops`.


class ClassifiedFrame(Struct, frozen=True):
    embedded: EmbeddedFrame
    queries: dict[int, ClassifiedQuery]  # By tracklet id.


class FrameResult(Struct, frozen=True):
    task: FrameTask
    embedded: EmbeddedFrame
    objects: list[TrackedObject]
    events: list[EventRecord]
    crops: Sequence[EmbeddedCrop]  # One for each of `embedded.cropped.observations`.
    inspected_crops: Sequence[EmbeddedCrop | None] = ()  # With inspection, one for each of `objects`.
    refined_embeddings: Sequence[Float32Array] = ()  # The refiner's, for the frame's new key crops.

    @property
    def warning(self) -> str | None:
        boxes, cropped = self.task.frame.boxes, self.embedded.cropped
        if boxes is None:
            return self.task.stream.hint
        if len(boxes) == len(cropped.observations):
            return None
        skipped_count, frame_size = (
            len(boxes) - len(cropped.observations),
            f"{cropped.image.width}x{cropped.image.height}",
        )
        return f"skipped {skipped_count} of {len(boxes)} boxes, which have no area inside the {frame_size} frame"

    def list_object_indices(self) -> list[int]:
        """Return the index of each object's observation. Those of the empty scene have no object."""
        detections = [observation.detection for observation in self.embedded.cropped.observations]
        indices = {(detection.box, detection.region): index for index, detection in enumerate(detections)}
        return [indices[tracked.box, tracked.region] for tracked in self.objects]

    def list_object_crops(self) -> list[tuple[TrackedObject, EmbeddedCrop]]:
        """Return each object with its crop, which is the inspected one if it has one."""
        pairs = itertools.zip_longest(self.list_object_indices(), self.inspected_crops)
        crops = [inspected or self.crops[index] for index, inspected in pairs]
        return list(zip(self.objects, crops, strict=True))


class EndResult(Struct, frozen=True):
    task: EndTask
    events: list[EventRecord]


Task = FrameTask | EndTask
PassThrough = FrameError | EndTask
Result = FrameResult | FrameError | EndResult
