"""Classify each image of a gallery twice: held out from its class, and as unknown with its class held out."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fewsight.classification.calibrator import CalibratorWeights
from fewsight.classification.decision import decide_prediction
from fewsight.core.prediction import UNKNOWN_LABEL, ClassProbabilities, Prediction
from fewsight.evaluation.metrics import UNKNOWN_TRUE_LABEL, PredictionSet
from fewsight.gallery.loader import Gallery
from fewsight.utils.progress import track_progress

_FOLD_COUNT = 8

_HeldOutIndices = dict[str, list[int]]  # Image indices, by label.
_Scores = dict[str, dict[int, ClassProbabilities]]  # By label and image index.
PredictionsByLabel = dict[str, list[Prediction]]  # In the order of each label's images.


@dataclass(frozen=True)
class HeldOutPredictions:
    """`known` lacks the classes with one image, and `unknown` is empty for a gallery of one class."""

    known: PredictionsByLabel
    unknown: PredictionsByLabel

    def to_prediction_set(self) -> PredictionSet | None:
        """Return None unless there are both known and unknown objects, which the metrics need."""
        if not self.known or not self.unknown:
            return None
        true_labels = [label for label, predictions in self.known.items() for _ in predictions]
        predictions = [item for part in (self.known, self.unknown) for items in part.values() for item in items]
        true_labels += [UNKNOWN_TRUE_LABEL] * (len(predictions) - len(true_labels))
        return PredictionSet.from_predictions(true_labels, predictions)

    def compute_class_accuracies(self) -> np.ndarray:
        """Return the balanced accuracy in percent of each class that is in both `known` and `unknown`."""
        return np.array(
            [
                50 * np.mean([prediction.label == label for prediction in predictions])
                + 50 * np.mean([prediction.unknown for prediction in self.unknown[label]])
                for label, predictions in self.known.items()
                if label in self.unknown
            ]
        )


class CrossValidation:
    """The held-out scores of a gallery, which no threshold has been applied to.

    Args:
        gallery: It must have one embedding for each image.
        calibrator: The weights of the calibrator.

    Attributes:
        gallery: The gallery, fused with any refiner's embeddings.
    """

    def __init__(self, gallery: Gallery, calibrator: CalibratorWeights) -> None:
        self.gallery, self.calibrator = gallery.fuse(), calibrator
        self._known: _Scores = {}
        self._unknown: _Scores = {}
        for fold in track_progress(range(_FOLD_COUNT), "Cross-validating"):
            for scores, held_out in (
                (self._known, self._select_images(fold)),
                (self._unknown, self._select_classes(fold)),
            ):
                for label, probabilities in self._classify_held_out(held_out):
                    scores.setdefault(label, {}).update(zip(held_out[label], probabilities, strict=True))

    def get_unknown_scores(self, *, of_unknown_objects: bool) -> np.ndarray:
        scores = self._unknown if of_unknown_objects else self._known
        return np.array([item.unknown for by_index in scores.values() for item in by_index.values()])

    def decide_predictions(self, threshold: float) -> HeldOutPredictions:
        def decide_images(by_index: dict[int, ClassProbabilities]) -> list[Prediction]:
            predictions = (decide_prediction(by_index[index], threshold) for index in range(len(by_index)))
            return [prediction for prediction in predictions if prediction]  # All of them: no fold has `_empty`.

        return HeldOutPredictions(
            known={label: decide_images(by_index) for label, by_index in self._known.items()},
            unknown={label: decide_images(by_index) for label, by_index in self._unknown.items()},
        )

    def _select_images(self, fold: int) -> _HeldOutIndices:
        """Every class keeps at least one image."""
        sizes = {label: len(self.gallery.embeddings[label]) for label in self.gallery.labels}
        return {label: list(range(fold, size, _FOLD_COUNT)) for label, size in sizes.items() if size > max(fold, 1)}

    def _select_classes(self, fold: int) -> _HeldOutIndices:
        """The gallery keeps at least one class."""
        labels = self.gallery.labels[fold::_FOLD_COUNT] if len(self.gallery.labels) > 1 else []
        return {label: list(range(len(self.gallery.embeddings[label]))) for label in labels}

    def _classify_held_out(self, held_out: _HeldOutIndices) -> Iterator[tuple[str, list[ClassProbabilities]]]:
        if not held_out:
            return
        gallery = self.gallery
        support = {
            label: np.delete(np.arange(len(gallery.embeddings[label])), held_out.get(label, []))
            for label in [*gallery.labels, *gallery.embeddings.keys() & {UNKNOWN_LABEL}]
        }
        support = {label: indices for label, indices in support.items() if len(indices)}
        classifier = gallery.select(support).create_classifier(self.calibrator)
        queries = gallery.select(held_out)
        for label, embeddings in queries.embeddings.items():
            yield label, classifier.classify_independently(embeddings, queries.thumbnails.get(label))
