"""The `report` command."""

import contextlib
import itertools
import json
import logging
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fewsight.cli.options import GalleryOption, JsonOption, StateOption
from fewsight.cli.output import create_console, escape_control_characters, print_table
from fewsight.core.errors import FewsightError
from fewsight.reports import DEFAULT_MAX_REJECTS, MAX_REJECTS

if TYPE_CHECKING:
    from fewsight.reports.schema import Report
    from fewsight.storage.event_history import EventHistory

_STANDARD_OUTPUT = Path("-")
_INTERVAL_TABLE_WIDTH, _COLUMN_PADDING, _MIN_COLUMN_WIDTH = 66, 3, 5  # In characters, without its class columns.
_FILE_PANEL = "Files (- is standard output)"

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class ReportCommand:
    """Count the objects that passed, by class, camera and interval. It works with or without a running daemon."""

    gallery_directory: GalleryOption
    state_directory: StateOption = None
    since: Annotated[
        str | None,
        typer.Option(
            "--since",
            help="A local time such as 22:00, yesterday or '2027-01-07 06:00', or a duration before now such as 8h.",
            show_default="the oldest event",
        ),
    ] = None
    until: Annotated[
        str | None,
        typer.Option("--until", help="The end, which is excluded. As for --since.", show_default="the newest event"),
    ] = None
    cameras: Annotated[
        list[str] | None, typer.Option("--camera", help="Count only this camera or station. Can be repeated.")
    ] = None
    labels: Annotated[
        list[str] | None, typer.Option("--label", help="Count only this class, or _unknown. Can be repeated.")
    ] = None
    interval: Annotated[
        str | None, typer.Option("--interval", help="Such as 15m, 8h or 1d.", show_default="by the time range")
    ] = None
    max_rejects: Annotated[
        int, typer.Option("--rejects", min=0, max=MAX_REJECTS, help="How many rejects the page and the JSON list.")
    ] = DEFAULT_MAX_REJECTS
    as_json: JsonOption = False
    html_path: Annotated[
        Path | None,
        typer.Option("--html", help="Write a page with a chart and the rejects' images.", rich_help_panel=_FILE_PANEL),
    ] = None
    csv_path: Annotated[
        Path | None, typer.Option("--csv", help="Write the counts of objects.", rich_help_panel=_FILE_PANEL)
    ] = None
    crossings_csv_path: Annotated[
        Path | None,
        typer.Option("--crossings-csv", help="Write the counts of counting lines.", rich_help_panel=_FILE_PANEL),
    ] = None

    def run(self) -> None:
        from fewsight.gallery.metadata import load_metadata
        from fewsight.gallery.scanner import group_class_directories
        from fewsight.reports.builder import build_report, parse_interval
        from fewsight.reports.csv_export import CSV_FILE_ENCODING, render_crossings_csv, render_objects_csv
        from fewsight.storage.event_history import EventFilter
        from fewsight.utils.local_time import parse_time_range

        event_filter = EventFilter(*parse_time_range(self.since, self.until), self.cameras or (), self.labels or ())
        interval_s = parse_interval(self.interval)
        is_output_taken = self._check_outputs()
        if not self.gallery_directory.expanduser().is_dir():
            raise FewsightError(f"no gallery directory at {self.gallery_directory}")
        metadata = load_metadata(self.gallery_directory).by_label
        for label in group_class_directories(self.gallery_directory.expanduser()):
            metadata.setdefault(label, {})
        with self._open_history() as history:
            report = build_report(history, event_filter, metadata, interval_s=interval_s, max_rejects=self.max_rejects)
            if self.html_path:
                from fewsight.reports.html_page import render_html

                _write_output(self.html_path, render_html(report, history.read_image), "utf-8")
        if self.csv_path:
            _write_output(self.csv_path, render_objects_csv(report), CSV_FILE_ENCODING)
        if self.crossings_csv_path:
            _write_output(self.crossings_csv_path, render_crossings_csv(report), CSV_FILE_ENCODING)
        for warning in report["warnings"]:
            log.warning("%s", warning)
        if self.as_json:
            print(json.dumps(report))
        elif not is_output_taken:
            _print_report(report)

    def _check_outputs(self) -> bool:
        """Return whether a file goes to standard output."""
        from fewsight.utils.filesystem import check_writable

        paths = [path for path in (self.html_path, self.csv_path, self.crossings_csv_path) if path]
        if len(set(paths)) < len(paths) or (self.as_json and _STANDARD_OUTPUT in paths):
            raise FewsightError("--json, --html, --csv and --crossings-csv each need an output of their own")
        for path in set(paths) - {_STANDARD_OUTPUT}:
            if path.name.startswith("--"):
                raise FewsightError(f"{path} is an option, not a file; give a file name, or - for standard output")
            check_writable(path.expanduser())
        return _STANDARD_OUTPUT in paths

    @contextlib.contextmanager
    def _open_history(self) -> Iterator["EventHistory"]:
        import sqlite3

        from fewsight.storage.event_history import EventHistory
        from fewsight.storage.state_directory import get_default_state_directory

        directory = (self.state_directory or get_default_state_directory(self.gallery_directory)).expanduser()
        if self.state_directory and not directory.is_dir():
            raise FewsightError(f"no state directory at {directory}")
        with contextlib.ExitStack() as stack:
            if not (directory / "events.sqlite").exists():  # Opening would create it, perhaps as the wrong user.
                log.warning("%s has no events yet; pass the --state of `serve` or `scan`", directory)
                directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            try:
                yield stack.enter_context(contextlib.closing(EventHistory(directory)))
            except sqlite3.Error as error:
                raise FewsightError(f"cannot read the events in {directory}: {error}") from error


def _write_output(path: Path, text: str, file_encoding: str) -> None:
    if path == _STANDARD_OUTPUT:
        sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
    else:
        path.expanduser().write_bytes(text.encode(file_encoding, "backslashreplace"))
        log.info("wrote %s", path)


def _print_report(report: "Report") -> None:
    from fewsight.reports.tables import create_tables, describe_errors, describe_scope, list_frequent_labels

    console = create_console()
    totals = f"{report['count']:,} objects, {report['unknown']:,} unknown, {report['unexpected']:,} unexpected"
    if report["anomalous"]:
        totals += f", {report['anomalous']:,} anomalous"
    console.print(escape_control_characters(describe_scope(report)), soft_wrap=True)
    console.print(totals, end="\n\n", style="bold")
    widths = (
        max(len(label), _MIN_COLUMN_WIDTH) + _COLUMN_PADDING for label in list_frequent_labels(report, console.width)
    )
    class_column_count = sum(_INTERVAL_TABLE_WIDTH + width <= console.width for width in itertools.accumulate(widths))
    for table in create_tables(report, class_column_count):
        print_table(table.title, [escape_control_characters(column) for column in table.columns], table.rows)
    if report["errors"]["objects"]:
        console.print(describe_errors(report), soft_wrap=True)
