"""Map a gallery's directories to class labels and image files."""

import logging
import os
import unicodedata
from pathlib import Path

from fewsight.core.errors import FewsightError
from fewsight.core.prediction import RESERVED_LABELS
from fewsight.imaging.file_discovery import is_acyclic_directory, is_image_file, is_system_file, walk_files

METADATA_FILE_NAME = "metadata.toml"

_METADATA_FILE_NAMES = (METADATA_FILE_NAME, f"{METADATA_FILE_NAME}.txt")  # Notepad appends a suffix, and hides it.
_MAX_LABEL_BYTES = 255  # The file name limit of common file systems.

log = logging.getLogger(__name__)


def list_classes(root: str | Path, *, may_be_empty: bool = False) -> dict[str, list[str]]:
    """Map each label, including the reserved ones, to its image paths. Skipped entries are logged."""
    root = Path(root).expanduser()
    if not root.is_dir():
        raise FewsightError(f"no directory at {root}; expected one with a subdirectory of images for each class")
    paths_by_label: dict[str, list[str]] = {}
    for entry in sorted(root.iterdir()):
        if is_system_file(entry.name):
            continue
        if entry.is_symlink() and not is_image_file(entry) and not is_acyclic_directory(entry, [root.resolve()]):
            log.warning("skipped %s: the link does not resolve to the directory of one class", entry)
            continue
        if not entry.is_dir():
            log.warning("skipped %s: an image must be in the subdirectory of its class", entry)
            continue
        try:
            paths = list(walk_files(entry, (root.resolve(),)))
        except OSError as error:
            raise FewsightError(f"cannot list {error.filename}: {error.strerror}") from error
        label = normalize_label(entry.name)
        for path in paths:
            if is_image_file(path):
                paths_by_label.setdefault(label, []).append(path)
            elif not is_metadata_file(path):
                log.warning("skipped %s: not an image", path)
        if not any(map(is_image_file, paths)) and label not in RESERVED_LABELS:
            log.warning("skipped %s: it contains no images", entry)
    if paths_by_label.keys() <= set(RESERVED_LABELS) and not may_be_empty:
        raise FewsightError(f"{root} has no classes; put images in a subdirectory for each, such as {root / 'apple'}")
    return paths_by_label


def get_class_directory(root: Path, label: str) -> Path:
    """Return the directory of a class, which need not exist. A label that could escape `root` is rejected."""
    has_valid_characters = label.isprintable() and label == label.strip() and not set(label) & set("/\\")
    if not (has_valid_characters and 0 < len(label.encode()) <= _MAX_LABEL_BYTES) or is_system_file(label):
        raise FewsightError(
            f"{label!r} is not a valid directory name; "
            f"use up to {_MAX_LABEL_BYTES} bytes, without slashes, outer spaces or a leading dot"
        )
    return next(iter(find_class_directories(root, label)), root / normalize_label(label))


def find_class_directories(root: Path, label: str) -> list[Path]:
    """Return the existing directories of a class."""
    return group_class_directories(root).get(normalize_label(label), [])


def group_class_directories(root: Path) -> dict[str, list[Path]]:
    """Map each label to its directories. Names that differ only in Unicode normalization share a label."""
    directories_by_label: dict[str, list[Path]] = {}
    for entry in sorted(root.iterdir()):
        if entry.is_dir() and not is_system_file(entry.name):
            directories_by_label.setdefault(normalize_label(entry.name), []).append(entry)
    return directories_by_label


def is_metadata_file(path: str) -> bool:
    return os.path.basename(path).lower() in _METADATA_FILE_NAMES


def escape_surrogates(name: str) -> str:
    """Return a file name as valid Unicode, with backslash escapes for bytes that are not UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def normalize_label(directory_name: str) -> str:
    """Return the label of the class in a directory of this name."""
    if directory_name.lower() in RESERVED_LABELS:
        return directory_name.lower()
    # Labels are serialized as UTF-8, and macOS stores accents decomposed.
    return unicodedata.normalize("NFC", escape_surrogates(directory_name))
