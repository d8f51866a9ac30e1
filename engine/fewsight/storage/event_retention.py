"""Keep the event store within its limits of size and age."""

import dataclasses
import logging
import shutil
import sqlite3
import time

from fewsight.config.retention import RetentionSettings
from fewsight.storage.event_schema import MAX_EVENT_ID, get_min_event_id
from fewsight.storage.event_store import EventStore

RETENTION_INTERVAL_S = 1.0

_BYTES_PER_GB = 10**9
_SECONDS_PER_DAY = 86_400
_MAX_DATABASE_FRACTION = 0.5  # Of the size limit. Events would otherwise displace every image.
_MAX_FREE_PAGE_FRACTION = 0.1
# Each call deletes a bounded amount, because it holds the write lock.
_MAX_DELETED_EVENTS, _MAX_DELETED_IMAGES, _MAX_RELEASED_PAGES = 1000, 500, 1000
_RECENT_IMAGE_AGE_S = 60  # Consumers of `picture` may not have read a younger file yet.
_LOW_SPACE_BYTES = 256 * 2**20
_MIN_IMAGES_AT_LOW_SPACE = 2000

log = logging.getLogger(__name__)


class EventRetention:
    """Not thread-safe.

    Args:
        store: The writer.
        settings: None keeps the limits that were last set. A run without the config file must not apply lower ones.

    Attributes:
        size_bytes: Of the events and images, at the last call.
    """

    def __init__(self, store: EventStore, settings: RetentionSettings | None) -> None:
        self._store, self._database, self._unsaved_settings = store, store.database, settings
        self._low_space_size_bytes: int | None = None
        self.size_bytes = 0

    def delete_excess(self) -> bool:
        """Delete some of what exceeds the limits. Returns whether there was any, so that more may remain."""
        settings, image_bytes = self._synchronize_settings()
        query = "SELECT * FROM pragma_page_size, pragma_page_count, pragma_freelist_count"
        ((page_bytes, page_count, free_page_count),) = self._database.read_rows(query)
        database_bytes, max_bytes = (page_count - free_page_count) * page_bytes, settings.max_size_gb * _BYTES_PER_GB
        self.size_bytes = database_bytes + image_bytes

        if self._delete_events(get_min_event_id(time.time() - settings.max_age_days * _SECONDS_PER_DAY)):
            return True
        if database_bytes > _MAX_DATABASE_FRACTION * max_bytes and self._delete_events(MAX_EVENT_ID):
            return True
        if self._delete_images(max(self.size_bytes - max_bytes, self._get_growth_at_low_space())):
            return True
        if free_page_count > max(_MAX_FREE_PAGE_FRACTION * page_count, _MAX_RELEASED_PAGES):
            self._database.release_free_pages(_MAX_RELEASED_PAGES)
            return True
        return False

    def _synchronize_settings(self) -> tuple[RetentionSettings, int]:
        """Return the limits in effect, and the total size of the image files."""
        if self._unsaved_settings:
            with self._database.open_transaction(is_write=True) as connection:
                values = dataclasses.asdict(self._unsaved_settings)
                connection.execute(
                    "UPDATE retention SET max_size_gb = :max_size_gb, max_age_days = :max_age_days", values
                )
            self._unsaved_settings = None
        ((image_bytes, *limits),) = self._database.read_rows(
            "SELECT image_bytes, max_size_gb, max_age_days FROM retention"
        )
        return RetentionSettings(*filter(None, limits)), image_bytes

    def _get_growth_at_low_space(self) -> int:
        """On a nearly full disk the store stops growing. It does not shrink, since another program may be the cause."""
        if shutil.disk_usage(self._store.state_directory).free >= _LOW_SPACE_BYTES:
            self._low_space_size_bytes = None
            return 0
        if self._low_space_size_bytes is None:
            message = "the disk of %s has less than %d MiB free; new images of events now replace the oldest"
            log.warning(message, self._store.state_directory, _LOW_SPACE_BYTES // 2**20)
        has_spare_images = self._database.read_rows("SELECT 1 FROM images LIMIT 1 OFFSET ?", _MIN_IMAGES_AT_LOW_SPACE)
        if self._low_space_size_bytes is None or not has_spare_images:
            self._low_space_size_bytes = self.size_bytes
        return self.size_bytes - self._low_space_size_bytes

    def _delete_events(self, before_id: int) -> bool:
        """Delete the oldest events with an id below `before_id`, except the latest of each object in view."""
        open_ids = "SELECT event_id FROM open_objects JOIN objects USING (id)"
        query = (
            f"SELECT MAX(id) FROM (SELECT id FROM events WHERE id < ? AND id NOT IN ({open_ids}) ORDER BY id LIMIT ?)"
        )
        ((last_id,),) = self._database.read_rows(query, before_id, _MAX_DELETED_EVENTS)
        if last_id is None:
            return False
        query = "SELECT * FROM images WHERE is_reject IN (0, 1) AND event_id <= ?"
        self._delete_image_rows(self._database.read_rows(query, last_id))
        ended_objects = f"FROM objects WHERE event_id <= ? AND event_id NOT IN ({open_ids})"
        with self._database.open_transaction(is_write=True) as connection:
            for statement in (
                f"DELETE FROM corrections WHERE object_id IN (SELECT id {ended_objects})",
                f"DELETE FROM events WHERE id <= ? AND id NOT IN ({open_ids})",
                f"DELETE {ended_objects}",
                "DELETE FROM crossings WHERE event_id <= ?",
                "DELETE FROM time_blocks WHERE max_event_id < MIN(? + 1, (SELECT IFNULL(MIN(id), 1e18) FROM events))",
            ):
                connection.execute(statement, (last_id,))
        return True

    def _delete_images(self, excess_bytes: float) -> bool:
        """Delete the oldest images. Those of rejected objects go last, apart from the most recent."""
        if excess_bytes <= 0:
            return False
        query = """
            SELECT * FROM images WHERE is_reject IN (0, 1) AND event_id >= ? AND event_id < ?
            ORDER BY is_reject, event_id LIMIT ?
        """
        min_recent_id = get_min_event_id(time.time() - _RECENT_IMAGE_AGE_S)
        rows = self._database.read_rows(query, 0, min_recent_id, _MAX_DELETED_IMAGES)
        rows += self._database.read_rows(query, min_recent_id, MAX_EVENT_ID, _MAX_DELETED_IMAGES - len(rows))
        selected_rows = []
        for row in rows:
            if excess_bytes > 0:
                selected_rows.append(row)
                excess_bytes -= row["size_bytes"]
        self._delete_image_rows(selected_rows)
        return bool(selected_rows)

    def _delete_image_rows(self, rows: list[sqlite3.Row]) -> None:
        for row in rows:  # The files first, because on a full disk the transaction needs their space.
            (self._store.image_directory / row["file_name"]).unlink(missing_ok=True)
        with self._database.open_transaction(is_write=True) as connection:
            keys = [(row["is_reject"], row["event_id"], row["kind"]) for row in rows]
            connection.executemany("DELETE FROM images WHERE is_reject = ? AND event_id = ? AND kind = ?", keys)
