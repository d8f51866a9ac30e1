"""A subscriber's side of the replay protocol, which reads a daemon's stored events page by page."""

import logging
import operator
import secrets
import time
from collections import deque
from contextlib import suppress
from typing import Any

import msgspec
import zmq

from fewsight.core.errors import FewsightError
from fewsight.transport.sockets import REPLAY_TOPIC_PREFIX

_EVENT_ID_RANGE = range(10**18)
_EVENT_TOPIC_PREFIX = b"event/"
# A request is repeated after this time, in case it, its reply or a published event was lost.
_REQUEST_INTERVAL_S = 2.0

log = logging.getLogger(__name__)


class EventReplay:
    """Collects the events after an id in `events`.

    Ids are not consecutive, so a published event cannot show that none was missed before it. It therefore only prompts
    a request, and every event is taken from a reply.
    """

    def __init__(self, after_id: int) -> None:
        self._last_id = -1
        with suppress(TypeError):
            self._last_id = operator.index(after_id)
        if self._last_id not in _EVENT_ID_RANGE:
            raise FewsightError(f"after must be an event's id or 0, not {after_id!r}")
        self.events: deque[dict[str, Any]] = deque()
        self._topic_suffix = secrets.token_hex(8).encode()
        self._topic = b""
        self._is_waiting_for_reply = False
        self._last_published_id = 0
        self._next_request_time = 0.0
        self._last_error: str | None = None

    def send_request_if_due(self, socket: zmq.Socket) -> float:
        """Return the seconds until the next request is due."""
        now = time.monotonic()
        if now >= self._next_request_time:
            if self._topic:
                socket.unsubscribe(self._topic)
            # ZeroMQ repeats the subscription after a reconnection, which makes the next daemon reply at once.
            self._topic = b"%s%d/%s" % (REPLAY_TOPIC_PREFIX, self._last_id, self._topic_suffix)
            socket.subscribe(self._topic)
            self._is_waiting_for_reply, self._next_request_time = True, now + _REQUEST_INTERVAL_S
        return self._next_request_time - now

    def handle_message(self, topic: bytes, body: bytes) -> bool:
        """Return whether the message was an event or a reply, and so is not for the subscriber's caller."""
        if topic.startswith(_EVENT_TOPIC_PREFIX):
            event_id = msgspec.msgpack.decode(body).get("id")
            if event_id is None:
                raise FewsightError("the daemon does not store events, so it cannot replay them; upgrade it")
            self._last_published_id = event_id
            if event_id > self._last_id and not self._is_waiting_for_reply:
                self._next_request_time = 0.0
        elif topic.startswith(REPLAY_TOPIC_PREFIX):
            self._handle_reply(msgspec.msgpack.decode(body))
        else:
            return False
        return True

    def _handle_reply(self, reply: dict[str, Any]) -> None:
        if (error := reply.get("error")) and error != self._last_error:
            log.warning("waiting for events: %s", error)
        self._last_error = error
        if error:
            return
        new_events = [event for event in reply["events"] if event["id"] > self._last_id]
        if new_events:
            self.events += new_events
            self._last_id = new_events[-1]["id"]
        if (new_events and reply["more"]) or self._last_published_id > self._last_id:
            self._next_request_time = 0.0
        self._is_waiting_for_reply, self._last_published_id = False, 0
