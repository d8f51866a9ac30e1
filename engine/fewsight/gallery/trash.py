"""Removed classes and images, kept in `trash/ID/content` so that they can be restored.

The trash and the gallery may be on different file systems, so content is copied. Each transfer commits with one
rename inside the gallery, between the visible path and a hidden staging path. During it, the entry's record is
named `pending.json`, and after a crash the gallery shows whether that rename took place.
"""

import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fewsight.core.errors import FewsightError, check_format_version
from fewsight.utils.cache_paths import warn_once
from fewsight.utils.filesystem import (
    copy_durably,
    create_directory_durably,
    delete_path,
    rename_durably,
    sync_directory,
    write_atomically,
)

TRASH_FORMAT_VERSION = 1
MAX_REMOVALS_PER_KIND = 1000  # Classes and images are counted separately, so that images never evict a class.

_CONTENT_NAME = "content"
_RECORD_NAME = "removal.json"
_PENDING_RECORD_NAME = "pending.json"
_STAGING_PREFIX = ".fewsight.staging-"  # Hidden from the scanner. Unlike a temporary file, it never expires.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Removal:
    """A removed class or image. `path` is its former path within the gallery, and `time` is in Unix seconds."""

    id: str
    path: str
    time: float

    @property
    def is_class(self) -> bool:
        return "/" not in self.path


class Trash:
    """Moves content between a gallery and a trash directory. Not thread-safe."""

    def __init__(self, gallery_root: Path, directory: Path) -> None:
        self._gallery_root = gallery_root
        self._directory = directory
        self._is_recovered = False

    def list_removals(self) -> list[Removal]:
        """Return the restorable removals, newest first."""
        self.recover()
        removals = (_read_record(entry / _RECORD_NAME) for entry in self._list_entries())
        return [removal for removal in removals if removal]

    def add(self, path: Path) -> Removal:
        """Move `path` out of the gallery, and evict the oldest removals of its kind that exceed the limit."""
        with self._run_transfer():
            entries = self._list_entries()
            # Ids order the entries, so they must increase even if the clock is set back.
            removal_id = max(time.time_ns(), int(entries[0].name) + 1 if entries else 0)
            removal = Removal(str(removal_id), path.relative_to(self._gallery_root).as_posix(), time.time())
            entry = self._directory / removal.id
            create_directory_durably(entry)
            copy_durably(path, entry / _CONTENT_NAME)
            _write_record(entry / _PENDING_RECORD_NAME, removal)
            rename_durably(path, self._get_staging_path(removal))
            self._resolve_pending_transfer(removal)
            if len(entries) >= MAX_REMOVALS_PER_KIND:
                self._evict_oldest(removal.is_class)
        return removal

    def restore(self, removal: Removal) -> None:
        """Move the content back into the gallery. If its path has been reused, both are kept."""
        with self._run_transfer():
            entry, staging_path = self._directory / removal.id, self._get_staging_path(removal)
            target = self._gallery_root / removal.path
            if os.path.lexists(target):
                name = f"restored-{removal.id}"
                target = target / name if target.is_dir() else target.with_stem(name)
            create_directory_durably(staging_path.parent)
            delete_path(staging_path)
            copy_durably(entry / _CONTENT_NAME, staging_path)
            rename_durably(entry / _RECORD_NAME, entry / _PENDING_RECORD_NAME)
            rename_durably(staging_path, target)
            _delete_entry(entry)

    def purge(self, removal: Removal) -> None:
        """Delete a removal permanently. This needs no free disk space."""
        _delete_entry(self._directory / removal.id)

    def recover(self) -> None:
        """Complete or roll back interrupted transfers, and delete their partial copies."""
        if self._is_recovered:
            return
        self._is_recovered = True
        for entry in self._list_entries():
            try:
                if removal := _read_record(entry / _PENDING_RECORD_NAME):
                    self._resolve_pending_transfer(removal)
                elif removal := _read_record(entry / _RECORD_NAME):
                    delete_path(self._get_staging_path(removal))
                elif not any(entry.glob("*.json")):
                    delete_path(entry)
            except OSError as error:
                self._is_recovered = False
                warn_once(f"cannot clean up after an interrupted transfer of {entry}: {error}")

    @contextmanager
    def _run_transfer(self) -> Iterator[None]:
        self.recover()
        try:
            yield
        except OSError:
            self._is_recovered = False
            self.recover()  # Frees the space of a partial copy.
            raise

    def _resolve_pending_transfer(self, removal: Removal) -> None:
        """Delete the entry if the gallery has the content. Otherwise list it as a removal."""
        entry, staging_path = self._directory / removal.id, self._get_staging_path(removal)
        if os.path.lexists(self._gallery_root / removal.path) and not os.path.lexists(staging_path):
            _delete_entry(entry)
            return
        copy_durably(staging_path, entry / _CONTENT_NAME)  # Files may have been added during the first copy.
        rename_durably(entry / _PENDING_RECORD_NAME, entry / _RECORD_NAME)
        delete_path(staging_path)

    def _evict_oldest(self, is_class: bool) -> None:
        removals = [removal for removal in self.list_removals() if removal.is_class == is_class]
        for removal in removals[MAX_REMOVALS_PER_KIND:]:
            self.purge(removal)
            log.warning(
                "permanently deleted %s from the trash, which keeps the last %d %s",
                removal.path,
                MAX_REMOVALS_PER_KIND,
                "classes" if is_class else "images",
            )

    def _list_entries(self) -> list[Path]:
        entries = (entry for entry in self._directory.glob("*") if entry.name.isdecimal())
        return sorted(entries, key=lambda entry: int(entry.name), reverse=True)

    def _get_staging_path(self, removal: Removal) -> Path:
        return (self._gallery_root / removal.path).with_name(_STAGING_PREFIX + removal.id)


def _write_record(path: Path, removal: Removal) -> None:
    fields = {"version": TRASH_FORMAT_VERSION, "path": removal.path, "time": removal.time}
    write_atomically(path, json.dumps(fields).encode())


def _read_record(path: Path) -> Removal | None:
    """Return None if the record is missing or unreadable. The entry of an unreadable record is never deleted."""
    try:
        fields = json.loads(path.read_bytes())
        check_format_version(path.name, fields["version"], TRASH_FORMAT_VERSION)
        return Removal(path.parent.name, fields["path"], fields["time"])
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError, FewsightError) as error:
        warn_once(f"skipped the trash entry {path.parent}, whose record cannot be read: {error}")
        return None


def _delete_entry(entry: Path) -> None:
    """Delete the record first, so that partly deleted content is never listed."""
    for name in (_RECORD_NAME, _PENDING_RECORD_NAME):
        (entry / name).unlink(missing_ok=True)
    sync_directory(entry)
    delete_path(entry)
