"""A versioned SQLite database that threads and processes share."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from fewsight.core.errors import check_format_version
from fewsight.storage.state_directory import WRITER_LOCK_DIRECTORY_NAME, create_state_directory, create_state_error

STORAGE_ERRORS = (OSError, sqlite3.Error)

_BUSY_TIMEOUT_S = 10
_MAX_IDLE_LOG_BYTES = 4 * 2**20  # A long read delays checkpoints, and the write-ahead log would stay at its peak size.


class Database:
    """One connection. `schema` creates the tables of format `version` in a new file."""

    def __init__(self, path: Path, schema: str, version: int) -> None:
        self._lock = threading.RLock()
        try:
            create_state_directory(path.parent)
            self._connection = sqlite3.connect(path, _BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False)
            self._connection.row_factory = sqlite3.Row
            (stored_version,) = self._connection.execute("PRAGMA user_version").fetchone()
            check_format_version(path, stored_version, version)
            if stored_version == 0:
                self._create_tables(path, schema, version)
            for setting in ("synchronous = NORMAL", "foreign_keys = ON", f"journal_size_limit = {_MAX_IDLE_LOG_BYTES}"):
                self._connection.execute(f"PRAGMA {setting}").fetchall()
        except OSError as error:
            raise create_state_error(path.parent, error) from error
        except sqlite3.Error as error:
            raise create_state_error(path.parent, f"{path.name}: {error}") from error

    @contextmanager
    def open_transaction(self, *, is_write: bool = False) -> Iterator[sqlite3.Connection]:
        """A read takes a snapshot and blocks no writer. A nested call joins the outer transaction."""
        with self._lock:
            if self._connection.in_transaction:
                yield self._connection
                return
            with self._connection:
                self._connection.execute("BEGIN IMMEDIATE" if is_write else "BEGIN")
                yield self._connection

    def read_rows(self, query: str, *parameters: object) -> list[sqlite3.Row]:
        with self._lock:
            return self._connection.execute(query, parameters).fetchall()

    def release_free_pages(self, page_count: int) -> None:
        """Shrink the file by up to `page_count` unused pages. Call it outside a transaction."""
        with self._lock:
            self._connection.executescript(f"PRAGMA incremental_vacuum({page_count})")

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _create_tables(self, path: Path, schema: str, version: int) -> None:
        # SQLite does not apply the busy timeout when two processes change the journal mode at once.
        with filelock.FileLock(path.parent / WRITER_LOCK_DIRECTORY_NAME / "schema.lock"):
            self._connection.executescript(
                "PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL;"
                f"BEGIN IMMEDIATE; {schema} PRAGMA user_version = {version}; COMMIT;"
            )
