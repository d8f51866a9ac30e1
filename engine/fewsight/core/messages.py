"""The schema of outgoing messages, for msgpack, JSON and OpenAPI alike. Every key is a released name."""

from typing import Literal

from typing_extensions import NotRequired, TypedDict  # Pydantic needs these before Python 3.12.

from fewsight.core.events import ClassMetadata, Direction, EndReason, Event, EventKind, TrackedObject, Violation
from fewsight.core.geometry import Box
from fewsight.core.prediction import Prediction

CameraStatus = Literal["online", "silent", "frozen", "dark"]


class CandidateMessage(TypedDict):
    label: str
    probability: float


class _ObjectFields(TypedDict):
    box: Box
    label: str | None
    unknown: bool
    unknown_score: float
    nearest: str | None
    confidence: float
    candidates: list[CandidateMessage]
    ambiguous: bool
    track: int
    region: NotRequired[str]
    unexpected: NotRequired[bool]
    because: NotRequired[Violation | None]
    size: NotRequired[float]
    metadata: NotRequired[ClassMetadata]
    anomaly_score: NotRequired[float | None]
    anomalous: NotRequired[bool | None]
    anomaly_box: NotRequired[Box | None]


class CameraObjectMessage(_ObjectFields):
    """One object in one camera's frame. `label` is null for an unknown object."""

    found_as: NotRequired[CandidateMessage]


class ObjectMessage(CameraObjectMessage):
    """One object. `label` is null for an unknown object. At a station, `views` has each camera's object."""

    views: NotRequired[dict[str, CameraObjectMessage]]


class StreamEventMessage(_ObjectFields):
    """An event within one stream."""

    event: EventKind
    number: int
    time: float
    id: NotRequired[int]
    previous: NotRequired[str | None]
    line: NotRequired[str | None]
    direction: NotRequired[Direction | None]
    duration: NotRequired[float | None]
    reason: NotRequired[EndReason | None]
    picture: NotRequired[str | None]
    group: NotRequired[int | None]


class EventMessage(StreamEventMessage):
    """An event of a camera or a station. At a station, `views` has each camera's own event."""

    camera: str
    views: NotRequired[dict[str, StreamEventMessage]]


class ResultMessage(TypedDict):
    """The result of one frame, which has either `objects` or `error`."""

    camera: str
    seq: int | None
    time: NotRequired[float]
    latency_ms: NotRequired[float]
    objects: NotRequired[list[ObjectMessage]]
    warning: NotRequired[str]
    error: NotRequired[str]
    trigger: NotRequired[str | int | bytes]


class AnswerMessage(TypedDict):
    """The answer to a trigger. After a timeout it has `error`, and no `objects`."""

    camera: str
    trigger: str | int
    timed_out: bool
    error: NotRequired[str | None]
    status: NotRequired[CameraStatus | None]
    duplicate: NotRequired[bool | None]
    seq: NotRequired[int | None]
    time: NotRequired[float]
    latency_ms: NotRequired[float | None]
    objects: NotRequired[list[ObjectMessage] | None]
    warning: NotRequired[str]


class StatusMessage(TypedDict):
    """The status of a camera or a station. `duplicate` means that two senders use its name."""

    camera: str
    status: CameraStatus
    duplicate: bool
    expect: list[str] | None


def serialize_object(tracked_object: TrackedObject) -> ObjectMessage:
    message: ObjectMessage = {**_serialize_object_fields(tracked_object, tracked_object)}
    if found_as := tracked_object.found_as:
        message["found_as"] = {"label": found_as.label, "probability": found_as.probability}
    return message


def serialize_event(event: Event) -> StreamEventMessage:
    message: StreamEventMessage = {
        "event": event.event,
        "number": event.number,
        "time": event.time,
        **_serialize_object_fields(event, event.verdict),
    }
    if event.id is not None:
        message["id"] = event.id
    if event.event == "changed":
        message["previous"] = event.previous
    elif event.event == "crossed":
        message["line"], message["direction"] = event.line, event.direction
    elif event.event == "left":
        message["duration"], message["reason"] = event.duration, event.reason
        message["picture"], message["group"] = event.picture, event.group
    return message


def _serialize_object_fields(source: TrackedObject | Event, prediction: Prediction) -> _ObjectFields:
    fields: _ObjectFields = {
        "box": source.box,
        "label": prediction.label,
        "unknown": prediction.unknown,
        "unknown_score": prediction.unknown_score,
        "nearest": prediction.nearest,
        "confidence": prediction.confidence,
        "candidates": [{"label": label, "probability": probability} for label, probability in prediction.candidates],
        "ambiguous": prediction.ambiguous,
        "track": source.track,
    }
    if source.size is not None:
        fields["unexpected"], fields["because"], fields["size"] = source.unexpected, source.because, source.size
    if source.region:
        fields["region"] = source.region
    if source.metadata:
        fields["metadata"] = source.metadata
    if anomaly := source.anomaly:
        fields["anomaly_score"], fields["anomalous"] = anomaly.score, anomaly.is_anomalous
        fields["anomaly_box"] = anomaly.box
    return fields
