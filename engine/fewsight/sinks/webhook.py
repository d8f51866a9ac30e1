"""The webhook sink: one HTTP POST of JSON for each message."""

import logging
import os
import re
import socket
import ssl
import uuid
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timezone
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from http.client import responses

from fewsight.sinks.base import PermanentDeliveryError, RetryAfterError, Sink
from fewsight.sinks.message import OutboundMessage
from fewsight.sinks.registry import SinkContext, SinkSettings, SinkType, validate_url

_REQUEST_TIMEOUT_S = 5.0
# The message itself may cause a status of 500, and must not block the messages behind it.
_MAX_ATTEMPTS_ON_INTERNAL_ERROR = 5
_MAX_RETRY_AFTER_S = 3600.0  # A wrong value must not silence the sink for days.
_EVENT_KEY_NAMESPACE = uuid.UUID("7d1c1f0e-5b0b-4c56-9d0e-3f6a2c8b9e41")
_RETRYABLE_CLIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_HEADER_NAME_PATTERN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)  # A token, as RFC 9110 defines it.
_FRAMING_HEADERS = ("content-length", "transfer-encoding")


class WebhookSink(Sink):
    def __init__(self, name: str, settings: SinkSettings, context: SinkContext) -> None:
        import httpx2

        super().__init__(name, include_results=settings.results)
        # These libraries log each request's URL and headers.
        for library in ("httpx2", "httpcore2"):
            logging.getLogger(library).setLevel(logging.WARNING)
        self._url = settings.to
        self._client = httpx2.Client(headers={"Content-Type": "application/json"}, timeout=_REQUEST_TIMEOUT_S)
        self._client.headers.update(_strip_headers(settings.headers))
        self._current_message: OutboundMessage | None = None
        self._idempotency_key = ""
        self._internal_error_count = 0

    def send(self, message: OutboundMessage) -> None:
        if message is not self._current_message:  # A retry keeps its key, so that the receiver can deduplicate.
            self._current_message = message
            self._idempotency_key = _create_idempotency_key(message)
            self._internal_error_count = 0
        status_code, retry_after_s = self._post_json(message.to_json())
        if HTTPStatus.OK <= status_code < HTTPStatus.MULTIPLE_CHOICES:
            return
        # The standard phrase is used because the server's own could echo the request.
        description = f"the server responded with {status_code} {responses.get(status_code, '')}".rstrip()
        is_retryable = status_code >= HTTPStatus.INTERNAL_SERVER_ERROR or status_code in _RETRYABLE_CLIENT_STATUSES
        # With this header, status 413 means a temporary limit, and status 500 does not blame the message.
        if retry_after_s is not None and (is_retryable or status_code == HTTPStatus.REQUEST_ENTITY_TOO_LARGE):
            raise RetryAfterError(f"{description}, and asks for a retry in {retry_after_s:.0f} s", retry_after_s)
        self._internal_error_count += status_code == HTTPStatus.INTERNAL_SERVER_ERROR
        if is_retryable and self._internal_error_count < _MAX_ATTEMPTS_ON_INTERNAL_ERROR:
            raise OSError(description)
        raise PermanentDeliveryError(description)

    def release_resources(self) -> None:
        self._client.close()

    def _post_json(self, body: bytes) -> tuple[int, float | None]:
        """Return the status code and the `Retry-After` delay. The library's error texts can quote headers."""
        import httpx2

        headers = {"Idempotency-Key": self._idempotency_key}
        try:
            with self._client.stream("POST", self._url, content=body, headers=headers) as response:
                for _ in response.iter_raw():  # Draining the body lets the connection be reused.
                    pass
                return response.status_code, _parse_retry_after(response.headers)
        except (httpx2.LocalProtocolError, httpx2.UnsupportedProtocol, httpx2.InvalidURL, ValueError) as error:
            cause = type(error).__name__
            raise PermanentDeliveryError(f"the request is invalid ({cause}); check the URL and headers") from None
        except httpx2.HTTPError as error:
            raise OSError(_describe_network_error(error)) from None


def _create_idempotency_key(message: OutboundMessage) -> str:
    """An event's key derives from its id, so that it is the same when a later daemon sends the event again."""
    event = message.message
    if message.kind == "event" and event.get("id") is not None:
        return str(uuid.uuid5(_EVENT_KEY_NAMESPACE, f"{event['id']} {event['time']!r} {event['camera']}"))
    return str(uuid.uuid4())


def _parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the delay in seconds, from a number of seconds or an HTTP date. Return None if there is no valid one."""
    value = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", value, re.ASCII):
        return min(float(value), _MAX_RETRY_AFTER_S)
    if retry_time := _parse_http_date(value):
        now = _parse_http_date(headers.get("date", "")) or datetime.now(timezone.utc)  # The clocks may differ.
        return min(max((retry_time - now).total_seconds(), 0), _MAX_RETRY_AFTER_S)
    return None


def _parse_http_date(text: str) -> datetime | None:
    with suppress(ValueError, OverflowError):
        moment = parsedate_to_datetime(text)
        return moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)
    return None


def _describe_network_error(error: BaseException) -> str:
    """Return the error's type and the operating system's reason, neither of which can contain a credential."""
    cause: BaseException | None = error
    while cause and not (isinstance(cause, OSError) and cause.errno):
        cause = cause.__cause__ or cause.__context__
    if not isinstance(cause, OSError):
        return type(error).__name__
    reason = cause.strerror if isinstance(cause, ssl.SSLError | socket.gaierror) else os.strerror(cause.errno or 0)
    return f"{type(error).__name__}: {reason}"


def _strip_headers(headers: dict[str, str]) -> dict[str, str]:
    """Remove surrounding spaces and tabs, which HTTP does not count as part of a name or value."""
    return {name.strip(" \t"): value.strip(" \t") for name, value in headers.items()}


def _validate_settings(settings: SinkSettings) -> None:
    validate_url(settings.to)
    for name, value in _strip_headers(settings.headers).items():
        if not _HEADER_NAME_PATTERN.fullmatch(name):  # The name is not quoted: it may be a whole header line.
            raise ValueError('a header name has only letters, digits and hyphens, as in headers.X-Token = "0123"')
        if name.lower() in _FRAMING_HEADERS:
            raise ValueError(f"the header {name} is computed for each request; remove it")
        if not (value.isascii() and value.isprintable()):
            raise ValueError(f"the value of the header {name} must be plain ASCII, on one line")


SINK_TYPE = SinkType(
    kind="webhook",
    schemes=("http", "https"),
    usage="an http:// or https:// URL",
    create=WebhookSink,
    validate=_validate_settings,
    accepts_headers=True,
)
