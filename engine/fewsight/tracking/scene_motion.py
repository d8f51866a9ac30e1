"""The motion that a stream's objects share, such as that of their belt."""

import math
import statistics
from collections.abc import Iterable, Sequence

from fewsight.config.thresholds import TRACKING
from fewsight.core.geometry import Point
from fewsight.tracking.kernels.pair_costs import BOTTOM_EDGE, LEFT_EDGE, RIGHT_EDGE, TOP_EDGE
from fewsight.tracking.tracklet import DynamicTracklet


class SceneMotion:
    """Estimated from the objects that have traveled. It is kept while none is in view.

    Attributes:
        velocity: In pixels per second. It is the prior of a new tracklet.
        running_velocity: The last one that was not at rest, with which a stopped belt may resume.
        entry_edge: The bit of the frame's edge at which objects enter, or 0 while that is unknown.
        exit_edge: The opposite one.
    """

    def __init__(self) -> None:
        self.velocity: Point = (0.0, 0.0)
        self.running_velocity: Point = (0.0, 0.0)
        self.entry_edge = self.exit_edge = 0

    def update(self, detected: Iterable[DynamicTracklet], missed: Iterable[DynamicTracklet]) -> None:
        """A missed tracklet that has moved with the others continues to do so."""
        motions = [tracklet.motion for tracklet in detected if tracklet.has_traveled]
        if not motions:
            return
        previous, self.velocity = self.velocity, _compute_median([motion.velocity for motion in motions])
        if any(motion.was_predicted and motion.has_significant_velocity for motion in motions):
            self.running_velocity = self.velocity
        dx, dy = motions[0].net_displacement
        edges = (LEFT_EDGE, RIGHT_EDGE) if abs(dx) >= abs(dy) else (TOP_EDGE, BOTTOM_EDGE)
        self.entry_edge, self.exit_edge = edges if max(dx, dy, key=abs) > 0 else edges[::-1]
        tolerance = TRACKING.scene_velocity_tolerance * max(math.hypot(*previous), math.hypot(*self.velocity))
        for tracklet in missed:
            if tracklet.has_traveled and math.dist(tracklet.motion.velocity, previous) <= tolerance:
                tracklet.motion.change_velocity(self.velocity)


def _compute_median(points: Sequence[Point]) -> Point:
    xs, ys = zip(*points, strict=True)
    return statistics.median(xs), statistics.median(ys)
