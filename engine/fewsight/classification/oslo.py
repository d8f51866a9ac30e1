"""OSLO: Boudiaf et al., "Open-Set Likelihood Maximization for Few-Shot Learning", CVPR 2023.

`oslo` solves a batch of feature vectors. `solve_from_gram` solves a query window from its dot
products, at a cost that does not depend on the embedding's dimension.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fewsight.classification.kernels.jit import Kernel, subroutine
from fewsight.classification.kernels.linalg import (
    ONE,
    ZERO,
    add_matmul,
    add_weighted_rows,
    allocate_matrix,
    allocate_zeros,
    dot,
    dot_all_pairs,
    dot_padded_rows,
    dot_rows,
    exp_lanes,
    matmul,
    normalize_in_place,
    softmax_in_place,
)
from fewsight.classification.kernels.simd import LANES, broadcast, load, maximum, store
from fewsight.core.typing import Float32Array, Int64Array

STEPS = 2
LAMBDA_XI = 0.05
LAMBDA_Z = 0.1

_BLOCK_SIZE = 4 * LANES  # Queries that are assigned and added to the centroids while they are in cache.
_RELATIVE_ROUNDING_ERROR = np.float32(1e-10)  # Of a squared norm.
_MIN_CENTROID_SQUARED_NORM = np.float32(1e-6)


@dataclass(frozen=True)
class FewShotResult:
    """The classification of q queries into k classes.

    Attributes:
        classes: The distinct support labels, sorted, shape (k,).
        probabilities: Closed-set probabilities, with a column for each of `classes`, shape (q, k).
        outlier_scores: From 0 to 1, and higher for a query of no class, shape (q,). With `oslo`, most round to 0.
        outlier_logits: In the same order as `outlier_scores`, but without ties from rounding, shape (q,).
    """

    classes: np.ndarray
    probabilities: Float32Array
    outlier_scores: Float32Array
    outlier_logits: Float32Array

    @property
    def labels(self) -> np.ndarray:
        """The most probable class of each query, shape (q,)."""
        return self.classes[self.probabilities.argmax(axis=1)]


class GramMatrix(NamedTuple):
    """The dot products among k prototypes and n queries, in blocks. The padding is zero."""

    prototype_prototype: Float32Array  # (k, k)
    prototype_query: Float32Array  # (k, padded n)
    query_query: Float32Array  # (n, padded n)


def oslo(
    support: ArrayLike,
    labels: ArrayLike,
    queries: ArrayLike,
    *,
    steps: int = STEPS,
    lambda_xi: float = LAMBDA_XI,
    lambda_z: float = LAMBDA_Z,
    standard_likelihood: bool = False,
) -> FewShotResult:
    """Classify a batch of queries transductively, and score each as an outlier.

    Args:
        support: Raw feature vectors, shape (s, d). They are centered and normalized here, with the queries.
        labels: The class of each support vector, of any sortable type, shape (s,).
        queries: Raw feature vectors, shape (q, d).
        steps: The number of block-coordinate ascent steps.
        lambda_xi: The weight of the entropy penalty on inlierness.
        lambda_z: The weight of the entropy penalty on class assignments.
        standard_likelihood: Treat every query as an inlier when updating the centroids (the paper's ablation).

    Returns:
        The class probabilities and outlier scores of the queries.

    Raises:
        ValueError: If the shapes do not match, a feature is not finite, or a hyperparameter is not positive.
    """
    if steps < 1 or not (lambda_xi > 0 and lambda_z > 0):
        values = f"steps={steps}, lambda_xi={lambda_xi}, lambda_z={lambda_z}"
        raise ValueError(f"steps must be at least 1, and lambda_xi and lambda_z above 0, got {values}")
    support, classes, class_indices, queries = validate_task(support, labels, queries)
    if padding := -support.shape[1] % LANES:  # Zeros change no dot product.
        support, queries = (np.pad(rows, ((0, 0), (0, padding))) for rows in (support, queries))
    hyperparameters = int(steps), np.float32(lambda_xi), np.float32(lambda_z), bool(standard_likelihood)
    probabilities, inlier_logits, mean_squared_norm = _solve(
        support, class_indices, len(classes), queries, *hyperparameters
    )
    if not math.isfinite(mean_squared_norm):  # Not in the kernel, where reordered arithmetic can defeat the test.
        raise ValueError("support and queries must not hold NaN or infinity")
    outlier_scores = np.exp(-np.logaddexp(ZERO, inlier_logits))
    return FewShotResult(classes, probabilities, outlier_scores, -inlier_logits)


def validate_task(
    support: ArrayLike, labels: ArrayLike, queries: ArrayLike
) -> tuple[Float32Array, np.ndarray, Int64Array, Float32Array]:
    """Check the shapes, and return the support, the sorted classes, each label's index in them, and the queries."""
    support, queries = (np.require(rows, np.float32, ["C", "A", "W", "E"]) for rows in (support, queries))
    labels = np.asarray(labels)
    if support.ndim != 2 or queries.ndim != 2 or support.shape[1] != queries.shape[1] or not support.size:
        raise ValueError(f"expected support (s, d) and queries (q, d), got {support.shape} and {queries.shape}")
    if labels.shape != (len(support),):
        raise ValueError(f"expected one label for each of {len(support)} support vectors, got {labels.shape}")
    classes = np.unique(labels)
    return support, classes, classes.searchsorted(labels), queries


@subroutine
def solve_from_gram(gram: GramMatrix, image_counts: Float32Array) -> tuple[Float32Array, Float32Array]:
    """Run OSLO on the cosines among centered vectors. Each prototype stands for `image_counts` support vectors.

    Returns the queries' cosines to the refined centroids, shape (k, padded n), and their inlier
    logits, shape (1, padded n).
    """
    prototype_prototype, prototype_query, query_query = gram
    class_count, padded_count = prototype_query.shape
    # A centroid is its prototype times the image count, plus the queries times these weights.
    query_weights = allocate_zeros(class_count, padded_count)
    assignments = _create_uniform_assignments(class_count, padded_count, class_count)
    cosines, inlier_logits = allocate_matrix(class_count, padded_count), allocate_matrix(1, padded_count)
    for step in range(STEPS + 1):
        for row in range(class_count):
            for column in range(0, padded_count, LANES):
                store(cosines, row, column, image_counts[row] * load(prototype_query, row, column))
        if step > 0:
            add_matmul(query_weights, query_query, cosines)
        for row in range(class_count):
            image_count = image_counts[row]
            to_prototype = image_count * prototype_prototype[row, row] + dot_padded_rows(
                query_weights, prototype_query, row
            )
            squared_norm = image_count * to_prototype + dot_padded_rows(query_weights, cosines, row)
            scale = ONE / np.sqrt(max(squared_norm, _MIN_CENTROID_SQUARED_NORM))
            for column in range(0, padded_count, LANES):
                store(cosines, row, column, load(cosines, row, column) * scale)
        if step < STEPS:
            lambda_xi, lambda_z = np.float32(LAMBDA_XI), np.float32(LAMBDA_Z)
            _assign_queries(cosines, assignments, lambda_xi, lambda_z, False, inlier_logits, query_weights)
    return cosines, inlier_logits


@subroutine
def _create_uniform_assignments(row_count: int, padded_count: int, class_count: int) -> Float32Array:
    assignments = allocate_matrix(row_count, padded_count)
    for row in range(row_count):
        for column in range(0, padded_count, LANES):
            store(assignments, row, column, broadcast(1 / class_count))
    return assignments


@subroutine
def _assign_queries(
    cosines: Float32Array,
    assignments: Float32Array,
    lambda_xi: np.float32,
    lambda_z: np.float32,
    standard_likelihood: bool,
    inlier_logits: Float32Array,
    query_weights: Float32Array,
) -> None:
    """Update `assignments` (z), and set `inlier_logits` and `query_weights` (inlierness xi times z).

    All matrices are padded, and have a column for each query.
    """
    for column in range(0, cosines.shape[1], LANES):
        expected_cosine, max_cosine = broadcast(0), load(cosines, 0, column)
        for row in range(len(cosines)):
            expected_cosine += load(assignments, row, column) * load(cosines, row, column)
            max_cosine = maximum(max_cosine, load(cosines, row, column))
        logit = expected_cosine / lambda_xi
        store(inlier_logits, 0, column, logit)
        inlierness = broadcast(1) if standard_likelihood else 1 / (1 + exp_lanes(0 - logit))
        inverse_temperature, total = inlierness / lambda_z, broadcast(0)
        for row in range(len(cosines)):
            odds = exp_lanes((load(cosines, row, column) - max_cosine) * inverse_temperature)
            store(assignments, row, column, odds)
            total += odds
        for row in range(len(cosines)):
            assignment = load(assignments, row, column) / total
            store(assignments, row, column, assignment)
            store(query_weights, row, column, inlierness * assignment)


@subroutine
def _compute_centered_scale(vector: Float32Array, mean: Float32Array, min_squared_norm: np.float32) -> np.float32:
    """Return the factor that normalizes `vector - mean`, or 0 if that difference is rounding error."""
    squared_norm = ZERO
    for index in range(len(mean)):
        squared_norm += (vector[index] - mean[index]) * (vector[index] - mean[index])
    return ONE / np.sqrt(squared_norm) if squared_norm > min_squared_norm else ZERO


@Kernel
def _solve(
    support: Float32Array,
    class_indices: Int64Array,
    class_count: int,
    queries: Float32Array,
    steps: int,
    lambda_xi: np.float32,
    lambda_z: np.float32,
    standard_likelihood: bool,
) -> tuple[Float32Array, Float32Array, np.float32]:
    """Return the probabilities, the inlier logits, and the mean's squared norm, which is finite if all input is.

    Centering is applied to sums and dot products, so that the padded vectors are only read.
    """
    query_count, feature_dim = queries.shape
    mean = allocate_zeros(1, feature_dim)[0]
    uniform_weights = np.full(len(support) + query_count, 1 / (len(support) + query_count), np.float32)
    add_weighted_rows(support, uniform_weights, mean)
    add_weighted_rows(queries, uniform_weights, mean)
    mean_squared_norm = dot(mean, mean)
    min_squared_norm = mean_squared_norm * _RELATIVE_ROUNDING_ERROR

    support_weights, support_totals = allocate_zeros(class_count, len(support)), allocate_zeros(1, class_count)[0]
    for index in range(len(support)):
        scale = _compute_centered_scale(support[index], mean, min_squared_norm)
        support_weights[class_indices[index], index] = scale
        support_totals[class_indices[index]] += scale
    support_sums = matmul(support_weights, support)

    block_count = (query_count + _BLOCK_SIZE - 1) // _BLOCK_SIZE
    assignments = _create_uniform_assignments(block_count * class_count, _BLOCK_SIZE, class_count)
    cosines, query_weights = allocate_zeros(class_count, _BLOCK_SIZE), allocate_matrix(class_count, _BLOCK_SIZE)
    inlier_logits = allocate_matrix(block_count, _BLOCK_SIZE)
    probabilities = allocate_matrix(query_count, class_count)
    query_scales, centroid_offsets = np.empty(query_count, np.float32), np.empty(class_count, np.float32)
    centroids = allocate_matrix(class_count, feature_dim)
    query_sums, query_totals = allocate_zeros(class_count, feature_dim), allocate_zeros(1, class_count)[0]
    for step in range(steps + 1):  # The extra pass only computes the cosines to the last centroids.
        for row in range(class_count):
            total_weight = support_totals[row] + query_totals[row]
            for column in range(feature_dim):
                weighted_sum = support_sums[row, column] + query_sums[row, column]
                centroids[row, column], query_sums[row, column] = weighted_sum - total_weight * mean[column], 0
            normalize_in_place(centroids[row])
            query_totals[row] = 0
        dot_rows(centroids, mean, centroid_offsets)
        for block in range(block_count):
            start = block * _BLOCK_SIZE
            block_queries, scales = queries[start : start + _BLOCK_SIZE], query_scales[start : start + _BLOCK_SIZE]
            dot_all_pairs(centroids, block_queries, cosines)
            for index in range(len(scales)):
                if step == 0:
                    scales[index] = _compute_centered_scale(block_queries[index], mean, min_squared_norm)
                for row in range(class_count):
                    cosine = (cosines[row, index] - centroid_offsets[row]) * scales[index]
                    cosines[row, index] = probabilities[start + index, row] = cosine
            if step < steps:
                block_assignments = assignments[block * class_count : (block + 1) * class_count]
                block_logits = inlier_logits[block : block + 1]
                _assign_queries(
                    cosines, block_assignments, lambda_xi, lambda_z, standard_likelihood, block_logits, query_weights
                )
                for row in range(class_count):
                    for index in range(len(scales)):
                        query_weights[row, index] *= scales[index]
                        query_totals[row] += query_weights[row, index]
                add_matmul(query_weights, block_queries, query_sums)
    for index in range(query_count):
        softmax_in_place(probabilities[index])
    return probabilities, inlier_logits.reshape(inlier_logits.size)[:query_count], mean_squared_norm
