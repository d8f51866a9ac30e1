"""Tracked objects and events. Their attributes are the public API, and have the names of the wire's keys."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from fewsight.core.detections import Detection, DetectorLabel
from fewsight.core.geometry import Box
from fewsight.core.prediction import Prediction

if TYPE_CHECKING:
    from fewsight.core.typing import UInt8Array

EventKind = Literal["appeared", "changed", "crossed", "left"]
EndReason = Literal["gone", "replaced", "silent", "stopped"]
Violation = Literal["unknown", "other label", "too small", "too large", "anomalous"]
# `forward` is along the normal (y1 - y0, x0 - x1): left to right across a line that is drawn from top to bottom.
Direction = Literal["forward", "backward"]
ClassMetadata = dict[str, Any]  # JSON data from a class's `metadata.toml`. Shared between objects: do not modify it.


@dataclass(frozen=True, slots=True)
class Anomaly:
    """The result of inspecting an object. Boxes are in the frame's pixels, around the object's reported box.

    Attributes:
        score: From 0 to 1. None for an object that is unknown, or not yet fully in view.
        is_anomalous: None without a score, or if the class has too few images to set a threshold.
        box: The area that differs most, if the object is anomalous.
        heat_map_box: The area that `heat_map` covers.
        heat_map: The score of each patch, from 0 to 255, shape (rows, columns).
    """

    score: float | None = None
    is_anomalous: bool | None = None
    box: Box | None = None
    heat_map_box: Box | None = None
    heat_map: "UInt8Array | None" = field(default=None, compare=False, repr=False)


NOT_INSPECTED = Anomaly()  # For an object of a camera with inspection that has no result.


class TrackedObject(Prediction, frozen=True):
    """The prediction for one object in one frame.

    Attributes:
        box: (x0, y0, x1, y1) in the frame's pixels.
        track: The id of the object within its stream.
        region: The name of its region, if the camera has regions.
        found_as: A trained detector's own label.
        because: The rule of the camera that the object violates, or None.
        size: The diagonal of the box in pixels, or None if the camera has no rules.
        metadata: That of the class `label`, or None if it has none.
        anomaly: None without inspection. `anomaly_score`, `anomalous` and `anomaly_box` read it.
    """

    box: Box
    track: int
    region: str | None = None
    found_as: DetectorLabel | None = None
    because: Violation | None = None
    size: float | None = None
    metadata: ClassMetadata | None = None
    anomaly: Anomaly | None = None

    @property
    def unexpected(self) -> bool:
        return self.because is not None

    @property
    def anomaly_score(self) -> float | None:
        return self.anomaly.score if self.anomaly else None

    @property
    def anomalous(self) -> bool | None:
        return self.anomaly.is_anomalous if self.anomaly else None

    @property
    def anomaly_box(self) -> Box | None:
        return self.anomaly.box if self.anomaly else None

    @classmethod
    def from_prediction(cls, prediction: Prediction, detection: Detection, track: int) -> "TrackedObject":
        return cls(
            label=prediction.label,
            unknown=prediction.unknown,
            unknown_score=prediction.unknown_score,
            nearest=prediction.nearest,
            confidence=prediction.confidence,
            candidates=prediction.candidates,
            ambiguous=prediction.ambiguous,
            box=detection.box,
            track=track,
            region=detection.region,
            found_as=detection.found_as,
        )


class Event(Struct, frozen=True):
    """An object appeared, changed its label, crossed a counting line, or left.

    Attributes:
        event: `appeared`, `changed`, `crossed` or `left`.
        number: Counts a stream's events from 1, so that a gap shows a missed message.
        track: The id of the object within its stream.
        time: When the object was first observed (`appeared`) or last observed, by the frames' timestamps.
        box: The object's last box.
        region: The name of its region, if the camera has regions.
        verdict: The prediction.
        previous: For `changed`, the earlier label. It is the same if only `anomalous` changed.
        duration: For `left`, the seconds in view.
        reason: For `left`, why the track ended.
        picture: For `left`, the path of the saved crop, if there is a state directory.
        group: For an unknown object that left, the id of its group, if there is a state directory.
        because: The rule of the camera that the object violates, or None.
        size: The diagonal of the best crop's box in pixels, or None if the camera has no rules.
        line: For `crossed`, the name of the line.
        direction: For `crossed`, `forward` or `backward`.
        metadata: That of the class `label`, or None if it has none.
        id: Unique within a state directory. None without one.
        anomaly: None without inspection. `anomaly_score`, `anomalous` and `anomaly_box` read it.
    """

    event: EventKind
    number: int
    track: int
    time: float
    box: Box
    region: str | None
    verdict: Prediction
    previous: str | None = None
    duration: float | None = None
    reason: EndReason | None = None
    picture: str | None = None
    group: int | None = None
    because: Violation | None = None
    size: float | None = None
    line: str | None = None
    direction: Direction | None = None
    metadata: ClassMetadata | None = None
    id: int | None = None
    anomaly: Anomaly | None = None

    @property
    def label(self) -> str | None:
        return self.verdict.label

    @property
    def unexpected(self) -> bool:
        return self.because is not None

    @property
    def anomaly_score(self) -> float | None:
        return self.anomaly.score if self.anomaly else None

    @property
    def anomalous(self) -> bool | None:
        return self.anomaly.is_anomalous if self.anomaly else None

    @property
    def anomaly_box(self) -> Box | None:
        return self.anomaly.box if self.anomaly else None


Subject = TypeVar("Subject", TrackedObject, Event)


def attach_metadata(subject: Subject, metadata_by_label: Mapping[str, ClassMetadata]) -> Subject:
    """Return `subject` with the metadata of its label."""
    metadata = metadata_by_label.get(subject.label) if subject.label else None
    return subject if metadata is subject.metadata else replace(subject, metadata=metadata)


def attach_anomaly(subject: Subject, anomaly: Anomaly) -> Subject:
    """Call it after the camera's rules. If there are any, an anomalous object that passed them now fails."""
    if anomaly.is_anomalous and subject.size is not None and subject.because is None:
        return replace(subject, anomaly=anomaly, because="anomalous")
    return replace(subject, anomaly=anomaly)


def fuse_anomalies(subject: Subject, views: Iterable[TrackedObject | Event]) -> Subject:
    """Give a station's object the worst anomaly of its views, because damage may face only one camera."""
    anomalies = [view.anomaly for view in views if view.anomaly]
    if not anomalies:
        return subject
    worst = max(anomalies, key=lambda anomaly: (bool(anomaly.is_anomalous), anomaly.score or 0))
    return attach_anomaly(subject, worst if subject.label else NOT_INSPECTED)
