"""The values that pass from the embedding gate through the model to the identity tracker."""

from typing import Literal

import numpy as np
from msgspec import Struct

from fewsight.core.detections import CropMode, Detection
from fewsight.core.events import Event
from fewsight.core.geometry import Box
from fewsight.core.typing import Float32Array, UInt8Array
from fewsight.imaging import _ops

_MIN_NORM_PRODUCT = 1e-12

# What a box's motion says about its object's identity, from the most to the least:
#   trajectory: It is in transit, where no other object can take its position.
#   position: It is at rest, and a detector has followed it, so only other pixels and another embedding mean a swap.
#   proximity: It is near the previous box. The crops must not contradict each other.
#   appearance: Nothing, because the box is fixed. The crops must be alike.
Link = Literal["trajectory", "position", "proximity", "appearance"]
# Whether a track may get events. Two kinds get them only when they end: one that is `entering` at the frame's edge, if
# its stream ends; and one that is `adjacent` to another box, unless the two have merged.
Eligibility = Literal["eligible", "entering", "adjacent", "ineligible"]
OccludedBoxes = tuple[tuple[int, Box], ...]  # Tracklet ids with their estimated boxes.


class GateInput(Struct, frozen=True):
    """A detection with its pixels, as cropped from the current frame, and its tracklet's state."""

    detection: Detection
    pixels: UInt8Array
    thumbnail: UInt8Array
    crop_mode: CropMode
    stream_time: float
    link: Link
    is_moving: bool
    is_truncated: bool
    is_external: bool
    is_triggered: bool


class ObjectCrop(Struct, frozen=True, eq=False):
    """One input of the embedding model. Later frames reuse it until the gate selects another."""

    pixels: UInt8Array  # RGB, shape (height, width, 3).
    thumbnail: UInt8Array
    detection: Detection
    crop_mode: CropMode
    stream_time: float
    quality: float  # Its weight as evidence.
    is_truncated: bool  # By the frame's edge, or by a detector that has split the object or merged it with another.

    @property
    def box(self) -> Box:
        return self.detection.box


class Observation(Struct, frozen=True):
    """One detection in one frame, with the crop that represents it."""

    tracklet_id: int
    detection: Detection
    crop: ObjectCrop
    is_new_crop: bool
    is_moving: bool
    is_continuous: bool  # Whether the pixels show the object of the previous frame.
    link: Link = "appearance"
    eligibility: Eligibility = "eligible"
    smoothed_box: Box | None = None  # The motion model's, if the box is dynamic.
    occluded_boxes: OccludedBoxes = ()  # Other objects that the detector has merged into this box.


class EmbeddedCrop(Struct, frozen=True, eq=False):
    crop: ObjectCrop
    embedding: Float32Array  # Shape (embedding_dim,).
    norm: float

    @classmethod
    def create(cls, crop: ObjectCrop, embedding: Float32Array) -> "EmbeddedCrop":
        """Copies `embedding`, because a row would keep its whole batch alive."""
        copy = np.frombuffer(embedding.tobytes(), np.float32)  # Unlike `ndarray.copy`, this keeps the GIL.
        return cls(crop, copy, _ops.compute_dot_product(copy, copy) ** 0.5)

    def compute_cosine(self, other: "EmbeddedCrop") -> float:
        return _ops.compute_dot_product(self.embedding, other.embedding) / max(
            self.norm * other.norm, _MIN_NORM_PRODUCT
        )


class EventRecord(Struct, frozen=True):
    """An event with its track's best crop so far."""

    event: Event
    best: EmbeddedCrop
