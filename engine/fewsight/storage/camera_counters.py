"""Each camera's last event number and track id, from which the daemon continues after a restart."""

import contextlib
import json
import sqlite3
import threading
import time
from typing import NamedTuple

from cachetools import LRUCache

from fewsight.config.limits import MAX_CAMERAS
from fewsight.core.messages import EventMessage
from fewsight.storage.event_store import EventStore

MAX_REMEMBERED_CAMERAS = 4 * MAX_CAMERAS

# Results publish a track id before it is saved. A crash is therefore followed by a gap.
_TRACK_MARGIN_AFTER_CRASH = 1000
_FALLBACK_FORMAT_VERSION = 1
_FALLBACK_FILE_BYTES = 2**16


class Counters(NamedTuple):
    last_event_number: int = 0
    last_track_id: int = 0


class CameraCounters:
    """Thread-safe. Only the methods that save do I/O.

    While the database cannot be written, the counters go to `counters.json`. That file is allocated in advance and
    overwritten in place, which works on a full disk. It also advances the store's last id and sequence.
    """

    def __init__(self, store: EventStore) -> None:
        self._store, self._fallback_path = store, store.state_directory / "counters.json"
        self._lock = threading.Lock()
        self._counters: LRUCache[str, Counters] = LRUCache(MAX_REMEMBERED_CAMERAS)
        query = "SELECT camera, last_event_number, last_track_id FROM camera_counters ORDER BY updated_at"
        self._counters.update((camera, Counters(*values)) for camera, *values in store.database.read_rows(query))
        self._allocated_numbers: LRUCache[str, int] = LRUCache(MAX_REMEMBERED_CAMERAS)
        self._unsaved: set[str] = set()
        self._has_new_camera = False
        self._load_fallback()
        if store.was_interrupted:
            for camera, counters in list(self._counters.items()):
                self.advance_counters(camera, 0, counters.last_track_id + _TRACK_MARGIN_AFTER_CRASH)

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved)

    def get_last_track_id(self, camera: str) -> int:
        with self._lock:
            return self._counters.get(camera, Counters()).last_track_id

    def allocate_event_number(self, camera: str) -> int:
        """It is saved only after `count_event`, so an event that a crash discards unpublished leaves no gap."""
        with self._lock:
            if camera not in self._allocated_numbers:
                self._allocated_numbers[camera] = self._counters.get(camera, Counters()).last_event_number
            self._allocated_numbers[camera] += 1
            return self._allocated_numbers[camera]

    def advance_counters(self, camera: str, event_number: int, track_id: int) -> None:
        with self._lock:
            old = self._counters.get(camera, Counters())
            if event_number > old.last_event_number or track_id > old.last_track_id:
                self._has_new_camera |= camera not in self._counters
                self._counters[camera] = Counters(max(old[0], event_number), max(old[1], track_id))
                self._unsaved.add(camera)
                if len(self._unsaved) > 2 * MAX_REMEMBERED_CAMERAS:
                    self._unsaved.intersection_update(self._counters)

    def count_event(self, message: EventMessage) -> None:
        for camera, event in ((message["camera"], message), *message.get("views", {}).items()):
            self.advance_counters(camera, event["number"], event["track"])

    def write_counters(self, connection: sqlite3.Connection) -> dict[str, Counters]:
        """Write the unsaved counters in the caller's transaction. After its commit, pass them to `mark_saved`."""
        unsaved, now = self._get_unsaved(), time.time()
        rows = [(camera, *counters, now) for camera, counters in unsaved.items()]
        connection.executemany("INSERT OR REPLACE INTO camera_counters VALUES (?, ?, ?, ?)", rows)
        if self._has_new_camera:
            self._has_new_camera = False
            excess = "SELECT camera FROM camera_counters ORDER BY updated_at DESC LIMIT -1 OFFSET ?"
            connection.execute(f"DELETE FROM camera_counters WHERE camera IN ({excess})", (MAX_REMEMBERED_CAMERAS,))
        return unsaved

    def mark_saved(self, saved: dict[str, Counters]) -> None:
        with self._lock:
            self._unsaved -= {camera for camera, counters in saved.items() if self._counters.get(camera) == counters}

    def save_fallback(self, last_event_id: int, last_sequence: int) -> None:
        fields = {"version": _FALLBACK_FORMAT_VERSION, "last_event_id": last_event_id, "last_sequence": last_sequence}
        content = json.dumps(fields | {"cameras": self._get_unsaved()}).encode() + b"\n"
        with contextlib.suppress(OSError), self._fallback_path.open("r+b") as file:
            file.write(content)

    def _get_unsaved(self) -> dict[str, Counters]:
        with self._lock:
            return {camera: self._counters[camera] for camera in self._unsaved if camera in self._counters}

    def _load_fallback(self) -> None:
        """Only its first line is current. Values that are older than the database's have no effect."""
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError), self._fallback_path.open("a+b") as file:
            file.write(b"\n" * (_FALLBACK_FILE_BYTES - file.tell()))
            file.seek(0)
            fields = json.loads(file.readline())
            self._store.last_event_id = max(self._store.last_event_id, fields["last_event_id"])
            self._store.last_sequence = max(self._store.last_sequence, fields["last_sequence"])
            for camera, counters in fields["cameras"].items():
                self.advance_counters(camera, *counters)
