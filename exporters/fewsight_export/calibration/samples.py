"""Training samples: the engine's features of a task's queries, with their targets.

A target is the class's rank in the top k, s for another known class, or s + 1 for unknown.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fewsight.classification.calibrator import CalibratorWeights
from fewsight.classification.query_window import WINDOW_CAPACITY, QueryWindow
from fewsight.classification.still_features import TOP_K, compute_still_features
from fewsight.classification.stream_features import compute_window_features
from fewsight.core.typing import Float32Array, Int64Array
from fewsight.evaluation.samplers import UNKNOWN_TARGET
from fewsight_export.calibration.simulation import Task

_REQUIRED_TOP_CLASSES, _REPRESENTATIVE_WEIGHT = 3, 2
_QUERY_WEIGHT_SHARE = 1 / 8  # The query's extra weight, as a fraction of the window's.
# Windows are recorded at a few sizes, so that they stack into batches.
_RECORDED_SIZES = (2, 3, 5, 8, 12, 18, 26, 36, 48, 64, 80, WINDOW_CAPACITY)
_RECORD_PROBABILITY = 0.4
_MIN_BALANCED_COUNT = 4  # Bounds the weight of a rare known or unknown object.


class StillSamples(NamedTuple):
    """n queries. Galleries of fewer than `TOP_K` classes are padded, so s is always `TOP_K`."""

    features: np.ndarray  # (n, s, STILL_FEATURE_COUNT)
    class_counts: Int64Array  # (n,), of the gallery.
    targets: Int64Array  # (n,)
    weights: Float32Array  # (n,)

    @classmethod
    def concatenate(cls, parts: Sequence["StillSamples"]) -> "StillSamples":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class WindowSample(NamedTuple):
    """One window of n entries and s classes. The network is permutation-equivariant, so each entry is an example."""

    features: dict[str, np.ndarray]  # By field of `FeatureBatch`, without the batch axis.
    targets: Int64Array  # (n,)
    weights: Float32Array  # (n,)


def record_stills(task: Task, calibrator: CalibratorWeights, dtype: DTypeLike = np.float16) -> StillSamples:
    """The features do not depend on the weights of `calibrator`, provided that it has a still network."""
    support_set = task.create_classifier(calibrator).support_set
    top_k_classes, features = compute_still_features(support_set, task.queries.embeddings, task.queries.thumbnails)
    return StillSamples(
        np.pad(features.astype(dtype), ((0, 0), (0, TOP_K - features.shape[1]), (0, 0))),
        np.full(len(features), len(support_set.prototypes)),
        _compute_targets(task.targets, top_k_classes, TOP_K),
        _compute_balancing_weights(task.targets).astype(np.float32),
    )


def record_stream(rng: np.random.Generator, task: Task, calibrator: CalibratorWeights) -> list[WindowSample]:
    """Record the stream's window at some of `_RECORDED_SIZES`, with the still network of `calibrator`."""
    classifier, weights, samples = task.create_classifier(calibrator), _compute_balancing_weights(task.targets), []
    window, index_by_slot = classifier.create_window(), np.zeros(WINDOW_CAPACITY, np.int64)
    pending_sizes = {size for size in _RECORDED_SIZES if rng.random() < _RECORD_PROBABILITY}
    for index, (embedding, thumbnail) in enumerate(zip(task.queries.embeddings, task.queries.thumbnails, strict=True)):
        if not pending_sizes:
            break
        slot = classifier.insert_query(window, embedding, thumbnail)
        index_by_slot[slot], size = index, window.entry_count
        if size in pending_sizes and (size < WINDOW_CAPACITY or index == len(weights) - 1):
            pending_sizes.remove(size)
            samples.append(record_window(window, slot, task.targets[index_by_slot], weights[index_by_slot]))
    return samples


def record_window(
    window: QueryWindow, query_slot: int, class_indices: Int64Array, weights: np.ndarray, dtype: DTypeLike = np.float16
) -> WindowSample:
    """Record the whole window, with `query_slot` first. `class_indices` and `weights` are by slot."""
    entry_count = window.entry_count
    slots = np.roll(np.arange(entry_count), -query_slot)
    class_indices, weights = class_indices[slots], weights[slots]
    features = compute_window_features(window, slots)
    top_k = len(features.top_k_classes)
    if features.has_other_classes:
        # The top k are the query's. Only an entry whose nearest classes are among them resembles a query.
        nearest_classes = np.argsort(-window.prototype_similarities[slots], axis=1)[:, :_REQUIRED_TOP_CLASSES]
        weights = weights * np.isin(nearest_classes, features.top_k_classes).all(axis=1) * _REPRESENTATIVE_WEIGHT
    # In a run of one class, the query has had less context than the earlier entries.
    query_weight = 1 + entry_count * _QUERY_WEIGHT_SHARE
    weights = weights * np.where(slots == query_slot, query_weight, 1) / (1 + _QUERY_WEIGHT_SHARE)
    arrays = {
        "pair_features": features.pair_features.reshape(entry_count, top_k, -1),
        "entry_features": features.entry_features,
        "class_features": features.class_features,
        "similarities": features.similarities[:, :entry_count],
        "centered_similarities": features.centered_similarities[:, :entry_count],
        "sharp_affinities": features.sharp_affinities[:, :entry_count],
        "broad_affinities": features.broad_affinities[:, :entry_count],
        "has_other_classes": np.array(features.has_other_classes),
    }
    return WindowSample(
        {name: array.astype(dtype) for name, array in arrays.items()},
        _compute_targets(class_indices, features.top_k_classes, top_k),
        weights.astype(np.float32),
    )


def _compute_targets(class_indices: Int64Array, top_k_classes: Int64Array, top_k: int) -> Int64Array:
    matches = class_indices[:, None] == top_k_classes
    return np.select([class_indices == UNKNOWN_TARGET, matches.any(axis=1)], [top_k + 1, matches.argmax(axis=1)], top_k)


def _compute_balancing_weights(class_indices: Int64Array) -> np.ndarray:
    """Return weights that average 1, and have the same sum over known objects as over unknown ones."""
    is_unknown = class_indices == UNKNOWN_TARGET
    counts = np.where(is_unknown, is_unknown.sum(), (~is_unknown).sum())
    return 0.5 * len(class_indices) / np.maximum(counts, _MIN_BALANCED_COUNT)
