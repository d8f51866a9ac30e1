"""The camera and station tables of the config file. Field names are its keys."""

import functools
import math
import unicodedata
from dataclasses import dataclass, field, replace

from fewsight.config.detector import NO_OVERRIDES, DetectorConfig
from fewsight.config.limits import MAX_BOXES, MAX_LINES, MAX_NAME_BYTES
from fewsight.core.geometry import Box, Line, Point

_MAX_COORDINATE = 2**16
_MIN_REGION_SIZE = 2
_normalize_label = functools.partial(unicodedata.normalize, "NFC")


def is_detector_file(find: str) -> bool:
    return find.lower().endswith(".onnx")


def _check_polygon(name: str, points: list[Point]) -> None:
    xs, ys = ({point[axis] for point in points} for axis in (0, 1))
    if len(points) < 3 or min(len(xs), len(ys)) < 2 or not all(0 <= value <= _MAX_COORDINATE for value in xs | ys):
        raise ValueError(
            f"{name} needs three or more vertices in the frame's pixels, such as [[0, 0], [90, 0], [0, 60]]"
        )
    if max(xs | ys) < _MIN_REGION_SIZE:
        raise ValueError(f"{name} is given in pixels, not in fractions of the frame")


def _check_line(name: str, line: Line) -> None:
    if not 0 < len(name.encode()) <= MAX_NAME_BYTES:
        raise ValueError(f"the name of a line must have 1 to {MAX_NAME_BYTES} bytes")
    coordinates = [value for point in line for value in point]
    if line[0] == line[1] or not all(0 <= value <= _MAX_COORDINATE for value in coordinates):
        raise ValueError(
            f"the line {name!r} needs two different points in the frame's pixels, such as [[320, 0], [320, 480]]"
        )
    if max(coordinates) < _MIN_REGION_SIZE:
        raise ValueError(f"the line {name!r} is given in pixels, not in fractions of the frame")


@dataclass(frozen=True)
class Region:
    """`box` is (x0, y0, x1, y1) in the frame's pixels. Only the pixels inside the polygon `mask` are embedded."""

    box: Box | None = None
    mask: list[Point] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "box", self.box and tuple(self.box))  # Saved settings have lists.
        if self.mask is not None:
            _check_polygon("mask", self.mask)
        elif self.box is None:
            raise ValueError("a region needs box = [x0, y0, x1, y1], a mask, or both")
        x0, y0, x1, y1 = self.bounds
        if not (0 <= x0 < x1 <= _MAX_COORDINATE and 0 <= y0 < y1 <= _MAX_COORDINATE):
            raise ValueError("box is two corners, [x0, y0, x1, y1], with 0 <= x0 < x1 and 0 <= y0 < y1")
        if min(x1 - x0, y1 - y0) < _MIN_REGION_SIZE:
            raise ValueError("a region is given in pixels, not in fractions of the frame")

    @property
    def bounds(self) -> Box:
        if self.box:
            return self.box
        xs, ys = zip(*self.mask or [], strict=True)
        return min(xs), min(ys), max(xs), max(ys)


@dataclass(frozen=True)
class CameraSettings:
    """The settings of one camera.

    Attributes:
        find: Its detector, if that is not the default.
        regions: Static boxes to classify instead of running a detector.
        detector: Settings of an ONNX detector.
        ignore: Polygons in which detections are ignored.
        expect: The labels that pass, or None for all.
        size_limits: For each label, the range of the box's diagonal in pixels.
        lines: Named counting lines. An object whose center crosses one produces a `crossed` event.
        miss_cost, inspect, anomaly_threshold: Each overrides the global value.
        source: A device, URL or file that the daemon opens itself, with `size`, `fps` and `exposure`.
    """

    find: str | None = None
    regions: dict[str, Region] = field(default_factory=dict)
    ignore: list[list[Point]] = field(default_factory=list)
    expect: list[str] | None = None
    size_limits: dict[str, tuple[float, float]] = field(default_factory=dict)
    lines: dict[str, Line] = field(default_factory=dict)
    miss_cost: float | None = None
    inspect: bool | None = None
    anomaly_threshold: float | None = None
    detector: DetectorConfig = NO_OVERRIDES
    source: str | int | None = field(default=None, repr=False)  # It may hold a password.
    size: tuple[int, int] | None = None
    fps: float | None = None
    exposure: float | None = None

    def __post_init__(self) -> None:
        # Saved settings have lists.
        object.__setattr__(self, "lines", {name: (tuple(a), tuple(b)) for name, (a, b) in self.lines.items()})
        self._check_detection_settings()
        self._check_lines()
        if self.miss_cost is not None and not 0 < self.miss_cost < math.inf:
            raise ValueError("miss_cost must be above 0 (1 weighs both errors equally)")
        if self.anomaly_threshold is not None and not 0 < self.anomaly_threshold < 1:
            raise ValueError("anomaly_threshold must be between 0 and 1, and higher flags less")
        if any(not 0 <= min_size < max_size for min_size, max_size in self.size_limits.values()):
            raise ValueError("each of size_limits is [minimum, maximum] in pixels, such as [80, 110]")
        if self.source is None and (self.size, self.fps, self.exposure) != (None, None, None):
            raise ValueError("size, fps and exposure are for a camera with a source")
        if any(value is not None and value <= 0 for value in (*(self.size or ()), self.fps, self.exposure)):
            raise ValueError("size, fps and exposure must be above 0")
        # Gallery labels are NFC, but an editor may store accents decomposed.
        object.__setattr__(self, "expect", self.expect and [_normalize_label(label) for label in self.expect])
        object.__setattr__(self, "size_limits", {_normalize_label(k): v for k, v in self.size_limits.items()})

    @property
    def has_rules(self) -> bool:
        return self.expect is not None or bool(self.size_limits)

    def replace_detection(self, find: str | None, regions: dict[str, Region]) -> "CameraSettings":
        """Return a copy with another detector or other regions, without the settings that then no longer apply."""
        find = None if regions else find
        return replace(
            self,
            find=find,
            regions=regions,
            ignore=[] if regions or find == "frame" else self.ignore,
            lines={} if regions else self.lines,
            detector=self.detector if find == self.find and not regions else NO_OVERRIDES,
        )

    def _check_detection_settings(self) -> None:
        if self.regions and self.find:
            raise ValueError("a camera has either regions or find; remove one")
        if len(self.regions) > MAX_BOXES:
            raise ValueError(f"{len(self.regions)} regions are over the limit of {MAX_BOXES}")
        if "" in self.regions:
            raise ValueError("a region needs a name")
        if self.regions and self.detector != NO_OVERRIDES:
            raise ValueError("a camera has either regions or a detector table; remove one")
        if self.ignore and (self.regions or self.find == "frame"):
            raise ValueError('ignore needs a detector, such as find = "objects"; a region has its own mask')
        for polygon in self.ignore:
            _check_polygon("each of ignore", polygon)

    def _check_lines(self) -> None:
        if self.lines and self.regions:
            raise ValueError("lines count moving objects, and regions do not move; remove one")
        if len(self.lines) > MAX_LINES:
            raise ValueError(f"{len(self.lines)} lines are over the limit of {MAX_LINES}")
        for name, line in self.lines.items():
            _check_line(name, line)


@dataclass(frozen=True)
class StationSettings:
    """Cameras that observe the same spot."""

    cameras: list[str]

    def __post_init__(self) -> None:
        if len(self.cameras) < 2 or len(set(self.cameras)) < len(self.cameras):
            raise ValueError('a station needs two or more different cameras, such as cameras = ["top", "side"]')
