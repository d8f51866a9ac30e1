"""Recognize the objects that a detector has split into several boxes, or merged into one.

A new box inside or beside a tracklet may be a fragment of it, and has that tracklet as its `parent`. It gets no events
until it has been separate for longer than a detector's fault lasts.
"""

import math
from collections.abc import Collection, Mapping, Sequence

from fewsight.config.thresholds import TRACKING
from fewsight.core.detections import Detection
from fewsight.core.geometry import Box, Size
from fewsight.tracking.boxes import (
    compute_area,
    compute_coverage,
    compute_residual,
    compute_union,
    expand_box,
    find_intersecting_pairs,
    find_truncated_edges,
)
from fewsight.tracking.tracklet import DynamicTracklet

Matches = Mapping[DynamicTracklet, Detection]


def assign_parents(new: Sequence[DynamicTracklet], matches: Matches, frame_size: Size) -> None:
    """Give each of `new` its parent, if it has one. `matches` has the candidates."""
    if not new or not matches:
        return
    candidates = list(matches)
    extents = [compute_union([d.box, tracklet.motion.predicted_box]) for tracklet, d in matches.items()]
    for row, column in find_intersecting_pairs(
        [expand_box(t.detection.box, TRACKING.max_fragment_gap) for t in new], extents
    ):
        tracklet, parent = new[row], candidates[column]
        if parent.id >= tracklet.id or tracklet.is_nested:
            continue
        box = tracklet.detection.box
        is_matched = parent.motion.elapsed_s > 0  # A new tracklet has no earlier box to explain a fragment.
        may_be_part = is_matched and _is_comparable(box, parent.motion.box)
        is_nested = may_be_part and _is_nested(box, parent, matches[parent].box, TRACKING.min_coverage)
        if is_nested or _is_adjacent(box, parent, matches[parent].box):
            # A neighbor of an object in transit would have come in with it, so a later box is likely a part of it.
            tracklet.has_emerged = (
                may_be_part and parent.has_traveled and not _may_have_entered(box, parent, frame_size)
            )
            tracklet.parent, tracklet.is_nested = parent, is_nested or tracklet.has_emerged


def restore_parents(assigned: dict[int, DynamicTracklet], detections: Sequence[Detection]) -> None:
    """If the only detection of an object has been assigned to one of its fragments, give it to the object."""
    for column, tracklet in assigned.items():
        parent = tracklet.parent
        if parent is None or parent.miss_count or parent in assigned.values():
            continue
        if _compute_overlap(detections[column].box, parent.motion.predicted_box) >= TRACKING.min_coverage:
            assigned[column] = parent


def update_fragments(matches: Matches, frame_interval: float, frame_size: Size) -> dict[DynamicTracklet, list[Box]]:
    """Release the fragments that have proved to be objects. Return the remaining ones inside each parent's box."""
    fragment_boxes: dict[DynamicTracklet, list[Box]] = {}
    for tracklet, detection in matches.items():
        parent, box = tracklet.parent, detection.box
        if parent is None:
            continue
        tracklet.fragment_score += not detection.is_low_score
        max_score = max(TRACKING.split_timeout_s / frame_interval, TRACKING.fast_object_observations)
        if tracklet.is_nested:
            max_score = min(
                max_score, max(parent.hit_count - tracklet.hit_count, 0) + TRACKING.confirmation_observations
            )
        if parent not in matches:  # An object's rear part is still in view when its front has left.
            is_fragment = tracklet.is_nested
        elif _is_nested(box, parent, matches[parent].box, TRACKING.min_fragment_coverage):
            is_fragment = True
            if compute_area(box) < compute_area(parent.motion.box):
                fragment_boxes.setdefault(parent, []).append(box)
        else:
            is_far = math.hypot(*tracklet.motion.net_displacement) > TRACKING.border_fraction * max(frame_size)
            is_fragment = _is_adjacent(box, parent, matches[parent].box) and (tracklet.has_emerged or not is_far)
            tracklet.is_nested = tracklet.has_emerged
        if not is_fragment or tracklet.fragment_score > max_score:
            tracklet.parent, tracklet.is_nested = None, False
    return fragment_boxes


def find_merges(
    missed: Collection[DynamicTracklet], matches: Matches, frame_size: Size
) -> dict[DynamicTracklet, list[DynamicTracklet]]:
    """Map matched tracklets to the `missed` ones that their detections have grown to contain."""
    members = [tracklet for tracklet in missed if tracklet.hit_count >= TRACKING.fast_object_observations]
    if not members or not matches:
        return {}
    hosts, (width, height) = list(matches), frame_size
    predicted_boxes = [tracklet.motion.predicted_box for tracklet in members]
    boxes = [(max(x0, 0), max(y0, 0), min(x1, width), min(y1, height)) for x0, y0, x1, y1 in predicted_boxes]
    host_by_member = {}
    for row, column in find_intersecting_pairs(boxes, [detection.box for detection in matches.values()]):
        member, host = members[row], hosts[column]
        is_contained = compute_coverage(boxes[row], matches[host].box) >= TRACKING.min_coverage
        was_contained = compute_coverage(boxes[row], host.motion.predicted_box) >= TRACKING.min_coverage
        if is_contained and (member.parent is host or not was_contained):
            host_by_member[member] = host
            member.is_nested |= member.parent is host
    merges: dict[DynamicTracklet, list[DynamicTracklet]] = {}
    for member, host in host_by_member.items():
        merges.setdefault(host, []).append(member)
    return merges


def move_together(tracklets: Sequence[DynamicTracklet], box: Box, frame_size: Size) -> None:
    """Update the positions of the objects that `box` contains. Each keeps its shape."""
    truncated_edges = find_truncated_edges(box, frame_size)
    for tracklet in tracklets:
        truncated_edges |= tracklet.motion.truncated_edges
    predicted_box = compute_union([tracklet.motion.predicted_box for tracklet in tracklets])
    residual = compute_residual(predicted_box, box, truncated_edges)
    for tracklet in tracklets:
        tracklet.motion.update_position(residual)


def _may_have_entered(box: Box, neighbor: DynamicTracklet, frame_size: Size) -> bool:
    """Return whether `box`, if it moves like `neighbor`, was at the frame's edge a few frames earlier."""
    dx, dy = (TRACKING.fast_object_observations * value for value in neighbor.motion.travel)
    return bool(find_truncated_edges((box[0] - dx, box[1] - dy, box[2] - dx, box[3] - dy), frame_size))


def _is_comparable(first: Box, second: Box) -> bool:
    """A much smaller box is no fragment, but an item on a tray."""
    smaller, larger = sorted((compute_area(first), compute_area(second)))
    return smaller >= TRACKING.min_fragment_area * larger


def _is_nested(box: Box, parent: DynamicTracklet, parent_box: Box, min_coverage: float) -> bool:
    """Return whether `box` is inside the parent or around it. `parent_box` is the parent's current detection."""
    predicted_box = parent.motion.predicted_box
    if _compute_overlap(box, predicted_box) >= min_coverage:
        return True
    # After a maneuver the prediction is wrong, but the two boxes together still have the object's size.
    x0, y0, x1, y1 = compute_union([box, parent_box])
    limit = 1 + TRACKING.max_fragment_gap
    return x1 - x0 <= limit * (predicted_box[2] - predicted_box[0]) and y1 - y0 <= limit * (
        predicted_box[3] - predicted_box[1]
    )


def _compute_overlap(first: Box, second: Box) -> float:
    """Return the intersection over the smaller area."""
    return max(compute_coverage(first, second), compute_coverage(second, first))


def _is_adjacent(box: Box, parent: DynamicTracklet, parent_box: Box) -> bool:
    """The prediction counts too, because `parent_box` may have shrunk away from the object's other part."""
    expanded_box = expand_box(box, TRACKING.max_fragment_gap)
    return any(compute_coverage(expanded_box, other) > 0 for other in (parent_box, parent.motion.predicted_box))
