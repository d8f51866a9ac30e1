"""Geometry of tracked boxes."""

import math
from collections.abc import Sequence

import numpy as np

from fewsight.config.thresholds import TRACKING
from fewsight.core.geometry import Box, Point, Size
from fewsight.tracking.kernels.pair_costs import BOTTOM_EDGE, LEFT_EDGE, RIGHT_EDGE, TOP_EDGE, compute_axis_residual

_MIN_AREA = 1e-6


def find_truncated_edges(box: Box, frame_size: Size, margin_fraction: float = TRACKING.edge_margin) -> int:
    """Return a bit for each edge of `box` that is at the frame's edge, where the object may extend beyond it."""
    width, height = frame_size
    margin = max(1, margin_fraction * min(width, height))
    return (
        LEFT_EDGE * (box[0] < margin)
        | TOP_EDGE * (box[1] < margin)
        | RIGHT_EDGE * (box[2] > width - margin)
        | BOTTOM_EDGE * (box[3] > height - margin)
    )


def compute_residual(predicted: Sequence[float], detected: Sequence[float], truncated_edges: int) -> Point:
    """Return the displacement between two boxes, without the `truncated_edges` of either."""
    return (
        compute_axis_residual(predicted[0], predicted[2], detected[0], detected[2], truncated_edges),
        compute_axis_residual(predicted[1], predicted[3], detected[1], detected[3], truncated_edges >> 1),
    )


def compute_center(box: Box) -> Point:
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def compute_area(box: Box) -> float:
    return max((box[2] - box[0]) * (box[3] - box[1]), _MIN_AREA)


def compute_extent(box: Box, direction: Point) -> float:
    """Return the diameter along `direction` of the ellipse that `box` bounds."""
    angle = math.atan2(direction[1], direction[0])
    return math.hypot((box[2] - box[0]) * math.cos(angle), (box[3] - box[1]) * math.sin(angle))


def expand_box(box: Box, fraction: float) -> Box:
    """Add `fraction` of the longer side on each side."""
    margin = fraction * max(box[2] - box[0], box[3] - box[1])
    return box[0] - margin, box[1] - margin, box[2] + margin, box[3] + margin


def compute_union(boxes: Sequence[Box]) -> Box:
    x0, y0, x1, y1 = zip(*boxes, strict=True)
    return min(x0), min(y0), max(x1), max(y1)


def compute_coverage(box: Box, cover: Box) -> float:
    """Return the fraction of the area of `box` that is inside `cover`."""
    width, height = min(box[2], cover[2]) - max(box[0], cover[0]), min(box[3], cover[3]) - max(box[1], cover[1])
    return width * height / compute_area(box) if width > 0 and height > 0 else 0.0


def find_intersecting_pairs(rows: Sequence[Box], columns: Sequence[Box]) -> list[list[int]]:
    """Return the indices [row, column] of the boxes that intersect."""
    first, second = np.array(rows, np.float64)[:, None], np.array(columns, np.float64)
    is_before_end, is_after_start = first[..., :2] < second[:, 2:], first[..., 2:] > second[:, :2]
    overlaps = is_before_end & is_after_start
    return np.argwhere(overlaps[..., 0] & overlaps[..., 1]).tolist()
