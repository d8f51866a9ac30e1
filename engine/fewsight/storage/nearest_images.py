"""Find the gallery images that are most similar to a crop: the evidence that is stored with an event."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from fewsight.classification.classifier import OpenSetClassifier
from fewsight.core.detections import CropMode
from fewsight.core.typing import Float32Array, l2_normalize
from fewsight.gallery.loader import Gallery
from fewsight.gallery.scanner import escape_surrogates
from fewsight.storage.event_schema import NearestImage
from fewsight.tracking.observations import EmbeddedCrop

_MIN_NORM = 1e-12


class ClassifierProvider(Protocol):
    def get_classifier(self, crop_mode: CropMode) -> OpenSetClassifier: ...

    def get_gallery(self, crop_mode: CropMode) -> Gallery: ...


class NearestImageFinder:
    """Not thread-safe."""

    def __init__(self, gallery_directory: Path, classifiers: ClassifierProvider) -> None:
        self._gallery_directory, self._classifiers = gallery_directory.expanduser(), classifiers
        self._unit_embeddings: dict[CropMode, tuple[Gallery, dict[str, Float32Array]]] = {}

    def find_images(self, embedded: EmbeddedCrop, labels: Iterable[str]) -> list[NearestImage]:
        """Return the most similar image of each of `labels` that the gallery still has."""
        crop_mode = embedded.crop.crop_mode
        gallery, classifier = self._classifiers.get_gallery(crop_mode), self._classifiers.get_classifier(crop_mode)
        cached_gallery, unit_embeddings = self._unit_embeddings.get(crop_mode, (None, {}))
        if cached_gallery is not gallery:
            self._unit_embeddings[crop_mode] = gallery, (unit_embeddings := {})
        images = []
        for label in filter(gallery.paths.__contains__, labels):
            if label not in unit_embeddings:
                unit_embeddings[label] = l2_normalize(gallery.embeddings[label])
            products, paths = unit_embeddings[label].dot(embedded.embedding).tolist(), gallery.paths[label]
            best_product = max(products)
            path = paths[products.index(best_product) * len(paths) // len(products)]  # An image can have several rows.
            similarity = classifier.normalize_similarity(best_product / max(embedded.norm, _MIN_NORM))
            images.append(NearestImage(label, _get_relative_path(self._gallery_directory, path), float(similarity)))
        return images


@functools.lru_cache(4096)
def _get_relative_path(root: Path, path: str) -> str:
    return escape_surrogates(Path(path).relative_to(root).as_posix())
