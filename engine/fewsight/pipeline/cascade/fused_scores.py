"""Classify key crops by both models' embeddings, in a query window of their own."""

import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fewsight.classification.classifier import OpenSetClassifier
from fewsight.classification.query_window import NO_SLOT
from fewsight.core.detections import CropMode
from fewsight.core.prediction import ClassProbabilities
from fewsight.core.typing import Float32Array
from fewsight.pipeline.cascade.key_crops import KeyCrop
from fewsight.pipeline.query_context import QueryContext

GetClassifier = Callable[[CropMode], OpenSetClassifier]

_UNKNOWN = ClassProbabilities({}, 1.0)

log = logging.getLogger(__name__)


def fuse_embeddings(embedding: Float32Array, refined_embedding: Float32Array) -> Float32Array:
    """Return the input of a fused classifier, which scales the two parts itself. Rows may be batched."""
    return np.concatenate([embedding, refined_embedding], axis=-1)


@dataclass(slots=True)
class _Score:
    embedding: Float32Array
    classifier: OpenSetClassifier | None = None  # That of `probabilities`.
    probabilities: ClassProbabilities = _UNKNOWN
    context: QueryContext | None = None  # That of `slot`.
    slot: int = NO_SLOT  # Of the object whose first key crop this is.


class KeyCropScorer:
    """The scores of one stream's key crops. An embedding is kept while its crop is, for a later gallery."""

    def __init__(self, *, is_still: bool) -> None:
        self._is_still = is_still
        self._context: QueryContext | None = None
        self._scores: weakref.WeakKeyDictionary[KeyCrop, _Score] = weakref.WeakKeyDictionary()

    def add_embedding(self, key_crop: KeyCrop, refined_embedding: Float32Array) -> None:
        self._scores[key_crop] = _Score(fuse_embeddings(key_crop.embedded.embedding, refined_embedding))

    def get_probabilities(self, key_crop: KeyCrop, get_classifier: GetClassifier) -> ClassProbabilities:
        """Classify the crop on first use, and again after a change of the gallery."""
        score, classifier = self._scores[key_crop], get_classifier(key_crop.embedded.crop.crop_mode)
        if score.classifier is not classifier:
            score.classifier, score.probabilities = classifier, self._classify(key_crop, score.embedding, classifier)
        return score.probabilities

    def release_window(self) -> None:
        self._context = None

    def _classify(
        self, key_crop: KeyCrop, embedding: Float32Array, classifier: OpenSetClassifier
    ) -> ClassProbabilities:
        if not np.isfinite(embedding).all():  # An error in place of the result would lose the frame's events.
            log.warning("the refiner returned NaN or infinity, so an object is classified as unknown")
            return _UNKNOWN
        if self._context is None or self._context.classifier is not classifier:
            self._context = QueryContext(classifier, self._context, is_still=self._is_still)
        context, thumbnail = self._context, key_crop.embedded.crop.thumbnail
        origin = self._scores[key_crop.origin or key_crop]
        slot = origin.slot if origin.context is context else NO_SLOT
        (probabilities,), (slot,) = classifier.classify(embedding[None], [context.window], [slot], [thumbnail])
        origin.context, origin.slot, context.queries_by_slot[slot] = context, slot, (embedding, thumbnail)
        return probabilities
