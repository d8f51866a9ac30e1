"""Check that a daemon could bind its addresses."""

import errno
import functools
import json
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from http.client import HTTPConnection, HTTPException

from fewsight.diagnostics.results import CheckProblem, CheckResult, run_check
from fewsight.transport.addresses import FrameEndpoint, parse_host_and_port

_REMEDIES_BY_ERRNO: dict[int | None, str] = {
    errno.EADDRINUSE: "Stop the process that listens there (`ss -ltnp` names it), or choose another port with {flag}.",
    errno.EACCES: "Choose a port above 1023 with {flag}.",
}
_DEFAULT_REMEDY = "Set {flag} to an address of this host, such as 127.0.0.1."
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_PROBE_TIMEOUT_S = 1
_MAX_RESPONSE_BYTES = 2**20


def check_ports(frame_endpoints: Sequence[str], results_address: str, http_address: str) -> Iterator[CheckResult]:
    """All sockets stay bound until the last check, so that two flags with the same port conflict."""
    with ExitStack() as sockets:
        checker = _PortChecker(sockets)
        yield run_check("--http", lambda: checker.bind_http(http_address))
        for text in frame_endpoints:
            yield run_check("--frames", functools.partial(checker.bind_frame_endpoint, text))
        yield run_check("--results", lambda: checker.bind_zeromq("--results", results_address))


class _PortChecker:
    """Call `bind_http` first: it detects a running daemon, whose ports are warnings instead of failures."""

    def __init__(self, sockets: ExitStack) -> None:
        self._sockets = sockets
        self._is_daemon_running = False

    def bind_http(self, address: str) -> str:
        host, port = parse_host_and_port(address)
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._sockets.enter_context(socket.create_server((host, port), family=family))
        except OSError as error:
            self._is_daemon_running = error.errno == errno.EADDRINUSE and _is_daemon_listening(host, port)
            raise self._create_bind_problem("--http", address, error.errno) from error
        return f"{address} is free"

    def bind_frame_endpoint(self, text: str) -> str:
        endpoint = FrameEndpoint.parse(text)
        if not endpoint.binds:
            raise CheckProblem("skipped", f"the daemon connects to {endpoint.address}, and binds no port")
        return self.bind_zeromq("--frames", endpoint.address)

    def bind_zeromq(self, flag: str, address: str) -> str:
        import zmq

        if "://" not in address:
            raise CheckProblem("failed", f"cannot parse the address {address!r}", "Write tcp://HOST:PORT.")
        if not address.startswith("tcp://"):  # Binding an ipc:// address would unlink a running daemon's socket.
            raise CheckProblem("skipped", f"{address} is not a TCP port")
        context = self._sockets.enter_context(zmq.Context())
        listener = self._sockets.enter_context(context.socket(zmq.PUB))
        listener.setsockopt(zmq.IPV6, "[" in address)
        try:
            listener.bind(address)
        except zmq.ZMQError as error:
            raise self._create_bind_problem(flag, address, error.errno) from error
        return f"{address} is free"

    def _create_bind_problem(self, flag: str, address: str, error_number: int | None) -> CheckProblem:
        if error_number == errno.EADDRINUSE and self._is_daemon_running:
            remedy = f"To start a second daemon, choose another port with {flag}."
            return CheckProblem("warning", f"{address} is in use, and a fewsight daemon is running", remedy)
        detail = f"{address} is in use" if error_number == errno.EADDRINUSE else f"cannot listen on {address}"
        return CheckProblem("failed", detail, _REMEDIES_BY_ERRNO.get(error_number, _DEFAULT_REMEDY).format(flag=flag))


def _is_daemon_listening(host: str, port: int) -> bool:
    with closing(HTTPConnection(_LOOPBACK_BY_WILDCARD.get(host, host), port, timeout=_PROBE_TIMEOUT_S)) as connection:
        try:
            connection.request("GET", "/readyz")
            body = json.loads(connection.getresponse().read(_MAX_RESPONSE_BYTES))
        except (OSError, HTTPException, ValueError):
            return False
    return isinstance(body, dict) and "ready" in body
