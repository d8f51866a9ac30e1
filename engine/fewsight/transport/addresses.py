"""Default addresses and address parsing. It does not import ZeroMQ, because the CLI loads it for `--help`."""

import ipaddress
from dataclasses import dataclass

from fewsight.core.errors import FewsightError

DEFAULT_FRAMES_ADDRESS = "tcp://127.0.0.1:5555"
DEFAULT_FRAME_ENDPOINT = f"sub+bind:{DEFAULT_FRAMES_ADDRESS}"
DEFAULT_RESULTS_ADDRESS = "tcp://127.0.0.1:5556"
DEFAULT_HTTP_ADDRESS = "127.0.0.1:5580"

_MAX_PORT = 65535


@dataclass(frozen=True)
class FrameEndpoint:
    """A socket on which the daemon receives frames: one `--frames` value."""

    kind: str
    binds: bool
    address: str

    @classmethod
    def parse(cls, text: str) -> "FrameEndpoint":
        prefix, _, address = text.partition(":")
        kind, _, mode = prefix.partition("+")
        if kind not in ("sub", "pull", "imagezmq") or mode not in ("bind", "connect") or "://" not in address:
            raise FewsightError(
                f"cannot parse the frame source {text!r}. Write KIND+MODE:ADDRESS, where KIND is sub, pull or "
                f"imagezmq and MODE is bind or connect, such as {DEFAULT_FRAME_ENDPOINT}"
            )
        return cls(kind, mode == "bind", address)

    @property
    def is_lossless(self) -> bool:
        """Whether senders get back-pressure. An imagezmq camera that connects waits for a reply to each frame."""
        return self.kind == "pull" or (self.kind == "imagezmq" and self.binds)

    def __str__(self) -> str:
        return f"{self.kind}+{'bind' if self.binds else 'connect'}:{self.address}"


def is_loopback_address(address: str) -> bool:
    """Return whether the ZeroMQ `address` is reachable only from this host."""
    protocol, _, host_and_port = address.partition("://")
    return protocol in ("ipc", "inproc") or is_loopback_host(host_and_port.rpartition(":")[0].strip("[]"))


def is_loopback_host(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def parse_host_and_port(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > _MAX_PORT:
        raise FewsightError(f"cannot parse the address {text!r}; write HOST:PORT, such as {DEFAULT_HTTP_ADDRESS}")
    return host.strip("[]"), int(port)
