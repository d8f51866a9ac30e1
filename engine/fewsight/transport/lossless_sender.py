"""Send frames to a `pull` source without losing any when the connection or the daemon restarts.

A PULL socket cannot acknowledge. So the sender keeps every frame that may still be in a buffer or a queue, and resends
those after a disconnection. The daemon drops the ones that it has answered, by `resend_session` and `seq`.
"""

import logging
import math
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import zmq
from zmq.utils.monitor import recv_monitor_message

from fewsight.core.errors import FewsightError
from fewsight.transport.addresses import FrameEndpoint
from fewsight.transport.codec import MessagePart
from fewsight.transport.curve_auth import SocketOptions
from fewsight.transport.sockets import (
    HANDSHAKE_FAILURES,
    HANDSHAKE_TIMEOUT_MS,
    LOSSLESS_BUFFER_BYTES,
    MAX_QUEUED_FRAMES,
    attach_socket,
    count_unacknowledged_bytes,
    create_handshake_error,
    create_socket,
    duplicate_socket,
)

# The resend window covers the kernel's buffers at both ends, whose size Linux doubles, and then the daemon's queues.
_KERNEL_BUFFER_BYTES = 4 * LOSSLESS_BUFFER_BYTES
_DAEMON_QUEUE_FRAMES = 1024
# Large frames are limited by size instead, but never to fewer than ZeroMQ's queues at both ends hold.
_MAX_WINDOW_BYTES = 64 * 2**20
_MIN_WINDOW_FRAMES = MAX_QUEUED_FRAMES + 8

_POLL_INTERVAL_S = 0.1
_FLUSH_POLL_INTERVAL_S = 0.002
# Longer than a stopping daemon reads. It expires only if the daemon is stalled, or a proxy ignores a half-close.
_CONFIRMATION_TIMEOUT_S = 20.0
_SEND_MORE_FLAGS = int(zmq.DONTWAIT | zmq.SNDMORE)  # `send_multipart` takes microseconds to combine the enums.
_OPEN_EVENTS = zmq.EVENT_CONNECTED | zmq.EVENT_ACCEPTED
_MONITORED_EVENTS = _OPEN_EVENTS | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | HANDSHAKE_FAILURES

log = logging.getLogger(__name__)


class _Message(NamedTuple):
    parts: Sequence[MessagePart]
    start_offset: int  # The bytes of all earlier messages.


class ResendWindow:
    """The messages that are not written yet, and before them those that a disconnection could lose."""

    def __init__(self) -> None:
        self.unwritten: deque[_Message] = deque()
        self._written: deque[_Message] = deque()
        self._total_bytes = 0

    def append(self, parts: Sequence[MessagePart]) -> None:
        self.unwritten.append(_Message(parts, self._total_bytes))
        self._total_bytes += sum(map(len, parts))

    def mark_written(self) -> None:
        written = self._written
        written.append(self.unwritten.popleft())
        end_offset = written[-1].start_offset
        while len(written) > _MIN_WINDOW_FRAMES and (
            end_offset - written[1].start_offset >= _MAX_WINDOW_BYTES
            or (
                len(written) > _DAEMON_QUEUE_FRAMES
                and end_offset - written[_DAEMON_QUEUE_FRAMES].start_offset >= _KERNEL_BUFFER_BYTES
            )
        ):
            written.popleft()

    def rewind(self) -> None:
        self.unwritten.extendleft(reversed(self._written))
        self._written.clear()


class LosslessSender:
    """A PUSH socket with a resend window. A thread resends while the caller is idle.

    ZeroMQ does not report how a connection ended, so the sender holds a duplicate of its file descriptor. TCP resets a
    connection that is closed with unread data. An orderly close therefore shows that the daemon has read every frame.

    Raises:
        FewsightError: The address is invalid, or the daemon rejects the key.
    """

    def __init__(self, endpoint: FrameEndpoint, options: SocketOptions) -> None:
        self._endpoint, self._options = endpoint, options
        self._lock = threading.RLock()  # The garbage collector can call `close` on the thread that holds it.
        self._window = ResendWindow()
        self._unsent_count = 0  # Of the newest messages, which no connection has carried yet.
        self._may_have_lost_frames = False
        self._handshake_failure = 0
        self._opened_fd = -1
        self._connections: dict[int, socket.socket] = {}  # By ZeroMQ's descriptor, after their handshake.
        self._ended_connection: socket.socket | None = None
        self._close_requested = threading.Event()
        self._open_socket(_MONITORED_EVENTS | zmq.EVENT_CLOSED)
        if endpoint.binds:
            self._wait_for_first_handshake()
        threading.Thread(target=self._resend_while_idle, name="fewsight-resend", daemon=True).start()

    def send(self, parts: Sequence[MessagePart], *, needs_daemon: bool) -> None:
        """Block until `parts` are written. Without a daemon, a few messages are queued unless `needs_daemon`."""
        max_unsent_count = 0 if needs_daemon else MAX_QUEUED_FRAMES
        with self._lock:
            self._window.append(parts)
            self._unsent_count += 1
            if self._write_messages():
                return

            def is_accepted() -> bool:
                if self._close_requested.is_set():  # At interpreter exit, by another thread that needs the lock.
                    raise FewsightError("the camera was closed while it was sending")
                return self._unsent_count <= (0 if self._connections else max_unsent_count)

            self._write_until(is_accepted)

    def close(self, timeout_s: float) -> None:
        """Wait until a daemon has read every message, for which it may have to restart."""
        deadline = time.monotonic() + timeout_s
        self._close_requested.set()
        with self._lock:
            if self._socket.closed:
                return
            try:
                while not self._flush_messages(deadline):
                    if time.monotonic() >= deadline:
                        log.warning("%s has not confirmed the last frames, which may be lost", self._endpoint.address)
                        break
                    self._may_have_lost_frames = True
                    self._close_socket()
                    self._open_socket(_MONITORED_EVENTS)
            finally:
                self._close_socket()

    def _open_socket(self, monitored_events: int) -> None:
        # With `immediate`, a disconnection discards ZeroMQ's queue, which would otherwise precede the resent messages.
        options = {"immediate": 1, "sndhwm": MAX_QUEUED_FRAMES, "sndbuf": LOSSLESS_BUFFER_BYTES, **self._options}
        self._socket = create_socket(zmq.Context(), zmq.PUSH, **options)
        self._monitor = self._socket.get_monitor_socket(monitored_events)
        try:
            attach_socket(self._socket, self._endpoint.address, bind=not self._endpoint.binds)
        except BaseException:
            self._close_socket()
            raise

    def _close_socket(self) -> None:
        self._terminate_context(linger_ms=0)
        for connection in filter(None, (*self._connections.values(), self._ended_connection)):
            connection.close()
        self._connections, self._ended_connection = {}, None
        self._window.rewind()

    def _terminate_context(self, linger_ms: int) -> None:
        if not self._socket.closed:
            self._socket.disable_monitor()
        self._monitor.close(linger=0)
        self._socket.close(linger=linger_ms)
        self._socket.context.term()

    def _wait_for_first_handshake(self) -> None:
        while self._monitor.poll(HANDSHAKE_TIMEOUT_MS) and self._handle_event() & _OPEN_EVENTS:
            pass
        if self._handshake_failure:
            self._close_socket()
            raise create_handshake_error(self._handshake_failure, self._endpoint.address)

    def _resend_while_idle(self) -> None:
        while not self._close_requested.wait(_POLL_INTERVAL_S):
            with self._lock, suppress(zmq.ZMQError):  # The socket may have been closed since the check.
                self._handle_events()
                deadline = time.monotonic() + _POLL_INTERVAL_S  # So that the caller can take the lock.
                while not self._write_messages() and self._connections and time.monotonic() < deadline:
                    self._wait_for_progress()

    def _write_messages(self) -> bool:
        """Hand messages to ZeroMQ without blocking. Return whether none is left."""
        unwritten = self._window.unwritten
        while unwritten and self._is_connected():
            name, header, payload = unwritten[0].parts
            try:
                self._socket.send(name, _SEND_MORE_FLAGS)
                self._socket.send(header, _SEND_MORE_FLAGS)
                self._socket.send(payload, zmq.DONTWAIT, copy=False)
            except zmq.Again:
                break
            self._window.mark_written()
            self._unsent_count = min(self._unsent_count, len(unwritten))
        return not unwritten

    def _write_until(self, is_done: Callable[[], bool], deadline: float = math.inf) -> bool:
        has_logged = False
        while True:
            self._handle_events()
            self._write_messages()
            if is_done():
                return True
            if self._handshake_failure:
                raise create_handshake_error(self._handshake_failure, self._endpoint.address)
            if time.monotonic() >= deadline:
                return False
            if not (self._connections or has_logged):
                log.info("waiting for a daemon at %s", self._endpoint.address)
                has_logged = True
            self._wait_for_progress()

    def _wait_for_progress(self) -> None:
        sockets = [(self._monitor, zmq.POLLIN), *([(self._socket, zmq.POLLOUT)] if self._is_connected() else [])]
        zmq.zmq_poll(sockets, round(_POLL_INTERVAL_S * 1000))

    def _is_connected(self) -> bool:
        """This can detect the end of a connection before ZeroMQ does."""
        return bool(self._connections) and all(map(_is_open, self._connections.values()))

    def _handle_events(self) -> None:
        while self._monitor.poll(0):
            self._handle_event()

    def _handle_event(self) -> int:
        message = recv_monitor_message(self._monitor)
        event, fd = message["event"], message["value"]
        if event & _OPEN_EVENTS:
            self._opened_fd = fd
        elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            if self._opened_fd not in self._connections and (connection := duplicate_socket(self._opened_fd)):
                connection.setblocking(False)
                self._connections[self._opened_fd] = connection
                self._socket.poll(0)  # Makes ZeroMQ detach the previous connection's queue now.
                self._check_ended_connection()
                self._may_have_lost_frames = False  # This connection carries them again.
        elif event == zmq.EVENT_DISCONNECTED and fd in self._connections:
            self._check_ended_connection()
            self._ended_connection = self._connections.pop(fd)
            self._may_have_lost_frames |= len(self._window.unwritten) > self._unsent_count
            self._window.rewind()
        elif event & HANDSHAKE_FAILURES and self._endpoint.binds:
            self._handshake_failure = event
        return event

    def _check_ended_connection(self) -> None:
        """This is delayed, because the reset for data that crossed the daemon's close takes a round trip."""
        if self._ended_connection:
            with self._ended_connection as connection:
                self._may_have_lost_frames |= not _has_ended_orderly(connection)
            self._ended_connection = None

    def _flush_messages(self, deadline: float) -> bool:
        """Return whether a daemon has read every message. If not, the socket may be closed."""

        def has_nothing_to_write() -> bool:
            if self._connections:
                return not self._window.unwritten
            self._check_ended_connection()
            return not (self._unsent_count or self._may_have_lost_frames)

        while self._write_until(has_nothing_to_write, deadline):
            if not self._connections:  # The last daemon read everything before it stopped.
                return True
            # When a socket closes, ZeroMQ discards the part of its last write that the kernel had no room for.
            if self._is_connected() and not any(map(count_unacknowledged_bytes, self._connections.values())):
                linger_ms = -1 if deadline == math.inf else max(0, round(_get_remaining_s(deadline) * 1000))
                self._terminate_context(linger_ms)
                return all(_confirm_reception(connection, deadline) for connection in self._connections.values())
            if time.monotonic() >= deadline:
                break
            time.sleep(_FLUSH_POLL_INTERVAL_S)
        return False


def _has_ended_orderly(connection: socket.socket) -> bool:
    """Return whether the peer, which has closed `connection`, had read all of its data."""
    try:
        connection.getpeername()  # It fails after a reset or a timeout.
    except OSError:
        return False
    return count_unacknowledged_bytes(connection) == 0


def _is_open(connection: socket.socket) -> bool:
    try:
        return bool(connection.recv(1, socket.MSG_PEEK))
    except BlockingIOError:
        return True
    except OSError:
        return False


def _confirm_reception(connection: socket.socket, deadline: float) -> bool:
    """End the stream, and wait for the daemon's ZeroMQ to close the connection, which it does after reading it all."""
    if not _is_open(connection):
        # ZeroMQ consumes the error by which a Unix socket reports unread data.
        return connection.family in (socket.AF_INET, socket.AF_INET6) and _has_ended_orderly(connection)
    with suppress(OSError):
        connection.shutdown(socket.SHUT_WR)
        while (timeout_s := min(_CONFIRMATION_TIMEOUT_S, _get_remaining_s(deadline))) > 0:
            connection.settimeout(timeout_s)
            try:
                if not connection.recv(1):
                    return count_unacknowledged_bytes(connection) <= 1  # TCP counts the end of the stream as a byte.
            except TimeoutError as error:
                if error.errno:  # TCP's own timeout.
                    break
                if count_unacknowledged_bytes(connection) == 0:  # A daemon that stops answers what its host has.
                    return True
    return False


def _get_remaining_s(deadline: float) -> float:
    return deadline - time.monotonic()
