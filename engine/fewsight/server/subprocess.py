"""Run a daemon as a child process on loopback, for `demo`, `bench` and tests."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from fewsight.core.errors import FewsightError

FEWSIGHT_COMMAND = (sys.executable, "-m", "fewsight")

_HOST = "127.0.0.1"
_POLL_INTERVAL_S = 0.02
_HTTP_TIMEOUT_S = 30
# The daemon binds port 0, and logs the ports that it was assigned.
_ADDRESS_OPTIONS = (
    f"--frames=sub+bind:tcp://{_HOST}:0",
    f"--frames=pull+bind:tcp://{_HOST}:0",
    f"--results=tcp://{_HOST}:0",
    f"--http={_HOST}:0",
)
_STARTUP_LOG_PATTERN = re.compile(
    r"(?P<live>sub\+bind:tcp://[\d.:]+), (?P<lossless>pull\+bind:tcp://[\d.:]+)"
    r".*results on (?P<results>[^\s,]+), console on http://\S+:(?P<http_port>\d+)\D",
    re.DOTALL,
)

_port_reservations: list[socket.socket] = []


@dataclass(frozen=True)
class DaemonProcess:
    """A running daemon. `live_endpoint` and `lossless_endpoint` are its two `--frames` values."""

    process: subprocess.Popen[bytes]
    live_endpoint: str
    lossless_endpoint: str
    results_address: str
    http_port: int
    log_path: Path

    @property
    def url(self) -> str:
        return f"http://{_HOST}:{self.http_port}"

    def get_status(self) -> dict[str, Any]:
        """Return the body of `/readyz`, or `{"ready": False}` if the daemon does not respond."""
        with closing(HTTPConnection(_HOST, self.http_port, timeout=_HTTP_TIMEOUT_S)) as connection:
            try:
                connection.request("GET", "/readyz")
                return json.load(connection.getresponse())
            except (OSError, HTTPException):
                return {"ready": False}


def reserve_ports(count: int) -> list[int]:
    """Reserve loopback TCP ports until this process exits, for servers that need a fixed address.

    Each port is held by a socket that is bound but does not listen. Linux never assigns such a port automatically,
    and refuses connections to it, but a server that sets SO_REUSEADDR can bind it, any number of times.
    """
    reservations = [socket.socket() for _ in range(count)]
    for reservation in reservations:
        reservation.bind((_HOST, 0))
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    _port_reservations.extend(reservations)
    return [reservation.getsockname()[1] for reservation in reservations]


@contextmanager
def start_daemon(*arguments: str | Path, env: Mapping[str, str] | None = None) -> Iterator[DaemonProcess]:
    """Run `fewsight serve` with `arguments`, and wait until it is ready. It inherits no tokens; pass them in `env`."""
    environment = {**os.environ, "FEWSIGHT_TOKEN": "", "FEWSIGHT_UPLOAD_TOKEN": "", **(env or {})}
    with tempfile.TemporaryDirectory() as state_directory:
        log_path = Path(state_directory, "log")
        command = [*FEWSIGHT_COMMAND, "serve", *_ADDRESS_OPTIONS, "--state", state_directory, *arguments]
        with log_path.open("wb") as log_file:
            process = subprocess.Popen(command, stderr=log_file, env=environment)
        try:
            yield _wait_until_ready(process, log_path)
        finally:
            process.terminate()
            process.wait()


def _wait_until_ready(process: subprocess.Popen[bytes], log_path: Path) -> DaemonProcess:
    while process.poll() is None:
        if match := _STARTUP_LOG_PATTERN.search(log_path.read_text(errors="replace")):
            http_port = int(match["http_port"])
            daemon = DaemonProcess(process, match["live"], match["lossless"], match["results"], http_port, log_path)
            if daemon.get_status()["ready"]:
                return daemon
        time.sleep(_POLL_INTERVAL_S)
    raise FewsightError(f"the daemon did not start:\n{log_path.read_text(errors='replace')}")
