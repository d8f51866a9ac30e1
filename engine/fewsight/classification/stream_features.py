"""The stream network's input features, for a query and its context in the window.

They derive from normalized similarities only, never from an embedding, so that one calibrator
transfers to other models and domains. Any change needs a new calibrator `FORMAT_VERSION`.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from fewsight.classification.class_statistics import LOG_COUNT_SCALE
from fewsight.classification.color import blend_similarity
from fewsight.classification.kernels.jit import Kernel, subroutine
from fewsight.classification.kernels.linalg import (
    ONE,
    ZERO,
    allocate_matrix,
    allocate_zeros,
    dot,
    find_top_k,
    pad_length,
)
from fewsight.classification.kernels.simd import (
    LANES,
    Vector,
    broadcast,
    keep_above,
    load,
    load_scalar,
    maximum,
    minimum,
    store,
    sum_lanes,
)
from fewsight.classification.oslo import LAMBDA_XI, GramMatrix, solve_from_gram
from fewsight.classification.query_window import (
    QueryWindow,
    WindowView,
    gather_similarities,
    view_window,
)
from fewsight.classification.still_features import TOP_K
from fewsight.classification.support_set import SupportSet, clip_similarity, normalize_similarity
from fewsight.core.typing import Float32Array, Int64Array

LOGIT_SCALE = np.float32(0.25)  # From a logit to a feature.

_MAX_PROTOTYPE_WEIGHT = np.float32(5)  # In the mean that is subtracted for centering, where an entry has 1.
_MIN_CENTERED_SQUARED_NORM = np.float32(1e-3)
_MIN_EDGE_SIMILARITY = 0.01  # Also keeps powers of similarities from becoming slow denormal numbers.
_AFFINITY_EPSILON = np.float32(1e-4)
_MIN_SHIFTED_SQUARED_NORM = np.float32(0.1)
_MAX_CLASS_COUNT = 100  # Larger galleries are rare in training.


class PairFeature(IntEnum):
    """Columns that describe an entry against a class."""

    SIMILARITY = 0  # To the prototype.
    CENTERED_SIMILARITY = 1
    NEAREST_IMAGE_SIMILARITY = 2
    MARGIN = 3  # Over the nearest other prototype.
    REFINED_SIMILARITY = 4  # To OSLO's centroid.
    STILL_LOGIT = 5
    STILL_SCORE = 6  # The still network's log-probability, scaled and clipped to the range from 0 to 1.
    SHIFTED_SIMILARITY = 7  # After centering the window and the gallery separately, which removes a domain shift.


class EntryFeature(IntEnum):
    """Columns that describe an entry. Its neighbors are the other entries."""

    BEST_PROTOTYPE_SIMILARITY = 0
    MEAN_PROTOTYPE_SIMILARITY = 1
    RETAINED_NORM = 2
    NEGATIVE_SIMILARITY = 3
    REFERENCE_SIMILARITY = 4
    INLIER_SCORE = 5  # OSLO's inlier logit, times `lambda_xi`.
    MEAN_NEIGHBOR_SIMILARITY = 6
    SHARP_NEIGHBOR_SIMILARITY = 7  # Weighted by the sharp affinities.
    BROAD_NEIGHBOR_SIMILARITY = 8
    BROAD_NEIGHBOR_CENTERED_SIMILARITY = 9
    SHARP_AFFINITY_NORM = 10
    STILL_UNKNOWN_PROBABILITY = 11
    STILL_LOG_PARTITION = 12  # The negative logarithm of that probability.
    BORDER_LOG_DISTANCE = 13  # To the nearest class. It tells whether the gallery has the camera's background.


class ClassFeature(IntEnum):
    """Columns that describe a class, the gallery and the context. An undefined similarity is 0, and so is its flag."""

    NEAREST_CLASS_SIMILARITY = 0
    HAS_INTRA_CLASS_SIMILARITY = 1
    INTRA_CLASS_SIMILARITY = 2
    HAS_MEAN_INTRA_CLASS_SIMILARITY = 3
    MEAN_INTRA_CLASS_SIMILARITY = 4
    HAS_NEGATIVE_SIMILARITY = 5
    NEGATIVE_SIMILARITY = 6
    INVERSE_IMAGE_COUNT = 7
    DOMAIN_SIMILARITY = 8  # Between the gallery's classes, relative to the reference images.
    INVERSE_CLASS_COUNT = 9
    LOG_CLASS_COUNT = 10
    INVERSE_ENTRY_COUNT = 11
    LOG_ENTRY_COUNT = 12


PAIR_FEATURE_COUNT, ENTRY_FEATURE_COUNT, CLASS_FEATURE_COUNT = len(PairFeature), len(EntryFeature), len(ClassFeature)


class StreamFeatures(NamedTuple):
    """The features of n entries, of which the first is the query, and of its s nearest classes.

    The four matrices between entries have shape (n, padded n), and zeros on the diagonal and in the
    padding. An affinity is a power of a positive similarity, in rows that sum to at most 1.
    """

    top_k_classes: Int64Array  # (s,)
    pair_features: Float32Array  # (n * s, PAIR_FEATURE_COUNT), by entry and then by class.
    entry_features: Float32Array  # (n, ENTRY_FEATURE_COUNT)
    class_features: Float32Array  # (s, CLASS_FEATURE_COUNT)
    similarities: Float32Array
    centered_similarities: Float32Array
    sharp_affinities: Float32Array  # The sixth power of `similarities`, which reaches the nearest few entries.
    broad_affinities: Float32Array  # The square of `centered_similarities`.
    has_other_classes: bool  # Whether the gallery has classes outside `top_k_classes`.


def compute_window_features(window: QueryWindow, slots: Int64Array) -> StreamFeatures:
    """Call `compute_features` from Python, to record training samples."""
    slots = np.array(slots, np.int64)
    if slots.ndim != 1 or not len(slots) or slots.min() < 0 or slots.max() >= window.entry_count:
        raise ValueError(f"slots must be one or more indices below {window.entry_count}, got {slots}")
    return _compute_window_features(window.address, window.support_set, slots)


@Kernel
def _compute_window_features(address: int, support_set: SupportSet, slots: Int64Array) -> StreamFeatures:
    return compute_features(view_window(address, support_set), support_set, slots)


@subroutine
def compute_features(window: WindowView, support_set: SupportSet, slots: Int64Array) -> StreamFeatures:
    """Compute the features of the entries in `slots`, of which the first is the query."""
    top_k_classes = find_top_k(window.prototype_similarities[slots[0]], TOP_K)
    image_counts = np.empty(len(top_k_classes), np.float32)
    for rank, class_index in enumerate(top_k_classes):
        image_counts[rank] = support_set.class_offsets[class_index + 1] - support_set.class_offsets[class_index]
    gram = _gather_gram(window, support_set, top_k_classes, slots)
    shifted_similarities = _remove_domain_shift(window, slots, gram)
    centered = _center_gram(gram, image_counts)
    refined_similarities, inlier_logits = solve_from_gram(centered, image_counts)

    features = StreamFeatures(
        top_k_classes,
        allocate_matrix(len(slots) * len(top_k_classes), PAIR_FEATURE_COUNT),
        allocate_matrix(len(slots), ENTRY_FEATURE_COUNT),
        _compute_class_features(support_set, top_k_classes, gram, image_counts),
        gram.query_query,
        centered.query_query,
        allocate_matrix(len(slots), pad_length(len(slots))),
        allocate_matrix(len(slots), pad_length(len(slots))),
        len(top_k_classes) < len(support_set.prototypes),
    )
    _fill_neighbor_features(features)

    pair_features, entry_features, entries = features.pair_features, features.entry_features, window.entries
    prototype_similarities, image_similarities = window.prototype_similarities, window.image_similarities
    centered_prototype_similarities, still_logits = centered.prototype_query, window.still_logits
    for index in range(len(slots)):
        slot = slots[index]
        entry = entries[slot]
        best, second = clip_similarity(entry.best_similarity), clip_similarity(entry.second_similarity)
        entry_features[index, EntryFeature.BEST_PROTOTYPE_SIMILARITY.value] = best
        entry_features[index, EntryFeature.MEAN_PROTOTYPE_SIMILARITY.value] = entry.mean_similarity
        entry_features[index, EntryFeature.RETAINED_NORM.value] = entry.retained_norm
        entry_features[index, EntryFeature.NEGATIVE_SIMILARITY.value] = entry.negative_similarity
        entry_features[index, EntryFeature.REFERENCE_SIMILARITY.value] = entry.reference_similarity
        entry_features[index, EntryFeature.INLIER_SCORE.value] = inlier_logits[0, index] * LAMBDA_XI
        entry_features[index, EntryFeature.STILL_UNKNOWN_PROBABILITY.value] = entry.unknown_probability
        entry_features[index, EntryFeature.STILL_LOG_PARTITION.value] = entry.log_partition * LOGIT_SCALE
        entry_features[index, EntryFeature.BORDER_LOG_DISTANCE.value] = entry.border_log_distance
        for rank in range(len(top_k_classes)):
            pair, class_index = np.uint64(index * len(top_k_classes) + rank), top_k_classes[rank]
            unclipped = load_scalar(prototype_similarities, slot, class_index)
            similarity, runner_up = clip_similarity(unclipped), second if unclipped >= entry.best_similarity else best
            image_similarity = clip_similarity(load_scalar(image_similarities, slot, class_index))
            pair_features[pair, PairFeature.SIMILARITY.value] = similarity
            pair_features[pair, PairFeature.CENTERED_SIMILARITY.value] = centered_prototype_similarities[rank, index]
            pair_features[pair, PairFeature.NEAREST_IMAGE_SIMILARITY.value] = image_similarity
            pair_features[pair, PairFeature.MARGIN.value] = similarity - runner_up
            pair_features[pair, PairFeature.REFINED_SIMILARITY.value] = refined_similarities[rank, index]
            logit = load_scalar(still_logits, slot, class_index)
            still_score = max(ONE + (logit - entry.log_partition) * LOGIT_SCALE, ZERO)
            pair_features[pair, PairFeature.STILL_LOGIT.value] = logit * LOGIT_SCALE
            pair_features[pair, PairFeature.STILL_SCORE.value] = still_score
            pair_features[pair, PairFeature.SHIFTED_SIMILARITY.value] = shifted_similarities[rank, index]
    return features


@subroutine
def _remove_domain_shift(window: WindowView, slots: Int64Array, gram: GramMatrix) -> Float32Array:
    """Return the similarities of the entries less their mean to the prototypes less theirs, shape (s, n)."""
    prototype_query, query_query, entries = gram.prototype_query, gram.query_query, window.entries
    inverse_count, scales, mean_squared_norm = ONE / np.float32(len(slots)), np.empty(len(slots), np.float32), ZERO
    for index in range(len(slots)):
        total = broadcast(0)
        for column in range(0, query_query.shape[1], LANES):
            total += load(query_query, index, column)
        scales[index] = sum_lanes(total) * inverse_count
        mean_squared_norm += scales[index] * inverse_count
    for index in range(len(slots)):
        squared_norm = ONE - scales[index] - scales[index] + mean_squared_norm
        scales[index] = ONE / np.sqrt(max(squared_norm, _MIN_SHIFTED_SQUARED_NORM))
    shifted = allocate_matrix(len(prototype_query), len(slots))
    for rank in range(len(shifted)):
        class_sum = ZERO
        for index in range(len(slots)):
            shifted[rank, index] = prototype_query[rank, index] - entries[slots[index]].mean_similarity
            class_sum += shifted[rank, index]
        for index in range(len(slots)):
            shifted[rank, index] = (shifted[rank, index] - class_sum * inverse_count) * scales[index]
    return shifted


@subroutine
def _gather_gram(
    window: WindowView, support_set: SupportSet, top_k_classes: Int64Array, slots: Int64Array
) -> GramMatrix:
    """Return the clipped similarities among the prototypes of `top_k_classes` and the entries in `slots`."""
    class_count, entry_count, padded_count = len(top_k_classes), len(slots), pad_length(len(slots))
    prototypes, prototype_similarities = support_set.oriented_prototypes, window.prototype_similarities
    color_prototypes, color_baseline = support_set.colors.prototypes, support_set.colors.inter_class_similarity
    prototype_prototype = allocate_matrix(class_count, class_count)
    prototype_query = allocate_zeros(class_count, padded_count)
    for rank in range(class_count):
        class_index = top_k_classes[rank]
        for other in range(rank + 1):
            other_index = top_k_classes[other]
            cosine = float(dot(prototypes[class_index][0], prototypes[other_index][0]))
            similarity = np.float32(normalize_similarity(cosine, support_set.inter_class_cosine))
            if window.entries[slots[0]].has_color:
                color_similarity = dot(color_prototypes[class_index], color_prototypes[other_index])
                similarity = blend_similarity(similarity, color_similarity, color_baseline)
            prototype_prototype[rank, other] = prototype_prototype[other, rank] = clip_similarity(similarity)
        for index in range(entry_count):
            prototype_query[rank, index] = clip_similarity(
                load_scalar(prototype_similarities, slots[index], class_index)
            )
    return GramMatrix(prototype_prototype, prototype_query, gather_similarities(window, slots))


@subroutine
def _center_gram(gram: GramMatrix, image_counts: Float32Array) -> GramMatrix:
    """Return the cosines after subtracting the mean of all vectors, as OSLO does first."""
    prototype_prototype, prototype_query, query_query = gram
    class_count, (entry_count, padded_count) = len(image_counts), query_query.shape
    prototype_weights, total_weight = np.empty(class_count, np.float32), np.float32(entry_count)
    for rank in range(class_count):
        prototype_weights[rank] = min(image_counts[rank], _MAX_PROTOTYPE_WEIGHT)
        total_weight += prototype_weights[rank]

    # The dot product of each vector with the mean, and of the mean with itself.
    query_offsets, prototype_offsets = allocate_matrix(1, padded_count), np.empty(class_count, np.float32)
    offset_sum = ZERO
    for column in range(0, padded_count, LANES):
        total = broadcast(0)
        for rank in range(class_count):
            total += prototype_weights[rank] * load(prototype_query, rank, column)
        for row in range(entry_count):
            total += load(query_query, row, column)
        store(query_offsets, 0, column, total / total_weight)
        offset_sum += sum_lanes(total) / total_weight
    for rank in range(class_count):
        total = broadcast(0)
        for column in range(0, padded_count, LANES):
            total += load(prototype_query, rank, column)
        prototype_offsets[rank] = (sum_lanes(total) + dot(prototype_prototype[rank], prototype_weights)) / total_weight
        offset_sum += prototype_weights[rank] * prototype_offsets[rank]
    mean_squared_norm = offset_sum / total_weight

    query_scales = allocate_zeros(1, padded_count)
    for row in range(entry_count):
        query_scales[0, row] = _compute_inverse_norm(query_query[row, row], query_offsets[0, row], mean_squared_norm)
    centered_query_query = allocate_matrix(entry_count, padded_count)
    for row in range(entry_count):
        shift, scale = mean_squared_norm - query_offsets[0, row], query_scales[0, row]
        for column in range(0, padded_count, LANES):
            products = load(query_query, row, column) - load(query_offsets, 0, column) + shift
            store(centered_query_query, row, column, _clip_cosines(products * scale * load(query_scales, 0, column)))
    centered_prototype_query = allocate_matrix(class_count, padded_count)
    centered_prototype_prototype = allocate_zeros(class_count, class_count)  # The solver reads only the diagonal.
    for rank in range(class_count):
        squared_norm, offset = prototype_prototype[rank, rank], prototype_offsets[rank]
        shift, scale = mean_squared_norm - offset, _compute_inverse_norm(squared_norm, offset, mean_squared_norm)
        centered_prototype_prototype[rank, rank] = min(
            clip_similarity((squared_norm - offset + shift) * scale * scale), ONE
        )
        for column in range(0, padded_count, LANES):
            products = load(prototype_query, rank, column) - load(query_offsets, 0, column) + shift
            store(
                centered_prototype_query, rank, column, _clip_cosines(products * scale * load(query_scales, 0, column))
            )
    return GramMatrix(centered_prototype_prototype, centered_prototype_query, centered_query_query)


@subroutine
def _compute_inverse_norm(squared_norm: np.float32, offset: np.float32, mean_squared_norm: np.float32) -> np.float32:
    """Return 1 / |vector - mean|, where `offset` is the dot product of the two."""
    return ONE / np.sqrt(max(squared_norm - offset - offset + mean_squared_norm, _MIN_CENTERED_SQUARED_NORM))


@subroutine
def _clip_cosines(cosines: Vector) -> Vector:
    return minimum(maximum(cosines, -1), 1)


@subroutine
def _fill_neighbor_features(features: StreamFeatures) -> None:
    """Zero the diagonals of the similarities, then compute the affinities and the features that use them."""
    similarities, centered = features.similarities, features.centered_similarities
    sharp, broad, entry_features = features.sharp_affinities, features.broad_affinities, features.entry_features
    entry_count, padded_count = similarities.shape
    for row in range(entry_count):
        similarities[row, row] = centered[row, row] = 0
    for row in range(entry_count):
        similarity_sum = sharp_sum = broad_sum = broadcast(0)
        for column in range(0, padded_count, LANES):
            values = load(similarities, row, column)
            edges = keep_above(values, _MIN_EDGE_SIMILARITY)
            centered_edges = keep_above(load(centered, row, column), _MIN_EDGE_SIMILARITY)
            cubes = edges * edges * edges
            sharp_weights, broad_weights = cubes * cubes, centered_edges * centered_edges
            store(sharp, row, column, sharp_weights)
            store(broad, row, column, broad_weights)
            similarity_sum += values
            sharp_sum += sharp_weights
            broad_sum += broad_weights
        sharp_scale = ONE / (sum_lanes(sharp_sum) + _AFFINITY_EPSILON)
        broad_scale = ONE / (sum_lanes(broad_sum) + _AFFINITY_EPSILON)
        sharp_mean = broad_mean = broad_centered_mean = sharp_squares = broadcast(0)
        for column in range(0, padded_count, LANES):
            sharp_weights, broad_weights = (
                load(sharp, row, column) * sharp_scale,
                load(broad, row, column) * broad_scale,
            )
            store(sharp, row, column, sharp_weights)
            store(broad, row, column, broad_weights)
            sharp_mean += sharp_weights * load(similarities, row, column)
            broad_mean += broad_weights * load(similarities, row, column)
            broad_centered_mean += broad_weights * load(centered, row, column)
            sharp_squares += sharp_weights * sharp_weights
        entry_features[row, EntryFeature.MEAN_NEIGHBOR_SIMILARITY.value] = sum_lanes(similarity_sum) / entry_count
        entry_features[row, EntryFeature.SHARP_NEIGHBOR_SIMILARITY.value] = sum_lanes(sharp_mean)
        entry_features[row, EntryFeature.BROAD_NEIGHBOR_SIMILARITY.value] = sum_lanes(broad_mean)
        entry_features[row, EntryFeature.BROAD_NEIGHBOR_CENTERED_SIMILARITY.value] = sum_lanes(broad_centered_mean)
        entry_features[row, EntryFeature.SHARP_AFFINITY_NORM.value] = np.sqrt(sum_lanes(sharp_squares))


@subroutine
def _compute_class_features(
    support_set: SupportSet, top_k_classes: Int64Array, gram: GramMatrix, image_counts: Float32Array
) -> Float32Array:
    class_count, entry_count, baseline = (
        len(support_set.prototypes),
        len(gram.query_query),
        support_set.inter_class_cosine,
    )
    class_features = allocate_zeros(len(top_k_classes), CLASS_FEATURE_COUNT)
    for rank, class_index in enumerate(top_k_classes):
        row, nearest_similarity = class_features[rank], ZERO
        for other in range(len(top_k_classes)):
            if other != rank:
                nearest_similarity = max(nearest_similarity, gram.prototype_prototype[rank, other])
        row[ClassFeature.NEAREST_CLASS_SIMILARITY.value] = nearest_similarity
        for flag, feature, cosine in (
            (
                ClassFeature.HAS_INTRA_CLASS_SIMILARITY,
                ClassFeature.INTRA_CLASS_SIMILARITY,
                np.float64(support_set.intra_class_cosines[class_index]),
            ),
            (
                ClassFeature.HAS_MEAN_INTRA_CLASS_SIMILARITY,
                ClassFeature.MEAN_INTRA_CLASS_SIMILARITY,
                support_set.mean_intra_class_cosine,
            ),
            (
                ClassFeature.HAS_NEGATIVE_SIMILARITY,
                ClassFeature.NEGATIVE_SIMILARITY,
                np.float64(support_set.negative_cosines[class_index]),
            ),
        ):
            if not np.isnan(cosine):
                row[flag.value], row[feature.value] = 1, clip_similarity(normalize_similarity(cosine, baseline))
        row[ClassFeature.INVERSE_IMAGE_COUNT.value] = 1 / image_counts[rank]
        row[ClassFeature.DOMAIN_SIMILARITY.value] = support_set.domain_similarity
        row[ClassFeature.INVERSE_CLASS_COUNT.value] = 1 / class_count
        row[ClassFeature.LOG_CLASS_COUNT.value] = np.log(min(class_count, _MAX_CLASS_COUNT)) * LOG_COUNT_SCALE
        row[ClassFeature.INVERSE_ENTRY_COUNT.value] = 1 / entry_count
        row[ClassFeature.LOG_ENTRY_COUNT.value] = np.log(entry_count) * LOG_COUNT_SCALE
    return class_features
