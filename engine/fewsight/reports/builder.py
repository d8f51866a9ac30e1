"""Compute a report from one snapshot of the event store."""

import bisect
import dataclasses
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from fewsight.core.errors import FewsightError
from fewsight.core.events import ClassMetadata
from fewsight.core.prediction import EMPTY_LABEL
from fewsight.reports import schema
from fewsight.reports.intervals import choose_interval, compute_interval_edges, format_interval_starts
from fewsight.storage.event_history import CrossingCount, EventFilter, EventHistory, ObjectCount, StoredObject
from fewsight.utils.local_time import parse_duration

Row = TypeVar("Row")
Key = TypeVar("Key", bound=Hashable)

_MAX_INTERVAL_S = 10 * 366 * 86_400
_MAX_TIME = 1e11  # A wrong camera clock can be beyond the calendar. Its objects count in the last interval.


def parse_interval(text: str | None) -> int | None:
    if text is None:
        return None
    interval_s = parse_duration(text)
    if not 1 <= interval_s <= _MAX_INTERVAL_S or not math.isclose(interval_s, round(interval_s)):
        raise FewsightError(f"the interval must be a whole number of seconds, from 1 s to 10 years, not {text!r}")
    return round(interval_s)


def build_report(
    history: EventHistory,
    event_filter: EventFilter,
    metadata: Mapping[str, ClassMetadata],
    *,
    interval_s: int | None = None,
    max_rejects: int,
) -> schema.Report:
    """Count the objects that left, and the crossings of counting lines.

    Args:
        history: Its other users wait for the report.
        event_filter: The time range, cameras and labels.
        metadata: That of each class in the gallery, which may be empty. Another class has that of its last event.
        interval_s: The length of an interval. The default depends on the time range.
        max_rejects: How many of the newest unknown, unexpected and anomalous objects to list.
    """
    now = time.time()
    with history.open_snapshot():
        interval_s, edges, crossing_rows = _plan_intervals(history, event_filter, interval_s, now)
        object_rows = history.count_objects(event_filter, math.gcd(*edges))
        errors = history.measure_errors(event_filter)
        reject_filter = dataclasses.replace(event_filter, rejected=True)
        reject_count = sum(row.rejected_count for row in object_rows)
        rejects = history.list_objects(reject_filter, max_rejects, has_left=True) if reject_count else []
        counts: list[schema.ClassCount] = [{**count} for count in _count_labels(object_rows)]
        for count in counts:
            if (label := count["label"]) is not None and (
                values := metadata[label] if label in metadata else _read_last_metadata(history, event_filter, label)
            ):
                count["metadata"] = values
    rows_by_camera = _group_rows(object_rows, lambda row: row.camera)
    absent_cameras = set(event_filter.cameras) - {*rows_by_camera, *(row.camera for row in crossing_rows)}
    return {
        "since": event_filter.since,
        "until": event_filter.until,
        "generated_at": now,
        "filters": _describe_filters(event_filter),
        **_sum_totals(object_rows),
        "counts": counts,
        "cameras": [
            {"camera": camera, **_sum_totals(rows), "counts": _count_labels(rows)}
            for camera, rows in sorted(rows_by_camera.items())
        ],
        "interval_s": interval_s,
        "intervals": _count_intervals(object_rows, crossing_rows, edges, interval_s),
        "crossings": _count_crossings(crossing_rows),
        "errors": {
            "objects": errors.object_count,
            "reviewed": errors.reviewed_count,
            "corrected": errors.corrected_count,
            "error_rate": errors.error_rate,
            "reviewed_error_rate": errors.reviewed_error_rate,
            "corrections": [
                {"predicted": row.predicted_label, "label": row.label, "count": row.count} for row in errors.corrections
            ],
        },
        "reject_count": reject_count,
        "rejects": [_describe_reject(stored) for stored in rejects if not _is_empty(stored)],
        "warnings": [
            f"the camera {camera} has no objects in this report; check its name. A station counts under its own"
            for camera in sorted(absent_cameras)
        ],
    }


def _plan_intervals(
    history: EventHistory, event_filter: EventFilter, requested_interval_s: int | None, now: float
) -> tuple[int, list[int], list[CrossingCount]]:
    """Return the interval, edges that cover all objects and crossings, and the crossings."""
    since, until = event_filter.since, event_filter.until
    times = [min(moment, _MAX_TIME) for moment in history.get_time_range(event_filter) or ()]
    if since:  # 0 means the whole history.
        times += [since, max(since, now) if until is None else since]
    # A typed time of day starts the first interval, so that `--since 06:00 --interval 8h` gives shifts.
    origin = int(since) if since and requested_interval_s and since % 60 == 0 else None
    while True:
        start = min(times, default=min(now, until or now))
        end = math.floor(max(times, default=start)) + 1 if until is None or not since else until
        interval_s = requested_interval_s or choose_interval(end - start)
        edges = compute_interval_edges(start, end, interval_s, origin)
        # The store groups by multiples of one width, so the width must divide every edge.
        rows = history.count_crossings(event_filter, math.gcd(*edges))
        starts = (min(row.start or 0, _MAX_TIME) for row in rows)
        uncovered_times = [moment for moment in starts if not edges[0] <= moment < edges[-1]]
        if not uncovered_times:
            return interval_s, edges, rows
        times += [min(uncovered_times), max(uncovered_times)]


def _count_intervals(
    object_rows: Sequence[ObjectCount], crossing_rows: Sequence[CrossingCount], edges: list[int], interval_s: int
) -> list[schema.IntervalCounts]:
    starts = edges[:-1]

    def find_interval(row: ObjectCount | CrossingCount) -> int:
        return bisect.bisect_right(starts, row.start or 0) - 1

    objects, crossings = _group_rows(object_rows, find_interval), _group_rows(crossing_rows, find_interval)
    return [
        {
            "start": edges[index],
            "end": edges[index + 1],
            "local_start": local_start,
            **_sum_totals(objects[index]),
            "counts": [
                {"camera": camera, **count}
                for camera, rows in sorted(_group_rows(objects[index], lambda row: row.camera).items())
                for count in _count_labels(rows)
            ],
            "crossings": _count_crossings(crossings[index]),
        }
        for index, local_start in enumerate(format_interval_starts(starts, interval_s))
    ]


def _group_rows(rows: Iterable[Row], get_key: Callable[[Row], Key]) -> defaultdict[Key, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[get_key(row)].append(row)
    return groups


def _sum_totals(rows: Sequence[ObjectCount]) -> schema.Totals:
    return {
        "count": sum(row.count for row in rows),
        "unknown": sum(row.count for row in rows if row.label is None),
        "unexpected": sum(row.unexpected_count for row in rows),
        "anomalous": sum(row.anomalous_count for row in rows),
    }


def _count_labels(rows: Iterable[ObjectCount]) -> list[schema.LabelCount]:
    """Return the most frequent class first, and unknown last."""
    counts: dict[str | None, schema.LabelCount] = {}
    for row in rows:
        count = counts.setdefault(
            row.label, {"label": row.label, "count": 0, "unexpected": 0, "anomalous": 0, "corrected": 0}
        )
        count["count"] += row.count
        count["unexpected"] += row.unexpected_count
        count["anomalous"] += row.anomalous_count
        count["corrected"] += row.corrected_count
    return sorted(counts.values(), key=lambda count: (count["label"] is None, -count["count"], count["label"]))


def _count_crossings(rows: Iterable[CrossingCount]) -> list[schema.LineCount]:
    counts: Counter[tuple[str, str, str, str | None]] = Counter()
    for row in rows:
        counts[row.camera, row.line, row.direction, row.label] += row.count
    keys = sorted(counts, key=lambda key: (key[:3], key[3] is None, -counts[key], key[3]))
    return [
        {"camera": key[0], "line": key[1], "direction": key[2], "label": key[3], "count": counts[key]} for key in keys
    ]


def _read_last_metadata(history: EventHistory, event_filter: EventFilter, label: str) -> ClassMetadata | None:
    objects = history.list_objects(dataclasses.replace(event_filter, labels=[label], corrected=False), 1)
    return objects[0].message.get("metadata") if objects else None


def _describe_filters(event_filter: EventFilter) -> dict[str, list[str] | bool]:
    values = {name: value for name, value in vars(event_filter).items() if name not in ("since", "until")}
    return {
        name: value if isinstance(value, bool) else list(value)
        for name, value in values.items()
        if value or value is False
    }


def _is_empty(stored: StoredObject) -> bool:
    """Return whether it was corrected to no object. The counts omit those."""
    return stored.correction is not None and stored.correction.label == EMPTY_LABEL


def _describe_reject(stored: StoredObject) -> schema.Reject:
    message = stored.message
    return {
        "id": stored.id,
        "time": stored.time,
        "camera": message["camera"],
        "label": stored.correction.label if stored.correction else message["label"],
        "nearest": message["nearest"],
        "because": message.get("because"),
        "anomalous": bool(message.get("anomalous")),
        "picture": message.get("picture"),
    }
