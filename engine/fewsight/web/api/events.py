"""The history of objects, their corrections, and the counts of counting lines."""

import dataclasses
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Query, Request, Response
from pydantic import BaseModel, Field

from fewsight.core.errors import NotFoundError
from fewsight.core.events import Direction
from fewsight.core.messages import EventMessage
from fewsight.server.commands import Command, Name
from fewsight.storage.event_history import EventFilter, StoredObject
from fewsight.storage.event_schema import CROP_IMAGE_KIND, HEAT_MAP_IMAGE_KIND, MAX_EVENT_ID
from fewsight.utils.local_time import parse_time_range
from fewsight.web.api import stream
from fewsight.web.api.dependencies import JPEG_ROUTE, ApiContext, Context, create_jpeg_response

router = APIRouter(tags=["events"])
router.include_router(stream.router)

_DEFAULT_PAGE_SIZE, _MAX_PAGE_SIZE = 50, 1000
_MAX_FILTER_VALUES = 256
_TIME_FORMATS = "a local time such as `2027-01-07 06:00`, a duration before now such as `8h`, or Unix seconds"


class NearestImageInfo(BaseModel):
    label: str
    photo: str = Field(description="Its path within the gallery.")
    likeness: float = Field(description="Normalized similarity: 0 between the gallery's classes, 1 for the same image.")


class CorrectionInfo(BaseModel):
    label: str | None = Field(description="The true label: null for unknown, `_empty` for no object.")
    at: float
    enrolled: bool = Field(description="Whether the crop was added to the gallery.")


class RecentEvent(BaseModel):
    id: int = Field(description="The same for all events of one object: the id of its first event.")
    at: float = Field(description="Unix time, by the daemon's clock.")
    event: EventMessage
    nearest_photos: list[NearestImageInfo] = Field(description="As they were at the time of the event.")
    correction: CorrectionInfo | None


class CorrectionUpdate(Command):
    label: Name | None = Field(description="A new or existing class, null for unknown, or `_empty` for no object.")
    enroll: bool | None = Field(None, description="Add the crop to that class. Default: unless it only confirms.")


class CrossingInfo(BaseModel, from_attributes=True):
    camera: str
    line: str
    direction: Direction
    label: str | None
    count: int


async def _parse_filter(
    since: Annotated[str | None, Query(description=f"Inclusive: {_TIME_FORMATS}.")] = None,
    until: Annotated[str | None, Query(description=f"Exclusive: {_TIME_FORMATS}.")] = None,
    camera: Annotated[list[str] | None, Query(max_length=_MAX_FILTER_VALUES, description="Or a station.")] = None,
    label: Annotated[list[str] | None, Query(max_length=_MAX_FILTER_VALUES)] = None,
    unknown: bool | None = None,
    unexpected: bool | None = None,
    anomalous: bool | None = None,
    rejected: Annotated[bool | None, Query(description="Unknown, unexpected or anomalous.")] = None,
) -> EventFilter:
    flags = {"unknown": unknown, "unexpected": unexpected, "anomalous": anomalous, "rejected": rejected}
    return EventFilter(*parse_time_range(since, until), camera or (), label or (), **flags)


Filter = Annotated[EventFilter, Depends(_parse_filter)]
EventId = Annotated[int, Path(ge=0, le=MAX_EVENT_ID, description="The id of any event of the object.")]


@router.get("/events", name="recent", response_model=list[RecentEvent])
def list_events(
    context: Context,
    request: Request,
    response: Response,
    event_filter: Filter,
    corrected: Annotated[bool | None, Query(description="A correction changed the label.")] = None,
    limit: Annotated[int, Query(ge=1, le=_MAX_PAGE_SIZE)] = _DEFAULT_PAGE_SIZE,
    before: Annotated[int | None, Query(ge=0, le=MAX_EVENT_ID, description="The last `event.id` of a page.")] = None,
) -> Any:
    """The latest event of each object, newest first. The `Link` header has the next page, if there is one."""
    event_filter = dataclasses.replace(event_filter, corrected=corrected)
    objects = context.service.events.history.list_objects(event_filter, limit + 1, before)
    if len(objects) > limit:
        url = request.url.include_query_params(before=objects[limit - 1].message["id"])
        response.headers["Link"] = f'<{url.path}?{url.query}>; rel="next"'
    return [_describe_object(stored) for stored in objects[:limit]]


@router.get("/events/{id}", name="event", response_model=RecentEvent)
def get_event(context: Context, id: EventId) -> Any:
    """One entry of the list."""
    return _describe_object(context.service.events.history.get_object(id))


@router.get("/events/{id}/picture", name="picture", **JPEG_ROUTE)
def get_event_crop(context: Context, id: EventId) -> Response:
    """The crop that the model received."""
    return _create_image_response(context, id, CROP_IMAGE_KIND)


@router.get("/events/{id}/heat-map", name="heat_map", **JPEG_ROUTE)
def get_event_heat_map(context: Context, id: EventId) -> Response:
    """The crop of an inspected object, with the areas that differ from its class."""
    return _create_image_response(context, id, HEAT_MAP_IMAGE_KIND)


@router.put("/events/{id}/correction", name="correct", response_model=RecentEvent)
def correct_event(context: Context, id: EventId, update: CorrectionUpdate) -> Any:
    """Set the object's true label, in place of any earlier correction. The predicted label accepts an anomaly."""
    return _describe_object(context.service.events.correct_object(id, update.label, update.enroll))


@router.delete("/events/{id}/correction", name="undo_correction", status_code=204)
def undo_correction(context: Context, id: EventId) -> None:
    """Restore the predicted label, and delete the enrolled crop from the gallery."""
    context.service.events.undo_correction(id)


@router.get("/crossings", name="crossings", response_model=list[CrossingInfo])
def count_crossings(context: Context, event_filter: Filter) -> Any:
    """The number of `crossed` events of each camera, line, direction and label."""
    return context.service.events.history.count_crossings(event_filter)


def _create_image_response(context: ApiContext, event_id: int, kind: str) -> Response:
    history = context.service.events.history
    stored = history.get_object(event_id)
    if jpeg := history.read_image(stored.id, kind):
        return create_jpeg_response(jpeg, is_cacheable=stored.message["event"] == "left")
    raise NotFoundError(f"event {event_id} has no stored {kind}")


def _describe_object(stored: StoredObject) -> dict[str, Any]:
    correction = stored.correction
    return {
        "id": stored.id,
        "at": stored.stored_at,
        "event": stored.message,
        "nearest_photos": [
            {"label": image.label, "photo": image.path, "likeness": image.similarity} for image in stored.nearest_images
        ],
        "correction": correction
        and {"label": correction.label, "at": correction.time, "enrolled": correction.file_name is not None},
    }
