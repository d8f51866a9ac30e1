"""A chain of associated boxes, and what its motion says about the object in it."""

import math

from fewsight.config.thresholds import TRACKING
from fewsight.core.detections import CropMode, Detection
from fewsight.core.geometry import Box, Point, Size, compute_relative_shift
from fewsight.core.typing import UInt8Array
from fewsight.tracking.boxes import compute_area, compute_extent, compute_residual, expand_box, find_truncated_edges
from fewsight.tracking.embedding_gate import EmbeddingGate
from fewsight.tracking.kernels.pair_costs import POSITION_STD
from fewsight.tracking.motion_model import MotionModel
from fewsight.tracking.observations import Eligibility, GateInput, Link, Observation, OccludedBoxes


class Tracklet:
    """Several objects may occupy it in turn. This base class is that of a static box.

    Attributes:
        detection: The latest one.
        is_external: Whether the sender gave that box.
        is_moving: Whether the box has moved recently.
        is_truncated: Whether the box is at the frame's edge, or has only a part of the object, or several objects.
        occluded_boxes: The other tracklets that the box contains.
    """

    __slots__ = (
        "detection",
        "eligibility",
        "gate",
        "id",
        "is_external",
        "is_moving",
        "is_truncated",
        "link",
        "occluded_boxes",
        "smoothed_box",
    )

    def __init__(self, tracklet_id: int, detection: Detection) -> None:
        self.id, self.detection, self.gate = tracklet_id, detection, EmbeddingGate()
        self.is_external = self.is_moving = self.is_truncated = False
        self.link: Link = "appearance"
        self.eligibility: Eligibility = "eligible"
        self.occluded_boxes: OccludedBoxes = ()
        self.smoothed_box: Box | None = None

    def observe(
        self,
        pixels: UInt8Array,
        thumbnail: UInt8Array,
        crop_mode: CropMode,
        stream_time: float,
        *,
        is_triggered: bool,
        use_gate: bool,
    ) -> Observation:
        """Return the observation of `detection`, whose crop is `pixels`."""
        detection, link, is_moving = self.detection, self.link, self.is_moving
        current = GateInput(
            detection,
            pixels,
            thumbnail,
            crop_mode,
            stream_time,
            link,
            is_moving,
            self.is_truncated,
            self.is_external,
            is_triggered,
        )
        crop, is_new_crop, is_continuous = self.gate.select_crop(current, is_enabled=use_gate)
        return Observation(
            self.id,
            detection,
            crop,
            is_new_crop,
            is_moving,
            is_continuous,
            link,
            self.eligibility,
            self.smoothed_box,
            self.occluded_boxes,
        )


class DynamicTracklet(Tracklet):
    """The tracklet of a box that may move. Times are stream times.

    Attributes:
        hit_count: The number of its detections.
        miss_count: The number of frames since it was last detected, or found inside another box.
        has_traveled: Whether the object has moved by half of its size, which jitter does not explain.
        has_jumped: Whether it is unverified, and has moved by more than its size.
        parent: The tracklet of which it may be a fragment or a duplicate.
        has_emerged: Whether it began beside that parent, in the middle of its passage.
        is_nested: Whether it has emerged, or one of the two is inside the other.
        is_verified: Whether the motion model has predicted any of its boxes.
        is_fixed: Whether all of its boxes are equal.
        fragment_score: Its confident detections minus its misses, while it has a parent.
    """

    __slots__ = (
        "_anchor_box",
        "_complete_count",
        "_has_entered",
        "_largest_box",
        "_last_motion_time",
        "_start_time",
        "fragment_score",
        "has_emerged",
        "has_jumped",
        "has_traveled",
        "hit_count",
        "is_fixed",
        "is_nested",
        "is_verified",
        "last_time",
        "miss_count",
        "motion",
        "parent",
    )

    def __init__(
        self, tracklet_id: int, detection: Detection, frame_size: Size, stream_time: float, velocity: Point
    ) -> None:
        super().__init__(tracklet_id, detection)
        self.motion = MotionModel(detection.box, find_truncated_edges(detection.box, frame_size), velocity)
        self._start_time = self.last_time = stream_time
        self._anchor_box = detection.box  # The box at `_last_motion_time`.
        # A new foreground blob counts as moving, because it has just entered.
        self._last_motion_time = stream_time if detection.is_segmented else -math.inf
        self.hit_count, self.miss_count, self.fragment_score = 1, 0, 0
        self.is_moving, self.is_truncated = detection.is_segmented, bool(self.motion.truncated_edges)
        self._complete_count, self._largest_box = 0, detection.box
        self._has_entered = self.has_traveled = self.has_jumped = self.is_nested = self.is_verified = False
        self.is_fixed, self.has_emerged, self.smoothed_box = True, False, detection.box
        self.parent: DynamicTracklet | None = None

    def update_motion(self, box: Box, truncated_edges: int) -> None:
        """Apply a measurement of the whole object."""
        motion = self.motion
        motion.update_position(compute_residual(motion.predicted_box, box, motion.truncated_edges | truncated_edges))
        motion.update_shape(box, truncated_edges)

    def add_detection(self, detection: Detection, stream_time: float, *, is_partial: bool, is_triggered: bool) -> None:
        """Record the current frame's detection, after the motion model has been updated."""
        motion, gap_s = self.motion, stream_time - self.last_time
        self.is_fixed = self.is_fixed and detection.box == self.detection.box
        self.detection, self.last_time, self.miss_count = detection, stream_time, 0
        self.hit_count, self.smoothed_box = self.hit_count + 1, motion.box
        self.is_truncated = is_partial or bool(motion.truncated_edges)
        self.is_verified |= motion.was_predicted
        if not self.is_fixed and compute_relative_shift(self._anchor_box, detection.box) > TRACKING.min_motion_shift:
            self._anchor_box, self._last_motion_time = detection.box, stream_time
        self.is_moving = stream_time - self._last_motion_time < TRACKING.stationary_after_s
        if not self.has_traveled and not self.is_fixed:
            distance = math.hypot(*motion.net_displacement) / motion.size
            self.has_jumped = distance > 1 and not self.is_verified
            self.has_traveled = motion.was_predicted and distance > TRACKING.min_travel
        self.link = self._select_link(gap_s, is_triggered)

    def check_entry(self, frame_size: Size) -> bool:
        """Return whether the object has come into view, unlike a hand that only reaches over the frame's edge.

        Call it once for each detection.
        """
        if not self._has_entered:
            # A gap to the edge that is within a detector's jitter proves nothing.
            self._complete_count += not find_truncated_edges(expand_box(self.detection.box, POSITION_STD), frame_size)
            self._largest_box = max(self._largest_box, self.detection.box, key=compute_area)
            motion, (width, height), depth = self.motion, frame_size, TRACKING.border_fraction
            (x0, y0, x1, y1), displacement = motion.box, motion.net_displacement
            is_central = (
                x1 > depth * width and x0 < (1 - depth) * width and y1 > depth * height and y0 < (1 - depth) * height
            )
            # A box that enters has moved by no more than its visible length. One that passes along the edge has, and
            # covers a good part of the frame's length.
            min_distance = max(
                (1 + TRACKING.min_travel) * compute_extent(self._largest_box, displacement),
                depth * compute_extent((0, 0, width, height), displacement),
            )
            has_passed = self.has_traveled and (self._complete_count > 0 or math.hypot(*displacement) > min_distance)
            self._has_entered = is_central or has_passed or self._complete_count >= TRACKING.fast_object_observations
        return self._has_entered or 2 * self._complete_count >= self.hit_count

    def get_age_s(self) -> float:
        return self.last_time - self._start_time

    def _select_link(self, gap_s: float, is_triggered: bool) -> Link:
        follows_gap = gap_s > TRACKING.max_continuous_gap_s
        if not (follows_gap and is_triggered):  # Triggers usually announce one part after another.
            if self.is_moving and self.has_traveled and (self.motion.was_predicted or not follows_gap):
                return "trajectory"
            is_detected_in_sequence = not self.is_external and gap_s < TRACKING.stationary_after_s
            if self.has_traveled or (is_detected_in_sequence and not self.has_jumped):
                return "position"
        return "proximity" if self.is_moving or not (self.is_fixed or follows_gap) else "appearance"
