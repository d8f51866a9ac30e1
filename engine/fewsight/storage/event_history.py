"""Queries on the event store. They work in any process, with or without a running daemon."""

import math
import unicodedata
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from fewsight.core.errors import NotFoundError
from fewsight.core.messages import EventMessage
from fewsight.core.prediction import EMPTY_LABEL, UNKNOWN_LABEL
from fewsight.storage.event_schema import (
    COUNTED_COLUMNS,
    CROP_IMAGE_KIND,
    HEAT_MAP_IMAGE_KIND,
    IMAGE_DIRECTORY_NAME,
    MAX_EVENT_ID,
    TIME_BLOCK_S,
    NearestImage,
    open_event_database,
)

_IS_REJECTED = "label IS NULL OR unexpected OR anomalous"
_IS_CORRECTED = "is_reviewed AND label IS NOT predicted_label"


@dataclass(frozen=True)
class EventFilter:
    """An object must match every field that is set. Labels are those after correction.

    Attributes:
        since, until: Unix times of the object's latest event. `until` is exclusive.
        cameras: Cameras or stations.
        labels: Classes. `_unknown` matches unknown objects.
        rejected: Whether the object is unknown, unexpected or anomalous.
        corrected: Whether a correction changed its label. It does not apply to crossings.
    """

    since: float | None = None
    until: float | None = None
    cameras: Sequence[str] = ()
    labels: Sequence[str] = ()
    unknown: bool | None = None
    unexpected: bool | None = None
    rejected: bool | None = None
    corrected: bool | None = None
    anomalous: bool | None = None


class Correction(NamedTuple):
    """`label` is None for unknown. `file_name` is that of the crop in the gallery, if it was enrolled."""

    label: str | None
    time: float
    file_name: str | None


class StoredObject(NamedTuple):
    """An object with its latest event. `time` is the event's, or `stored_at` if its clock is not Unix time."""

    id: int
    stored_at: float
    time: float
    message: EventMessage
    nearest_images: list[NearestImage]
    correction: Correction | None


class ObjectCount(NamedTuple):
    start: float | None
    camera: str
    label: str | None
    count: int  # type: ignore[assignment]
    unexpected_count: int
    reviewed_count: int
    corrected_count: int
    anomalous_count: int
    rejected_count: int


class CrossingCount(NamedTuple):
    start: float | None
    camera: str
    line: str
    direction: str
    label: str | None
    count: int  # type: ignore[assignment]


class CorrectionCount(NamedTuple):
    predicted_label: str | None
    label: str | None
    count: int  # type: ignore[assignment]


class ErrorSummary(NamedTuple):
    """An object is reviewed once its label has been confirmed or corrected."""

    object_count: int
    reviewed_count: int
    corrected_count: int
    corrections: list[CorrectionCount]

    @property
    def error_rate(self) -> float | None:
        """A lower bound, because it counts every unreviewed object as correct."""
        return self.corrected_count / self.object_count if self.object_count else None

    @property
    def reviewed_error_rate(self) -> float | None:
        return self.corrected_count / self.reviewed_count if self.reviewed_count else None


class EventHistory:
    """Thread-safe. The queries of one instance run one at a time, so give a report its own."""

    def __init__(self, state_directory: Path) -> None:
        self._state_directory = state_directory.expanduser().absolute()
        self._database = open_event_database(self._state_directory)

    def close(self) -> None:
        self._database.close()

    def open_snapshot(self) -> AbstractContextManager[object]:
        """Make the queries inside the context see the same events."""
        return self._database.open_transaction()

    def list_objects(
        self, event_filter: EventFilter, limit: int, before: int | None = None, *, has_left: bool = False
    ) -> list[StoredObject]:
        """Return the objects whose latest event has an id below `before`, in descending order of that id."""
        with self.open_snapshot():
            min_id, max_id = self._find_event_id_range(event_filter)
            id_range = min_id, max_id if before is None else min(max_id, before - 1)
            condition, parameters = _create_condition(event_filter, id_range)
            query = f"SELECT event_id FROM objects WHERE {condition} AND has_left >= ? ORDER BY event_id DESC LIMIT ?"
            return self._read_objects(query, *parameters, has_left, limit)

    def get_object(self, event_id: int) -> StoredObject:
        """`event_id` is that of any of the object's events. The first one's is the object's id."""
        query = "SELECT event_id FROM objects WHERE id = COALESCE((SELECT object_id FROM events WHERE id = ?), ?)"
        if objects := self._read_objects(query, event_id, event_id):
            return objects[0]
        raise NotFoundError(f"the event store has no event with id {event_id}")

    def read_image(self, object_id: int, kind: str = CROP_IMAGE_KIND) -> bytes | None:
        """Return a JPEG of an object's latest event, or None if it has none of that kind, or no longer."""
        query = """
            SELECT CASE ?2 WHEN ?3 THEN jpeg WHEN ?4 THEN heat_map_jpeg END, file_name FROM objects
            LEFT JOIN open_objects ON open_objects.id = objects.id
            LEFT JOIN images ON is_reject IN (0, 1) AND images.event_id = objects.event_id AND kind = ?2
            WHERE objects.id = ?1
        """
        rows = self._database.read_rows(query, object_id, kind, CROP_IMAGE_KIND, HEAT_MAP_IMAGE_KIND)
        jpeg, file_name = rows[0] if rows else (None, None)
        if file_name is None:
            return jpeg
        try:
            return (self._state_directory / IMAGE_DIRECTORY_NAME / file_name).read_bytes() or None
        except FileNotFoundError:
            return None

    def read_daemon_events(self, after_id: int, limit: int) -> list[tuple[int, EventMessage]]:
        """Return (sequence, message) of the daemon's events with an id above `after_id`, in order."""
        query = "SELECT sequence, message FROM events WHERE id > ? AND sequence IS NOT NULL ORDER BY id LIMIT ?"
        rows = self._database.read_rows(query, after_id, limit)
        return [(sequence, msgspec.msgpack.decode(message)) for sequence, message in rows]

    def count_objects(self, event_filter: EventFilter, interval_s: float | None = None) -> list[ObjectCount]:
        """Count the objects that left, except those corrected to `_empty`. `start` is a multiple of `interval_s`."""
        query = f"""
            SELECT CAST(time / ? AS INTEGER) AS interval, camera, label, SUM(count), SUM(count * unexpected),
                SUM(count * is_reviewed), SUM(count * ({_IS_CORRECTED})), SUM(count * anomalous),
                SUM(count * ({_IS_REJECTED}))
            FROM ({{}}) WHERE label IS NOT '{EMPTY_LABEL}' GROUP BY interval, camera, label
        """
        return [ObjectCount(*row) for row in self._read_interval_rows(query, "objects", event_filter, interval_s)]

    def count_crossings(self, event_filter: EventFilter, interval_s: float | None = None) -> list[CrossingCount]:
        """Count the `crossed` events, by their label at the time. `start` is a multiple of `interval_s`."""
        query = """
            SELECT CAST(time / ? AS INTEGER) AS interval, camera, line, direction, label, SUM(count)
            FROM ({}) GROUP BY interval, camera, line, direction, label
        """
        return [CrossingCount(*row) for row in self._read_interval_rows(query, "crossings", event_filter, interval_s)]

    def measure_errors(self, event_filter: EventFilter) -> ErrorSummary:
        """Compare the predictions of the objects that left with their corrections."""
        with self.open_snapshot():
            source, parameters = self._select_counts("objects", event_filter, uses_blocks=True)
            ((object_count,),) = self._database.read_rows(f"SELECT IFNULL(SUM(count), 0) FROM ({source})", *parameters)
            query = f"""
                SELECT predicted_label, label, SUM(count) FROM ({source}) WHERE is_reviewed
                GROUP BY predicted_label, label ORDER BY SUM(count) DESC
            """
            reviews = [CorrectionCount(*row) for row in self._database.read_rows(query, *parameters)]
        corrections = [review for review in reviews if review.label != review.predicted_label]
        reviewed_count, corrected_count = (sum(row.count for row in rows) for rows in (reviews, corrections))
        return ErrorSummary(object_count, reviewed_count, corrected_count, corrections)

    def get_time_range(self, event_filter: EventFilter) -> tuple[float, float] | None:
        """Return the first and the last time of the objects that left, or None if there are none."""

        def read_range(time_filter: EventFilter, uses_blocks: bool) -> tuple[float, float]:
            source, parameters = self._select_counts("objects", time_filter, uses_blocks=uses_blocks)
            return tuple(self._database.read_rows(f"SELECT MIN(time), MAX(time) FROM ({source})", *parameters)[0])

        with self.open_snapshot():
            approximate_times = read_range(event_filter, True)
            if None in approximate_times:
                return None
            starts = [moment // TIME_BLOCK_S * TIME_BLOCK_S for moment in approximate_times]
            first, last = (read_range(_clip_filter(event_filter, t, t + TIME_BLOCK_S), False) for t in starts)
        return first[0], last[1]

    def _read_objects(self, event_id_query: str, *parameters: object) -> list[StoredObject]:
        query = f"""
            SELECT objects.id, stored_at, objects.time, message, nearest_images, label, corrections.time, file_name
            FROM objects JOIN events ON events.id = event_id LEFT JOIN corrections ON corrections.object_id = objects.id
            WHERE event_id IN ({event_id_query}) ORDER BY event_id DESC
        """
        return [_decode_object(*row) for row in self._database.read_rows(query, *parameters)]

    def _read_interval_rows(
        self, query_template: str, table: str, event_filter: EventFilter, interval_s: float | None
    ) -> list[tuple[Any, ...]]:
        with self.open_snapshot():
            uses_blocks = (interval_s or 0) % TIME_BLOCK_S == 0
            source, parameters = self._select_counts(table, event_filter, uses_blocks=uses_blocks)
            rows = self._database.read_rows(query_template.format(source), interval_s, *parameters)
        return [(interval_s and index * interval_s, *values) for index, *values in rows]

    def _select_counts(self, table: str, event_filter: EventFilter, *, uses_blocks: bool) -> tuple[str, list[object]]:
        """Return a query for the matching rows of `objects` that left, or of `crossings`, each with a `count`.

        With `uses_blocks`, the rows of each whole block of time are merged, and have the block's start as their time.
        """
        since, until = event_filter.since, event_filter.until
        start = -math.inf if since is None else math.ceil(since / TIME_BLOCK_S) * TIME_BLOCK_S
        end = math.inf if until is None else math.floor(until / TIME_BLOCK_S) * TIME_BLOCK_S
        columns, selects, row_filters = ", ".join(("time", *COUNTED_COLUMNS[table])), [], [event_filter]
        parameters: list[object] = []
        if uses_blocks and start < end:
            condition, parameters = _create_condition(_clip_filter(event_filter, start, end))
            selects.append(f"SELECT {columns}, count FROM {table}_counts WHERE {condition}")
            row_filters = [] if since in (None, start) else [replace(event_filter, until=start)]
            row_filters += [] if until in (None, end) else [replace(event_filter, since=end)]
        for row_filter in row_filters:
            condition, values = _create_condition(row_filter, self._find_event_id_range(row_filter))
            is_counted = "has_left" if table == "objects" else "1"
            selects.append(f"SELECT {columns}, 1 AS count FROM {table} WHERE {condition} AND {is_counted}")
            parameters += values
        return " UNION ALL ".join(selects), parameters

    def _find_event_id_range(self, event_filter: EventFilter) -> tuple[int, int]:
        since, until = event_filter.since, event_filter.until
        if since is None and until is None:
            return 0, MAX_EVENT_ID
        query = "SELECT MIN(min_event_id), MAX(max_event_id) FROM time_blocks WHERE block BETWEEN ? AND ?"
        blocks = (since or 0) // TIME_BLOCK_S, MAX_EVENT_ID if until is None else until // TIME_BLOCK_S
        ((min_id, max_id),) = self._database.read_rows(query, *blocks)
        return min_id or 0, max_id or 0


def _clip_filter(event_filter: EventFilter, start: float, end: float) -> EventFilter:
    since, until = event_filter.since, event_filter.until
    return replace(event_filter, since=max(start, since or -math.inf), until=end if until is None else min(end, until))


def _create_condition(event_filter: EventFilter, id_range: tuple[int, int] | None = None) -> tuple[str, list[object]]:
    """Return a WHERE clause for `objects`, `crossings` or their counts, and its parameters."""
    terms: list[tuple[str, Sequence[object]]] = [("event_id BETWEEN ? AND ?", id_range)] if id_range else []
    if cameras := event_filter.cameras:
        terms.append((f"camera IN ({', '.join('?' * len(cameras))})", cameras))
    if labels := [unicodedata.normalize("NFC", label) for label in event_filter.labels]:
        column = f"IFNULL(label, '{UNKNOWN_LABEL}')" if UNKNOWN_LABEL in labels else "label"
        terms.append((f"{column} IN ({', '.join('?' * len(labels))})", labels))
    comparisons = {
        f"({_IS_CORRECTED}) = ?": event_filter.corrected,
        "(label IS NULL) = ?": event_filter.unknown,
        "unexpected = ?": event_filter.unexpected,
        "anomalous = ?": event_filter.anomalous,
        f"({_IS_REJECTED}) = ?": event_filter.rejected,
        "time >= ?": event_filter.since,
        "time < ?": event_filter.until,
    }
    terms += [(sql, (value,)) for sql, value in comparisons.items() if value is not None]
    return " AND ".join(sql for sql, _ in terms), [value for _, values in terms for value in values]


def _decode_object(
    object_id: int,
    stored_at: float,
    event_time: float,
    message: bytes,
    nearest_images: bytes,
    label: str | None,
    correction_time: float | None,
    file_name: str | None,
) -> StoredObject:
    return StoredObject(
        object_id,
        stored_at,
        event_time,
        msgspec.msgpack.decode(message),
        msgspec.msgpack.decode(nearest_images, type=list[NearestImage]),
        None if correction_time is None else Correction(label, correction_time, file_name),
    )
