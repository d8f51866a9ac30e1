"""Detect where one object's center crosses counting lines."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fewsight.config.thresholds import TRACKING
from fewsight.core.events import Direction
from fewsight.core.geometry import Box, Line, Point, Size
from fewsight.tracking.boxes import compute_center, compute_extent
from fewsight.tracking.clock import FrameTiming


class Crossing(NamedTuple):
    line: str
    direction: Direction
    timestamp: float  # Of the first frame beyond the line.


class _Position(NamedTuple):
    center: Point
    box: Box
    timing: FrameTiming


@dataclass(slots=True)
class _LineState:
    is_ahead: bool  # The confirmed side: whether it is the one that the normal points to.
    crossing_timestamp: float | None = None  # Of the last change of side; None if it passed beside the segment.


class LineCounter:
    """A crossing counts once the center is a part of the box beyond the line, so that jitter on the line adds none.

    The path of an object that enters or leaves the frame is extended to its edge, because a fast one can cross a line
    before its first frame or after its last.

    Attributes:
        crossings: Those that are not yet reported.
    """

    __slots__ = ("_anchor", "_frame_size", "_heading", "_last", "_lines", "_states", "_step", "crossings")

    def __init__(self) -> None:
        self.crossings: list[Crossing] = []
        self._lines: Mapping[str, Line] = {}
        self._frame_size = (0, 0)
        self._states: dict[tuple[str, Line], _LineState] = {}
        self._anchor: _Position | None = None  # Where `_heading` was last measured.
        self._last: _Position | None = None
        self._heading: Point | None = None  # A unit vector.
        self._step = 0.0  # The distance between the last two centers.

    def add_box(self, box: Box, timing: FrameTiming, lines: Mapping[str, Line], frame_size: Size) -> None:
        self._lines, self._frame_size = lines, frame_size
        position = _Position(compute_center(box), box, timing)
        if self._anchor is None or self._last is None:
            self._anchor = self._last = position
            return
        anchor, previous, self._step = self._anchor, self._last, math.dist(self._last.center, position.center)
        dx, dy = position.center[0] - anchor.center[0], position.center[1] - anchor.center[1]
        distance = math.hypot(dx, dy)
        if distance > 0 and distance >= TRACKING.line_margin * compute_extent(box, (dx, dy)):
            is_first_move, self._heading, self._anchor = self._heading is None, (dx / distance, dy / distance), position
            if is_first_move:
                # An object in a stream's first frame may have been there all along.
                entry = self._extend_path(anchor, -dx / distance, -dy / distance) if anchor.timing.stream_time else None
                self._advance(entry or anchor, anchor, TRACKING.line_margin)
                previous = anchor
        self._last = position
        if self._heading:
            self._advance(previous, position, TRACKING.line_margin)

    def finish(self, *, is_gone: bool) -> None:
        """End the path. An object that was still moving needs no margin."""
        last, anchor = self._last, self._anchor
        if self._heading and last and anchor:
            if is_gone and (beyond := self._extend_path(last, *self._heading)):
                self._advance(last, beyond, 0)
            elif last.timing.stream_time - anchor.timing.stream_time < TRACKING.confirmation_s:
                self._advance(last, last, 0)

    def _extend_path(self, position: _Position, dx: float, dy: float) -> _Position | None:
        """Return a position outside the frame in the direction (dx, dy), if the object was about to be out of view."""
        distance = compute_extent(position.box, (dx, dy)) / 2 + TRACKING.line_extension_frames * self._step
        x, y = position.center[0] + distance * dx, position.center[1] + distance * dy
        is_inside = 0 <= x <= self._frame_size[0] and 0 <= y <= self._frame_size[1]
        return None if is_inside else position._replace(center=(x, y))

    def _advance(self, start: _Position, end: _Position, margin: float) -> None:
        """`margin` is a fraction of the box's extent across the line."""
        for name, line in self._lines.items():
            (x0, y0), (x1, y1) = line
            start_across, start_along = _project_point(start.center, line)
            across, along = _project_point(end.center, line)
            if (state := self._states.get((name, line))) is None:
                state = self._states[name, line] = _LineState(start_across > 0)
            is_ahead = across > 0
            if is_ahead != (start_across > 0):
                along = start_along + (along - start_along) * start_across / (start_across - across)
                state.crossing_timestamp = end.timing.timestamp if 0 <= along <= 1 else None
            if is_ahead != state.is_ahead and abs(across) >= margin * compute_extent(end.box, (y1 - y0, x0 - x1)):
                state.is_ahead = is_ahead
                if state.crossing_timestamp is not None:
                    self.crossings.append(
                        Crossing(name, "forward" if is_ahead else "backward", state.crossing_timestamp)
                    )


def _project_point(point: Point, line: Line) -> tuple[float, float]:
    """Return the signed distance from `line` along its normal in pixels, and the position along it from 0 to 1."""
    ((x0, y0), (x1, y1)), (x, y) = line, point
    length = math.hypot(x1 - x0, y1 - y0)
    return ((x - x0) * (y1 - y0) - (y - y0) * (x1 - x0)) / length, (
        (x - x0) * (x1 - x0) + (y - y0) * (y1 - y0)
    ) / length**2
