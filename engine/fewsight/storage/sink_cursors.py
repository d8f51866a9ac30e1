"""The position of each sink in the daemon's events."""

import hashlib
import os
import sqlite3
from collections.abc import Mapping
from urllib.parse import urlsplit

from fewsight.sinks.feed import EventPosition
from fewsight.sinks.registry import SinkSettings
from fewsight.storage.database import Database


class SinkCursors:
    """A sink continues from the cursor of its destination, or else from that of its name. Not thread-safe.

    The default names, which `--sink` gives, identify no sink. A cursor outlives its sink's removal from the settings.

    Attributes:
        positions: Of the sinks, by name, at the start.
    """

    def __init__(self, database: Database, sinks: Mapping[str, SinkSettings], present: EventPosition) -> None:
        rows = database.read_rows("SELECT destination, name, event_id, sequence FROM sink_cursors")
        stored = {destination: EventPosition(*position) for destination, _, *position in rows}
        self._destinations: dict[str, str] = {}
        for name, settings in sorted(sinks.items()):
            destination = _hash_destination(settings)
            self._destinations[name] = (
                f"{destination} {name}" if destination in self._destinations.values() else destination
            )
        former = {
            row["name"]: row["destination"] for row in rows if row["destination"] not in self._destinations.values()
        }
        self._obsolete_destinations: list[str] = []
        self._saved: dict[str, EventPosition] = {}
        self.positions: dict[str, EventPosition] = {}
        for name, destination in self._destinations.items():
            has_default_name = name.rstrip(" 0123456789") == sinks[name].kind
            if destination not in stored and name in former and not has_default_name:
                self._obsolete_destinations.append(destination := former[name])
            self.positions[name] = min(stored.get(destination, present), present)

    def select_unsaved(self, positions: Mapping[str, EventPosition]) -> dict[str, EventPosition]:
        return {name: position for name, position in positions.items() if position != self._saved.get(name)}

    def write_positions(self, connection: sqlite3.Connection, positions: Mapping[str, EventPosition]) -> None:
        """Write in the caller's transaction. After its commit, call `mark_saved`."""
        for destination in self._obsolete_destinations:
            connection.execute("DELETE FROM sink_cursors WHERE destination = ?", (destination,))
        rows = [(self._destinations[name], name, *position) for name, position in positions.items()]
        connection.executemany("INSERT OR REPLACE INTO sink_cursors VALUES (?, ?, ?, ?)", rows)

    def mark_saved(self, positions: Mapping[str, EventPosition]) -> None:
        self._saved |= positions
        self._obsolete_destinations = []


def _hash_destination(settings: SinkSettings) -> str:
    """The user and password are omitted, because they can be rotated. The rest may still contain a token."""
    if settings.kind == "file":
        destination = os.path.abspath(os.path.expanduser(settings.to))
    else:
        parts = urlsplit(settings.to)
        destination = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    return hashlib.sha256(os.fsencode(destination)).hexdigest()
