"""Assemble the routes, and give every error one form: `{"error": cause}`."""

import sqlite3
from collections.abc import Callable
from importlib.metadata import version

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fewsight.config.limits import MAX_JSON_BYTES, MAX_UPLOAD_BYTES
from fewsight.core.errors import FewsightError, NotFoundError, QueueFullError
from fewsight.server.commands import format_validation_errors
from fewsight.server.service import RecognitionService
from fewsight.web.api import cameras, events, gallery, identify, reports, unknowns
from fewsight.web.api.dependencies import ApiContext
from fewsight.web.api.schemas import ERROR_RESPONSES
from fewsight.web.auth import SESSION_COOKIE_NAME, AuthPolicy

_SESSION_MAX_AGE_S = 90 * 86_400
_STATUS_CODES = {NotFoundError: 404, QueueFullError: 429, FewsightError: 400, OSError: 503, sqlite3.Error: 503}


def create_app(service: RecognitionService, auth_policy: AuthPolicy, is_running: Callable[[], bool]) -> ASGIApp:
    # FastAPI's own pages load scripts from the internet, so they are off.
    app = FastAPI(
        title="fewsight", version=version("fewsight"), docs_url=None, redoc_url=None, responses=ERROR_RESPONSES
    )
    app.state.context = ApiContext(service, is_running)
    documented_auth = [Depends(HTTPBearer(auto_error=False))]  # `AuthPolicy` has already checked it.
    for module in (identify, cameras, gallery, unknowns, events, reports):
        app.include_router(module.router, prefix="/api", dependencies=documented_auth)
    for error_type in (*_STATUS_CODES, HTTPException, RequestValidationError):
        app.add_exception_handler(error_type, _create_error_response)

    @app.post("/api/session", status_code=204, dependencies=documented_auth, tags=["access"])
    def sign_in(request: Request, response: Response) -> None:
        """Exchange the token for a cookie, as the console does."""
        is_https = request.headers.get("origin", "").startswith("https:")
        response.set_cookie(
            SESSION_COOKIE_NAME,
            auth_policy.session_cookie,
            _SESSION_MAX_AGE_S,
            httponly=True,
            samesite="strict",
            secure=is_https,
        )

    return _limit_body_size(app)


def _create_error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code)
    if isinstance(error, RequestValidationError):
        cause, status = format_validation_errors(list(error.errors())), 422
    else:
        cause, status = (
            str(error),
            next(status for error_type, status in _STATUS_CODES.items() if isinstance(error, error_type)),
        )
    return JSONResponse({"error": cause.encode(errors="backslashreplace").decode()}, status)


def _limit_body_size(app: ASGIApp) -> ASGIApp:
    async def limited_app(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Request(scope).headers
        limit = MAX_UPLOAD_BYTES if headers.get("content-type", "").startswith("multipart/") else MAX_JSON_BYTES
        declared_bytes, received_bytes = int(headers.get("content-length", 0)), 0

        async def receive_within_limit() -> Message:
            nonlocal received_bytes
            if declared_bytes <= limit:
                message = await receive()
                received_bytes += len(message.get("body", b""))
                if received_bytes <= limit:
                    return message
            raise HTTPException(413, f"the request is over the limit of {limit // 2**20} MiB")

        await app(scope, receive_within_limit, send)

    return limited_app
