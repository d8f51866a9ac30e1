"""Capture options, and the classification and redaction of source strings."""

import os
import re
from dataclasses import dataclass

from fewsight.core.geometry import Size

_SECRET_START = re.compile(r"[?#]|(?:pass(?:word|wd)?|pwd)=", re.IGNORECASE)  # Some recorders put it in the path.
_USER_AND_PASSWORD = re.compile(r"[^/?#:]*:[^=]*")


@dataclass(frozen=True)
class CaptureOptions:
    """None keeps the source's own value.

    Attributes:
        size: For USB cameras.
        fps: For cameras, the maximum frame rate. For files, the playback rate.
        exposure: For USB cameras, in milliseconds.
        allow_hardware_decoding: For network cameras. NVDEC does not report corrupt macroblocks, so it is opt-in.
    """

    size: Size | None = None
    fps: float | None = None
    exposure: float | None = None
    allow_hardware_decoding: bool = False


def is_url(source: str) -> bool:
    return "://" in source


def is_device(source: str) -> bool:
    """Decide by name, because an unplugged camera has no device node."""
    if source.isdecimal():
        return not os.path.exists(source)
    return source.startswith("/dev/") and not source.startswith("/dev/shm/")


def redact_url(source: str) -> str:
    """Return a URL without its user, password and query. Any other source is returned unchanged."""
    if not is_url(source):
        return source
    scheme, _, remainder = source.partition("://")
    credentials, _, location = remainder.rpartition("@")  # Not urlsplit, because passwords are often unescaped.
    if _SECRET_START.search(credentials) and not _USER_AND_PASSWORD.fullmatch(credentials):
        location = "..."  # The @ may be inside a query, in which case the text after it is secret too.
    return f"{scheme}://{_SECRET_START.split(location)[0]}"
