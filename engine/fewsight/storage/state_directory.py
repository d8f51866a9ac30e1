"""Locate, create and lock a gallery's state directory."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import platformdirs

from fewsight.core.errors import FewsightError

WRITER_LOCK_DIRECTORY_NAME = "writers"

_MAX_NAME_LENGTH = 40
_DIGEST_LENGTH = 10
_RESERVED_BYTES = 2**18


def get_default_state_directory(gallery: str | Path) -> Path:
    """Each gallery directory has its own."""
    gallery = Path(gallery).expanduser().resolve()
    digest = hashlib.sha256(os.fsencode(gallery)).hexdigest()[:_DIGEST_LENGTH]
    root = Path(os.environ.get("FEWSIGHT_STATE") or platformdirs.user_state_dir("fewsight"))
    return root / f"{gallery.name[:_MAX_NAME_LENGTH]}-{digest}"


def create_state_directory(directory: Path) -> None:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds camera images.


def create_state_error(directory: Path, cause: Exception | str) -> FewsightError:
    return FewsightError(f"cannot keep state in {directory}: {cause}. Choose a directory with --state.")


@contextmanager
def lock_state_directory(directory: Path) -> Iterator[None]:
    """Exclude other daemons, which would overwrite this one's settings. The lock ends with the process."""
    lock = filelock.FileLock(directory / "daemon.lock")
    try:
        create_state_directory(directory)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise FewsightError(
            f"another daemon is using the state directory {directory}; stop it, or give this one its own with --state"
        ) from None
    except OSError as error:
        raise create_state_error(directory, error) from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def release_reserved_space(directory: Path) -> Iterator[None]:
    """Free some disk space inside the context. Even to read a database, SQLite must create its shared-memory file."""
    path = directory / "reserve"
    with suppress(OSError):
        path.unlink()
    try:
        yield
    finally:
        with suppress(OSError):
            path.write_bytes(os.urandom(_RESERVED_BYTES))  # A file system could compress zeros.
