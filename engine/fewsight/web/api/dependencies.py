"""What the routes share."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from fastapi import Depends, Request, Response

from fewsight.core.errors import FewsightError
from fewsight.core.geometry import Box, check_box_units
from fewsight.server.service import RecognitionService
from fewsight.transport.codec import check_boxes
from fewsight.utils.system import count_usable_cores

JPEG_ROUTE: dict[str, Any] = {"response_class": Response, "responses": {200: {"content": {"image/jpeg": {}}}}}

_MAX_QUOTED_LENGTH = 60


@dataclass
class ApiContext:
    service: RecognitionService
    is_running: Callable[[], bool]
    # Held while an image is decoded, so that concurrent requests cannot exhaust the memory or the cores.
    decode_slots: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(count_usable_cores()))
    event_stream_count: int = 0  # Only the event loop changes it.


async def _get_context(request: Request) -> ApiContext:
    return request.app.state.context


Context = Annotated[ApiContext, Depends(_get_context)]


def create_jpeg_response(content: bytes, *, is_cacheable: bool = True) -> Response:
    headers = {"Cache-Control": "private, max-age=600"} if is_cacheable else {}
    return Response(content, media_type="image/jpeg", headers=headers)


def assign_boxes(box_fields: Sequence[str] | None, image_count: int) -> list[list[Box] | None]:
    """Return the boxes of each uploaded image, from the form's `box` fields.

    One image gets all boxes, one box applies to all images, and equal counts pair up. An empty field is no box.
    """
    boxes = [_parse_box(text) if text else None for text in box_fields or [""]]
    if image_count == 1:
        return [check_boxes([box for box in boxes if box]) or None]
    if len(boxes) not in (1, image_count):
        raise FewsightError(f"{len(boxes)} box fields do not match {image_count} photos; send one, or one for each")
    return [box and [box] for box in boxes * (image_count // len(boxes))]


def _parse_box(text: str) -> Box:
    try:
        x0, y0, x1, y1 = (float(number) for number in text.strip("[]() ").split(","))
    except ValueError:
        quoted = text[:_MAX_QUOTED_LENGTH]
        raise FewsightError(f"box must be x0,y0,x1,y1 in the upright image's pixels, not {quoted!r}") from None
    check_box_units(check_boxes([[x0, y0, x1, y1]]) or ())
    return x0, y0, x1, y1
