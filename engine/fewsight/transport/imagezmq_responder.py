"""Reply to imagezmq's REQ senders, each of which waits for the reply to its last frame without a timeout."""

import secrets
import time
from collections.abc import Sequence

import zmq

from fewsight.transport import batch_io
from fewsight.transport.codec import MessagePart
from fewsight.transport.sockets import create_socket

ReceivedMessage = tuple[tuple[MessagePart, ...], int, int]

ENVELOPE_PART_COUNT = 2  # A ROUTER socket prefixes a request with a routing id and an empty delimiter.

_REPLY = b"OK"
_PROBE_INTERVAL_S = 1.0
_ROUTING_NUMBER_BYTES = 4
_ROUTING_NUMBER_COUNT = 2 ** (8 * _ROUTING_NUMBER_BYTES)


class ImagezmqResponder:
    """Replies on a ROUTER socket, also to the senders whose request an earlier daemon took.

    Such a sender reconnects and stays silent, so a silent peer gets one unsolicited reply. A REQ socket that is not
    waiting for a reply discards it. A ROUTER socket does not list its peers, but it numbers them consecutively. So a
    probe connects periodically, and the numbers between those of two probes are the peers that connected in between.

    Create it before binding `router`.
    """

    def __init__(self, router: zmq.Socket) -> None:
        self._router = router
        self._probe_token = secrets.token_bytes(16)
        self._probe_address = f"inproc://{secrets.token_hex(16)}"
        router.bind(self._probe_address)
        self._connect_probe()
        self._probe_number = _get_routing_number(router.recv_multipart()[0])
        self._close_probe()
        self._new_peer_ids: set[bytes] = set()  # Connected before the last probe, and silent since.
        self._active_peer_ids: set[bytes] = set()

    def select_requests(self, messages: list[ReceivedMessage]) -> list[ReceivedMessage]:
        """Return `messages` without the probe's. Call it after every receive, including one that timed out."""
        self._active_peer_ids.update(bytes(parts[0]) for parts, _, _ in messages)
        if not self._probe.closed:
            for index, (parts, _, _) in enumerate(messages):
                if parts[-1] == self._probe_token:
                    self._release_silent_peers(_get_routing_number(parts[0]))
                    return messages[:index] + messages[index + 1 :]
        elif time.monotonic() >= self._next_probe_time:
            self._connect_probe()
        return messages

    def send_replies(self, requests: Sequence[ReceivedMessage]) -> None:
        """An invalid request gets a reply too."""
        self._send_envelopes([parts[:ENVELOPE_PART_COUNT] for parts, _, _ in requests])

    def close(self) -> None:
        self._probe.close()

    def _send_envelopes(self, envelopes: Sequence[Sequence[MessagePart]]) -> None:
        if parts := [bytes(part) for envelope in envelopes for part in (*envelope, _REPLY)]:
            batch_io.send_batch(self._router.underlying, parts, ENVELOPE_PART_COUNT + 1)

    def _connect_probe(self) -> None:
        self._probe = create_socket(self._router.context, zmq.DEALER)
        self._probe.connect(self._probe_address)
        self._probe.send(self._probe_token)

    def _close_probe(self) -> None:
        self._probe.close()
        self._next_probe_time = time.monotonic() + _PROBE_INTERVAL_S

    def _release_silent_peers(self, probe_number: int) -> None:
        self._close_probe()
        self._send_envelopes([(peer_id, b"") for peer_id in self._new_peer_ids - self._active_peer_ids])
        new_peer_count = (probe_number - self._probe_number - 1) % _ROUTING_NUMBER_COUNT
        new_peer_ids = {_get_routing_id(self._probe_number + 1 + index) for index in range(new_peer_count)}
        self._new_peer_ids, self._active_peer_ids = new_peer_ids - self._active_peer_ids, set()
        self._probe_number = probe_number


def _get_routing_number(routing_id: MessagePart) -> int:
    """A generated routing id is a zero byte and a big-endian number."""
    return int.from_bytes(routing_id, "big")


def _get_routing_id(number: int) -> bytes:
    return (number % _ROUTING_NUMBER_COUNT).to_bytes(1 + _ROUTING_NUMBER_BYTES, "big")
