"""Load a gallery's classes and embeddings into memory."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fewsight.classification.fusion import scale_fused_embeddings
from fewsight.core.errors import BadFrame, FewsightError
from fewsight.core.prediction import EMPTY_LABEL, RESERVED_LABELS
from fewsight.core.typing import Float32Array, UInt8Array
from fewsight.gallery.embedding import (
    IDENTITY_TRANSFORM,
    EmbeddedImage,
    EmbeddingResults,
    GalleryTransform,
    embed_image_files,
    embed_reference_images,
)
from fewsight.gallery.scanner import list_classes
from fewsight.inference.embedder import Embedder

if TYPE_CHECKING:
    from fewsight.classification.calibrator import CalibratorWeights
    from fewsight.classification.classifier import OpenSetClassifier

_DUPLICATE_DECIMALS = 2  # Embeddings that are equal at this precision come from the same image.

log = logging.getLogger(__name__)


class GalleryImage(NamedTuple):
    label: str
    path: str


@dataclass(frozen=True)
class Gallery:
    """The embeddings of a gallery under one model and one transform. The dictionaries are by label.

    Attributes:
        embeddings: Shape (row_count, embedding_dim), also for `_unknown` and `_empty`. If the transform gives several
            embeddings of an image, their rows are adjacent.
        references: The same model's embeddings of the reference images.
        paths: The readable images, in row order.
        skipped: The error message for each unreadable image, by path.
        views: The embeddings of the rotated images, shape (image_count, view_count, embedding_dim).
        thumbnails: Shape (image_count, height, width, 3).
        refined: The embeddings and references of the model's refiner, if it has one.
        refiner_offset: After `fuse`, the first column that is the refiner's. Otherwise 0.
    """

    embeddings: dict[str, Float32Array]
    references: Float32Array
    paths: dict[str, list[str]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    views: dict[str, Float32Array] = field(default_factory=dict)
    thumbnails: dict[str, UInt8Array] = field(default_factory=dict)
    refined: "Gallery | None" = None
    refiner_offset: int = 0

    @property
    def labels(self) -> list[str]:
        """The class labels, without the reserved ones."""
        return [label for label in self.embeddings if label not in RESERVED_LABELS]

    def create_classifier(self, calibrator: "CalibratorWeights") -> "OpenSetClassifier":
        from fewsight.classification.classifier import OpenSetClassifier  # Numba is slow to import.

        return OpenSetClassifier(
            self.embeddings,
            self.references,
            calibrator,
            views=self.views,
            thumbnails=self.thumbnails,
            refiner_offset=self.refiner_offset,
        )

    def select(self, image_indices: Mapping[str, Sequence[int] | np.ndarray]) -> "Gallery":
        """Return only the given labels, and the given images of each. Each image must have one row."""
        rows = {label: np.asarray(indices, np.int64) for label, indices in image_indices.items()}
        return replace(
            self,
            embeddings={label: self.embeddings[label][rows[label]] for label in rows},
            paths={label: [self.paths[label][row] for row in rows[label]] for label in rows if self.paths},
            views={label: self.views[label][rows[label]] for label in rows if self.views},
            thumbnails={label: self.thumbnails[label][rows[label]] for label in rows if self.thumbnails},
            refined=self.refined and self.refined.select(rows),
        )

    def fuse(self) -> "Gallery":
        """Return the gallery whose rows join the model's embeddings and its refiner's. Without one, return `self`.

        The refiner sees only an image's first crop, upright. That embedding is joined with every row and view.
        """
        if self.refined is None:
            return self
        refined, offset = self.refined.embeddings, self.references.shape[1]

        def join_parts(small: Float32Array, refined_rows: Float32Array) -> Float32Array:
            flat = small.reshape(-1, offset)
            joined = np.hstack([flat, refined_rows.repeat(len(flat) // len(refined_rows), axis=0)])
            return scale_fused_embeddings(joined, offset).reshape(*small.shape[:-1], joined.shape[1])

        return replace(
            self,
            embeddings={label: join_parts(rows, refined[label]) for label, rows in self.embeddings.items()},
            references=join_parts(self.references, self.refined.references),
            views={label: join_parts(rows, refined[label]) for label, rows in self.views.items()},
            refined=None,
            refiner_offset=offset,
        )

    def find_duplicates(self) -> Iterator[tuple[GalleryImage, GalleryImage]]:
        """Yield (duplicate, original) for each image that an earlier class also contains."""
        originals: dict[int, GalleryImage] = {}
        for label, embeddings in self.embeddings.items():
            rows_per_image = len(embeddings) // len(self.paths[label])
            rounded_embeddings = embeddings[::rows_per_image].round(_DUPLICATE_DECIMALS)
            for path, embedding in zip(self.paths[label], rounded_embeddings, strict=True):
                image = GalleryImage(label, path)
                original = originals.setdefault(hash(embedding.tobytes()), image)
                if original.label != label:
                    yield image, original


def load_gallery(root: str | Path, embedder: Embedder, transform: GalleryTransform = IDENTITY_TRANSFORM) -> Gallery:
    """Scan the gallery directory `root`, and embed its images."""
    return embed_gallery(list_classes(root), embedder, transform)


def embed_gallery(
    paths_by_label: dict[str, list[str]],
    embedder: Embedder,
    transform: GalleryTransform,
    previous_gallery: Gallery | None = None,
) -> Gallery:
    """Embed the images of each class. Unreadable images are logged and skipped.

    A class with no readable image raises FewsightError, unless this is a reload of `previous_gallery`. It then keeps
    its previous embeddings, so that a file that is still being copied blocks no other change.
    """
    gallery = Gallery({}, embed_reference_images(embedder))
    results = [_embed_classes(paths_by_label, embedder, transform)]
    if embedder.refiner:
        gallery = replace(gallery, refined=Gallery({}, embed_reference_images(embedder.refiner)))
        results.append(_embed_classes(paths_by_label, embedder.refiner, transform.reduce_to_first_crop()))
    for label, paths in paths_by_label.items():
        images_by_path = {}
        for path in paths:
            outputs = [model_results[path] for model_results in results]
            if error := next((output for output in outputs if isinstance(output, BadFrame)), None):
                log.warning("skipped %s: %s", path, error)
                gallery.skipped[path] = str(error)
            else:
                images_by_path[path] = [output for output in outputs if isinstance(output, EmbeddedImage)]
        if images_by_path:
            _add_class(gallery, label, images_by_path)
        elif previous_gallery is None:  # Without the class, all of its objects would be classified as unknown.
            raise FewsightError(f"no image of {label} can be read; {paths[0]}: {gallery.skipped[paths[0]]}")
        elif label in previous_gallery.embeddings:
            log.warning("no image of %s can be read, so the class keeps its previous embeddings", label)
            _copy_class(gallery, label, previous_gallery)
    for duplicate, original in gallery.find_duplicates():
        log.warning("%s and %s are the same image, in two classes", original.path, duplicate.path)
    return gallery


def _embed_classes(
    paths_by_label: dict[str, list[str]], embedder: Embedder, transform: GalleryTransform
) -> EmbeddingResults:
    object_paths = [path for label, paths in paths_by_label.items() if label != EMPTY_LABEL for path in paths]
    results = embed_image_files(embedder, object_paths, transform)
    if EMPTY_LABEL in paths_by_label:  # Empty scenes contain no object to crop to.
        uncropped = replace(IDENTITY_TRANSFORM, has_views=transform.has_views)
        results |= embed_image_files(embedder, paths_by_label[EMPTY_LABEL], uncropped)
    return results


def _add_class(gallery: Gallery, label: str, images_by_path: dict[str, list[EmbeddedImage]]) -> None:
    """Each path has the model's result, and then its refiner's if it has one."""
    images, *refined_images = zip(*images_by_path.values(), strict=True)
    gallery.paths[label] = list(images_by_path)
    gallery.embeddings[label] = np.concatenate([image.embeddings for image in images])
    gallery.views[label] = np.stack([image.views for image in images])
    gallery.thumbnails[label] = np.stack([image.thumbnail for image in images])
    if gallery.refined:
        gallery.refined.embeddings[label] = np.concatenate([image.embeddings for image in refined_images[0]])


def _copy_class(gallery: Gallery, label: str, source: Gallery) -> None:
    gallery.paths[label], gallery.embeddings[label] = source.paths[label], source.embeddings[label]
    gallery.views[label], gallery.thumbnails[label] = source.views[label], source.thumbnails[label]
    if gallery.refined and source.refined:
        gallery.refined.embeddings[label] = source.refined.embeddings[label]
