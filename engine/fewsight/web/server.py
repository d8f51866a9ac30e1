"""The daemon's HTTP server. It listens from the start, so that a port in use is reported before the model loads."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import uvicorn
from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fewsight.core.errors import FewsightError
from fewsight.server.service import RecognitionService
from fewsight.transport.addresses import parse_host_and_port
from fewsight.web.api.app import create_app
from fewsight.web.auth import IDENTIFY_PATH, AuthPolicy

_CONSOLE_DIRECTORY = Path(__file__).with_name("console")
_MAX_CONNECTIONS = 512
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}
# A third-party page may upload. It has to send the upload token, which no browser adds by itself.
_UPLOAD_HEADERS = {"Access-Control-Allow-Origin": "*", "Access-Control-Allow-Headers": "Authorization"}


class HttpServer:
    def __init__(self, address: str, auth_policy: AuthPolicy) -> None:
        host, port = parse_host_and_port(address)
        auth_policy.check_bind_host(host)
        try:
            self._socket = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise FewsightError(
                f"cannot serve HTTP on {address}: {error.strerror}. Choose another with --http."
            ) from error
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
        self.address = f"{address.rpartition(':')[0]}:{self._socket.getsockname()[1]}"
        self._auth_policy = auth_policy
        self._files = {f"/console/{file.name}": file for file in _CONSOLE_DIRECTORY.iterdir()}
        self._ready: tuple[RecognitionService, ASGIApp] | None = None
        options: dict[str, Any] = {"log_config": None, "log_level": "error", "lifespan": "off", "ws": "none"}
        options |= {"timeout_graceful_shutdown": 1, "limit_concurrency": _MAX_CONNECTIONS, "interface": "asgi3"}
        self._server = uvicorn.Server(uvicorn.Config(self._handle_request, **options))

    def run(self) -> None:
        self._server.run([self._socket])

    def stop(self) -> None:
        self._server.should_exit = True

    @contextmanager
    def attach_service(self, service: RecognitionService) -> Iterator[None]:
        """Outside this context, the daemon is not ready."""
        self._ready = service, create_app(service, self._auth_policy, lambda: self._ready is not None)
        try:
            yield
        finally:
            self._ready = None

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_upload = bool(self._auth_policy.upload_token) and scope["path"] == IDENTIFY_PATH

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in (_HEADERS | _UPLOAD_HEADERS if is_upload else _HEADERS).items():
                    headers.setdefault(name, value)
            await send(message)

        app = Response() if is_upload and scope["method"] == "OPTIONS" else self._select_app(HTTPConnection(scope))
        await app(scope, receive, send_with_headers)

    def _select_app(self, request: HTTPConnection) -> ASGIApp:
        path, auth_failure = request.scope["path"], self._auth_policy.check_request(request)
        service, api = self._ready or (None, None)
        if auth_failure and auth_failure.status != 401:
            return JSONResponse({"error": auth_failure.reason}, auth_failure.status)
        # These expose no user data, so probes and the sign-in page need no token.
        if path == "/healthz":
            return JSONResponse({"alive": True})
        if path == "/readyz":
            details = service.describe_progress() if service and not auth_failure else {}
            return JSONResponse({"ready": bool(service), **details}, 200 if service else 503)
        if path == "/":
            return FileResponse(_CONSOLE_DIRECTORY / "index.html", auth_failure.status if auth_failure else 200)
        if path.startswith("/console/"):
            file = self._files.get(path)
            return FileResponse(file) if file else JSONResponse({"error": "no such file"}, 404)
        if auth_failure:
            return JSONResponse({"error": auth_failure.reason}, auth_failure.status, {"WWW-Authenticate": "Bearer"})
        if service is None or api is None:
            return JSONResponse({"error": "the daemon is not ready"}, 503)
        if path == "/metrics":
            return Response(service.render_metrics(), media_type="text/plain; version=0.0.4")
        return api
