"""The text of a report, which the terminal and the HTML page share."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fewsight.core.prediction import EMPTY_LABEL
from fewsight.reports.intervals import format_duration
from fewsight.reports.schema import IntervalCounts, Report
from fewsight.utils.local_time import to_local_datetime

UNKNOWN_NAME = "(unknown)"  # A class may be named "unknown".


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]


def format_label(label: str | None) -> str:
    return UNKNOWN_NAME if label is None else "(no object)" if label == EMPTY_LABEL else label


def format_local_time(timestamp: float) -> str:
    try:
        return to_local_datetime(timestamp).strftime("%Y-%m-%d %H:%M:%S %Z")
    except (OverflowError, ValueError, OSError):  # A wrong camera clock.
        return f"{timestamp:g}"


def describe_scope(report: Report) -> str:
    since, until = report["since"], report["until"]
    start = format_local_time(since) if since else "the oldest event"
    filters = (
        f"; {name}: {json.dumps(value) if isinstance(value, bool) else ', '.join(value)}"
        for name, value in report["filters"].items()
    )
    return f"From {start} to {'the newest event' if until is None else format_local_time(until)}{''.join(filters)}"


def describe_errors(report: Report) -> str:
    errors = report["errors"]
    if not errors["reviewed"]:
        return "The error rate is not measured: no object has been confirmed or corrected."
    return (
        f"Corrections changed {errors['corrected']:,} of {errors['reviewed']:,} reviewed objects "
        f"({errors['reviewed_error_rate']:.1%}). "
        f"The error rate over all {errors['objects']:,} objects is at least {errors['error_rate']:.2%}."
    )


def flatten_metadata(metadata: Mapping[str, Any], prefix: str = "") -> dict[str, str | int | float]:
    """Return one cell for each value, with dotted keys for nested tables. Lists and booleans become JSON."""
    cells: dict[str, str | int | float] = {}
    for key, value in metadata.items():
        if isinstance(value, Mapping):
            cells |= flatten_metadata(value, f"{prefix}{key}.")
        else:
            cells[prefix + key] = json.dumps(value, ensure_ascii=False) if isinstance(value, list | bool) else value
    return cells


def tabulate_metadata(report: Report) -> tuple[list[str], dict[str | None, list[str | int | float]]]:
    """Return the metadata keys of all counted classes, and each class's cells under them."""
    cells_by_label = {count["label"]: flatten_metadata(count.get("metadata", {})) for count in report["counts"]}
    keys = list(dict.fromkeys(key for cells in cells_by_label.values() for key in cells))
    return keys, {label: [cells.get(key, "") for key in keys] for label, cells in cells_by_label.items()}


def count_interval_labels(interval: IntervalCounts) -> Counter[str | None]:
    counts: Counter[str | None] = Counter()
    for count in interval["counts"]:
        counts[count["label"]] += count["count"]
    return counts


def list_frequent_labels(report: Report, max_count: int) -> list[str]:
    return [count["label"] for count in report["counts"] if count["label"] is not None][:max_count]


def create_tables(report: Report, max_class_columns: int) -> list[Table]:
    """Return the tables that have rows, the one by interval last. The most frequent classes get a column there."""
    metadata_keys, metadata_cells = tabulate_metadata(report)
    labels = list_frequent_labels(report, max_class_columns)
    has_other_classes = 0 < len(labels) < len(list_frequent_labels(report, max_class_columns + 1))
    reject_keys = ["unexpected", "anomalous"] if report["anomalous"] else ["unexpected"]
    count_columns = ["objects", *labels, *["(other)"] * has_other_classes, UNKNOWN_NAME, *reject_keys]

    def get_count_cells(totals: Mapping[str, Any], counts: Mapping[str | None, int]) -> Iterable[int]:
        cells = [counts.get(label, 0) for label in labels]
        other_count = totals["count"] - totals["unknown"] - sum(cells)
        reject_cells = (totals[key] for key in ("unknown", *reject_keys))
        return totals["count"], *cells, *[other_count] * has_other_classes, *reject_cells

    class_rows = [
        (
            *(format_label(count["label"]), count["count"], f"{count['count'] / report['count']:.1%}"),
            *(count["unexpected"], count["anomalous"])[: len(reject_keys)],
            *map(str, metadata_cells[count["label"]]),
        )
        for count in report["counts"]
    ]
    camera_rows = [
        (camera["camera"], *get_count_cells(camera, {count["label"]: count["count"] for count in camera["counts"]}))
        for camera in report["cameras"]
    ]
    interval_rows = [
        (interval["local_start"], *get_count_cells(interval, count_interval_labels(interval)))
        for interval in (report["intervals"] if report["count"] else ())
    ]
    crossing_rows = [
        (count["camera"], count["line"], count["direction"], format_label(count["label"]), count["count"])
        for count in report["crossings"]
    ]
    correction_rows = [
        (format_label(count["predicted"]), format_label(count["label"]), count["count"])
        for count in report["errors"]["corrections"]
    ]
    tables = [
        Table("By class", ("class", "objects", "share", *reject_keys, *metadata_keys), class_rows),
        Table("By camera", ("camera", *count_columns), camera_rows),
        Table("By counting line", ("camera", "line", "direction", "class", "crossings"), crossing_rows),
        Table("Corrections", ("predicted", "corrected to", "objects"), correction_rows),
        Table(f"By interval of {format_duration(report['interval_s'])}", ("start", *count_columns), interval_rows),
    ]
    return [table for table in tables if table.rows]
