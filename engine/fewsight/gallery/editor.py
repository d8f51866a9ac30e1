"""Modify a gallery directory. A crash at any point leaves it consistent, and a removal can be undone."""

import hashlib
import secrets
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fewsight.core.errors import FewsightError, NotFoundError
from fewsight.core.events import ClassMetadata
from fewsight.core.geometry import Box
from fewsight.core.prediction import RESERVED_LABELS
from fewsight.gallery.metadata import find_metadata_file, read_metadata_file, write_metadata
from fewsight.gallery.scanner import escape_surrogates, find_class_directories, get_class_directory
from fewsight.gallery.trash import Removal, Trash
from fewsight.imaging.decoding import decode_file
from fewsight.imaging.encoding import encode_resized_jpeg
from fewsight.imaging.file_discovery import is_image_file, walk_files
from fewsight.utils.filesystem import delete_path, rename_durably, sync_directory, write_atomically

_MAX_UPLOAD_SIZE = 1280  # Pixels on the longer side. Enough for every preset, even after cropping to the object.
_UPLOAD_JPEG_QUALITY = 97
_FILE_NAME_DIGEST_LENGTH = 12
_MAX_MERGED_NAME_LENGTH = 60  # Up to 240 bytes of UTF-8, which leaves space for a numeric suffix.
_DELETION_PREFIX = ".fewsight.deleting-"


def normalize_upload(content: bytes, box: Box | None = None) -> bytes:
    """Return an uploaded image, cropped to `box`, as an upright JPEG without metadata such as its location."""
    image = decode_file(content, (_MAX_UPLOAD_SIZE, _MAX_UPLOAD_SIZE), box and [box])
    return encode_resized_jpeg(image, _MAX_UPLOAD_SIZE, _UPLOAD_JPEG_QUALITY, box)


def add_images(root: Path, label: str, jpegs: Sequence[bytes], prefix: str = "photo") -> list[Path]:
    """Write JPEGs to a new or existing class. File names derive from content, so a retry creates no duplicates."""
    directory = get_class_directory(root, label)
    jpegs_by_path = {
        directory / f"{prefix}-{hashlib.sha256(jpeg).hexdigest()[:_FILE_NAME_DIGEST_LENGTH]}.jpg": jpeg
        for jpeg in jpegs
    }
    directory.mkdir(exist_ok=True)
    sync_directory(root)
    new_paths = [path for path in jpegs_by_path if not path.exists()]
    try:
        for path, jpeg in jpegs_by_path.items():
            write_atomically(path, jpeg)
    except OSError:  # A failed request must not change the class.
        for path in new_paths:
            path.unlink(missing_ok=True)
        raise
    return list(jpegs_by_path)


class GalleryEditor:
    """Thread-safe changes to one gallery. Removed content goes to `trash/` in the state directory, if there is one."""

    def __init__(self, root: Path, state_directory: Path | None) -> None:
        self.root = root.expanduser()
        self._trash = Trash(self.root, state_directory / "trash") if state_directory else None
        self._lock = threading.Lock()

    def add(self, label: str, jpegs: Sequence[bytes]) -> list[Path]:
        """Add JPEGs to a new or existing class, and return their paths."""
        with self._lock:
            return add_images(self.root, label, jpegs)

    def rename(self, label: str, new_label: str) -> None:
        """Rename a class. Raises FewsightError if `new_label` is invalid or in use."""
        with self._lock:
            directories = self._get_class_directories(label)
            target = get_class_directory(self.root, new_label)
            if target != directories[0] and target.exists() and any(walk_files(target)):
                raise FewsightError(f"there is already a class named {new_label}")
            if self._trash:
                self._trash.recover()
            rename_durably(_merge_directories(directories), target)

    def read_metadata(self, label: str) -> ClassMetadata:
        """Return the metadata of a class. Raises FewsightError if its file is invalid."""
        with self._lock:
            path = find_metadata_file(self._get_class_directories(label))
            return read_metadata_file(path) if path else {}

    def set_metadata(self, label: str, values: Mapping[str, Any], *, merge: bool = False) -> ClassMetadata:
        """Replace the metadata of a class, or merge `values` into it, and return the result. None removes a key."""
        if label.lower() in RESERVED_LABELS:
            raise FewsightError(f"{label} is not a class, so it has no metadata")
        with self._lock:
            return write_metadata(self._get_class_directories(label), values, merge=merge)

    def remove(self, label: str, image_path: str | None = None) -> Removal:
        """Move a class to the trash, or only its image whose path within the gallery is `image_path`."""
        with self._lock:
            return self._get_trash().add(self._select_content(label, image_path))

    def delete_permanently(self, label: str, image_path: str | None = None) -> None:
        """Like `remove`, but bypass the trash. This works on a full disk, and frees space."""
        with self._lock:
            path = self._select_content(label, image_path)
            rename_durably(path, path.with_name(_DELETION_PREFIX + secrets.token_hex(8)))  # All at once, for scanners.
            for hidden_path in path.parent.glob(f"{_DELETION_PREFIX}*"):  # Includes interrupted deletions.
                delete_path(hidden_path)

    def list_removals(self) -> list[Removal]:
        """Return the removals that can be undone, newest first."""
        with self._lock:
            return self._get_trash().list_removals()

    def undo(self, removal_id: str) -> Removal:
        """Restore a class or an image from the trash."""
        with self._lock:
            removal = self._get_removal(removal_id)
            self._get_trash().restore(removal)
            return removal

    def purge_removal(self, removal_id: str) -> None:
        """Delete a class or an image from the trash permanently. This works on a full disk, and frees space."""
        with self._lock:
            self._get_trash().purge(self._get_removal(removal_id))

    def get_relative_path(self, path: str | Path) -> str:
        """Return `path` relative to the gallery, as valid Unicode."""
        return escape_surrogates(Path(path).relative_to(self.root).as_posix())

    def _get_trash(self) -> Trash:
        if self._trash is None:
            raise FewsightError("the trash needs a state directory")
        return self._trash

    def _get_class_directories(self, label: str) -> list[Path]:
        if directories := find_class_directories(self.root, label):
            return directories
        raise NotFoundError(f"there is no class named {label}")

    def _select_content(self, label: str, image_path: str | None) -> Path:
        """Return the image's file or, without `image_path`, one directory that holds the whole class."""
        directories = self._get_class_directories(label)
        if image_path is None:
            return _merge_directories(directories)
        for directory in directories:
            for path in walk_files(directory):
                if is_image_file(path) and self.get_relative_path(path) == image_path:
                    return Path(path)
        raise NotFoundError(f"{label} has no image {image_path}")

    def _get_removal(self, removal_id: str) -> Removal:
        for removal in self._get_trash().list_removals():
            if removal.id == removal_id:
                return removal
        raise NotFoundError(f"the trash has no removal with id {removal_id}")


def _merge_directories(directories: Sequence[Path]) -> Path:
    """Move a class's other directories into its first, so that one atomic rename moves the whole class."""
    first_directory, *other_directories = directories
    for number, directory in enumerate(other_directories, 2):
        rename_durably(directory, first_directory / f"{directory.name[:_MAX_MERGED_NAME_LENGTH]} {number}")
    return first_directory
