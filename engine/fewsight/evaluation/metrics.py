"""Predictions with their ground truth, and the metrics computed from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

import numpy as np

from fewsight.core.prediction import Prediction
from fewsight.core.typing import Float32Array
from fewsight.evaluation.samplers import OneShotEpisode

if TYPE_CHECKING:
    from fewsight.classification.oslo import FewShotResult

UNKNOWN_TRUE_LABEL = ""  # The ground truth of an object whose class is not in the gallery.

_TARGET_RECALL = 0.9
_Z_SCORE_95_PERCENT = 1.96
_MIN_NORM_PRODUCT = np.float32(1e-12)

SimilarityFunction = Callable[[Float32Array, Float32Array], Float32Array]  # Broadcasts over (..., embedding_dim).


@dataclass(frozen=True)
class PredictionSet:
    """Arrays of shape (object_count,). Only a method with a decision threshold has the last three."""

    true_labels: np.ndarray
    nearest_labels: np.ndarray
    unknown_scores: np.ndarray
    is_rejected: np.ndarray | None = None
    confidences: np.ndarray | None = None
    is_in_candidates: np.ndarray | None = None

    @classmethod
    def from_few_shot_result(cls, true_labels: Sequence[str], result: "FewShotResult") -> "PredictionSet":
        return cls(np.array(true_labels), result.labels, result.outlier_logits)

    @classmethod
    def from_predictions(cls, true_labels: Sequence[str], predictions: Sequence[Prediction]) -> "PredictionSet":
        labelled_predictions = zip(true_labels, predictions, strict=True)
        return cls(
            true_labels=np.array(true_labels),
            nearest_labels=np.array([prediction.nearest for prediction in predictions]),
            unknown_scores=np.array([prediction.unknown_score for prediction in predictions]),
            is_rejected=np.array([prediction.unknown for prediction in predictions]),
            confidences=np.array([prediction.confidence for prediction in predictions]),
            is_in_candidates=np.array(
                [label in dict(prediction.candidates) for label, prediction in labelled_predictions]
            ),
        )

    @classmethod
    def concatenate(cls, parts: Sequence["PredictionSet"]) -> "PredictionSet":
        names = [field.name for field in fields(cls) if getattr(parts[0], field.name) is not None]
        return cls(**{name: np.concatenate([getattr(part, name) for part in parts]) for name in names})

    @property
    def is_unknown(self) -> np.ndarray:
        """Whether each object is unknown according to the ground truth."""
        return self.true_labels == UNKNOWN_TRUE_LABEL

    @property
    def is_nearest_correct(self) -> np.ndarray:
        return self.nearest_labels == self.true_labels

    @property
    def has_known_and_unknown(self) -> bool:
        return 0 < self.is_unknown.sum() < len(self.true_labels)

    @property
    def balancing_weights(self) -> np.ndarray:
        """Sample weights that sum to 1 over the unknown objects, and to 1 over the known ones."""
        return 1 / np.where(self.is_unknown, self.is_unknown.sum(), (~self.is_unknown).sum())

    def compute_best_balanced_accuracy(self) -> float:
        """Return the percentage at the threshold of `unknown_scores` that maximizes it."""
        _, score_ranks = np.unique(self.unknown_scores, return_inverse=True)
        # Accepting an object gains its weight if the label is right, and loses it if the object is unknown.
        gains = self.balancing_weights * (self.is_nearest_correct.astype(float) - self.is_unknown)
        return 50 * (1 + float(np.bincount(score_ranks, gains).cumsum().max(initial=0)))

    def compute_metrics(self) -> dict[str, float]:
        """Return percentages, under their `--json` keys.

        Unknown objects are the positive class. `accuracy` is closed-set: of known objects, without rejection.
        """
        from sklearn.metrics import auc, precision_recall_curve, roc_auc_score  # Too large to load in the daemon.

        is_unknown, is_known, is_correct = self.is_unknown, ~self.is_unknown, self.is_nearest_correct
        precision, recall, _ = precision_recall_curve(is_unknown, self.unknown_scores)
        fractions = {
            "accuracy": is_correct[is_known].mean(),
            "auroc": roc_auc_score(is_unknown, self.unknown_scores),
            "aupr": auc(recall, precision),
            "precision_at_90_recall": precision[recall >= _TARGET_RECALL][-1],
        }
        if self.is_rejected is not None and self.is_in_candidates is not None:
            unknown_recall = self.is_rejected[is_unknown].mean()
            fractions |= {
                "balanced_accuracy": (unknown_recall + (is_correct & ~self.is_rejected)[is_known].mean()) / 2,
                "top5_recall": self.is_in_candidates[is_known].mean(),
                "wrong_names": (~is_correct & ~self.is_rejected)[is_known].mean(),
                "false_alarms": self.is_rejected[is_known].mean(),
                "missed_strangers": 1 - unknown_recall,
            }
        return {key: 100 * float(fraction) for key, fraction in fractions.items()}


TrialsByMethod = dict[str, list[PredictionSet]]


def summarize_trials(trials: Sequence[PredictionSet]) -> dict[str, dict[str, float]]:
    """Return each metric's mean over `trials`, with its confidence interval."""
    trial_metrics = [trial.compute_metrics() for trial in trials]
    return {key: compute_mean_and_interval([metrics[key] for metrics in trial_metrics]) for key in trial_metrics[0]}


def compute_mean_and_interval(values: Sequence[float]) -> dict[str, float]:
    """Return the mean, and the half-width of its 95% confidence interval, under their `--json` keys."""
    half_width = _Z_SCORE_95_PERCENT * np.std(values) / len(values) ** 0.5
    return {"mean": float(np.mean(values)), "interval": float(half_width)}


def compute_episode_accuracies(
    episodes: Sequence[OneShotEpisode], embeddings: Float32Array, similarity: SimilarityFunction
) -> list[float]:
    """Return percentages. Each query independently takes the class of its most similar support image."""
    accuracies = []
    for episode in episodes:
        predicted_classes = similarity(embeddings[episode.queries, None], embeddings[episode.support]).argmax(axis=1)
        accuracies.append(100 * float(np.mean(predicted_classes == np.arange(len(predicted_classes)))))
    return accuracies


def compute_cosine_similarity(first: Float32Array, second: Float32Array) -> Float32Array:
    norm_products = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    return np.einsum("...d,...d->...", first, second) / np.maximum(norm_products, _MIN_NORM_PRODUCT)
