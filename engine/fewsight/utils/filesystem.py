"""Atomic and durable file operations: once a write, copy or rename returns, it survives a power loss."""

import errno
import functools
import os
import secrets
import shutil
import time
from contextlib import suppress
from pathlib import Path

from fewsight.core.errors import FewsightError

TEMPORARY_FILE_PREFIX = ".fewsight-"
STALE_FILE_AGE_S = 600  # A live writer modifies its temporary file more often than this.


def ensure_writable_directory(directory: Path) -> bool:
    """Create `directory` if it is missing, and return whether files can be created in it."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(directory, os.W_OK)


def check_writable(path: Path) -> None:
    """Raise FewsightError unless the file `path` can be written, so that a long job fails before it starts."""
    if not path.parent.is_dir():
        raise FewsightError(f"no directory at {path.parent}")
    if path.is_dir():
        raise FewsightError(f"{path} is a directory; give the name of a file")
    if not os.access(path.parent, os.W_OK):
        raise FewsightError(f"cannot write in {path.parent}")


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path`, so that a reader or a crash finds either the old content or all of the new."""
    delete_stale_files(path.parent, f"{TEMPORARY_FILE_PREFIX}*")
    temporary_path = path.with_name(TEMPORARY_FILE_PREFIX + secrets.token_hex(8))
    try:
        with temporary_path.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        rename_durably(temporary_path, path)
    except OSError as error:  # The original names the temporary file, or no file.
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def rename_durably(source: Path, target: Path) -> None:
    """Rename within one file system, replacing `target`, and sync both parent directories."""
    source.replace(target)
    sync_directory(target.parent)
    if source.parent != target.parent:
        sync_directory(source.parent)


def create_directory_durably(directory: Path) -> None:
    """Create `directory` and its missing parents, and sync each new entry."""
    if not directory.is_dir():
        create_directory_durably(directory.parent)
        directory.mkdir(exist_ok=True)
        sync_directory(directory.parent)


def copy_durably(source: Path, target: Path) -> None:
    """Copy a file or a directory tree. Files that `target` already has with the same size are not copied again.

    Symbolic links are copied as links. Pipes, sockets and devices hold no data, and are omitted.
    """
    _copy_tree(source, target)
    sync_directory(target.parent)


def _copy_tree(source: Path, target: Path) -> None:
    if source.is_symlink():
        if not target.is_symlink():
            target.symlink_to(source.readlink())
    elif source.is_dir():
        target.mkdir(exist_ok=True)
        for child in source.iterdir():
            _copy_tree(child, target / child.name)
        sync_directory(target)
    elif source.is_file() and not (target.is_file() and target.stat().st_size == source.stat().st_size):
        with open(shutil.copyfile(source, target), "ab") as file:
            os.fsync(file.fileno())


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to disk. Syncing a file does not persist its name."""
    try:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # A write-only directory cannot be opened, and some network file systems cannot sync a directory.
        if error.errno not in (errno.EACCES, errno.EINVAL):
            raise


def delete_path(path: Path) -> None:
    """Delete a file, a symbolic link or a directory tree, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@functools.lru_cache(64)  # One scan is enough, and a directory may receive thousands of files.
def delete_stale_files(directory: Path, pattern: str) -> None:
    """Delete the temporary files that match `pattern` and that killed processes left in `directory`."""
    for path in directory.glob(pattern):
        with suppress(OSError):
            if time.time() - path.lstat().st_mtime > STALE_FILE_AGE_S:
                path.unlink()
