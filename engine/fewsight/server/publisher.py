"""Publish messages to ZeroMQ subscribers and to in-process listeners, such as sinks."""

import contextlib
import math
import queue
import re
import select
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, get_args

import msgspec
import numpy as np
import zmq

from fewsight.config.limits import MAX_HEADER_BYTES
from fewsight.sinks.message import MessageKind, OutboundMessage
from fewsight.transport import batch_io
from fewsight.transport.curve_auth import CurveAuthConfig
from fewsight.transport.sockets import REPLAY_TOPIC_PREFIX, SYNC_TOPIC_PREFIX, attach_socket, create_socket

Listener = Callable[[OutboundMessage], None]
# Takes an event id and a maximum count, and returns the next events. It may block, and raise OSError.
ReadEvents = Callable[[int, int], Sequence[Mapping[str, Any]]]

# ZeroMQ limits a queue by message count, and crashes if the limit changes while a subscriber disconnects. So the limit
# is fixed, at about 200 MiB of results with the maximum number of boxes. TCP's buffers add capacity for small messages.
_MAX_QUEUED_PER_SUBSCRIBER = 2500
_LINGER_MS = 1000
_CLOSE_POLL_INTERVAL_MS = 100
# A publishing thread can consume a request's notification, so the poll is faster while subscribers make requests.
_REQUEST_POLL_INTERVAL_MS, _REQUEST_POLL_DURATION_S = 5, 0.5
_MAX_WAITING_REQUESTS = 256
_MAX_REPLAY_EVENTS, _MAX_REPLAY_BYTES = 250, 128 * 2**10  # Of one reply.
_REPLAY_TOPIC_PATTERN = re.compile(re.escape(REPLAY_TOPIC_PREFIX) + rb"(\d{1,18})/")


class MessagePublisher:
    """Thread-safe. Messages are sent on the calling thread, because a handoff would add to every latency."""

    def __init__(self, context: zmq.Context, address: str, auth: CurveAuthConfig) -> None:
        self._socket = create_socket(
            context,
            zmq.XPUB,
            xpub_manual=1,
            sndhwm=_MAX_QUEUED_PER_SUBSCRIBER,
            maxmsgsize=MAX_HEADER_BYTES,  # Of subscription requests.
            linger=_LINGER_MS,
            **auth.get_socket_options(address),
        )
        attach_socket(self._socket, address, bind=True)
        self.address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        topic_initials = [kind[0].encode() for kind in get_args(MessageKind)]
        self._sender = batch_io.Publisher(
            self._socket.underlying, SYNC_TOPIC_PREFIX, REPLAY_TOPIC_PREFIX, topic_initials
        )
        self._replay_requests: queue.Queue[bytes] = queue.Queue(_MAX_WAITING_REQUESTS)
        self._encode = msgspec.msgpack.Encoder(enc_hook=_convert_to_builtin).encode
        # The tuples are replaced and never mutated, so publishing reads them without the lock.
        self.listeners: tuple[Listener, ...] = ()
        self._result_listeners: tuple[Listener, ...] = ()
        self._listeners_lock = threading.Lock()
        self._subscription_thread = threading.Thread(
            target=self._serve_subscriptions, args=(self._socket.fd,), name="subscriptions", daemon=True
        )
        self._subscription_thread.start()

    def publish(self, kind: MessageKind, message: Mapping[str, Any]) -> None:
        self.publish_batch(((kind, message),))

    def publish_batch(self, messages: Sequence[tuple[MessageKind, Mapping[str, Any]]]) -> None:
        """Publish `messages` in order, without blocking. Listeners keep them, so they must not be mutated later."""
        parts: list[bytes] = []
        for kind, message in messages:
            topic = f"{kind}/{message['camera']}" if "camera" in message else kind
            parts += (topic.encode(), self._encode(message))
        # The send fails only after `close`, which a timer can outlive.
        if not parts or not self._sender.send_batch(parts) or not self.listeners:
            return
        for kind, message in messages:
            is_untriggered_result = kind == "result" and "trigger" not in message
            if listeners := self._result_listeners if is_untriggered_result else self.listeners:
                outbound_message = OutboundMessage(kind, message)
                for listener in listeners:
                    listener(outbound_message)

    @contextlib.contextmanager
    def subscribe(self, listener: Listener, *, include_results: bool = True) -> Iterator[None]:
        """Call `listener` with each message, on the publishing thread. It must not block.

        Unless `include_results` is set, it is not called for the results of untriggered frames.
        """
        with self._listeners_lock:
            self.listeners += (listener,)
            if include_results:
                self._result_listeners += (listener,)
        try:
            yield
        finally:
            with self._listeners_lock:
                self.listeners = tuple(other for other in self.listeners if other is not listener)
                self._result_listeners = tuple(other for other in self._result_listeners if other is not listener)

    @contextlib.contextmanager
    def serve_event_history(self, read_events: ReadEvents) -> Iterator[None]:
        """Answer replay requests on a thread of their own. It is not joined, because a dead mount can block it."""
        stop_event = threading.Event()

        def answer_requests() -> None:
            while (topic := self._replay_requests.get()) and not stop_event.is_set():
                self._sender.send_batch([topic, self._encode(self._create_replay_reply(topic, read_events))])

        threading.Thread(target=answer_requests, name="replay", daemon=True).start()
        try:
            yield
        finally:
            stop_event.set()
            with contextlib.suppress(queue.Full):
                self._replay_requests.put_nowait(b"")

    def close(self) -> None:
        self._sender.detach()
        self._subscription_thread.join()
        self._socket.close()

    def _serve_subscriptions(self, notification_fd: int) -> None:
        """Apply the subscriptions that arrive while nothing is published, by sending an empty batch."""
        poller = select.poll()
        poller.register(notification_fd, select.POLLIN)
        last_request_time = -math.inf
        while self._sender.send_batch([]):
            for topic in self._sender.take_requests():
                last_request_time = time.monotonic()
                with contextlib.suppress(queue.Full):  # The subscriber repeats it.
                    self._replay_requests.put_nowait(topic)
            expects_request = time.monotonic() - last_request_time < _REQUEST_POLL_DURATION_S
            poller.poll(_REQUEST_POLL_INTERVAL_MS if expects_request else _CLOSE_POLL_INTERVAL_MS)

    def _create_replay_reply(self, topic: bytes, read_events: ReadEvents) -> dict[str, Any]:
        if not (match := _REPLAY_TOPIC_PATTERN.match(topic)):
            return {"error": "the topic must have a decimal event id and a slash after its prefix"}
        try:
            events = read_events(int(match[1]), _MAX_REPLAY_EVENTS)
        except OSError as error:
            return {"error": f"cannot read the event store: {error}"}
        bodies, size_bytes = [], 0
        for event in events:
            bodies.append(msgspec.Raw(self._encode(event)))
            if (size_bytes := size_bytes + len(bodies[-1])) >= _MAX_REPLAY_BYTES:
                break
        return {"events": bodies, "more": len(bodies) < len(events) or len(events) == _MAX_REPLAY_EVENTS}


def _convert_to_builtin(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"cannot publish a value of type {type(value).__name__}")
