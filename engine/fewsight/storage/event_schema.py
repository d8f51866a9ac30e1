"""The format of `events.sqlite`, and of the image files that it refers to."""

from pathlib import Path
from typing import NamedTuple

from fewsight.storage.database import Database

FORMAT_VERSION = 1
IMAGE_DIRECTORY_NAME = "pictures"
CROP_IMAGE_KIND, HEAT_MAP_IMAGE_KIND = "crop", "heat map"

# An event's id is `milliseconds * WRITER_SLOT_COUNT + slot`, so that concurrent writers need no coordination, and ids
# stay unique while the store cannot be written. It is below 2**53, and thus exact in JSON.
WRITER_SLOT_COUNT = 1000
DAEMON_SLOT = 0
MAX_EVENT_ID = 2**53
TIME_BLOCK_S = 900  # It divides every UTC offset, so local hours and days consist of whole blocks.
# Besides `time`, the columns by which the table `NAME_counts` groups the rows of the table `NAME`.
COUNTED_COLUMNS = {
    "objects": ("camera", "label", "unexpected", "anomalous", "is_reviewed", "predicted_label"),
    "crossings": ("camera", "label", "unexpected", "anomalous", "line", "direction"),
}

_SCHEMA = """
    -- Every event, as it was published. `message` and `nearest_images` are MessagePack.
    -- `sequence` numbers the daemon's events consecutively, and is null for those of other writers.
    CREATE TABLE IF NOT EXISTS events (
        id INTEGER PRIMARY KEY, sequence INTEGER, object_id INTEGER NOT NULL, stored_at REAL NOT NULL,
        message BLOB NOT NULL, nearest_images BLOB NOT NULL
    );
    -- One narrow row for each object, from its latest event. `id` is that of its first event.
    -- A null label is unknown. `label` differs from `predicted_label` after a correction.
    CREATE TABLE IF NOT EXISTS objects (
        event_id INTEGER PRIMARY KEY, id INTEGER NOT NULL UNIQUE, time REAL NOT NULL, camera TEXT NOT NULL, label TEXT,
        unexpected INTEGER NOT NULL, anomalous INTEGER NOT NULL, has_left INTEGER NOT NULL,
        is_reviewed INTEGER NOT NULL, predicted_label TEXT
    );
    -- The objects in view, with what their `left` event needs after a crash. `start_time` is by the camera's clock.
    CREATE TABLE IF NOT EXISTS open_objects (
        id INTEGER PRIMARY KEY, slot INTEGER NOT NULL, camera TEXT NOT NULL, track INTEGER NOT NULL,
        start_time REAL NOT NULL, jpeg BLOB, heat_map_jpeg BLOB, UNIQUE (slot, camera, track)
    );
    CREATE TABLE IF NOT EXISTS crossings (
        event_id INTEGER PRIMARY KEY, time REAL NOT NULL, camera TEXT NOT NULL, label TEXT,
        unexpected INTEGER NOT NULL, anomalous INTEGER NOT NULL, line TEXT NOT NULL, direction TEXT NOT NULL
    );
    -- The ids of the events in each block of time. It replaces an index on `time`, and keeps scans sequential.
    CREATE TABLE IF NOT EXISTS time_blocks (
        block INTEGER PRIMARY KEY, min_event_id INTEGER NOT NULL, max_event_id INTEGER NOT NULL
    );
    -- Image files. An event may have several, of different kinds.
    -- The key's columns come first, or the integrity check of SQLite 3.40 reports false errors.
    CREATE TABLE IF NOT EXISTS images (
        is_reject INTEGER NOT NULL, event_id INTEGER NOT NULL, kind TEXT NOT NULL, file_name TEXT NOT NULL,
        size_bytes INTEGER NOT NULL, PRIMARY KEY (is_reject, event_id, kind)
    ) WITHOUT ROWID;
    -- `file_name` is that of the crop in the gallery, if it was enrolled.
    CREATE TABLE IF NOT EXISTS corrections (object_id INTEGER PRIMARY KEY, time REAL NOT NULL, file_name TEXT);

    CREATE TABLE IF NOT EXISTS writers (
        slot INTEGER PRIMARY KEY, last_event_id INTEGER NOT NULL, last_sequence INTEGER NOT NULL,
        is_running INTEGER NOT NULL
    );
    CREATE TABLE IF NOT EXISTS camera_counters (
        camera TEXT PRIMARY KEY, last_event_number INTEGER NOT NULL, last_track_id INTEGER NOT NULL,
        updated_at REAL NOT NULL
    );
    -- `destination` is a hash of the sink's URL or path.
    CREATE TABLE IF NOT EXISTS sink_cursors (
        destination TEXT PRIMARY KEY, name TEXT NOT NULL, event_id INTEGER NOT NULL, sequence INTEGER NOT NULL
    );
    -- One row. Null limits are the defaults.
    CREATE TABLE IF NOT EXISTS retention (
        id INTEGER PRIMARY KEY, image_bytes INTEGER NOT NULL, max_size_gb REAL, max_age_days REAL
    );
    INSERT OR IGNORE INTO retention (id, image_bytes) VALUES (1, 0);
    CREATE TRIGGER IF NOT EXISTS add_image_bytes AFTER INSERT ON images
        BEGIN UPDATE retention SET image_bytes = image_bytes + NEW.size_bytes; END;
    CREATE TRIGGER IF NOT EXISTS subtract_image_bytes AFTER DELETE ON images
        BEGIN UPDATE retention SET image_bytes = image_bytes - OLD.size_bytes; END;
"""


class NearestImage(NamedTuple):
    """`path` is relative to the gallery. `similarity` is 0 between the gallery's classes, and 1 for the same image."""

    label: str
    path: str
    similarity: float


def open_event_database(state_directory: Path) -> Database:
    schema = _SCHEMA + _create_counts_schema("objects", "ROW.has_left") + _create_counts_schema("crossings", "1")
    return Database(state_directory / "events.sqlite", schema, FORMAT_VERSION)


def get_min_event_id(unix_time: float) -> int:
    """Return the lowest id of an event that is inserted at `unix_time`."""
    return int(unix_time * 1000) * WRITER_SLOT_COUNT


def _create_counts_schema(table: str, condition: str) -> str:
    """Return SQL for a table that counts, in each block of time, the rows of `table` that satisfy `condition`.

    Reports read it in place of millions of rows. Triggers keep it exact through corrections and retention.
    """
    columns, counts = COUNTED_COLUMNS[table], f"{table}_counts"
    # Nulls are distinct in a unique index. No label is empty.
    key = ", ".join(["time", *(f"IFNULL({column}, '')" for column in columns)])
    block_start = f"CAST(ROW.time / {TIME_BLOCK_S} AS INTEGER) * {TIME_BLOCK_S}"
    is_match = " AND ".join([f"time = {block_start}", *(f"IFNULL({c}, '') = IFNULL(ROW.{c}, '')" for c in columns)])
    add = f"""WHEN {condition} BEGIN
        INSERT INTO {counts} VALUES ({block_start}, {", ".join(f"ROW.{column}" for column in columns)}, 1)
        ON CONFLICT ({key}) DO UPDATE SET count = count + 1;
    END;""".replace("ROW.", "NEW.")
    subtract = f"""WHEN {condition} BEGIN
        UPDATE {counts} SET count = count - 1 WHERE {is_match};
        DELETE FROM {counts} WHERE {is_match} AND count = 0;
    END;""".replace("ROW.", "OLD.")
    return f"""
        CREATE TABLE IF NOT EXISTS {counts} (time INTEGER, {", ".join(columns)}, count INTEGER);
        CREATE UNIQUE INDEX IF NOT EXISTS {counts}_key ON {counts} ({key});
        CREATE TRIGGER IF NOT EXISTS {table}_inserted AFTER INSERT ON {table} {add}
        CREATE TRIGGER IF NOT EXISTS {table}_updating BEFORE UPDATE ON {table} {subtract}
        CREATE TRIGGER IF NOT EXISTS {table}_updated AFTER UPDATE ON {table} {add}
        CREATE TRIGGER IF NOT EXISTS {table}_deleted AFTER DELETE ON {table} {subtract}
    """
