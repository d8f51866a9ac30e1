"""A report as one HTML file with a chart and the rejects' images. It has no scripts, and loads nothing."""

import base64
import itertools
import math
from collections.abc import Callable
from importlib.resources import files
from typing import NamedTuple

import jinja2

from fewsight.reports import tables
from fewsight.reports.schema import Report
from fewsight.storage.event_schema import CROP_IMAGE_KIND, HEAT_MAP_IMAGE_KIND

CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"

# Paul Tol's palettes, which remain distinct with color blindness. Red is kept for unknown objects.
_CLASS_COLORS = ("#4477aa", "#66ccee", "#228833", "#ccbb44", "#aa3377", "#44aa99", "#332288")
_OTHER_COLOR, _UNKNOWN_COLOR = "#bbbbbb", "#cc3311"
_MAX_COUNT_TICKS, _MAX_TIME_TICKS = 5, 8
_MAX_CLASS_COLUMNS = 5


class _Series(NamedTuple):
    name: str
    color: str
    counts: list[int]  # One for each interval.


class _Chart(NamedTuple):
    series: list[_Series]
    count_ticks: list[int]
    time_ticks: list[tuple[int, str, str]]  # An interval's index, and two lines of text.


def render_html(report: Report, read_image: Callable[[int, str], bytes | None]) -> str:
    """`read_image` returns the JPEG of an object's id and an image kind, or None if it is not stored."""
    jpegs = (
        (reject["anomalous"] and read_image(reject["id"], HEAT_MAP_IMAGE_KIND))
        or read_image(reject["id"], CROP_IMAGE_KIND)
        for reject in report["rejects"]
    )
    source = files(__package__).joinpath("report.html").read_text("utf-8")
    return jinja2.Template(source, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined).render(
        report=report,
        content_security_policy=CONTENT_SECURITY_POLICY,
        scope=tables.describe_scope(report),
        error_summary=tables.describe_errors(report),
        chart=_create_chart(report) if report["count"] else None,
        tables=tables.create_tables(report, _MAX_CLASS_COLUMNS),
        images=[jpeg and base64.b64encode(jpeg).decode() for jpeg in jpegs],
        format_label=tables.format_label,
        format_time=tables.format_local_time,
    )


def _create_chart(report: Report) -> _Chart:
    """Return a stacked bar for each interval."""
    intervals = report["intervals"]
    label_counts = [tables.count_interval_labels(interval) for interval in intervals]
    series = [
        _Series(label, color, [counts.pop(label, 0) for counts in label_counts])
        for label, color in zip(tables.list_frequent_labels(report, len(_CLASS_COLORS)), _CLASS_COLORS, strict=False)
    ]
    unknown_series = _Series(tables.UNKNOWN_NAME, _UNKNOWN_COLOR, [counts.pop(None, 0) for counts in label_counts])
    series += [_Series("(other classes)", _OTHER_COLOR, [counts.total() for counts in label_counts]), unknown_series]

    max_count = max(interval["count"] for interval in intervals)
    round_steps = (factor * 10**exponent for exponent in itertools.count() for factor in (1, 2, 5))
    step = next(step for step in round_steps if step * _MAX_COUNT_TICKS >= max_count)
    time_ticks, previous_day = [], None
    for index in range(0, len(intervals), math.ceil(len(intervals) / _MAX_TIME_TICKS)):
        day, _, time_of_day = intervals[index]["local_start"].partition(" ")
        time_ticks.append((index, time_of_day or day, day if time_of_day and day != previous_day else ""))
        previous_day = day
    return _Chart([entry for entry in series if any(entry.counts)], list(range(0, max_count + step, step)), time_ticks)
