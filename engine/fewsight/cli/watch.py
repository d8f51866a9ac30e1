"""The `watch` command."""

import json
import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from fewsight.cli.options import JsonOption
from fewsight.cli.output import create_console, escape_control_characters, format_message
from fewsight.cli.process import handle_stop_signals
from fewsight.transport.addresses import DEFAULT_RESULTS_ADDRESS

if TYPE_CHECKING:
    from rich.text import Text

log = logging.getLogger(__name__)


def watch(
    results_address: Annotated[
        str, typer.Option("--results", help="The daemon's results address.")
    ] = DEFAULT_RESULTS_ADDRESS,
    cameras: Annotated[
        list[str] | None, typer.Option("--camera", help="Print only this camera's messages. Can be repeated.")
    ] = None,
    message_filter: Annotated[
        Literal["changes", "events", "all"],
        typer.Option("--show", help="`changes` omits a result with the same labels as the camera's previous result."),
    ] = "changes",
    after: Annotated[
        int | None, typer.Option("--after", min=0, help="Start with the stored events after this id, and miss none.")
    ] = None,
    as_json: JsonOption = False,
    key_path: Annotated[Path | None, typer.Option("--key", help="A key file from `fewsight keys`.")] = None,
) -> None:
    """Print a daemon's results and events. With --json, repeated results are printed too."""
    from fewsight.transport.subscriber import Subscriber

    with (
        handle_stop_signals(),
        Subscriber(
            results_address,
            cameras=cameras,
            results=message_filter != "events",
            status=not as_json,
            after=after,
            key=key_path,
        ) as messages,
    ):
        log.info("watching %s", results_address)
        if as_json:
            for message in messages:
                print(json.dumps(message, default=bytes.hex), flush=True)
        else:
            _print_lines(_drop_repeated_results(messages) if message_filter == "changes" else messages)


def _drop_repeated_results(messages: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    summaries_by_camera: dict[str, object] = {}
    for message in messages:
        if "seq" in message:
            summary = message.get("error") or [(o["label"], o.get("anomalous")) for o in message["objects"]]
            if summaries_by_camera.get(message["camera"]) == summary:
                continue
            summaries_by_camera[message["camera"]] = summary
        yield message


def _print_lines(messages: Iterable[Mapping[str, Any]]) -> None:
    console = create_console()
    for message in messages:
        if "heartbeat" not in message:
            console.print(_format_line(message), soft_wrap=True)


def _format_line(message: Mapping[str, Any]) -> "Text":
    from rich.text import Text

    latency = f"  {message['latency_ms']:.1f} ms" if "latency_ms" in message else ""
    camera = f"{escape_control_characters(message['camera'])}  "
    return Text.assemble((time.strftime("%H:%M:%S "), "dim"), camera, format_message(message), (latency, "dim"))
