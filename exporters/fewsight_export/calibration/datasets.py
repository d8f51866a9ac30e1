"""Render and embed the training images."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.prediction import RESERVED_LABELS
from fewsight.core.typing import Float32Array, UInt8Array, l2_normalize
from fewsight.gallery.embedding import IDENTITY_TRANSFORM
from fewsight.gallery.embedding_cache import compute_content_digest
from fewsight.gallery.loader import Gallery, embed_gallery
from fewsight.imaging.decoding import decode_file
from fewsight.imaging.io import read_bytes
from fewsight.inference.embedder import Embedder
from fewsight.utils.cache_paths import get_cache_directory
from fewsight.utils.filesystem import write_atomically
from fewsight_export.calibration.augmentation import RENDER_SIZE, Condition, render_conditions

RENDERED_CONDITIONS: list[Condition] = [condition for condition in Condition if condition is not Condition.CLEAN]

_GALLERY_CONDITIONS = (Condition.CLEAN, Condition.COMPOSITED, Condition.CATALOGUE)  # Only these need rotated views.
_DEFAULT_RENDERED_COUNT = 8
_MIN_IMAGES, _MIN_CLASSES = 4, 4
_RENDER_DIRECTORY, _JPEG_QUALITY = "training/conditions-1", 95  # Rename it whenever the rendering changes.


class Images(NamedTuple):
    embeddings: Float32Array  # (n, d), of unit length.
    views: Float32Array  # (n, view_count, d)
    thumbnails: UInt8Array

    def take(self, indices: Sequence[int] | np.ndarray) -> "Images":
        return Images(self.embeddings[indices], self.views[indices], self.thumbnails[indices])

    @classmethod
    def concatenate(cls, parts: Sequence["Images"]) -> "Images":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


# Row i of each condition is made from row i of `Condition.CLEAN`. A condition may have fewer rows, or be absent.
TrainingClass = dict[Condition, Images]


@dataclass(frozen=True)
class Domain:
    """The classes of one directory. Its share of the simulated tasks is proportional to `weight`."""

    classes: list[TrainingClass]
    weight: float = 1


@dataclass(frozen=True)
class EmbeddingDataset:
    """One model's embeddings of several domains, and of the reference images.

    With `is_fused`, a view is not the embedding of a rotated image, because the refiner's part is upright.
    """

    domains: list[Domain]
    references: Float32Array
    is_fused: bool


def load_classes(
    name: str,
    paths_by_label: Mapping[str, list[str]],
    embedder: Embedder,
    rendered_counts: Mapping[Condition, int] | None = None,
    catalogue_paths: Mapping[str, list[str]] | None = None,
) -> list[TrainingClass]:
    """Embed the images of one domain in all conditions.

    Args:
        name: Of the domain, for error messages.
        paths_by_label: The images of each class.
        embedder: The model.
        rendered_counts: The number of images of each class in each condition. By default 8 in all of them.
        catalogue_paths: Real catalogue images of each class, which replace the rendered ones.
    """
    clean = embed_gallery(dict(paths_by_label), embedder, IDENTITY_TRANSFORM).fuse()
    class_sizes = {label: len(paths) for label, paths in clean.paths.items() if label not in RESERVED_LABELS}
    labels = [label for label, size in class_sizes.items() if size >= _MIN_IMAGES]
    if len(labels) < _MIN_CLASSES:
        raise FewsightError(
            f"{name} needs at least {_MIN_CLASSES} classes of {_MIN_IMAGES} images or more, and has {len(labels)}"
        )
    clean = clean.select({label: np.random.default_rng(0).permutation(class_sizes[label]) for label in labels})
    galleries = {Condition.CLEAN: clean}
    if rendered_counts is None:
        rendered_counts = dict.fromkeys(RENDERED_CONDITIONS, _DEFAULT_RENDERED_COUNT)
    rendered_paths = {
        condition: {label: [_get_or_render(path, condition) for path in clean.paths[label][:count]] for label in labels}
        for condition, count in rendered_counts.items()
    }
    if catalogue_paths:
        rendered_paths[Condition.CATALOGUE] = {label: catalogue_paths[label] for label in labels}
    for condition, paths in rendered_paths.items():
        transform = replace(IDENTITY_TRANSFORM, has_views=condition in _GALLERY_CONDITIONS)
        galleries[condition] = embed_gallery(paths, embedder, transform).fuse()
    return [{condition: _get_images(gallery, label) for condition, gallery in galleries.items()} for label in labels]


def _get_images(gallery: Gallery, label: str) -> Images:
    embeddings, views = l2_normalize(gallery.embeddings[label]), l2_normalize(gallery.views[label])
    return Images(embeddings, views, gallery.thumbnails[label])


def _get_or_render(source_path: str, condition: Condition) -> str:
    """Return the path of the cached rendering. All conditions of an image are rendered together."""
    content, directory = read_bytes(source_path), get_cache_directory(_RENDER_DIRECTORY)
    digest = compute_content_digest(content)
    paths: dict[Condition, Path] = {other: directory / f"{digest}-{other.value}.jpg" for other in RENDERED_CONDITIONS}
    if not paths[condition].exists():
        image, rng = decode_file(content, (RENDER_SIZE, RENDER_SIZE)), np.random.default_rng(zlib.crc32(content))
        for other, pixels in render_conditions(image, RENDERED_CONDITIONS, rng).items():
            _, jpeg = cv2.imencode(".jpg", pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])
            write_atomically(paths[other], jpeg.tobytes())
    return str(paths[condition])
