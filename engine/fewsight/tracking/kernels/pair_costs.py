"""The cost of assigning a detection to a tracklet: a negative log-likelihood, in nats.

A detection row is (x0, y0, x1, y1, truncated edges, penalty). A tracklet row has the same fields for its last box, then
those that the indices below name.
"""

import math

import numpy as np
from numpy.typing import NDArray

from fewsight.classification.kernels.jit import Kernel, subroutine

Float64Array = NDArray[np.float64]

LEFT_EDGE, TOP_EDGE, RIGHT_EDGE, BOTTOM_EDGE = 1, 2, 4, 8  # Bits of "truncated edges".
TRUNCATED_EDGES, PENALTY = 4, 5
TRAVEL = 6  # The predicted displacement (x, y) since the last box.
TRAVEL_STD = 8
MANEUVER = 9  # A displacement (x, y). An object that has stopped or started is anywhere between 0 and it.
MIN_REACH = 11  # In pixels. A positive value widens the search beyond one box size.

MAX_COST = 9.0  # That of leaving a tracklet unmatched.
MANEUVER_COST = 4.0  # The least cost of a detection that the constant-velocity model does not explain.
POSITION_STD = 0.06  # A detector's jitter between two frames.

_COMMON_SHIFT_COST = 0.5
_SIZE_TOLERANCE = 0.1
_SIZE_WEIGHT = 2.5  # For the logarithm of each side's ratio.
_TRUNCATED_SIZE_WEIGHT = 0.8  # The visible part of a round object is smaller on both axes.
_MIN_ASPECT_RATIO = 0.5  # A thin object's jitter and speed do not shrink with its width.
_REACH_PER_TRAVEL = 0.25
_MIN_SIZE = 1e-3


@subroutine
def compute_axis_residual(low: float, high: float, new_low: float, new_high: float, truncated_edges: int) -> float:
    """Return the displacement from one interval to another. A change of length is no displacement.

    `truncated_edges` has LEFT_EDGE set if either low end is at the frame's edge, and RIGHT_EDGE for the high ends.
    """
    low_residual, high_residual = new_low - low, new_high - high
    is_low_truncated, is_high_truncated = truncated_edges & LEFT_EDGE != 0, truncated_edges & RIGHT_EDGE != 0
    if is_low_truncated != is_high_truncated:
        return high_residual if is_low_truncated else low_residual
    mean = (low_residual + high_residual) / 2
    slack = abs(high_residual - low_residual) / 2 - _SIZE_TOLERANCE * min(high - low, new_high - new_low)
    return mean if slack <= 0 or is_low_truncated else math.copysign(max(abs(mean) - slack, 0.0), mean)


@subroutine
def _compute_displacement(tracklet: Float64Array, detection: Float64Array) -> tuple[float, float]:
    """Return the displacement from the tracklet's last box that is nearest to its prediction."""
    edges = int(tracklet[TRUNCATED_EDGES]) | int(detection[TRUNCATED_EDGES])
    dx, dy = tracklet[TRAVEL], tracklet[TRAVEL + 1]
    return (
        dx + compute_axis_residual(tracklet[0] + dx, tracklet[2] + dx, detection[0], detection[2], edges),
        dy + compute_axis_residual(tracklet[1] + dy, tracklet[3] + dy, detection[1], detection[3], edges >> 1),
    )


@subroutine
def _compute_gaussian_cost(x: float, y: float, x_variance: float, y_variance: float) -> float:
    """Arguments are relative to the box's size. The variances add to a detector's jitter."""
    jitter = POSITION_STD * POSITION_STD
    cost = (x * x / (jitter + x_variance) + y * y / (jitter + y_variance)) / 2
    if cost < MAX_COST:
        cost += math.log((1 + x_variance / jitter) * (1 + y_variance / jitter)) / 2
    return cost


@subroutine
def _compute_maneuver_cost(tracklet: Float64Array, dx: float, dy: float, x_scale: float, y_scale: float) -> float:
    """Return a cost that reaches MAX_COST at about one box size from the prediction, or from the maneuver's path."""
    travel_x, travel_y = tracklet[TRAVEL], tracklet[TRAVEL + 1]
    path_x, path_y = tracklet[MANEUVER], tracklet[MANEUVER + 1]
    margin = _REACH_PER_TRAVEL * math.sqrt(travel_x * travel_x + travel_y * travel_y)
    x_reach, y_reach = max(x_scale + margin, tracklet[MIN_REACH]), max(y_scale + margin, tracklet[MIN_REACH])
    distance = ((dx - travel_x) / x_reach) ** 2 + ((dy - travel_y) / y_reach) ** 2
    if path_x != 0 or path_y != 0:
        fraction = min(max((dx * path_x + dy * path_y) / (path_x * path_x + path_y * path_y), 0.0), 1.0)
        to_path = ((dx - fraction * path_x) / x_scale) ** 2 + ((dy - fraction * path_y) / y_scale) ** 2
        distance = min(distance, to_path + _REACH_PER_TRAVEL)
    return MANEUVER_COST + (MAX_COST - MANEUVER_COST) * distance


@subroutine
def _compute_size_cost(tracklet: Float64Array, detection: Float64Array) -> float:
    edges = int(tracklet[TRUNCATED_EDGES]) | int(detection[TRUNCATED_EDGES])
    cost = 0.0
    for axis in range(2):
        if not (edges >> axis) & (LEFT_EDGE | RIGHT_EDGE):
            size, new_size = tracklet[axis + 2] - tracklet[axis], detection[axis + 2] - detection[axis]
            cost += abs(math.log(max(new_size, _MIN_SIZE) / max(size, _MIN_SIZE)))
    return cost * (_TRUNCATED_SIZE_WEIGHT if edges else _SIZE_WEIGHT)


@Kernel
def compute_pair_costs(
    tracklets: Float64Array, detections: Float64Array, shift_x: float, shift_y: float
) -> Float64Array:
    """Return the costs, at most MAX_COST, with shape (tracklet count, detection count).

    A nonzero shift is the hypothesis that objects share that error of their predictions, as when their belt stops.
    """
    costs = np.empty((len(tracklets), len(detections)))
    for row in range(len(tracklets)):
        tracklet = tracklets[row]
        for column in range(len(detections)):
            detection = detections[column]
            width = max(tracklet[2] - tracklet[0], detection[2] - detection[0], _MIN_SIZE)
            height = max(tracklet[3] - tracklet[1], detection[3] - detection[1], _MIN_SIZE)
            x_scale, y_scale = max(width, _MIN_ASPECT_RATIO * height), max(height, _MIN_ASPECT_RATIO * width)
            dx, dy = _compute_displacement(tracklet, detection)
            x, y = (dx - tracklet[TRAVEL]) / x_scale, (dy - tracklet[TRAVEL + 1]) / y_scale
            std = tracklet[TRAVEL_STD]
            cost = min(
                _compute_gaussian_cost(x, y, (std / x_scale) ** 2, (std / y_scale) ** 2),
                _compute_maneuver_cost(tracklet, dx, dy, x_scale, y_scale),
            )
            if shift_x != 0 or shift_y != 0:
                shifted_cost = _compute_gaussian_cost(x - shift_x / x_scale, y - shift_y / y_scale, 0.0, 0.0)
                cost = min(cost, _COMMON_SHIFT_COST + shifted_cost)
            if cost < MAX_COST:
                cost += tracklet[PENALTY] + detection[PENALTY] + _compute_size_cost(tracklet, detection)
            costs[row, column] = cost if cost < MAX_COST else MAX_COST
    return costs
