"""Boxes, sizes and polygons, in pixels."""

from collections.abc import Sequence

from fewsight.core.errors import BadFrame

Box = tuple[float, float, float, float]  # x0, y0, x1, y1
Size = tuple[int, int]  # width, height
Point = tuple[float, float]  # x, y
Polygon = Sequence[Point]
Line = tuple[Point, Point]  # A directed segment: start, end.

_MAX_NORMALIZED_COORDINATE = 1.5  # Detectors overshoot the edge.


def expand_to_square(box: Box, margin: float = 0.1) -> Box:
    """Return the square around `box`, with `margin` times its longer side added on each side."""
    x0, y0, x1, y1 = box
    half_side = max(x1 - x0, y1 - y0) * (0.5 + margin)
    center_x, center_y = (x0 + x1) / 2, (y0 + y1) / 2
    return center_x - half_side, center_y - half_side, center_x + half_side, center_y + half_side


def compute_relative_shift(before: Box, after: Box) -> float:
    """Return the largest displacement of an edge, as a fraction of the size of `after`."""
    x0, y0, x1, y1 = after
    shift_x, shift_y = max(abs(before[0] - x0), abs(before[2] - x1)), max(abs(before[1] - y0), abs(before[3] - y1))
    return max(shift_x / (x1 - x0), shift_y / (y1 - y0))


def map_box(box: Box, source: Box, target: Box) -> Box:
    """Apply to `box` the scaling and translation that turn `source` into `target`."""
    scale_x, scale_y = ((target[i + 2] - target[i]) / (source[i + 2] - source[i]) for i in (0, 1))
    x0, x1 = (target[0] + (x - source[0]) * scale_x for x in box[::2])
    y0, y1 = (target[1] + (y - source[1]) * scale_y for y in box[1::2])
    return x0, y0, x1, y1


def check_box_units(boxes: Sequence[Box]) -> None:
    """Reject boxes in normalized coordinates, which would each be classified as one pixel."""
    for box in boxes:
        if box[0] < box[2] and box[1] < box[3] and max(map(abs, box)) <= _MAX_NORMALIZED_COORDINATE:
            raise BadFrame(
                f"the box {list(box)} is in fractions of the image, but boxes must be in pixels; "
                "multiply x by the image's width and y by its height"
            )
