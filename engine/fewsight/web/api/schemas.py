"""Request and response bodies. Field names are released keys. `core.messages` has the wire's messages."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field
from typing_extensions import NotRequired

from fewsight.core.geometry import Box, Line, Point
from fewsight.core.messages import CameraStatus, ObjectMessage
from fewsight.detection.registry import METHOD_NAMES
from fewsight.server.commands import Command, Labels, Name


class ErrorResponse(BaseModel):
    error: str


ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {"4XX": {"model": ErrorResponse}, "5XX": {"model": ErrorResponse}}


class RegionBody(Command):
    box: Box | None = None
    mask: list[Point] | None = None


class CameraUpdate(Command):
    """An omitted field is unchanged. `find` clears the regions, and `regions` clears the lines.

    `expect: null` accepts any label, and null for `miss_cost`, `inspect` or `anomaly_threshold` selects the global
    value.
    """

    find: Literal[METHOD_NAMES] | None = None  # type: ignore[valid-type]
    regions: dict[Name, RegionBody] = Field(default_factory=dict)
    expect: Labels | None = None
    size_limits: dict[Name, tuple[float, float]] = Field(default_factory=dict)
    lines: dict[Name, Line] = Field(default_factory=dict)
    miss_cost: float | None = Field(None, gt=0)
    inspect: bool | None = None
    anomaly_threshold: float | None = Field(None, gt=0, lt=1)


class MissCostUpdate(Command):
    miss_cost: float = Field(gt=0, description="The cost of a missed unknown object, relative to a false unknown.")


class LabelUpdate(Command):
    label: Name


class CameraInfo(BaseModel):
    camera: str
    status: CameraStatus
    duplicate: bool = Field(description="Two senders use this name.")
    station: str | None
    rate: float = Field(description="Processed frames per second.")
    lag_ms: float = Field(description="The mean latency of recent frames.")
    received: int
    dropped: int
    bad: int
    find: str
    regions: dict[str, RegionBody]
    expect: list[str] | None
    size_limits: dict[str, tuple[float, float]]
    lines: dict[str, Line] = Field(default_factory=dict)
    miss_cost: float | None = Field(None, description="The camera's own, or null if the global value applies.")
    inspect: bool = Field(False, description="Whether its objects are inspected, by its own setting or the global one.")
    anomaly_threshold: float | None = Field(None, description="The camera's own, or null.")


class SinkInfo(BaseModel, from_attributes=True):
    name: str
    is_up: bool
    queued: int
    sent: int
    lost: int


class EventStoreInfo(BaseModel):
    is_up: bool
    error: str | None = Field(description="Why it cannot be written.")
    size_bytes: int
    queued: int = Field(description="Events in memory that wait to be stored.")
    lost: int = Field(description="Events that were published, but will never be stored.")


class StatusResponse(BaseModel):
    cameras: list[CameraInfo]
    sinks: list[SinkInfo]
    event_store: EventStoreInfo
    sources: list[str] = Field(description="The endpoints that receive frames.")
    provider: str
    miss_cost: float
    classes: int
    gallery_version: int = Field(description="It changes when the gallery does.")
    unknown_groups: int


class PreviewObject(ObjectMessage):
    crop: Annotated[Box, Field(description="The part of the frame to enroll for this object.")]


class PreviewResponse(BaseModel):
    camera: str
    id: int
    width: int = Field(description="Of the frame as it was sent. Boxes are in its pixels.")
    height: int
    objects: list[PreviewObject]
    jpeg: str = Field(description="Base64.")


class IdentifiedObject(ObjectMessage):
    heat_map: NotRequired[
        Annotated[str, Field(description="If inspected: a JPEG data URL of its crop with the heat map.")]
    ]


class ImageIdentification(BaseModel):
    label: str | None = Field(description="Of the most confident known object, or null if there is none.")
    objects: list[IdentifiedObject]
    warning: str | None = None


class IdentifyResponse(ImageIdentification):
    """`label` and `objects` cover all uploaded images."""

    results: list[ImageIdentification] | None = Field(None, description="With several images, one for each, in order.")


class GalleryClass(BaseModel):
    label: str = Field(description="`_unknown` holds negative examples, and `_empty` the empty scene.")
    photos: list[str] = Field(description="Paths within the gallery.")


class RemovalInfo(BaseModel, from_attributes=True):
    id: str
    path: str = Field(description="Where it was, within the gallery.")
    time: float


class WarningInfo(BaseModel):
    kind: str
    labels: list[str]
    text: str
    photo: str | None = None


class UnknownGroupInfo(BaseModel):
    id: int
    sightings: int
    first_seen: float
    last_seen: float
    camera: str
    nearest: str | None
    crops: int = Field(description="How many crops it has.")
