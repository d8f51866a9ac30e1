"""The SQL of `unknowns.sqlite`: groups of unknown objects, and their crops."""

import math
import sqlite3
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fewsight.core.errors import NotFoundError
from fewsight.core.typing import Float32Array
from fewsight.storage.database import Database

FORMAT_VERSION = 1
MAX_GROUPS = 200
MAX_CROPS = 8

_SECONDS_PER_DAY = 86_400
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS groups (
        id INTEGER PRIMARY KEY AUTOINCREMENT, sightings INTEGER, first_seen REAL, last_seen REAL,
        camera TEXT, nearest TEXT
    );
    CREATE TABLE IF NOT EXISTS crops (
        id INTEGER PRIMARY KEY AUTOINCREMENT, group_id INTEGER REFERENCES groups ON DELETE CASCADE,
        quality REAL, model TEXT, embedding BLOB, jpeg BLOB
    );
    CREATE INDEX IF NOT EXISTS crops_by_group ON crops (group_id);
"""


@dataclass(frozen=True)
class Group:
    """Observations of one unknown object.

    Attributes:
        id: Never reused.
        sightings: How many times the object was observed.
        first_seen: Unix time of the first observation.
        last_seen: Unix time of the last observation.
        camera: The camera of the last observation.
        nearest: The most probable class at the last observation.
        jpegs: Up to eight crops, the best first.
    """

    id: int
    sightings: int
    first_seen: float
    last_seen: float
    camera: str
    nearest: str | None
    jpegs: list[bytes] = field(repr=False)


class UnknownStore:
    """Thread-safe. `model` arguments are the fingerprint of the model that made an embedding."""

    def __init__(self, state_directory: Path) -> None:
        self._path = state_directory / "unknowns.sqlite"
        self._database = Database(self._path, _SCHEMA, FORMAT_VERSION)

    def open_write_transaction(self) -> AbstractContextManager[object]:
        """Make the calls inside the context atomic."""
        return self._database.open_transaction(is_write=True)

    def list_groups(self) -> list[Group]:
        query = "SELECT id, sightings, first_seen, last_seen, camera, nearest FROM groups ORDER BY sightings DESC, id"
        with self._database.open_transaction():
            return [Group(**dict(row), jpegs=self.read_crops(row["id"])) for row in self._read(query)]

    def list_group_ids(self) -> list[int]:
        return [row["id"] for row in self._read("SELECT id FROM groups")]

    def read_crops(self, group_id: int) -> list[bytes]:
        query = "SELECT jpeg FROM crops WHERE group_id = ? ORDER BY quality DESC, id DESC"
        return [row["jpeg"] for row in self._read(query, group_id)]

    def read_embeddings(self, group_id: int, model: str) -> list[Float32Array]:
        query = "SELECT embedding FROM crops WHERE group_id = ? AND model = ?"
        return [np.frombuffer(row["embedding"], np.float32) for row in self._read(query, group_id, model)]

    def read_crops_of_other_models(self, model: str) -> dict[int, bytes]:
        """Return JPEGs by crop id."""
        return {row["id"]: row["jpeg"] for row in self._read("SELECT id, jpeg FROM crops WHERE model != ?", model)}

    def update_embedding(self, crop_id: int, model: str, embedding: Float32Array) -> None:
        self._write("UPDATE crops SET model = ?, embedding = ? WHERE id = ?", model, embedding.tobytes(), crop_id)

    def create_group(self, now: float) -> int:
        """At the limit, evict the least recent group. Each doubling of its count makes a group a day more recent."""
        with self._database.open_transaction(is_write=True) as connection:
            rows = self._read("SELECT id, sightings, last_seen FROM groups")
            if len(rows) >= MAX_GROUPS:
                oldest = min(rows, key=lambda row: row["last_seen"] + _SECONDS_PER_DAY * math.log2(row["sightings"]))
                self.delete_group(oldest["id"])
            group_id = connection.execute("INSERT INTO groups (sightings, first_seen) VALUES (0, ?)", (now,)).lastrowid
        assert group_id
        return group_id

    def count_observation(self, group_id: int, now: float, camera: str, nearest: str | None) -> None:
        update = "UPDATE groups SET sightings = sightings + 1, last_seen = ?, camera = ?, nearest = ? WHERE id = ?"
        self._write(update, now, camera.encode(errors="replace").decode(), nearest, group_id)

    def add_crop(self, group_id: int, quality: float, model: str, embedding: Float32Array, jpeg: bytes) -> None:
        """Keeps the group's best `MAX_CROPS`."""
        insert = "INSERT INTO crops (group_id, quality, model, embedding, jpeg) VALUES (?, ?, ?, ?, ?)"
        self._write(insert, group_id, quality, model, embedding.tobytes(), jpeg)
        excess = "SELECT id FROM crops WHERE group_id = ? ORDER BY quality DESC, id LIMIT -1 OFFSET ?"
        self._write(f"DELETE FROM crops WHERE id IN ({excess})", group_id, MAX_CROPS)

    def delete_group(self, group_id: int) -> None:
        if not self._write("DELETE FROM groups WHERE id = ?", group_id):
            raise NotFoundError(f"there is no group {group_id} in {self._path.parent}; see `fewsight unknowns list`")

    def _read(self, query: str, *parameters: object) -> list[sqlite3.Row]:
        with self._database.open_transaction() as connection:
            return connection.execute(query, parameters).fetchall()

    def _write(self, statement: str, *parameters: object) -> int:
        """Return the number of rows that changed."""
        with self._database.open_transaction(is_write=True) as connection:
            return connection.execute(statement, parameters).rowcount
