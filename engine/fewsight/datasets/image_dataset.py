"""Labelled images for training and evaluation: one directory for each class, flat or in groups."""

import logging
import math
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

import numpy as np

from fewsight.core.errors import BadFrame, FewsightError
from fewsight.core.geometry import Size
from fewsight.core.prediction import RESERVED_LABELS
from fewsight.core.typing import Int64Array, UInt8Array
from fewsight.datasets.archives import FileReaders, count_common_parts
from fewsight.imaging.decoding import decode_file
from fewsight.imaging.file_discovery import is_image_file
from fewsight.utils.cache_paths import get_cache_directory
from fewsight.utils.progress import track_progress
from fewsight.utils.system import count_usable_cores

DatasetLayout = Literal["auto", "flat", "grouped"]
ClassGroups = list[list[Int64Array]]  # Image indices, by group and then by class.
GroupedPaths = list[list[list[PurePosixPath]]]  # Image paths, by group and then by class.

_SPLIT_NAMES = frozenset({"train", "training", "val", "valid", "validation", "test", "testing"})
_MIN_IMAGES_PER_CLASS = 2  # One support image and one query.
_IMAGES_PER_TASK = 64

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageDataset:
    """`images` is RGB, shape (image_count, height, width, 3). A flat layout has one group."""

    images: UInt8Array
    groups: ClassGroups


def group_images_by_class(files: FileReaders, layout: DatasetLayout = "auto") -> GroupedPaths:
    """Derive groups and classes from the directory structure. Skipped files are logged."""
    image_paths = []
    for path in files:
        if not is_image_file(path):
            log.warning("skipped %s: not an image", path)
        elif not any(part.lower() in RESERVED_LABELS for part in path.parts):
            image_paths.append(path)
    prefix_length = count_common_parts(*{path.parent.parts for path in image_paths if path.parent.parts})
    directory_parts = {path: path.parent.parts[prefix_length:] for path in image_paths}
    top_directories = {parts[0] for parts in directory_parts.values() if parts}
    if layout == "auto":
        nested_count = sum(len(parts) > 1 for parts in directory_parts.values())
        layout = "grouped" if nested_count > len(image_paths) / 2 else "flat"
        if layout == "grouped" and {name.lower() for name in top_directories} <= _SPLIT_NAMES:
            split_names = ", ".join(sorted(top_directories))
            raise FewsightError(f"the data is split into {split_names}; pass one of those directories")
    groups: dict[str, dict[tuple[str, ...], list[PurePosixPath]]] = {}
    for path, parts in directory_parts.items():
        if parts:
            group_name, class_key = (parts[0], parts[:2]) if layout == "grouped" else ("", parts[:1])
            groups.setdefault(group_name, {}).setdefault(class_key, []).append(path)
        elif top_directories:
            log.warning("skipped %s: an image must be in the subdirectory of its class", path)
    if not groups:
        raise FewsightError("found no classes; expected a directory of images for each, such as data/apple/1.jpg")
    return [list(classes.values()) for classes in groups.values()]


def load_image_dataset(files: FileReaders, grouped_paths: GroupedPaths, size: Size) -> ImageDataset:
    """Decode all images at `size`. A class with fewer than two readable images is logged and skipped."""
    paths = [path for group in grouped_paths for class_paths in group for path in class_paths]
    images, index_by_path = load_resized_images(files, paths, size)
    groups = []
    for group in grouped_paths:
        usable_classes = []
        for class_paths in group:
            indices = np.array([index_by_path[path] for path in class_paths if path in index_by_path], np.int64)
            if len(indices) >= _MIN_IMAGES_PER_CLASS:
                usable_classes.append(indices)
            else:
                log.warning("skipped %s: a class needs at least two readable images", class_paths[0].parent)
        if usable_classes:
            groups.append(usable_classes)
    return ImageDataset(images, groups)


def load_resized_images(
    files: FileReaders, paths: Sequence[PurePosixPath], size: Size
) -> tuple[UInt8Array, dict[PurePosixPath, int]]:
    """Decode and resize with the engine's preprocessing. Return the images, and the index of each readable path."""
    images = _allocate_file_backed_array((len(paths), size[1], size[0], 3))
    index_by_path = {}

    def load_chunk(start: int) -> None:
        for index, path in enumerate(paths[start : start + _IMAGES_PER_TASK], start):
            try:
                image = decode_file(files[path](), size)
            except BadFrame as error:
                log.warning("skipped %s: %s", path, error)
                continue
            image.crop_into(image.full_box, images[index])
            index_by_path[path] = index

    chunk_starts = range(0, len(paths), _IMAGES_PER_TASK)
    with ThreadPoolExecutor(count_usable_cores()) as executor:
        list(track_progress(executor.map(load_chunk, chunk_starts), "Reading images", len(chunk_starts)))
    return images, index_by_path


def merge_class_groups(groups: ClassGroups) -> ClassGroups:
    """Return one group that holds all classes."""
    return [[image_indices for group in groups for image_indices in group]]


def _allocate_file_backed_array(shape: tuple[int, ...]) -> UInt8Array:
    """Map a temporary file, so that the dataset need not fit in memory."""
    directory, size_bytes = get_cache_directory("training"), math.prod(shape)
    if shutil.disk_usage(directory).free < size_bytes:  # Writing to a mapping on a full disk raises SIGBUS.
        size_mib = math.ceil(size_bytes / 2**20)
        raise FewsightError(f"the images need {size_mib} MiB in {directory}; free disk space, or set FEWSIGHT_CACHE")
    with tempfile.TemporaryFile(dir=directory) as backing_file:
        return np.asarray(np.memmap(backing_file, np.uint8, "w+", shape=shape))
