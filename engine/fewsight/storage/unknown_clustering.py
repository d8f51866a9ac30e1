"""Assign each unknown object to the group with the nearest centroid, or to a new one."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fewsight.config.thresholds import SIMILARITY
from fewsight.core.prediction import Prediction
from fewsight.core.typing import Float32Array, l2_normalize
from fewsight.imaging.decoding import decode_file
from fewsight.inference.embedder import Embedder
from fewsight.storage.database import STORAGE_ERRORS
from fewsight.storage.nearest_images import ClassifierProvider
from fewsight.storage.snapshots import encode_snapshot
from fewsight.storage.unknown_store import UnknownStore
from fewsight.tracking.observations import EmbeddedCrop

SimilarityFunction = Callable[[Float32Array, Float32Array], float]

log = logging.getLogger(__name__)


class UnknownClusterer:
    """Thread-safe. It blocks on the disk, so call it outside a stream's ordered stages."""

    def __init__(self, state_directory: Path, embedder: Embedder, classifiers: ClassifierProvider) -> None:
        self._state_directory = state_directory.expanduser().absolute()
        self._store, self._model = UnknownStore(self._state_directory), embedder.fingerprint
        self._classifiers = classifiers
        self._centroids: dict[int, Float32Array] = {}
        self._lock, self._is_failing = threading.Lock(), False
        with self._store.open_write_transaction():  # Groups survive a change of model, because their crops are stored.
            for crop_id, jpeg in self._store.read_crops_of_other_models(self._model).items():
                self._store.update_embedding(crop_id, self._model, embedder.embed_images([decode_file(jpeg)])[0])

    def add_object(
        self, camera: str, prediction: Prediction, embedded: EmbeddedCrop, jpeg: bytes | None = None
    ) -> int | None:
        """Count an observation. Returns its group's id, or None after a disk error. `jpeg` is the crop's snapshot."""
        jpeg = jpeg or encode_snapshot(embedded.crop)
        with self._lock:
            try:
                group_id = self._assign_group(camera, prediction, embedded, jpeg)
            except STORAGE_ERRORS as error:
                if not self._is_failing:
                    log.warning("cannot save unknown objects in %s: %s", self._state_directory, error)
                self._is_failing = True
                return None
            self._is_failing = False
            return group_id

    def _assign_group(self, camera: str, prediction: Prediction, embedded: EmbeddedCrop, jpeg: bytes) -> int:
        now, embedding = time.time(), embedded.embedding
        compute_similarity = self._classifiers.get_classifier(embedded.crop.crop_mode).compute_normalized_similarity
        with self._store.open_write_transaction():
            group_id = self._find_group(embedding, compute_similarity) or self._store.create_group(now)
            self._store.count_observation(group_id, now, camera, prediction.nearest)
            stored = self._store.read_embeddings(group_id, self._model)
            if all(compute_similarity(embedding, other) < SIMILARITY.duplicate for other in stored):
                self._store.add_crop(group_id, embedded.crop.quality, self._model, embedding, jpeg)
                self._centroids.pop(group_id, None)
        return group_id

    def _find_group(self, embedding: Float32Array, compute_similarity: SimilarityFunction) -> int | None:
        centroids = {}
        for group_id in self._store.list_group_ids():  # Another process may have removed some.
            if group_id in self._centroids:
                centroids[group_id] = self._centroids[group_id]
            elif embeddings := self._store.read_embeddings(group_id, self._model):
                centroids[group_id] = l2_normalize(l2_normalize(np.stack(embeddings)).mean(axis=0))
        self._centroids = centroids
        nearest = max(centroids, key=lambda group_id: float(centroids[group_id].dot(embedding)), default=None)
        is_match = nearest is not None and compute_similarity(centroids[nearest], embedding) > SIMILARITY.same_cluster
        return nearest if is_match else None
