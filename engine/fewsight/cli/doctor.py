"""The `doctor` command."""

import json
from dataclasses import dataclass
from pathlib import Path

import typer

from fewsight.cli.options import JsonOption, OptionalGalleryOption
from fewsight.cli.output import create_console, escape_control_characters
from fewsight.cli.serve import DaemonOptions
from fewsight.diagnostics.results import CheckResult

_STYLES_BY_STATUS = {"ok": "green", "warning": "bold yellow", "failed": "bold red", "skipped": "dim"}
_STATUS_WIDTH, _NAME_WIDTH = 8, 15


@dataclass(kw_only=True)
class DoctorCommand(DaemonOptions):
    """Check the installation, GPU, model, gallery, state directory and ports. The exit status is 1 on a failure."""

    gallery_directory: OptionalGalleryOption = None
    as_json: JsonOption = False

    def run(self) -> None:
        from fewsight.diagnostics.checks import run_checks

        results = []
        for result in run_checks(
            lambda: self.create_settings(self.gallery_directory or Path()),
            self.get_frame_endpoints(),
            self.results_address,
            self.http_address,
            has_gallery=self.gallery_directory is not None,
        ):
            results.append(result)
            if not self.as_json:
                _print_result(result)
        has_passed = all(result.status != "failed" for result in results)
        if self.as_json:
            print(json.dumps({"ok": has_passed, "checks": [result.serialize() for result in results]}))
        raise typer.Exit(0 if has_passed else 1)


def _print_result(result: CheckResult) -> None:
    from rich.text import Text

    status = (result.status.ljust(_STATUS_WIDTH), _STYLES_BY_STATUS[result.status])
    detail = escape_control_characters(" ".join(result.detail.split()))
    line = Text.assemble(status, result.name.ljust(_NAME_WIDTH), detail)
    if result.remedy:
        line.append("\n" + " " * (_STATUS_WIDTH + _NAME_WIDTH) + escape_control_characters(result.remedy), "bold")
    create_console().print(line, soft_wrap=True)
