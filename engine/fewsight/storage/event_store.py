"""Append events to the event store. A daemon and any number of other processes may do so at once."""

import contextlib
import sqlite3
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import msgspec
from cachetools import FIFOCache
from msgspec import Struct

from fewsight.core.errors import QueueFullError
from fewsight.core.messages import EventMessage
from fewsight.storage.event_rows import EventRows, OpenObjectKey
from fewsight.storage.event_schema import (
    CROP_IMAGE_KIND,
    DAEMON_SLOT,
    HEAT_MAP_IMAGE_KIND,
    IMAGE_DIRECTORY_NAME,
    WRITER_SLOT_COUNT,
    NearestImage,
    get_min_event_id,
    open_event_database,
)
from fewsight.storage.state_directory import WRITER_LOCK_DIRECTORY_NAME, create_state_error

_MAX_CACHED_OPEN_IDS = 4096
_ID_DIGIT_COUNT = 16  # Snapshots of format version 1 of the state directory have longer names, and are not indexed.

ObjectKey = tuple[str, int]  # The camera and the track of an object in view.


class EventImage(NamedTuple):
    kind: str
    jpeg: bytes
    file_name: str


class ObjectJpegs(NamedTuple):
    """An object's crop and, if it was inspected, that crop with its heat map."""

    crop: bytes
    heat_map: bytes | None

    def create_images(self, event_id: int) -> list[EventImage]:
        """Return the files of the object's `left` event. The crop is first."""
        images = [EventImage(CROP_IMAGE_KIND, self.crop, create_image_name(event_id))]
        if self.heat_map:
            images.append(EventImage(HEAT_MAP_IMAGE_KIND, self.heat_map, create_image_name(event_id, 1)))
        return images


class NewEvent(Struct, frozen=True):
    """`message` has its `id`, and the paths that `images` will have."""

    message: EventMessage
    images: Sequence[EventImage] = ()
    nearest_images: Sequence[NearestImage] = ()
    sequence: int | None = None


class EventStore:
    """One writer. It locks a slot, and ends the open objects of other processes that have died. Not thread-safe.

    Args:
        state_directory: It is created if necessary.
        is_daemon: Use the daemon's slot. The caller holds the daemon's lock.

    Attributes:
        was_interrupted: Whether this slot's previous writer ended without `mark_stopped`.
        image_error: Why the last image file could not be written, or None.
    """

    def __init__(self, state_directory: Path, *, is_daemon: bool = False) -> None:
        self.state_directory = state_directory.expanduser().absolute()
        self.image_directory = self.state_directory / IMAGE_DIRECTORY_NAME
        self.database = open_event_database(self.state_directory)
        self._slot_lock: filelock.BaseFileLock | None
        try:
            self.image_directory.mkdir(exist_ok=True)
            self.slot, self._slot_lock = (DAEMON_SLOT, None) if is_daemon else self._lock_free_slot()
            query = "SELECT last_event_id, last_sequence, is_running FROM writers WHERE slot = ?"
            row = next(iter(self.database.read_rows(query, self.slot)), (0, 0, False))
        except (OSError, sqlite3.Error) as error:
            raise create_state_error(self.state_directory, error) from error
        self.last_event_id: int = row[0]
        self.last_sequence: int = row[1]
        self.was_interrupted = bool(row[2])
        self._open_ids: FIFOCache[OpenObjectKey, int] = FIFOCache(_MAX_CACHED_OPEN_IDS)
        self.image_error: OSError | None = None

    def allocate_event_id(self) -> int:
        """Return an id above all earlier ones of this slot, even if the clock was set back. It does no I/O."""
        min_id = max(get_min_event_id(time.time()), (self.last_event_id // WRITER_SLOT_COUNT + 1) * WRITER_SLOT_COUNT)
        self.last_event_id = min_id + self.slot
        return self.last_event_id

    def append_events(self, events: Sequence[NewEvent]) -> list[EventMessage]:
        """Store all of `events` or none, and return their messages. One whose file failed has no `picture`.

        A caller's write transaction is joined, and the caller must then call `discard_events` if it fails.
        """
        try:
            with self.database.open_transaction(is_write=True) as connection:
                return self._insert_events(connection, events, self.slot)
        except sqlite3.Error:
            self.discard_events(events)
            raise

    def update_open_images(self, jpegs: Mapping[ObjectKey, ObjectJpegs]) -> None:
        """Set the images of objects in view. They are kept in the database until they leave."""
        if jpegs:
            with self.database.open_transaction(is_write=True) as connection:
                statement = (
                    "UPDATE open_objects SET jpeg = ?, heat_map_jpeg = ? WHERE slot = ? AND camera = ? AND track = ?"
                )
                connection.executemany(statement, [(*values, self.slot, *key) for key, values in jpegs.items()])

    def discard_events(self, events: Iterable[NewEvent]) -> None:
        """Undo what `append_events` did outside a transaction that failed."""
        self._open_ids.clear()
        self._delete_images(events)

    def create_left_events(self, slot: int, key: ObjectKey | None = None) -> list[NewEvent]:
        """Return a `left` for each open object of `slot`, or only for the one with `key`."""
        query = """
            SELECT start_time, jpeg, heat_map_jpeg, message, nearest_images FROM open_objects
            JOIN objects USING (id) JOIN events ON events.id = event_id
            WHERE slot = ?1 AND (?2 IS NULL OR (open_objects.camera = ?2 AND track = ?3)) ORDER BY event_id
        """
        events = []
        rows = self.database.read_rows(query, slot, *key or (None, None))
        for start_time, jpeg, heat_map_jpeg, encoded, nearest_images in rows:
            message, event_id = msgspec.msgpack.decode(encoded), self.allocate_event_id()
            for field in ("previous", "line", "direction"):
                message.pop(field, None)
            images = ObjectJpegs(jpeg, heat_map_jpeg).create_images(event_id) if jpeg else []
            message |= {"event": "left", "id": event_id, "number": message["number"] + 1, "reason": "stopped"}
            message |= {"duration": max(0.0, message["time"] - start_time), "group": None}
            message["picture"] = self.format_image_path(create_image_name(event_id)) if jpeg else None
            events.append(NewEvent(message, images, msgspec.msgpack.decode(nearest_images, type=list[NearestImage])))
        return events

    def format_image_path(self, file_name: str) -> str:
        return f"{self.image_directory}/{file_name}".encode(errors="replace").decode()

    def recover_interrupted_writers(self) -> None:
        """End the open objects of dead writers other than the daemon, which publishes its own, and delete orphans."""
        has_recovered = self.was_interrupted
        for (slot,) in self.database.read_rows("SELECT slot FROM writers WHERE is_running AND slot != ?", DAEMON_SLOT):
            if slot == self.slot and not self.was_interrupted:
                continue
            with contextlib.suppress(filelock.Timeout), contextlib.ExitStack() as stack:
                if slot != self.slot:
                    stack.enter_context(self._create_slot_lock(slot).acquire(blocking=False))
                with self.database.open_transaction(is_write=True) as connection:
                    self._insert_events(connection, self.create_left_events(slot), slot)
                    connection.execute("UPDATE writers SET is_running = 0 WHERE slot = ?", (slot,))
                has_recovered = True
        if has_recovered:
            self._delete_orphan_images()

    def mark_stopped(self) -> None:
        with self.database.open_transaction(is_write=True) as connection:
            connection.execute("UPDATE writers SET is_running = 0 WHERE slot = ?", (self.slot,))

    def close(self) -> None:
        self.database.close()
        if self._slot_lock:
            self._slot_lock.release()

    def _create_slot_lock(self, slot: int) -> filelock.BaseFileLock:
        return filelock.FileLock(self.state_directory / WRITER_LOCK_DIRECTORY_NAME / f"{slot}.lock", thread_local=False)

    def _lock_free_slot(self) -> tuple[int, filelock.BaseFileLock]:
        for slot in range(DAEMON_SLOT + 1, WRITER_SLOT_COUNT):
            with contextlib.suppress(filelock.Timeout):
                (lock := self._create_slot_lock(slot)).acquire(blocking=False)
                return slot, lock
        raise QueueFullError(f"{WRITER_SLOT_COUNT - 1} writers already use {self.state_directory}, which is the limit")

    def _delete_orphan_images(self) -> None:
        """Delete the files of transactions that were never committed. Writers create files only inside one."""
        with self.database.open_transaction(is_write=True) as connection:
            indexed_names = {file_name for (file_name,) in connection.execute("SELECT file_name FROM images")}
            for path in self.image_directory.glob(f"left-{'[0-9]' * _ID_DIGIT_COUNT}[-.]*jpg"):
                if path.name not in indexed_names:
                    path.unlink(missing_ok=True)

    def _insert_events(
        self, connection: sqlite3.Connection, events: Sequence[NewEvent], object_slot: int
    ) -> list[EventMessage]:
        """`object_slot` is that of the writer which opened the events' objects."""
        rows, messages = EventRows(connection, object_slot, self._open_ids), []
        for event in events:
            has_images = self._write_images(event)
            messages.append(message := event.message if has_images else remove_image_paths(event.message))
            rows.add_event(message, event.sequence, event.nearest_images)
            for kind, jpeg, file_name in event.images if has_images else ():
                rows.add_image(message, kind, file_name, len(jpeg))
        rows.insert_rows()
        last_id, last_sequence = (events[-1].message["id"], events[-1].sequence or 0) if events else (0, 0)
        connection.execute(
            """INSERT INTO writers VALUES (?1, ?2, ?3, 1) ON CONFLICT (slot) DO UPDATE
            SET last_event_id = MAX(last_event_id, ?2), last_sequence = MAX(last_sequence, ?3), is_running = 1""",
            (self.slot, last_id, last_sequence),
        )
        return messages

    def _delete_images(self, events: Iterable[NewEvent]) -> None:
        for file_name in (image.file_name for event in events for image in event.images):
            with contextlib.suppress(OSError):
                (self.image_directory / file_name).unlink()

    def _write_images(self, event: NewEvent) -> bool:
        """Write all of the event's files or none. Returns False after an error."""
        try:
            for image in event.images:
                self._write_file(self.image_directory / image.file_name, image.jpeg)
                self.image_error = None
        except OSError as error:
            self.image_error = error
            self._delete_images([event])
            return False
        return True

    def _write_file(self, path: Path, content: bytes) -> None:
        try:
            path.write_bytes(content)
        except FileNotFoundError:  # Users delete the directory to free space.
            self.image_directory.mkdir(exist_ok=True)
            path.write_bytes(content)


def create_image_name(event_id: int, index: int = 0) -> str:
    """`index` distinguishes the images of one event."""
    return f"left-{event_id}-{index}.jpg" if index else f"left-{event_id}.jpg"


def remove_image_paths(message: Any) -> EventMessage:
    """Return a copy of an event in which it and its views have no `picture`."""
    copy = message | {"picture": None} if "picture" in message else dict(message)
    if views := message.get("views"):
        copy["views"] = {camera: remove_image_paths(view) for camera, view in views.items()}
    return copy  # type: ignore[return-value]
