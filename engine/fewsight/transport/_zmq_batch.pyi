"""Implemented in cpp_ops/transport/zmq_batch.cpp. A `handle` is the `underlying` of an open pyzmq socket."""

from collections.abc import Callable, Sequence

def load_libzmq(get_symbol_address: Callable[[str], int | None]) -> None:
    """Resolve libzmq's functions. This must precede every other call."""

def receive_batch(
    handle: int, max_messages: int, max_bytes: int, max_parts: int, linger_ms: int = 0
) -> list[tuple[tuple[bytes | memoryview, ...], int, int]]:
    """Wait up to the socket's RCVTIMEO for one message, then add those that are already queued.

    If the first was already queued too, also add those that arrive within `linger_ms`.

    Returns, for each message, its first `max_parts` parts, its total part count, and its connection's file
    descriptor. Large parts are not copied. The batch ends with the message that reaches `max_bytes`.
    """

def send_batch(handle: int, parts: list[bytes], parts_per_message: int) -> None:
    """Send the concatenated parts of several messages on a ROUTER socket."""

class Publisher:
    def __init__(
        self, handle: int, sync_prefix: bytes, request_prefix: bytes, wildcard_prefixes: Sequence[bytes]
    ) -> None: ...
    def send_batch(self, parts: list[bytes]) -> bool:
        """Apply pending subscriptions, and send alternating topics and bodies. Returns False after `detach`."""

    def take_requests(self) -> list[bytes]:
        """Return the topics with `request_prefix` that were subscribed to since the last call."""

    def detach(self) -> None:
        """Wait for a send in progress, and stop using the socket, so that it can be closed."""
