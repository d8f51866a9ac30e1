"""Receive frames continuously, so that stale ones are dropped by the frame queue and do not wait in TCP buffers."""

import dataclasses
import functools
import logging
import socket
import struct
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import zmq

from fewsight.config.limits import MAX_MESSAGE_BYTES, MAX_MESSAGE_PARTS
from fewsight.config.schema import CameraSettings
from fewsight.core.errors import BadFrame
from fewsight.imaging.frame import Frame
from fewsight.server.session_ledger import SessionLedger
from fewsight.transport import batch_io
from fewsight.transport.addresses import FrameEndpoint
from fewsight.transport.codec import MessagePart, parse_frame, parse_imagezmq_frame
from fewsight.transport.curve_auth import CurveAuthConfig
from fewsight.transport.imagezmq_responder import ENVELOPE_PART_COUNT, ImagezmqResponder, ReceivedMessage
from fewsight.transport.sockets import (
    LOSSLESS_BUFFER_BYTES,
    attach_socket,
    count_unread_bytes,
    create_socket,
    duplicate_socket,
)
from fewsight.transport.time_units import ClockRateMonitor
from fewsight.utils.system import release_freed_memory

# Takes frames, the identity of each frame's sender, and whether the source is lossless. It may block.
EnqueueFrames = Callable[[Sequence[Frame], Sequence[Hashable], bool], None]

DRAIN_TIMEOUT_S = 15.0  # Half of the systemd unit's TimeoutStopSec.

_STOP_POLL_INTERVAL_MS = 200
_RECONNECT_AFTER_IDLE_S = 10.0
_MAX_QUEUED_PER_SENDER = 2  # ZeroMQ counts messages, not bytes. Further small ones wait in TCP's buffers.
_MAX_BATCH_MESSAGES = 64
_MAX_BATCH_BYTES = 4 * 2**20
_LINGER_MS = 1  # Under a backlog. Without it, a fast sender's batches would be as short as its queue.
_CONFIGURED_SENDER = "config"

_DRAIN_ROUND_S = 0.05
_DRAIN_FINAL_ROUNDS = 2  # A buffer can be empty for a moment while TCP reopens its window.
_DRAIN_IDLE_MS = 2
# The most that a sender can have had in flight when the drain began: both kernels' buffers, and ZeroMQ's queue.
_DRAIN_BYTES_PER_SENDER = 4 * 2**20 + 2 * LOSSLESS_BUFFER_BYTES
_DRAIN_MESSAGES_PER_SENDER = _MAX_QUEUED_PER_SENDER + 2
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # SO_LINGER, enabled with no timeout.

log = logging.getLogger(__name__)


class FrameReceiver:
    """The socket of one `--frames` value. `endpoint` has the port that was actually bound."""

    def __init__(
        self, context: zmq.Context, endpoint: FrameEndpoint, auth: CurveAuthConfig, ledger: SessionLedger | None = None
    ) -> None:
        is_imagezmq = endpoint.kind == "imagezmq"
        sends_replies = is_imagezmq and endpoint.binds
        self._reconnects_when_idle = not (endpoint.binds or endpoint.is_lossless)
        self._is_lossless = endpoint.is_lossless
        self._ledger = ledger if endpoint.kind == "pull" else None
        self._parse_message: Callable[[Sequence[MessagePart], int], Frame]
        if is_imagezmq:
            self._parse_message = _parse_imagezmq_request if sends_replies else parse_imagezmq_frame
        elif endpoint.is_lossless:
            self._parse_message = parse_frame
        else:
            self._parse_message = functools.partial(parse_frame, clock_monitor=ClockRateMonitor())
        self._invalid_message_count = self._linger_ms = 0
        self._is_drain_requested = False
        self.has_returned = threading.Event()

        socket_type = zmq.ROUTER if sends_replies else zmq.PULL if endpoint.is_lossless else zmq.SUB
        self._socket = create_socket(
            context,
            socket_type,
            rcvhwm=_MAX_QUEUED_PER_SENDER,
            **auth.get_socket_options(endpoint.address, can_use_keys=not is_imagezmq),
        )
        # ZeroMQ disconnects the sender of a larger part, after which a connecting socket never reconnects. An idle SUB
        # is reconnected here, but that could lose a PULL's frames. A smaller excess gets an error result.
        if endpoint.binds or self._reconnects_when_idle:
            self._socket.maxmsgsize = 2 * MAX_MESSAGE_BYTES
        if socket_type == zmq.SUB:
            self._socket.subscribe(b"")
        elif socket_type == zmq.PULL:
            self._socket.rcvbuf = LOSSLESS_BUFFER_BYTES
        self._responder = ImagezmqResponder(self._socket) if sends_replies else None
        self._socket.rcvtimeo = _STOP_POLL_INTERVAL_MS
        attach_socket(self._socket, endpoint.address, bind=endpoint.binds)
        self._handle, self._configured_address = self._socket.underlying, endpoint.address
        self.endpoint = dataclasses.replace(endpoint, address=self._socket.getsockopt_string(zmq.LAST_ENDPOINT))

    def run(
        self, enqueue_frames: EnqueueFrames, count_invalid_message: Callable[[], None], stop_event: threading.Event
    ) -> None:
        """Receive until `stop_event` is set, or a drain ends. Then close the socket, so that senders notice.

        `count_invalid_message` is called for a message without a camera name.
        """
        self._enqueue_frames, self._count_invalid_message = enqueue_frames, count_invalid_message
        last_receive_time = time.monotonic()
        while not (self._is_drain_requested or stop_event.is_set()):
            if self._process_batch(self._receive_batch()):
                last_receive_time = time.monotonic()
            elif self._reconnects_when_idle and time.monotonic() - last_receive_time > _RECONNECT_AFTER_IDLE_S:
                last_receive_time = time.monotonic()
                self._socket.disconnect(self._configured_address)
                self._socket.connect(self._configured_address)
        if self._is_drain_requested:
            self._drain_senders(stop_event)
        if self._responder:
            self._responder.close()
        self._socket.close()
        self.has_returned.set()

    def request_drain(self) -> None:
        """Make `run` return once it has enqueued what the senders have in flight."""
        self._is_drain_requested = True

    def _receive_batch(self) -> list[ReceivedMessage]:
        messages = batch_io.receive_batch(
            self._handle, _MAX_BATCH_MESSAGES, _MAX_BATCH_BYTES, MAX_MESSAGE_PARTS, self._linger_ms
        )
        if self._responder:
            return self._responder.select_requests(messages)
        self._linger_ms = _LINGER_MS if len(messages) > 1 else 0
        return messages

    def _process_batch(self, messages: list[ReceivedMessage]) -> bool:
        """Parse and enqueue `messages`, and clear the list. Return whether there were any."""
        if not messages:
            return False
        address = self.endpoint.address
        frames: list[Frame] = []
        senders: list[Hashable] = []
        has_discarded_parts = has_session = False
        for parts, part_count, source_fd in messages:
            if part_count > MAX_MESSAGE_PARTS:
                has_discarded_parts = True
            try:
                frames.append(frame := self._parse_message(parts, part_count))
                senders.append((address, source_fd))
                if frame.resend_session:
                    has_session = True
            except BadFrame as error:
                self._count_invalid_message()
                self._log_invalid_message(error)
        if has_session and self._ledger:
            self._ledger.enqueue_new_frames(frames, senders, self._enqueue_frames)
        elif frames:
            self._enqueue_frames(frames, senders, self._is_lossless)
        # After a reply the sender would send a frame that this daemon cannot take. The next daemon releases it instead.
        if self._responder and not self._is_drain_requested:
            self._responder.send_replies(messages)
        messages.clear()
        if has_discarded_parts:
            parts = ()  # The parts that were kept would pin the heap that the others occupied.
            release_freed_memory()
        return True

    def _drain_senders(self, stop_event: threading.Event) -> None:
        """Receive until no sender has unread data, except those that have sent more than they had in flight."""
        self._socket.rcvtimeo = _DRAIN_IDLE_MS
        byte_counts: Counter[int] = Counter()  # By connection.
        message_counts: Counter[int] = Counter()
        final_round_count = 0
        while final_round_count < _DRAIN_FINAL_ROUNDS and not stop_event.is_set():
            round_end_time, was_idle = time.monotonic() + _DRAIN_ROUND_S, False
            while time.monotonic() < round_end_time and not stop_event.is_set():
                messages = self._receive_batch()
                for parts, _, source_fd in messages:
                    message_counts[source_fd] += 1
                    if message_counts[source_fd] > _DRAIN_MESSAGES_PER_SENDER:
                        byte_counts[source_fd] += sum(map(len, parts))
                self._process_batch(messages)
                was_idle |= not self._socket.poll(_DRAIN_IDLE_MS)
            finished_fds = {fd for fd, byte_count in byte_counts.items() if byte_count >= _DRAIN_BYTES_PER_SENDER}
            is_final = (was_idle or finished_fds) and not any(map(count_unread_bytes, {*message_counts} - finished_fds))
            final_round_count = final_round_count + 1 if is_final else 0
        if self.endpoint.kind == "pull" and self._socket.poll(0):
            # ZeroMQ discards what it has read ahead. Without a reset, a camera would take that as received.
            for connection in filter(None, map(duplicate_socket, message_counts)):
                with connection:
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        if self.endpoint.binds:  # The queued messages outlive their connections.
            self._socket.unbind(self.endpoint.address)
            while self._process_batch(self._receive_batch()):
                pass

    def _log_invalid_message(self, error: BadFrame) -> None:
        self._invalid_message_count += 1
        if self._invalid_message_count.bit_count() == 1:  # At each power of two, to bound the log's growth.
            log.warning("dropped a message on %s: %s", self.endpoint.address, error)


def drain_receivers(receivers: Sequence[FrameReceiver], stop_event: threading.Event) -> None:
    """The first step of shutdown: enqueue the frames in flight, while the workers still apply back-pressure.

    It returns early if `stop_event` is set, which means that a thread has failed.
    """
    if stop_event.is_set():
        return
    deadline = time.monotonic() + DRAIN_TIMEOUT_S
    for receiver in receivers:
        receiver.request_drain()
    for receiver in receivers:
        while not (receiver.has_returned.wait(_DRAIN_ROUND_S) or stop_event.is_set()):
            if time.monotonic() >= deadline:
                log.warning(
                    "%s still had frames waiting after %d s. Camera and publish resend theirs to the next daemon",
                    receiver.endpoint,
                    DRAIN_TIMEOUT_S,
                )
                break


def read_configured_camera(
    name: str,
    settings: CameraSettings,
    enqueue_frames: EnqueueFrames,
    stop_event: threading.Event,
    use_gpu: bool = False,
) -> None:
    """Capture from `settings.source` until it ends or `stop_event` is set."""
    # Imported here because the capture libraries are slow to load, and most daemons have no such camera.
    from fewsight.capture.options import CaptureOptions
    from fewsight.capture.sources import stream_frames

    options = CaptureOptions(settings.size, settings.fps, settings.exposure, allow_hardware_decoding=use_gpu)
    for seq, (timestamp, image) in enumerate(stream_frames(str(settings.source), options, stop_event)):
        enqueue_frames([Frame(camera=name, payload=image, seq=seq, time=timestamp)], [_CONFIGURED_SENDER], False)


def _parse_imagezmq_request(parts: Sequence[MessagePart], part_count: int) -> Frame:
    return parse_imagezmq_frame(parts[ENVELOPE_PART_COUNT:], part_count - ENVELOPE_PART_COUNT)
