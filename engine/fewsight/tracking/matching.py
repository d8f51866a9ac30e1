"""Assign detections to tracklets at the least total cost."""

import math
from collections.abc import Collection, Sequence

import lap
import numpy as np

from fewsight.core.geometry import Point
from fewsight.tracking.boxes import compute_residual
from fewsight.tracking.kernels.pair_costs import (
    MANEUVER_COST,
    MAX_COST,
    MIN_REACH,
    PENALTY,
    TRAVEL,
    TRUNCATED_EDGES,
    Float64Array,
    compute_pair_costs,
)

Rows = Sequence[Sequence[float]]

_SHIFT_ANCHOR_COUNT = 3  # Tracklets that propose common shifts.
_SHIFTS_PER_ANCHOR = 9  # The nearest detection and its neighbors in a grid.
_MIN_SHIFT_SUPPORT = 0.6  # The fraction of the failed predictions that a shift must explain.
_MAX_ROW_LENGTH = 16  # Bounds the search that a single failed prediction causes.
_MAX_SHIFT_COST = MAX_COST + 1  # So that on a belt with a regular pitch, one more match does not justify a shift.
_RESTING_SHIFT_WEIGHT = 0.6  # Objects at rest start together more often than moving ones jump.
_RESTING_TRAVEL = 0.1  # In box sizes.


def match_detections(tracklet_rows: Rows, detection_rows: Rows) -> dict[int, int]:
    """Map indices of detections to indices of tracklets. `kernels.pair_costs` defines the rows."""
    if not tracklet_rows or not detection_rows:
        return {}
    tracklets, detections = np.array(tracklet_rows, np.float64), np.array(detection_rows, np.float64)
    costs = compute_pair_costs(tracklets, detections, 0.0, 0.0)
    matches, gain = _solve_assignment(costs)
    expected_rows = [row for row, fields in enumerate(tracklet_rows) if not fields[PENALTY]]
    explained = {row: column for column, row in matches.items() if costs[row, column] < MANEUVER_COST}
    failed_rows = [row for row in expected_rows if row not in explained]
    if not failed_rows or min(len(expected_rows), len(detection_rows)) < 2:
        return matches

    # The belt may have started or stopped, or the camera may have moved.
    if len(failed_rows) >= max(2, len(expected_rows) / 2):
        tested_rows, min_support, max_shift_cost = failed_rows, max(2, _MIN_SHIFT_SUPPORT * len(failed_rows)), math.inf
    elif len(expected_rows) <= _MAX_ROW_LENGTH and _has_unexplained_box(detection_rows, explained.values()):
        # If a row of objects moves by about its pitch, only the prediction of its last one fails.
        tested_rows, min_support, max_shift_cost = expected_rows, len(expected_rows), MAX_COST
    else:
        return matches
    for anchor in failed_rows[:: math.ceil(len(failed_rows) / _SHIFT_ANCHOR_COUNT)]:
        for shift, shift_cost in _propose_shifts(tracklet_rows[anchor], detection_rows, max_shift_cost):
            shifted_costs = compute_pair_costs(tracklets, detections, *shift)
            if np.count_nonzero(shifted_costs[tested_rows].min(axis=1) < MANEUVER_COST) >= min_support:
                shifted_matches, shifted_gain = _solve_assignment(shifted_costs)
                if shifted_gain - shift_cost > gain:
                    matches, gain = shifted_matches, shifted_gain - shift_cost
    return matches


def compile_kernels() -> None:
    """Compile or load the kernels now, so that no frame waits for them."""
    compute_pair_costs(np.empty((0, MIN_REACH + 1)), np.empty((0, PENALTY + 1)), 0.0, 0.0)


def _solve_assignment(costs: Float64Array) -> tuple[dict[int, int], float]:
    """Return the row of each matched column, and the total cost that the matches save."""
    pairs = [(row, column) for row, column in enumerate(costs.argmin(axis=1).tolist()) if costs[row, column] < MAX_COST]
    matches = {column: row for row, column in pairs}
    if len(matches) < len(pairs):  # Otherwise each row has its cheapest column, which is optimal.
        _, columns, _ = lap.lapjv(costs - MAX_COST, extend_cost=True)
        pairs = [(row, column) for row, column in enumerate(columns.tolist()) if column >= 0]
        matches = {column: row for row, column in pairs if costs[row, column] < MAX_COST}
    return matches, sum(MAX_COST - costs[row, column] for column, row in matches.items())


def _has_unexplained_box(detection_rows: Rows, explained_columns: Collection[int]) -> bool:
    """A truncated box needs no explanation, because its object may be entering."""
    return any(
        not (fields[TRUNCATED_EDGES] or fields[PENALTY] or column in explained_columns)
        for column, fields in enumerate(detection_rows)
    )


def _propose_shifts(tracklet: Sequence[float], detection_rows: Rows, max_cost: float) -> list[tuple[Point, float]]:
    """Return the errors of the tracklet's prediction if it is one of the nearest detections, with their costs."""
    (x0, y0, x1, y1), (dx, dy) = tracklet[:4], tracklet[TRAVEL : TRAVEL + 2]
    predicted, size = (x0 + dx, y0 + dy, x1 + dx, y1 + dy), max(x1 - x0, y1 - y0)
    reach = max(size, tracklet[MIN_REACH])
    weight = _RESTING_SHIFT_WEIGHT if max(abs(dx), abs(dy)) < _RESTING_TRAVEL * size else 1.0
    proposals = []
    for detection in detection_rows:
        x, y = compute_residual(predicted, detection, int(tracklet[TRUNCATED_EDGES]) | int(detection[TRUNCATED_EDGES]))
        proposals.append(
            (MANEUVER_COST + (MAX_COST - MANEUVER_COST) * (x * x + y * y) / reach**2, (float(x), float(y)))
        )
    nearest = sorted(proposals)[:_SHIFTS_PER_ANCHOR]
    return [(shift, weight * min(cost, _MAX_SHIFT_COST)) for cost, shift in nearest if cost <= max_cost]
