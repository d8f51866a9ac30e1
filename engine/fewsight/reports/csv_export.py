"""A report as CSV with one row for each count, ready for a pivot table."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from fewsight.reports.schema import IntervalCounts, Report
from fewsight.reports.tables import tabulate_metadata

CSV_FILE_ENCODING = "utf-8-sig"  # Excel reads a file without a byte order mark in a legacy encoding.

_INTERVAL_COLUMNS = ("start", "end", "start_unix")
# Where a formula could start. Spreadsheets whose separator is a semicolon or a tab also split inside quotes. Excel
# accepts the full-width characters in East Asian locales.
_FORMULA_START = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])|^(?=[\t\r\n])")


def render_objects_csv(report: Report) -> str:
    """Return the objects that left by interval, camera and class, with the class's metadata."""
    metadata_keys, metadata_cells = tabulate_metadata(report)
    columns = ("camera", "label", "count", "unknown", "unexpected", "anomalous", "corrected")
    rows = [
        (
            *_get_interval_cells(interval),
            *(count["camera"], count["label"] or "", count["count"], count["count"] if count["label"] is None else 0),
            *(count["unexpected"], count["anomalous"], count["corrected"], *metadata_cells[count["label"]]),
        )
        for interval in report["intervals"]
        for count in interval["counts"]
    ]
    return _render_rows([(*_INTERVAL_COLUMNS, *columns, *(f"metadata.{key}" for key in metadata_keys)), *rows])


def render_crossings_csv(report: Report) -> str:
    """Return the crossings by interval, camera, line, direction and class."""
    rows = [
        (
            *_get_interval_cells(interval),
            *(count["camera"], count["line"], count["direction"], count["label"] or "", count["count"]),
        )
        for interval in report["intervals"]
        for count in interval["crossings"]
    ]
    return _render_rows([(*_INTERVAL_COLUMNS, "camera", "line", "direction", "label", "count"), *rows])


def _get_interval_cells(interval: IntervalCounts) -> tuple[str, str, int]:
    """Spreadsheets do not parse a UTC offset, so the Unix time distinguishes an hour that the clocks repeat."""
    start, end = interval["start"], interval["end"]
    return str(datetime.fromtimestamp(start)), str(datetime.fromtimestamp(end)), start


def _render_rows(rows: Iterable[Sequence[Any]]) -> str:
    output = io.StringIO()
    csv.writer(output).writerows([_escape_cell(cell) for cell in row] for row in rows)
    return output.getvalue()


def _escape_cell(cell: Any) -> Any:
    """An apostrophe keeps text from being evaluated. Python 3.10's writer rejects NUL."""
    return _FORMULA_START.sub("'", cell.replace("\0", "\ufffd")) if isinstance(cell, str) else cell
