"""A report, as `--json` and the API return it. Times are Unix seconds, and a null `label` means unknown."""

from typing import Any

from typing_extensions import NotRequired, TypedDict  # Pydantic needs these before Python 3.12.


class Totals(TypedDict):
    """Objects that left. An unknown or anomalous one also counts as unexpected at a camera with expected labels."""

    count: int
    unknown: int
    unexpected: int
    anomalous: int


class LabelCount(TypedDict):
    """`label` is that after any correction. `corrected` counts the objects that were predicted as another."""

    label: str | None
    count: int
    unexpected: int
    anomalous: int
    corrected: int


class ClassCount(LabelCount):
    metadata: NotRequired[dict[str, Any]]


class CameraLabelCount(LabelCount):
    camera: str


class CameraCounts(Totals):
    camera: str
    counts: list[LabelCount]


class LineCount(TypedDict):
    camera: str
    line: str
    direction: str
    label: str | None
    count: int


class IntervalCounts(Totals):
    """`end` is exclusive. `local_start` is for display."""

    start: int
    end: int
    local_start: str
    counts: list[CameraLabelCount]
    crossings: list[LineCount]


class CorrectedLabel(TypedDict):
    predicted: str | None
    label: str | None
    count: int


class Errors(TypedDict):
    """`error_rate` counts unreviewed objects as correct. A rate is null if its denominator is 0."""

    objects: int
    reviewed: int
    corrected: int
    error_rate: float | None
    reviewed_error_rate: float | None
    corrections: list[CorrectedLabel]


class Reject(TypedDict):
    """An unknown, unexpected or anomalous object. `id` is that of its entry in `/api/events`."""

    id: int
    time: float
    camera: str
    label: str | None
    nearest: str | None
    because: str | None
    anomalous: bool
    picture: str | None


class Report(Totals):
    """`rejects` has the newest of `reject_count`. `until` is exclusive."""

    since: float | None
    until: float | None
    generated_at: float
    filters: dict[str, list[str] | bool]
    counts: list[ClassCount]
    cameras: list[CameraCounts]
    interval_s: int
    intervals: list[IntervalCounts]
    crossings: list[LineCount]
    errors: Errors
    reject_count: int
    rejects: list[Reject]
    warnings: list[str]
