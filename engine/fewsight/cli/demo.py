"""The `demo` command."""

from pathlib import Path
from typing import Any

from fewsight.cli.options import OutputOption
from fewsight.cli.output import create_console, escape_control_characters, format_message


def demo(output_path: OutputOption = Path("fewsight-demo.png")) -> None:
    """Run a daemon on synthetic images, and save them with its predictions. It needs no camera or gallery."""
    from fewsight.demo.runner import run_demo

    console = create_console()

    def print_result(true_label: str, result: dict[str, Any]) -> None:
        console.print(f"  {true_label:<7} ->", format_message(result), f"in {result['latency_ms']:.0f} ms")

    run_demo(output_path, print_result)
    next_step = "Next, with your own images: fewsight serve --gallery DIRECTORY"
    console.print(f"Saved {escape_control_characters(output_path)}. {next_step}", soft_wrap=True)
