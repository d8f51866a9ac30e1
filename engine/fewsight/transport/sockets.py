"""Create, bind and connect ZeroMQ sockets, with errors that name the address."""

import socket as os_socket
import sys
from contextlib import suppress

import zmq
from zmq.utils.monitor import recv_monitor_message

from fewsight.core.errors import FewsightError

# The daemon acknowledges a subscription to a topic with this prefix, with one message on that topic.
SYNC_TOPIC_PREFIX = b"\0sync/"
# It answers a subscription to this prefix, an event id, a slash and any bytes with the events after that id.
REPLAY_TOPIC_PREFIX = b"\0replay/"
# The kernel's buffer at each end of a lossless connection. A fixed size bounds what a disconnection can discard.
LOSSLESS_BUFFER_BYTES = 512 * 2**10
MAX_QUEUED_FRAMES = 16  # By a camera's ZeroMQ.
HANDSHAKE_TIMEOUT_MS = 5000
HANDSHAKE_FAILURES = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL

# A host that has lost power sends nothing. Once it is back, it resets the connection at the next keepalive probe, so
# the count can be high enough for a connection to survive an outage of the network. ZMTP heartbeats are not an option:
# libzmq 4.3.5 aborts when one is due while the receive queue is full.
_DEFAULT_OPTIONS = {
    "linger": 0,
    "tcp_keepalive": 1,
    "tcp_keepalive_idle": 3,
    "tcp_keepalive_intvl": 2,
    "tcp_keepalive_cnt": 30,
    "connect_timeout": 5000,  # Otherwise the kernel waits up to a minute between its attempts.
}


def create_socket(context: zmq.Context, socket_type: int, **options: int | bytes) -> zmq.Socket:
    """Create a socket with `options`, which are ZeroMQ's option names in lowercase."""
    socket = context.socket(socket_type)
    for name, value in {**_DEFAULT_OPTIONS, **options}.items():
        setattr(socket, name, value)
    return socket


def attach_socket(socket: zmq.Socket, address: str, *, bind: bool) -> zmq.Socket:
    """Bind or connect `socket`, and return it. On failure it is closed."""
    socket.ipv6 = "[" in address
    try:
        (socket.bind if bind else socket.connect)(address)
    except zmq.ZMQError as error:
        socket.close(linger=0)
        is_in_use = error.errno == zmq.EADDRINUSE
        remedy = "Is another fewsight running?" if is_in_use else "An address looks like tcp://127.0.0.1:5555."
        action = "listen on" if bind else "connect to"
        raise FewsightError(f"cannot {action} {address}: {zmq.strerror(error.errno or 0)}. {remedy}") from error
    return socket


def connect_client(socket: zmq.Socket, address: str) -> bool:
    """Connect `socket`, and return whether a daemon completed the handshake. If not, ZeroMQ keeps reconnecting.

    Raises:
        FewsightError: The address is invalid, or the daemon rejected the client.
    """
    events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED | HANDSHAKE_FAILURES
    with socket.get_monitor_socket(events) as monitor:
        attach_socket(socket, address, bind=False)
        event = recv_monitor_message(monitor)["event"] if monitor.poll(HANDSHAKE_TIMEOUT_MS) else 0
        socket.disable_monitor()
    if event & HANDSHAKE_FAILURES:
        socket.close(linger=0)
        raise create_handshake_error(event, address)
    return event == zmq.EVENT_HANDSHAKE_SUCCEEDED


def create_handshake_error(event: int, address: str) -> FewsightError:
    """Describe a monitor event that is one of `HANDSHAKE_FAILURES`."""
    is_key_rejected = event == zmq.EVENT_HANDSHAKE_FAILED_AUTH
    cause = "does not allow this key" if is_key_rejected else "and this client must both use keys, or neither"
    return FewsightError(f"the daemon at {address} {cause}; see `fewsight keys --help`")


def duplicate_socket(fd: int) -> os_socket.socket | None:
    """Return another handle to one of ZeroMQ's connections, or None if ZeroMQ has closed `fd`."""
    try:
        duplicate_fd = os_socket.dup(fd)
    except OSError:
        return None
    try:
        return os_socket.socket(fileno=duplicate_fd)
    except OSError:  # The number now belongs to a file.
        os_socket.close(duplicate_fd)
        return None


def count_unread_bytes(fd: int) -> int:
    """Return the bytes that have arrived on a connection, and that ZeroMQ has not read. It is 0 once `fd` is closed."""
    return _read_queue_length(fd, "FIONREAD")


def count_unacknowledged_bytes(connection: os_socket.socket) -> int:
    """Return the bytes that were written to `connection`, and that the peer's host has not acknowledged."""
    return _read_queue_length(connection.fileno(), "TIOCOUTQ")


def _read_queue_length(fd: int, request_name: str) -> int:
    if sys.platform != "win32":
        import fcntl
        import termios

        with suppress(OSError, ValueError):
            return int.from_bytes(fcntl.ioctl(fd, getattr(termios, request_name), bytes(4)), sys.byteorder)
    return 0
