"""Send frames to a `sub` source, which drops untriggered ones while the daemon is absent or behind."""

import time
from collections.abc import Sequence

import zmq
from zmq.utils.monitor import recv_monitor_message

from fewsight.core.errors import FewsightError
from fewsight.transport.addresses import FrameEndpoint
from fewsight.transport.codec import MessagePart
from fewsight.transport.curve_auth import SocketOptions
from fewsight.transport.sockets import MAX_QUEUED_FRAMES, attach_socket, connect_client, create_socket

# How long the first frame waits for the daemon's subscription.
_ABSENT_DAEMON_TIMEOUT_S = 2.0
_CONNECTED_DAEMON_TIMEOUT_S = 10.0
_TRIGGER_TIMEOUT_S = 10
# Keepalive is inactive while data is unacknowledged, and retransmissions back off to two minutes apart.
_UNACKNOWLEDGED_TIMEOUT_MS = 15_000
_SUBSCRIBE_FLAG = b"\x01"
_MONITORED_EVENTS = zmq.EVENT_CONNECTED | zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED


class LiveSender:
    """An XPUB socket, whose subscription messages show whether a daemon is connected.

    After a disconnection, ZeroMQ creates the unsubscription only some time after the next call on the socket. A monitor
    reports the disconnection at once.

    Raises:
        FewsightError: The address is invalid, or the daemon rejects the key.
    """

    def __init__(self, endpoint: FrameEndpoint, options: SocketOptions) -> None:
        self._address = endpoint.address
        self._is_subscribed = self._is_disconnected = False
        self._connection_fds: set[int] = set()
        self._socket = create_socket(
            zmq.Context(),
            zmq.XPUB,
            immediate=1,  # Frames that queue while the daemon is absent would be taken for new ones.
            sndhwm=MAX_QUEUED_FRAMES,
            sndtimeo=_TRIGGER_TIMEOUT_S * 1000,
            tcp_maxrt=_UNACKNOWLEDGED_TIMEOUT_MS,
            **options,
        )
        self._first_frame_timeout_s = _ABSENT_DAEMON_TIMEOUT_S
        if endpoint.binds and connect_client(self._socket, endpoint.address):
            self._first_frame_timeout_s = _CONNECTED_DAEMON_TIMEOUT_S
        self._monitor = self._socket.get_monitor_socket(_MONITORED_EVENTS, "inproc://connections")
        if not endpoint.binds:
            try:
                attach_socket(self._socket, endpoint.address, bind=True)
            except FewsightError:
                self._monitor.close(linger=0)
                raise

    def wait_for_daemon(self, timeout_s: float) -> bool:
        """Return whether a daemon is subscribed, after waiting up to `timeout_s` for one."""
        self._first_frame_timeout_s = 0
        deadline, wait_ms = time.monotonic() + timeout_s, 0
        while True:
            ready_sockets = zmq.zmq_poll([(self._monitor, zmq.POLLIN), (self._socket, zmq.POLLIN)], wait_ms)
            for socket, _ in ready_sockets:
                if socket is self._monitor:
                    self._handle_connection_event()
                else:
                    self._is_subscribed = self._socket.recv().startswith(_SUBSCRIBE_FLAG)
            is_ready = self._is_subscribed and not self._is_disconnected
            wait_ms = 0 if is_ready else max(0, round((deadline - time.monotonic()) * 1000))
            if not (ready_sockets or wait_ms):
                return is_ready

    def wait_for_first_subscription(self) -> None:
        """Wait briefly on the first call, so that the first frame is not dropped. Later calls do not block."""
        self.wait_for_daemon(self._first_frame_timeout_s)

    def send(self, parts: Sequence[MessagePart], *, needs_daemon: bool) -> None:
        """With `needs_daemon`, wait for a daemon and for room in the queue, and raise FewsightError on a timeout."""
        # XPUB_NODROP covers a full queue, but not an absent subscriber.
        if needs_daemon and not self.wait_for_daemon(_TRIGGER_TIMEOUT_S):
            raise FewsightError(
                f"no daemon at {self._address} after {_TRIGGER_TIMEOUT_S} s, so the triggered frame was not sent"
            )
        self._socket.setsockopt(zmq.XPUB_NODROP, needs_daemon)
        try:
            self._socket.send_multipart(parts, copy=False)
        except zmq.Again:
            raise FewsightError("the daemon is not accepting frames, so the triggered frame was not sent") from None
        if needs_daemon and not self.wait_for_daemon(0):
            raise FewsightError("the daemon disconnected while the triggered frame was being sent")

    def close(self, timeout_s: float) -> None:
        """Flush the queue for up to `timeout_s`."""
        self.wait_for_daemon(0)  # A full monitor queue would block ZeroMQ's thread.
        self._socket.disable_monitor()
        self._monitor.close(linger=0)
        self._socket.close(linger=round(timeout_s * 1000))
        self._socket.context.term()

    def _handle_connection_event(self) -> None:
        message = recv_monitor_message(self._monitor)
        if message["event"] == zmq.EVENT_DISCONNECTED:
            self._connection_fds.discard(message["value"])
        else:
            self._connection_fds.add(message["value"])
        self._is_disconnected = not self._connection_fds
