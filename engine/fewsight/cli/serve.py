"""The `serve` command."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from fewsight.cli.options import GalleryOption, PipelineOptions
from fewsight.cli.process import LogFormat, configure_logging, handle_stop_signals
from fewsight.core.errors import FewsightError
from fewsight.sinks.registry import SinkSettings
from fewsight.transport.addresses import (
    DEFAULT_FRAME_ENDPOINT,
    DEFAULT_HTTP_ADDRESS,
    DEFAULT_RESULTS_ADDRESS,
    FrameEndpoint,
)
from fewsight.utils.garbage_collection import freeze_allocations

_ACCESS_PANEL = "ZeroMQ on a non-loopback address"


@dataclass(kw_only=True)
class DaemonOptions(PipelineOptions):
    """The options of `serve` that `doctor` checks."""

    frame_endpoints: Annotated[
        list[str] | None,
        typer.Option(
            "--frames",
            help="KIND+MODE:ADDRESS. KIND is sub (live), pull (lossless) or imagezmq; MODE is bind or connect. "
            "Can be repeated.",
            show_default=DEFAULT_FRAME_ENDPOINT,
        ),
    ] = None
    results_address: Annotated[
        str, typer.Option("--results", help="The address on which results and events are published.")
    ] = DEFAULT_RESULTS_ADDRESS
    http_address: Annotated[
        str,
        typer.Option("--http", help="HOST:PORT of the console and API. A non-loopback host requires FEWSIGHT_TOKEN."),
    ] = DEFAULT_HTTP_ADDRESS

    def get_frame_endpoints(self) -> list[str]:
        return self.frame_endpoints or [DEFAULT_FRAME_ENDPOINT]


@dataclass(kw_only=True)
class ServeCommand(DaemonOptions):
    """Run the daemon: recognize the objects in camera frames, and publish the results."""

    gallery_directory: GalleryOption
    sink_targets: Annotated[
        list[str] | None,
        typer.Option("--sink", help="Also send events to mqtt://HOST, a webhook or a file. Can be repeated."),
    ] = None
    key_directory: Annotated[
        Path | None, typer.Option("--keys", help="A directory from `fewsight keys`.", rich_help_panel=_ACCESS_PANEL)
    ] = None
    trusted_network: Annotated[
        bool, typer.Option("--trusted-network", help="Accept clients without keys.", rich_help_panel=_ACCESS_PANEL)
    ] = False
    log_format: Annotated[LogFormat, typer.Option("--log-format")] = "text"

    def run(self) -> None:
        configure_logging(self.log_format)
        settings = self.create_settings(self.gallery_directory)
        endpoints = [FrameEndpoint.parse(text) for text in self.get_frame_endpoints()]
        with handle_stop_signals():
            with freeze_allocations():
                from fewsight.server.daemon import Daemon
                from fewsight.storage.state_directory import get_default_state_directory
                from fewsight.transport.curve_auth import CurveAuthConfig
                from fewsight.web.auth import AuthPolicy
                from fewsight.web.server import HttpServer

            state_directory = (settings.state or get_default_state_directory(settings.gallery)).expanduser()
            sinks = _merge_sinks(settings.sinks, self.sink_targets or [])
            settings = dataclasses.replace(settings, state=state_directory, sinks=sinks)
            # Tokens are not flags, because every user of the host can read a command line.
            auth_policy = AuthPolicy(os.environ.get("FEWSIGHT_TOKEN"), os.environ.get("FEWSIGHT_UPLOAD_TOKEN"))
            curve_auth = CurveAuthConfig(self.key_directory, self.trusted_network)
            daemon = Daemon(settings, endpoints, self.results_address, curve_auth)
            daemon.run(HttpServer(self.http_address, auth_policy))


def _merge_sinks(configured: Mapping[str, SinkSettings], targets: Sequence[str]) -> dict[str, SinkSettings]:
    """Add a sink for each `--sink` value. It is named after its kind, because its URL may contain a secret."""
    sinks = dict(configured)
    for target in targets:
        try:
            sink = SinkSettings(target)
        except ValueError as error:
            raise FewsightError(f"--sink: {error}") from None
        sinks[f"{sink.kind} {len(sinks) + 1}" if sink.kind in sinks else sink.kind] = sink
    return sinks
