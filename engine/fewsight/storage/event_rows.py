"""Convert a batch of events to the rows of the event store's tables, and insert them."""

import itertools
import sqlite3
import time
from collections.abc import MutableMapping, Sequence

import msgspec

from fewsight.core.messages import EventMessage
from fewsight.storage.event_schema import TIME_BLOCK_S, NearestImage

OpenObjectKey = tuple[int, str, int]  # The writer's slot, the camera and the track.
Row = tuple[object, ...]

_MIN_UNIX_TIME, _MAX_UNIX_TIME = 1e9, 1e11  # Any other time is an uptime, a position in a video, or an error.
_FILE_BLOCK_BYTES = 4096
_STATEMENT_ROW_COUNTS = (64, 16, 4, 1)  # Few sizes, so that the statements stay in the connection's cache.

_UPSERT_OBJECTS = """
    INSERT INTO objects VALUES {} ON CONFLICT (id) DO UPDATE SET event_id = excluded.event_id, time = excluded.time,
    label = CASE WHEN is_reviewed THEN label ELSE excluded.label END, predicted_label = excluded.label,
    unexpected = excluded.unexpected, anomalous = excluded.anomalous, has_left = excluded.has_left
"""
_UPSERT_TIME_BLOCKS = """
    INSERT INTO time_blocks VALUES {} ON CONFLICT (block) DO UPDATE
    SET min_event_id = MIN(min_event_id, excluded.min_event_id), max_event_id = MAX(max_event_id, excluded.max_event_id)
"""

encode_message = msgspec.msgpack.Encoder(enc_hook=lambda numpy_value: numpy_value.tolist()).encode


class EventRows:
    """The rows of one transaction. Add events in the order of their ids.

    Args:
        connection: It is in a write transaction.
        slot: That of the writer which opened the events' objects.
        open_ids: A cache of the ids in `open_objects`, which is updated. Clear it if the transaction fails.
    """

    def __init__(self, connection: sqlite3.Connection, slot: int, open_ids: MutableMapping[OpenObjectKey, int]) -> None:
        self._connection, self._slot, self._open_ids = connection, slot, open_ids
        self._now = time.time()
        self._events: list[Row] = []
        self._crossings: list[Row] = []
        self._images: list[Row] = []
        self._ended_ids: list[Row] = []
        self._objects: dict[int, Row] = {}
        self._opened: dict[OpenObjectKey, tuple[int, float]] = {}  # The id and the start time.
        self._ended_keys: set[OpenObjectKey] = set()
        self._id_ranges: dict[int, tuple[int, int]] = {}

    def add_event(self, message: EventMessage, sequence: int | None, nearest_images: Sequence[NearestImage]) -> None:
        event_id, camera, label, has_left = (
            message["id"],
            message["camera"],
            message["label"],
            message["event"] == "left",
        )
        event_time = message["time"] if _MIN_UNIX_TIME <= message["time"] < _MAX_UNIX_TIME else self._now
        object_id, flags = (
            self._assign_object(message),
            (bool(message.get("unexpected")), bool(message.get("anomalous"))),
        )
        self._events.append((event_id, sequence, object_id, self._now, *map(encode_message, (message, nearest_images))))
        self._objects[object_id] = (event_id, object_id, event_time, camera, label, *flags, has_left, False, label)
        if message["event"] == "crossed":
            self._crossings.append((event_id, event_time, camera, label, *flags, message["line"], message["direction"]))
        block = int(event_time // TIME_BLOCK_S)
        self._id_ranges[block] = self._id_ranges.get(block, (event_id,))[0], event_id

    def add_image(self, message: EventMessage, kind: str, file_name: str, size_bytes: int) -> None:
        is_reject = any(message.get(flag) for flag in ("unknown", "unexpected", "anomalous"))
        allocated_bytes = -(-size_bytes // _FILE_BLOCK_BYTES) * _FILE_BLOCK_BYTES
        self._images.append((is_reject, message["id"], kind, file_name, allocated_bytes))

    def insert_rows(self) -> None:
        opened = [(object_id, *key, start_time, None, None) for key, (object_id, start_time) in self._opened.items()]
        self._execute("INSERT INTO events VALUES {}", self._events)
        self._execute(_UPSERT_OBJECTS, list(self._objects.values()))
        self._execute("DELETE FROM open_objects WHERE id IN (VALUES {})", self._ended_ids)
        self._execute("INSERT OR REPLACE INTO open_objects VALUES {}", opened)
        self._execute("INSERT INTO crossings VALUES {}", self._crossings)
        self._execute("INSERT INTO images VALUES {}", self._images)
        self._execute(_UPSERT_TIME_BLOCKS, [(block, *id_range) for block, id_range in self._id_ranges.items()])

    def _assign_object(self, message: EventMessage) -> int:
        """Return the id of the event's object, which the event may start or end."""
        key = self._slot, message["camera"], message["track"]
        open_id = None if message["event"] == "appeared" else self._find_open_id(key)
        if message["event"] == "left":
            self._open_ids.pop(key, None)
            if open_id and not self._opened.pop(key, None):
                self._ended_ids.append((open_id,))
                self._ended_keys.add(key)
        elif open_id is None:
            self._open_ids[key], self._opened[key] = message["id"], (message["id"], message["time"])
        return open_id or message["id"]

    def _find_open_id(self, key: OpenObjectKey) -> int | None:
        if key in self._opened:
            return self._opened[key][0]
        if key in self._open_ids or key in self._ended_keys:
            return self._open_ids.get(key)
        query = "SELECT id FROM open_objects WHERE slot = ? AND camera = ? AND track = ?"
        row = self._connection.execute(query, key).fetchone()
        return row and row["id"]

    def _execute(self, template: str, rows: Sequence[Row]) -> None:
        """Run multi-row statements. `executemany` would release the GIL for each row, and wait for it under load."""
        start = 0
        for row_count in _STATEMENT_ROW_COUNTS:
            while len(rows) - start >= row_count:
                placeholders = ", ".join([f"({', '.join('?' * len(rows[0]))})"] * row_count)
                values = list(itertools.chain.from_iterable(rows[start : start + row_count]))
                self._connection.execute(template.format(placeholders), values)
                start += row_count
