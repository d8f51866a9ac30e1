"""A constant-velocity model of one box, with a Kalman filter on its velocity."""

import math

from fewsight.config.thresholds import TRACKING
from fewsight.core.geometry import Box, Point
from fewsight.tracking.kernels.pair_costs import POSITION_STD

_OUTLIER_STD_COUNT = 3


class MotionModel:
    """Its noise is relative to the box's size and for each frame, so it suits any resolution and frame rate.

    Attributes:
        box: At the last update, with a smoothed shape.
        truncated_edges: Those of `box`.
        size: The longer side of `box`.
        velocity: In pixels per second.
        travel: The predicted displacement since the last update.
        elapsed_s: Since the last update.
        net_displacement: Since the first box.
        was_predicted: Whether the last update agreed with the prediction.
    """

    __slots__ = (
        "_step_s",
        "_velocity_variance",
        "box",
        "elapsed_s",
        "net_displacement",
        "size",
        "travel",
        "truncated_edges",
        "velocity",
        "was_predicted",
    )

    def __init__(self, box: Box, truncated_edges: int, velocity: Point) -> None:
        self.box, self.truncated_edges, self.velocity = box, truncated_edges, velocity
        self.travel = self.net_displacement = (0.0, 0.0)
        self.elapsed_s, self._step_s, self.was_predicted = 0.0, 0.0, False
        self.size = max(box[2] - box[0], box[3] - box[1])
        self._velocity_variance: float | None = None  # It depends on the frame rate, so the first step sets it.

    @property
    def predicted_box(self) -> Box:
        (x0, y0, x1, y1), (dx, dy) = self.box, self.travel
        return x0 + dx, y0 + dy, x1 + dx, y1 + dy

    @property
    def travel_std(self) -> float:
        """It is limited, so that a lost tracklet does not claim its neighbors' detections."""
        limit = TRACKING.max_travel_std * self.size + TRACKING.initial_speed_std * math.hypot(*self.travel)
        return min(math.sqrt(self._velocity_variance or 0) * self.elapsed_s, limit)

    @property
    def has_significant_velocity(self) -> bool:
        variance, (vx, vy) = self._velocity_variance, self.velocity
        return variance is not None and vx * vx + vy * vy > _OUTLIER_STD_COUNT**2 * variance

    def advance(self, step_s: float) -> None:
        """Predict the next frame."""
        vx, vy = self.velocity
        self.travel = self.travel[0] + vx * step_s, self.travel[1] + vy * step_s
        self.elapsed_s, self._step_s = self.elapsed_s + step_s, step_s
        if self._velocity_variance is None:
            variance, step_std, speed_std = 0.0, TRACKING.initial_step_std, TRACKING.initial_speed_std
        else:
            variance, step_std, speed_std = self._velocity_variance, TRACKING.step_std, TRACKING.speed_std
        self._velocity_variance = variance + (step_std * self.size / step_s) ** 2 + speed_std**2 * (vx * vx + vy * vy)

    def update_position(self, residual: Point) -> None:
        """Move the box to its prediction plus `residual`, and correct the velocity."""
        (rx, ry), (vx, vy), elapsed_s = residual, self.velocity, self.elapsed_s
        variance, noise = self._velocity_variance or 0.0, (POSITION_STD * self.size / elapsed_s) ** 2
        self.was_predicted = (rx * rx + ry * ry) / elapsed_s**2 <= _OUTLIER_STD_COUNT**2 * (variance + noise)
        gain = variance / (variance + noise) if self.was_predicted else 1.0  # After a maneuver, the filter restarts.
        self.velocity = vx + gain * rx / elapsed_s, vy + gain * ry / elapsed_s
        self._velocity_variance = gain * noise
        (x0, y0, x1, y1), dx, dy = self.box, self.travel[0] + rx, self.travel[1] + ry
        self.box = x0 + dx, y0 + dy, x1 + dx, y1 + dy
        self.net_displacement = self.net_displacement[0] + dx, self.net_displacement[1] + dy
        self.travel, self.elapsed_s = (0.0, 0.0), 0.0

    def update_shape(self, box: Box, truncated_edges: int) -> None:
        """Call it after `update_position`. A truncated box is not smoothed, because it grows or shrinks."""
        if not (truncated_edges or self.truncated_edges):
            (x0, y0, x1, y1), gain = self.box, TRACKING.shape_gain
            box = (
                x0 + gain * (box[0] - x0),
                y0 + gain * (box[1] - y0),
                x1 + gain * (box[2] - x1),
                y1 + gain * (box[3] - y1),
            )
        self.box, self.truncated_edges, self.size = box, truncated_edges, max(box[2] - box[0], box[3] - box[1])

    def change_velocity(self, velocity: Point) -> None:
        """Apply `velocity` from the start of the current step."""
        (vx, vy), (dx, dy) = self.velocity, self.travel
        self.travel = dx + (velocity[0] - vx) * self._step_s, dy + (velocity[1] - vy) * self._step_s
        self.velocity = velocity

    def stop(self) -> None:
        """Assume that the object has been at rest in its last box until the current step."""
        self.velocity = self.travel = (0.0, 0.0)
        self.elapsed_s = self._step_s
