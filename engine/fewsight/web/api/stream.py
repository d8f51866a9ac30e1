"""Server-sent events."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Header, Query, Response
from fastapi.responses import StreamingResponse

from fewsight.config.limits import MAX_EVENT_STREAMS
from fewsight.core.errors import QueueFullError
from fewsight.sinks.feed import EventPosition, MessageFeed
from fewsight.sinks.message import OutboundMessage
from fewsight.web.api.dependencies import ApiContext, Context

router = APIRouter()

# The stream polls its feed, because waking the event loop for each message would cost the workers a system call.
_POLL_INTERVAL_S = 0.02
_MAX_CHUNK_MESSAGES = 64


@router.get("/stream", name="stream", response_class=Response, responses={200: {"content": {"text/event-stream": {}}}})
async def stream_messages(
    context: Context,
    results: Annotated[bool, Query(description="Include the result of every frame.")] = False,
    after: Annotated[int | None, Query(ge=0, description="First send the stored events with a higher id.")] = None,
    last_event_id: Annotated[int | None, Header(ge=0, description="Overrides `after`.")] = None,
) -> Response:
    """Server-sent events: the messages that a sink gets, starting with each camera's status."""
    if context.event_stream_count >= MAX_EVENT_STREAMS:
        raise QueueFullError(f"{MAX_EVENT_STREAMS} streams are already open, which is the limit")
    chunks = _generate_chunks(context, results, after if last_event_id is None else last_event_id)
    return StreamingResponse(chunks, media_type="text/event-stream")


async def _generate_chunks(context: ApiContext, include_results: bool, after_id: int | None) -> AsyncIterator[bytes]:
    service, feed = context.service, MessageFeed()
    for status in service.list_statuses():
        feed.put(OutboundMessage("status", status))
    present = service.events.log.last_position
    feed.attach_source(service.events.log, present if after_id is None else min(present, EventPosition(after_id, 0)))
    context.event_stream_count += 1
    try:
        with service.subscribe(feed.put, include_results=include_results):
            # With an id, a client that reconnects before its first event also catches up.
            yield b"retry: 1000\nid: %d\n\n" % feed.position.event_id
            while context.is_running():
                if feed.is_empty:
                    await asyncio.sleep(_POLL_INTERVAL_S)
                elif chunk := await asyncio.to_thread(_read_chunk, feed):
                    yield chunk
    finally:
        context.event_stream_count -= 1


def _read_chunk(feed: MessageFeed) -> bytes:
    """It may block on the disk."""
    parts: list[bytes] = []
    while len(parts) < _MAX_CHUNK_MESSAGES and (message := feed.take(0)):
        id_field = b"id: %d\n" % message.message["id"] if message.kind == "event" else b""
        parts.append(b"event: %s\ndata: %s\n%s\n" % (message.kind.encode(), message.to_json(), id_field))
    return b"".join(parts)
