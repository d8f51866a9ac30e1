"""Embeddings on disk, keyed by model and file content. A cache fault causes recomputation, never an error."""

import hashlib
import os
import sqlite3
import time
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.typing import Float32Array
from fewsight.imaging.io import read_bytes
from fewsight.utils.cache_paths import get_cache_directory, warn_once

_CACHE_VERSION = 3  # Increment it when the same file and model give a different embedding.
_MIN_FILE_AGE_NS = 2 * 10**9  # A newer file can change again within one tick of a coarse file system clock.
_LOCK_TIMEOUT_S = 60
_MAX_ATTEMPTS = 2
_SCHEMA = "CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, value BLOB, checksum INTEGER)"
# SQLITE_FULL, SQLITE_IOERR and SQLITE_BUSY leave the file intact. JetPack 6's Python 3.10 exposes no error codes.
_TRANSIENT_ERROR_MESSAGES = ("disk is full", "disk I/O", "is locked")


def compute_content_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class EmbeddingCache:
    """One SQLite file for each model. Several processes may share it."""

    def __init__(self, model_fingerprint: str, embedding_dim: int) -> None:
        self._file_name = f"{model_fingerprint}-v{_CACHE_VERSION}.sqlite"
        self._embedding_dim = embedding_dim
        self._pending_digests: list[tuple[bytes, bytes]] = []
        self._path: Path | None = None
        self._connection: sqlite3.Connection | None = None
        self._remaining_attempts = _MAX_ATTEMPTS

    def get_file_digest(self, path: str) -> str:
        """Return the digest of a file's content. The file is read only if its metadata has changed."""
        try:
            status = os.stat(path)
        except OSError:
            return compute_content_digest(read_bytes(path))  # Raises BadFrame with the cause.
        key = os.fsencode(os.path.abspath(path))
        metadata = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} ".encode()
        if (value := self._read(key)) and value.startswith(metadata):
            return value.removeprefix(metadata).decode()
        digest = compute_content_digest(read_bytes(path))
        if time.time_ns() - status.st_ctime_ns > _MIN_FILE_AGE_NS:
            self._pending_digests.append((key, metadata + digest.encode()))
        return digest

    def get(self, key: str) -> Float32Array | None:
        """Return the embeddings under `key`, shape (row_count, embedding_dim), or None on a miss."""
        value = self._read(key.encode())
        return np.frombuffer(value, np.float32).reshape(-1, self._embedding_dim) if value else None

    def get_bytes(self, key: str) -> bytes | None:
        return self._read(key.encode())

    def put(self, entries: Iterable[tuple[str, np.ndarray]]) -> None:
        self._write((key.encode(), array.tobytes()) for key, array in entries)

    def close(self) -> None:
        self._write(self._pending_digests)
        self._disconnect()

    def _read(self, key: bytes) -> bytes | None:
        query = "SELECT value, checksum FROM entries WHERE key = ?"
        row = self._run_transaction(lambda connection: connection.execute(query, (key,)).fetchone())
        value, checksum = row or (None, None)
        return value if isinstance(value, bytes) and checksum == _compute_checksum(key, value) else None

    def _write(self, entries: Iterable[tuple[bytes, bytes]]) -> None:
        rows = [(key, value, _compute_checksum(key, value)) for key, value in entries]
        self._run_transaction(lambda connection: connection.executemany("REPLACE INTO entries VALUES (?, ?, ?)", rows))

    def _run_transaction(self, operation: Callable[[sqlite3.Connection], Any]) -> Any:
        """Return the result of `operation`. A corrupt file is recreated; any other fault disables this instance."""
        while self._remaining_attempts:
            try:
                with self._connection or self._connect() as connection:
                    return operation(connection)
            except (sqlite3.Error, FewsightError, UnicodeError, MemoryError) as error:  # Corruption can raise any.
                self._disconnect()
                if self._path is None or any(message in str(error) for message in _TRANSIENT_ERROR_MESSAGES):
                    self._remaining_attempts = 0
                    warn_once(f"continuing without the embedding cache: {error}")
                else:
                    self._remaining_attempts -= 1
                    warn_once(f"recreating the corrupt cache file {self._path}: {error}")
                    with suppress(OSError):
                        self._path.unlink()
        return None

    def _connect(self) -> sqlite3.Connection:
        self._path = get_cache_directory("embeddings") / self._file_name
        self._connection = sqlite3.connect(self._path, timeout=_LOCK_TIMEOUT_S)
        self._connection.execute(_SCHEMA)
        return self._connection

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None


def _compute_checksum(key: bytes, value: bytes) -> int:
    """SQLite detects corruption of its own structures, but not of stored values."""
    return zlib.crc32(value, zlib.crc32(key))
