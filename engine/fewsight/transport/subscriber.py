"""The client that receives a daemon's results and events."""

import math
import time
import uuid
from collections import deque
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec
import zmq

from fewsight.core.errors import FewsightError
from fewsight.transport.addresses import DEFAULT_RESULTS_ADDRESS
from fewsight.transport.curve_auth import load_client_options
from fewsight.transport.event_replay import EventReplay
from fewsight.transport.sockets import SYNC_TOPIC_PREFIX, connect_client, create_socket

Message = dict[str, Any]

_MAX_QUEUED_MESSAGES = 10_000
_SYNC_TIMEOUT_S = 5.0


class Subscriber:
    """An iterator over a daemon's messages, as dicts. Use each instance from one thread.

    If the daemon is running, the constructor returns once the subscription is in effect, so every message that is
    published afterwards is received. Otherwise the subscriber connects when the daemon starts.

    An event has the key `event`, a camera status `status`, and a heartbeat `heartbeat`. Other messages are results.

    Args:
        address: The daemon's `--results` address.
        cameras: The names of the cameras to receive, or None for all.
        results: Whether to receive the result of each frame.
        events: Whether to receive events.
        status: Whether to receive camera statuses and heartbeats.
        after: An event's `id`, or 0. The subscriber then gets every stored event after it, once and in order, also
            across disconnections and when it falls behind. Events may then arrive later than their frames' results.
        timeout: Seconds without a message after which iteration ends, or None to wait indefinitely.
        key: This client's key file from `fewsight keys`.

    Raises:
        FewsightError: `address`, `after` or `key` is invalid, or the daemon rejects the key.
    """

    def __init__(
        self,
        address: str = DEFAULT_RESULTS_ADDRESS,
        *,
        cameras: Collection[str] | None = None,
        results: bool = True,
        events: bool = True,
        status: bool = False,
        after: int | None = None,
        timeout: float | None = None,
        key: str | Path | None = None,
    ) -> None:
        if after is not None and not events:
            raise FewsightError("after replays events, so it needs events=True")
        self._replay = None if after is None else EventReplay(after)
        self._timeout_s = math.inf if timeout is None else timeout
        self._cameras = {cameras} if isinstance(cameras, str) else cameras
        self._buffered_messages: deque[list[bytes]] = deque()
        self._socket = create_socket(
            zmq.Context.instance(),
            zmq.SUB,
            rcvtimeo=-1 if timeout is None else round(timeout * 1000),
            rcvhwm=_MAX_QUEUED_MESSAGES,
            **load_client_options(key),
        )
        for kind, is_enabled in {"result": results, "event": events, "status": status}.items():
            if is_enabled:
                for camera in self._cameras or [""]:
                    self._socket.subscribe(f"{kind}/{camera}")
        if status:
            self._socket.subscribe("heartbeat")
        if connect_client(self._socket, address):
            self._wait_for_subscriptions()

    def __iter__(self) -> "Subscriber":
        return self

    def __next__(self) -> Message:
        """Return the next message, or raise `StopIteration` after `timeout` seconds without one."""
        while True:
            if self._replay:
                message = self._receive_with_replay(self._replay)
            else:
                try:
                    message = msgspec.msgpack.decode(self._receive_parts()[1])
                except zmq.Again:
                    raise StopIteration from None
            # ZeroMQ matches topics by prefix, so a subscription to "door" also receives "door2".
            if not self._cameras or "heartbeat" in message or message["camera"] in self._cameras:
                return message

    def close(self) -> None:
        """Disconnect from the daemon."""
        self._socket.close()

    def __enter__(self) -> "Subscriber":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _receive_parts(self) -> list[bytes]:
        return self._buffered_messages.popleft() if self._buffered_messages else self._socket.recv_multipart()

    def _receive_with_replay(self, replay: EventReplay) -> Message:
        deadline = time.monotonic() + self._timeout_s
        while not replay.events:
            wait_s = min(replay.send_request_if_due(self._socket), deadline - time.monotonic())
            if self._buffered_messages or self._socket.poll(max(0, math.ceil(wait_s * 1000))):
                topic, body = self._receive_parts()
                if not replay.handle_message(topic, body):
                    return msgspec.msgpack.decode(body)
            elif time.monotonic() >= deadline:
                raise StopIteration
        return replay.events.popleft()

    def _wait_for_subscriptions(self) -> None:
        """The daemon applies subscriptions in order, so its acknowledgement of the last one confirms them all."""
        sync_topic = SYNC_TOPIC_PREFIX + uuid.uuid4().bytes
        self._socket.subscribe(sync_topic)
        deadline = time.monotonic() + _SYNC_TIMEOUT_S
        while (remaining_s := deadline - time.monotonic()) > 0 and self._socket.poll(round(remaining_s * 1000)):
            topic, body = self._socket.recv_multipart()
            if topic == sync_topic:
                break
            self._buffered_messages.append([topic, body])
        self._socket.unsubscribe(sync_topic)
