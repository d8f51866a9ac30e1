"""Find image and video files in directory trees."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath

from PIL import Image

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif", ".hif"}
    | {".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".pbm"}
)
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".3g2", ".mkv", ".webm", ".avi", ".wmv", ".flv"}
    | {".mpg", ".mpeg", ".ts", ".mts", ".m2ts"}
    | {".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg"}  # Elementary streams, with no container.
)
_SYSTEM_FILE_NAMES = frozenset(
    {"thumbs.db", "desktop.ini", "__macosx", "icon\r", "@eadir"}
    | {"#recycle", "$recycle.bin", "system volume information", "lost+found"}
)


def is_system_file(name: str) -> bool:
    """Return whether `name` is a hidden entry, or one that an operating system or a NAS creates."""
    return name.startswith(".") or name.lower() in _SYSTEM_FILE_NAMES


def is_image_file(path: str | PurePath) -> bool:
    return os.path.splitext(path)[1].lower() in IMAGE_SUFFIXES


def is_video_file(path: str | Path) -> bool:
    """Decide by suffix. A GIF is a video if it is animated."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix != ".gif" or not os.path.isfile(path):
        return suffix in VIDEO_SUFFIXES
    try:
        with Image.open(path, formats=["GIF"]) as image:
            return getattr(image, "is_animated", False)
    except (OSError, Image.DecompressionBombError):
        return False  # Decoding it as an image reports the error.


def walk_files(directory: str | Path, ancestors: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yield the files under `directory`, sorted by name. `ancestors` are the real paths that were traversed to it.

    Symbolic links are followed. A cyclic or dangling link is yielded as a file, so that the caller reports it.
    """
    ancestors = (*ancestors, Path(os.path.realpath(directory)))
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if is_system_file(entry.name):
            continue
        if entry.is_dir(follow_symlinks=False) or (entry.is_symlink() and is_acyclic_directory(entry.path, ancestors)):
            yield from walk_files(entry.path, ancestors)
        else:
            yield entry.path


def is_acyclic_directory(link: str | Path, ancestors: Iterable[Path]) -> bool:
    """Return whether `link` resolves to a directory that contains none of `ancestors`."""
    target = os.path.realpath(link)
    return os.path.isdir(target) and not any(ancestor.is_relative_to(target) for ancestor in ancestors)
