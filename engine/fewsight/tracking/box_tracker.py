"""Link the boxes of consecutive frames into tracklets."""

import itertools
import math
import operator
import statistics
from collections import deque
from collections.abc import Mapping, Sequence

from fewsight.config.thresholds import TRACKING
from fewsight.core.detections import Detection
from fewsight.core.geometry import Box
from fewsight.imaging.image import DecodedImage
from fewsight.tracking.box_groups import (
    Matches,
    assign_parents,
    find_merges,
    move_together,
    restore_parents,
    update_fragments,
)
from fewsight.tracking.boxes import (
    compute_area,
    compute_coverage,
    compute_union,
    expand_box,
    find_truncated_edges,
)
from fewsight.tracking.clock import FrameTiming
from fewsight.tracking.kernels.pair_costs import POSITION_STD
from fewsight.tracking.matching import match_detections
from fewsight.tracking.observations import Eligibility
from fewsight.tracking.scene_motion import SceneMotion
from fewsight.tracking.tracklet import DynamicTracklet, Tracklet

_MIN_STEP_S = 1e-6
_INTERVAL_HISTORY_LENGTH = 5
_get_region = operator.attrgetter("region")


class BoxTracker:
    """The tracklets of one stream. `active_ids` are those that continue after the last frame."""

    def __init__(self) -> None:
        self._ids = itertools.count()
        self.reset()

    def reset(self) -> None:
        self._static: dict[str | None, Tracklet] = {}  # By region name; None is the full frame.
        self._dynamic: list[DynamicTracklet] = []
        self._scene = SceneMotion()
        self._time, self._interval_s, self._frame_size = 0.0, 0.0, (0, 0)
        self._gaps: deque[float] = deque(maxlen=_INTERVAL_HISTORY_LENGTH)
        self._is_triggered = False
        self.active_ids: frozenset[int] = frozenset()

    def associate(
        self,
        detections: Sequence[Detection],
        image: DecodedImage,
        timing: FrameTiming,
        *,
        is_external: bool = False,
        is_triggered: bool = False,
    ) -> list[Tracklet]:
        """Return a tracklet for each detection, in their order, except for low-score ones that continue none.

        Args:
            detections: All static or all dynamic.
            image: Their frame.
            timing: Its times.
            is_external: Whether the sender gave the boxes. Each is then an object, and `[]` means that there is none.
            is_triggered: Whether the frame answers a trigger.
        """
        is_static = bool(detections) and detections[0].is_static
        if is_static and not self._dynamic and list(map(_get_region, detections)) == list(self._static):
            static = list(self._static.values())  # The usual case for static boxes.
            for index, tracklet in enumerate(static):
                tracklet.detection = detections[index]
            return static
        self._frame_size, self._is_triggered = (image.width, image.height), is_triggered
        self._predict(image, timing)
        tracklets: list[Tracklet] = [*self._update_dynamic(() if is_static else detections, is_external)]
        if is_static:
            tracklets = [self._static.get(d.region) or Tracklet(next(self._ids), d) for d in detections]
            for tracklet, detection in zip(tracklets, detections, strict=True):
                tracklet.detection = detection
        self._static = {tracklet.detection.region: tracklet for tracklet in tracklets} if is_static else {}
        self._drop_lost(image)
        self.active_ids = frozenset([tracklet.id for tracklet in (*self._static.values(), *self._dynamic)])
        return tracklets

    def _predict(self, image: DecodedImage, timing: FrameTiming) -> None:
        gap_s, self._time = timing.stream_time - self._time, timing.stream_time
        self._interval_s = timing.frame_interval
        if self._dynamic:
            self._gaps.append(gap_s)
            # Frames that arrive in a burst have arrival times that understate their interval.
            step_s = max(gap_s, TRACKING.min_step_fraction * statistics.median(self._gaps), _MIN_STEP_S)
            for tracklet in self._dynamic:
                tracklet.motion.advance(step_s)
            self._drop_lost(image)

    def _update_dynamic(self, detections: Sequence[Detection], is_external: bool) -> list[DynamicTracklet]:
        frame_size, previous = self._frame_size, self._dynamic
        detection_rows = [
            (*d.box, find_truncated_edges(d.box, frame_size), TRACKING.low_score_cost * d.is_low_score)
            for d in detections
        ]
        rows = match_detections([self._describe_tracklet(tracklet) for tracklet in previous], detection_rows)
        assigned = {column: previous[row] for column, row in rows.items()}
        restore_parents(assigned, detections)
        matches = {tracklet: detections[column] for column, tracklet in assigned.items()}
        missed, new = [tracklet for tracklet in previous if tracklet not in matches], []
        for column, detection in enumerate(detections):
            if column not in assigned and not detection.is_low_score:
                new.append(DynamicTracklet(next(self._ids), detection, frame_size, self._time, self._scene.velocity))
                assigned[column] = new[-1]
        all_matches = matches | {tracklet: tracklet.detection for tracklet in new}
        assign_parents(new, matches if is_external else all_matches, frame_size)
        fragment_boxes = update_fragments(all_matches, self._interval_s, frame_size)
        self._update_matches(matches, missed, fragment_boxes, is_external)
        self._dynamic = previous + new
        self._scene.update([tracklet for tracklet in previous if tracklet in matches], missed)
        visible = [assigned[column] for column in sorted(assigned)]
        for tracklet in visible:
            tracklet.is_external = is_external
            if is_external and tracklet.motion.truncated_edges:  # The sender's box may be exact, and near the edge.
                tracklet.is_truncated = bool(
                    find_truncated_edges(tracklet.detection.box, frame_size, margin_fraction=0)
                )
            tracklet.eligibility = self._get_eligibility(tracklet)
        return visible

    def _describe_tracklet(self, tracklet: DynamicTracklet) -> tuple[float, ...]:
        """Return the row that `kernels.pair_costs` defines."""
        motion, penalty, min_reach = tracklet.motion, 0.0, 0.0
        maneuver = motion.travel
        if tracklet.miss_count or tracklet.is_nested:
            penalty = (
                TRACKING.missed_cost if tracklet.is_verified or tracklet.is_nested else TRACKING.unverified_missed_cost
            )
        elif tracklet.hit_count == 1 and not self._is_triggered:  # Its speed is unknown.
            min_reach = TRACKING.max_first_step * max(self._frame_size)
        elif tracklet.is_external and not tracklet.has_traveled and self._interval_s <= TRACKING.max_continuous_gap_s:
            min_reach = TRACKING.max_starting_step * motion.size  # A sender seldom misses a box, so it has started.
        if tracklet.has_jumped:  # The next box must confirm that it is a fast object.
            maneuver = (0.0, 0.0)
        elif not motion.has_significant_velocity and self._scene.running_velocity != (0, 0):
            vx, vy = self._scene.running_velocity
            maneuver = vx * motion.elapsed_s, vy * motion.elapsed_s
        if not self._is_expected_in_view(tracklet):
            penalty += TRACKING.outside_cost
        return (*motion.box, motion.truncated_edges, penalty, *motion.travel, motion.travel_std, *maneuver, min_reach)

    def _is_expected_in_view(self, tracklet: DynamicTracklet) -> bool:
        (x0, y0, x1, y1), (width, height) = tracklet.motion.predicted_box, self._frame_size
        return x1 > 0 and y1 > 0 and x0 < width and y0 < height

    def _update_matches(
        self,
        matches: Matches,
        missed: Sequence[DynamicTracklet],
        fragment_boxes: Mapping[DynamicTracklet, Sequence[Box]],
        is_external: bool,
    ) -> None:
        """Update each tracklet's motion. A split object is measured by all of its boxes."""
        for tracklet in missed:
            tracklet.miss_count += 1
            tracklet.fragment_score -= 1
        merges = find_merges(missed, matches, self._frame_size)
        for tracklet, detection in matches.items():
            box, motion, members = detection.box, tracklet.motion, merges.get(tracklet, ())
            # A box that contains only its own fragments is the whole object.
            if objects := members and [member for member in members if member.parent is None]:
                move_together([tracklet, *objects], box, self._frame_size)
                for member in objects:
                    member.miss_count, member.last_time = 0, self._time
                is_partial = True
            else:
                is_partial = False
                if tracklet in fragment_boxes:
                    box = compute_union([box, *fragment_boxes[tracklet]])
                    is_partial = compute_coverage(box, detection.box) < TRACKING.min_coverage
                if tracklet.has_traveled and not (is_external or motion.truncated_edges):
                    area_ratio = compute_area(box) / compute_area(motion.box)
                    is_partial |= not TRACKING.min_coverage < area_ratio < 1 / TRACKING.min_coverage
                tracklet.update_motion(box, find_truncated_edges(box, self._frame_size))
            tracklet.occluded_boxes = tuple([(member.id, member.motion.predicted_box) for member in members])
            tracklet.add_detection(detection, self._time, is_partial=is_partial, is_triggered=self._is_triggered)

    def _get_eligibility(self, tracklet: DynamicTracklet) -> Eligibility:
        has_entered = tracklet.is_external or tracklet.check_entry(self._frame_size)
        if tracklet.is_nested:
            return "ineligible"
        if self._is_triggered:
            return "eligible"
        if has_entered:
            # Unrelated false boxes can form a chain. Only a camera that takes snapshots must trust a single box.
            if not (tracklet.is_verified or tracklet.is_external or self._interval_s >= TRACKING.stationary_after_s):
                return "ineligible"
            return "adjacent" if tracklet.parent else "eligible"
        truncated_edges = find_truncated_edges(expand_box(tracklet.detection.box, POSITION_STD), self._frame_size)
        if truncated_edges & self._scene.exit_edge:  # The rest of an object that was counted.
            return "ineligible"
        is_waiting = truncated_edges & self._scene.entry_edge or tracklet.get_age_s() < TRACKING.good_crop_timeout_s
        return "entering" if is_waiting else "eligible"

    def _drop_lost(self, image: DecodedImage) -> None:
        """A tracklet is lost only after a frame has missed it, so those of a slow camera survive the timeout."""
        self._dynamic = [t for t in self._dynamic if not t.miss_count or self._keep_missed(t, image)]

    def _keep_missed(self, tracklet: DynamicTracklet, image: DecodedImage) -> bool:
        if tracklet.is_nested and tracklet.fragment_score <= 0:
            return False
        if self._time - tracklet.last_time <= self._get_timeout_s(tracklet):
            return True
        # A detector that misses a stationary object misses it in every frame, so the pixels decide.
        may_be_ghost = tracklet.detection.is_segmented and not tracklet.has_traveled
        if tracklet.is_external or may_be_ghost or tracklet.hit_count < TRACKING.fast_object_observations:
            return False
        if not tracklet.gate.is_unchanged_in(image, tracklet.detection):
            return False
        tracklet.motion.stop()
        tracklet.last_time = self._time
        return True

    def _get_timeout_s(self, tracklet: DynamicTracklet) -> float:
        timeout_s = TRACKING.lost_timeout_s
        if self._is_triggered or not self._is_expected_in_view(tracklet) or math.isinf(self._interval_s):
            return timeout_s
        if tracklet.has_traveled and not tracklet.is_external:
            timeout_s = TRACKING.traveling_timeout_s
        is_in_motion = tracklet.has_traveled or tracklet.has_jumped or tracklet.motion.has_significant_velocity
        if is_in_motion or (not tracklet.is_external and self._interval_s <= TRACKING.lost_timeout_s):
            timeout_s = max(timeout_s, TRACKING.missed_frame_timeout * self._interval_s)
        return timeout_s
