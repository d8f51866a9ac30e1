"""Locate the cache directory. Everything in it can be deleted, and is rebuilt on demand."""

import functools
import logging
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

from fewsight.core.errors import FewsightError
from fewsight.utils.filesystem import ensure_writable_directory

log = logging.getLogger(__name__)


def get_cache_root() -> Path:
    """Return the configured cache directory, which may be missing or read-only."""
    return Path(os.environ.get("FEWSIGHT_CACHE") or platformdirs.user_cache_dir("fewsight")).expanduser()


def get_cache_directory(name: str) -> Path:
    """Return a writable subdirectory of the cache or, if the cache is read-only, of the temporary directory."""
    root = get_cache_root()
    if ensure_writable_directory(root / name):
        return root / name
    with suppress(OSError):
        fallback_root = Path(tempfile.gettempdir(), f"fewsight-{os.getuid()}")
        fallback_root.mkdir(0o700, exist_ok=True)
        # Machine code is loaded from the cache, so it must not belong to another user.
        if fallback_root.lstat().st_uid == os.getuid() and ensure_writable_directory(fallback_root / name):
            warn_once(
                f"cannot write in {root}, so the cache is in {fallback_root}; set FEWSIGHT_CACHE to choose a directory"
            )
            return fallback_root / name
    raise FewsightError(f"cannot write in {root}; set FEWSIGHT_CACHE to a writable directory")


@functools.lru_cache(16)
def warn_once(message: str) -> None:
    """Log a cache fault once, although every access runs into it."""
    log.warning("%s", message)
