"""Authentication and origin checks for HTTP requests."""

import hashlib
import hmac
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection

from fewsight.core.errors import FewsightError
from fewsight.transport.addresses import is_loopback_host

SESSION_COOKIE_NAME = "fewsight"
IDENTIFY_PATH = "/api/identify"

_MIN_TOKEN_LENGTH = 16
_TOKEN_EXAMPLE = "such as the output of `openssl rand -hex 16`"


class AuthFailure(NamedTuple):
    """The HTTP status code and the error message of a rejected request."""

    status: int
    reason: str


@dataclass(frozen=True)
class AuthPolicy:
    """Without a `token`, only local programs and the daemon's own pages are served."""

    token: str | None = field(default=None, repr=False)
    upload_token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for token in filter(None, (self.token, self.upload_token)):
            is_printable_ascii = token.isascii() and token.isprintable()
            if len(token) < _MIN_TOKEN_LENGTH or not is_printable_ascii or token != token.strip():
                raise FewsightError(
                    f"a token needs {_MIN_TOKEN_LENGTH} or more ASCII characters and no surrounding whitespace, "
                    f"{_TOKEN_EXAMPLE}"
                )
        if self.upload_token and self.token in (None, "", self.upload_token):
            raise FewsightError("FEWSIGHT_UPLOAD_TOKEN needs a different FEWSIGHT_TOKEN, to protect the other routes")

    def check_bind_host(self, host: str) -> None:
        """Raise `FewsightError` if listening on `host` would expose the API without a token."""
        if not (self.token or is_loopback_host(host)):
            raise FewsightError(f"the HTTP host {host} is not loopback, so set FEWSIGHT_TOKEN, {_TOKEN_EXAMPLE}")

    @property
    def session_cookie(self) -> str:
        """The console's credential. A page cannot add an Authorization header to its image requests."""
        return hashlib.sha256(f"console {self.token}".encode()).hexdigest()

    def check_request(self, request: HTTPConnection) -> AuthFailure | None:
        """Return why `request` is rejected, or None if it is allowed."""
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        bearer_token = credentials.strip() if scheme.lower() == "bearer" else None
        if _matches_secret(bearer_token, self.upload_token):
            is_upload = request.scope["path"] == IDENTIFY_PATH
            return None if is_upload else AuthFailure(403, f"this token allows only {IDENTIFY_PATH}")
        if origin is not None and origin.partition("://")[2].lower() != host.lower():
            return AuthFailure(403, "cross-origin requests are rejected")
        if not self.token:  # The Host check prevents DNS rebinding.
            is_local = _is_loopback_host_header(host)
            return None if is_local else AuthFailure(403, "without a token, only localhost is served")
        cookie = request.cookies.get(SESSION_COOKIE_NAME)
        if _matches_secret(bearer_token, self.token) or _matches_secret(cookie, self.session_cookie):
            return None
        return AuthFailure(401, "send the daemon's token, as the header Authorization: Bearer TOKEN")


def _matches_secret(candidate: str | None, secret: str | None) -> bool:
    return bool(candidate and secret and hmac.compare_digest(candidate.encode(), secret.encode()))


def _is_loopback_host_header(host: str) -> bool:
    try:
        return "@" not in host and is_loopback_host(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
