"""The `bench` command."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from fewsight.cli.options import JsonOption, ModelOptions, parse_size
from fewsight.cli.output import print_report


@dataclass(kw_only=True)
class BenchCommand(ModelOptions):
    """Measure this host's camera capacity, its latency under load, and the time of each stage."""

    gallery_directory: Annotated[
        Path | None, typer.Option("--gallery", help="The gallery directory.", show_default="a synthetic gallery")
    ] = None
    frame_size: Annotated[str, typer.Option("--size", help="The frame size.")] = "1280x720"
    frame_rate: Annotated[float, typer.Option("--fps", min=0.1, help="Frames a second from each camera.")] = 25
    duration_s: Annotated[float, typer.Option("--seconds", min=0.2, help="The duration of each load level.")] = 3
    as_json: JsonOption = False
    html_path: Annotated[Path, typer.Option("--html", help="The report, with a plot of latency against load.")] = Path(
        "fewsight-bench.html"
    )

    def run(self) -> None:
        from fewsight.bench.capacity import measure_capacity
        from fewsight.inference.embedder import Embedder

        # Built here, so that a download does not count against the daemon's start-up timeout.
        embedder = Embedder(self.create_model_config())
        model = self.model_name if embedder.refiner else str(embedder.path)
        del embedder  # The daemon needs its memory.
        serve_options = ["--model", model, "--device", self.device]
        frame_size = parse_size(self.frame_size, "--size")
        report = measure_capacity(self.gallery_directory, serve_options, frame_size, self.frame_rate, self.duration_s)
        print_report(report, self.as_json, self.html_path)
