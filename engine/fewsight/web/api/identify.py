"""Classify uploaded images, or a camera's next frame."""

import asyncio
import base64
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Form, Response, UploadFile

from fewsight.core.errors import BadFrame
from fewsight.core.events import TrackedObject
from fewsight.core.messages import AnswerMessage, serialize_object
from fewsight.detection.registry import METHOD_NAMES
from fewsight.server.commands import TriggerCommand
from fewsight.storage.heat_map_images import encode_heat_map
from fewsight.tracking.observations import EmbeddedCrop
from fewsight.web.api.dependencies import Context, assign_boxes
from fewsight.web.api.schemas import IdentifyResponse

router = APIRouter(tags=["predictions"])


@router.post("/identify", name="identify", response_model=IdentifyResponse, response_model_exclude_unset=True)
def identify_images(
    context: Context,
    photo: list[UploadFile],
    box: Annotated[list[str] | None, Form(description="x0,y0,x1,y1: classify only this part. Repeatable.")] = None,
    find: Annotated[
        Literal[METHOD_NAMES] | None,  # type: ignore[valid-type]
        Form(description="The detector for an image without `box`, if not the daemon's."),
    ] = None,
    keep_unknowns: Annotated[bool, Form(description="Add the unknown objects to the unknown groups.")] = False,
    inspect: Annotated[
        bool | None, Form(description="Whether to inspect, if not as the daemon's --inspect says.")
    ] = None,
) -> Any:
    """Classify each image independently. Nothing is stored unless asked. If one image is invalid, the request fails."""
    results: list[tuple[list[dict[str, Any]], str | None]] = []
    for upload, boxes in zip(photo, assign_boxes(box, len(photo)), strict=True):
        try:
            with context.decode_slots:
                result = context.service.identify_image(
                    upload.file.read(), boxes, find=find, keeps_unknowns=keep_unknowns, inspect=inspect
                )
                results.append(([_serialize_object(*pair) for pair in result.list_object_crops()], result.warning))
        except BadFrame as error:
            raise BadFrame(f"{upload.filename}: {error}" if len(photo) > 1 else str(error)) from error
    if len(results) == 1:
        return _summarize_objects(*results[0])
    all_objects = [message for objects, _ in results for message in objects]
    return _summarize_objects(all_objects, None) | {"results": [_summarize_objects(*result) for result in results]}


@router.post("/trigger", name="trigger", response_model=AnswerMessage, responses={504: {"model": AnswerMessage}})
async def trigger_camera(context: Context, request: TriggerCommand, response: Response) -> Any:
    """Classify the next frame that arrives from a camera or station. The status is 504 after a timeout."""
    future = context.service.register_trigger(request.trigger, request.camera, request.deadline_ms)
    answer = await asyncio.wrap_future(future)
    response.status_code = 504 if answer["timed_out"] else 200
    return answer


def _serialize_object(tracked: TrackedObject, embedded: EmbeddedCrop) -> dict[str, Any]:
    message = dict(serialize_object(tracked))
    if tracked.anomaly and tracked.anomaly.heat_map is not None:
        jpeg = encode_heat_map(embedded.crop, tracked.anomaly.heat_map)
        message["heat_map"] = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
    return message


def _summarize_objects(objects: Sequence[dict[str, Any]], warning: str | None) -> dict[str, Any]:
    best = max(objects, key=lambda message: (not message["unknown"], message["confidence"]), default=None)
    summary = {"label": best and best["label"], "objects": objects}
    return summary | {"warning": warning} if warning else summary
