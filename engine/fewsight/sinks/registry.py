"""Sink settings, and the lookup from a URL scheme to the module that implements it.

To add a kind of sink, add one module to this package that defines `SINK_TYPE = SinkType(...)`. Every module is
imported when settings are validated, so import the client library inside the sink's constructor.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

import fewsight.sinks
from fewsight.sinks.base import Sink

# No validation error quotes the URL, which may contain a password or a token.
INVALID_URL_MESSAGE = "write SCHEME://USER:PASSWORD@HOST:PORT/PATH, with / ? # in a password as %2F %3F %23"


@dataclass(frozen=True)
class SinkSettings:
    """One `[sinks.NAME]` table or `--sink` value. Construction raises `ValueError` for invalid settings.

    `to` is a URL or a file path. With `results`, the sink also receives the results of untriggered frames.
    """

    to: str = field(repr=False)
    results: bool = False
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    home_assistant: bool = True

    def __post_init__(self) -> None:
        sink_type = _find_sink_type(self.to)
        if self.headers and not sink_type.accepts_headers:
            raise ValueError("headers are for a webhook")
        if sink_type.validate:
            sink_type.validate(self)

    @property
    def kind(self) -> str:
        return _find_sink_type(self.to).kind


@dataclass(frozen=True)
class SinkContext:
    """The daemon's functions that a sink may call. `handle_command` takes a command's name and its JSON payload."""

    handle_command: Callable[[str, bytes], None]
    get_camera_statuses: Callable[[], Sequence[Mapping[str, Any]]]


@dataclass(frozen=True)
class SinkType:
    """Registers a kind of sink.

    Attributes:
        kind: The default name of a sink that is given with `--sink`.
        schemes: Lowercase URL schemes. The empty string matches a destination that is not a URL.
        usage: The form of `to`, for error messages.
        create: Builds the sink from its name, settings and context.
        validate: Raises `ValueError` for invalid settings. It must not perform I/O.
        accepts_headers: Whether `headers` may be set.
    """

    kind: str
    schemes: tuple[str, ...]
    usage: str
    create: Callable[[str, SinkSettings, SinkContext], Sink]
    validate: Callable[[SinkSettings], None] | None = None
    accepts_headers: bool = False


def create_sink(name: str, settings: SinkSettings, context: SinkContext) -> Sink:
    return _find_sink_type(settings.to).create(name, settings, context)


def validate_url(url: str) -> None:
    """Raise `ValueError` unless `url` has a valid host and port, and only printable characters."""
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna")
        is_valid = bool(host) and b" " not in host and parts.port != 0
    except ValueError:  # Its message can quote part of the password.
        is_valid = False
    if not (is_valid and unquote(parts.path).isprintable() and url.isprintable()):
        raise ValueError(INVALID_URL_MESSAGE)


@functools.cache
def _discover_sink_types() -> list[SinkType]:
    module_infos = pkgutil.iter_modules(fewsight.sinks.__path__, prefix="fewsight.sinks.")
    modules = [importlib.import_module(module_info.name) for module_info in module_infos]
    sink_types = [module.SINK_TYPE for module in modules if hasattr(module, "SINK_TYPE")]
    return sorted(sink_types, key=lambda sink_type: "" in sink_type.schemes)


def _find_sink_type(destination: str) -> SinkType:
    sink_types = _discover_sink_types()
    types_by_scheme = {scheme: sink_type for sink_type in sink_types for scheme in sink_type.schemes}
    prefix, colon, remainder = destination.partition(":")
    scheme = prefix.lower() if "://" in destination else ""
    # A URL with a missing slash would otherwise become a file path, and file errors quote the path.
    is_malformed_url = bool(colon) and prefix.lower() in types_by_scheme and not remainder.startswith("//")
    if not prefix or scheme not in types_by_scheme or is_malformed_url:
        *usages, last_usage = (sink_type.usage for sink_type in sink_types)
        raise ValueError(f"a sink is {', '.join(usages)}, or {last_usage}")
    return types_by_scheme[scheme]
