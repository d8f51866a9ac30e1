"""Read the photos, objects and empty scenes that training scenes are composed from."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from fewsight.core.errors import BadFrame, FewsightError
from fewsight.core.prediction import EMPTY_LABEL
from fewsight.gallery.scanner import list_classes
from fewsight.imaging.file_discovery import is_image_file, walk_files
from fewsight.imaging.io import read_image
from fewsight.utils.progress import track_progress
from fewsight_export.objects.cutouts import extract_cutout, is_convex
from fewsight_export.objects.synthesis.assets import SceneAssets

_MAX_PHOTO_SIDE, _MAX_OBJECT_SIDE, _MAX_BACKGROUND_SIDE = 352, 200, 480
_MAX_PHOTO_COUNT, _MAX_OBJECT_COUNT, _MAX_BACKGROUND_COUNT = 3000, 400, 200  # They bound memory and start-up time.
_MIN_SIDE = 16
_GALLERY_CUTOUT_FRACTION = 0.5  # The other objects stay procedural, because unknown objects must still be found.

log = logging.getLogger("fewsight.training")


def load_base_assets(photo_directory: Path, cutout_directory: Path) -> SceneAssets:
    photos = _read_images(_list_images(photo_directory), _MAX_PHOTO_SIDE, _MAX_PHOTO_COUNT, str(photo_directory))
    images = _read_images(_list_images(cutout_directory), _MAX_OBJECT_SIDE, _MAX_OBJECT_COUNT, str(cutout_directory))
    return SceneAssets(photos, list(filter(is_convex, _extract_cutouts(images))))


def load_gallery_assets(gallery_directory: Path, empty_scene_paths: Sequence[Path]) -> SceneAssets:
    """The backgrounds are `empty_scene_paths`, which are images or directories, or else the gallery's empty scenes."""
    paths_by_label = list_classes(gallery_directory)
    background_paths = paths_by_label.pop(EMPTY_LABEL, [])
    if empty_scene_paths:
        background_paths = [image_path for path in empty_scene_paths for image_path in _list_images(path)]
    elif not background_paths:
        raise FewsightError(
            f"{gallery_directory} has no images in {EMPTY_LABEL}; give full frames of the scene without objects: "
            "--empty PATH"
        )
    backgrounds = _read_images(background_paths, _MAX_BACKGROUND_SIDE, _MAX_BACKGROUND_COUNT, "the empty scenes")
    object_paths = [path for paths in paths_by_label.values() for path in paths]
    images = _read_images(object_paths, _MAX_OBJECT_SIDE, _MAX_OBJECT_COUNT, str(gallery_directory))
    return SceneAssets(images, _extract_cutouts(images), backgrounds, cutout_fraction=_GALLERY_CUTOUT_FRACTION)


def _list_images(path: Path) -> list[str]:
    if not path.exists():
        raise FewsightError(f"no file or directory at {path}")
    return list(filter(is_image_file, walk_files(path))) if path.is_dir() else [str(path)]


def _read_images(paths: Sequence[str], max_side: int, max_count: int, source_name: str) -> list[np.ndarray]:
    """Return up to `max_count` evenly spaced images as RGB. An unusable file is skipped with a warning."""
    images = []
    for index in np.linspace(0, len(paths), min(len(paths), max_count), endpoint=False).astype(int):
        try:
            image = read_image(paths[index], (max_side, max_side))
            if min(image.width, image.height) < _MIN_SIDE:
                raise BadFrame(f"its size is {image.width}x{image.height}, and the minimum side is {_MIN_SIDE} pixels")
        except BadFrame as error:
            log.warning("skipped %s: %s", paths[index], error)
            continue
        scale = min(1, max_side / max(image.width, image.height))
        width, height = (max(_MIN_SIDE, round(scale * side)) for side in (image.width, image.height))
        images.append(image.crop((width, height)))
    if not images:
        raise FewsightError(f"there is no usable image in {source_name}")
    return images


def _extract_cutouts(images: Iterable[np.ndarray]) -> list[np.ndarray]:
    return [extract_cutout(image) for image in track_progress(images, "Segmenting objects")]
