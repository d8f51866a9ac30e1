"""Inductive baselines with the interface of `oslo`. Each query is classified alone, on uncentered cosines."""

import numpy as np
from numpy.typing import ArrayLike

from fewsight.classification.oslo import FewShotResult, validate_task
from fewsight.core.typing import Float32Array, l2_normalize


def prototypes(support: ArrayLike, labels: ArrayLike, queries: ArrayLike) -> FewShotResult:
    """Classify each query by its cosine similarity to the class means.

    Args:
        support: Feature vectors, shape (s, d). They are normalized here.
        labels: The class of each support vector, of any sortable type, shape (s,).
        queries: Feature vectors, shape (q, d).

    Returns:
        The softmax of the similarities, and outlier scores that fall as the highest similarity rises.

    Raises:
        ValueError: If the shapes do not match.
    """
    support, classes, class_indices, queries = validate_task(support, labels, queries)
    class_sums = np.zeros((len(classes), support.shape[1]), np.float32)
    np.add.at(class_sums, class_indices, l2_normalize(support))
    return _create_result(classes, l2_normalize(queries) @ l2_normalize(class_sums).T)


def nearest_neighbours(support: ArrayLike, labels: ArrayLike, queries: ArrayLike, *, k: int = 3) -> FewShotResult:
    """Classify each query by its mean cosine similarity to the `k` nearest support vectors of each class.

    Args:
        support: Feature vectors, shape (s, d). They are normalized here.
        labels: The class of each support vector, of any sortable type, shape (s,).
        queries: Feature vectors, shape (q, d).
        k: The number of neighbors. A class with fewer support vectors uses all of them.

    Returns:
        The softmax of the similarities, and outlier scores that fall as the highest similarity rises.

    Raises:
        ValueError: If the shapes do not match.
    """
    support, classes, class_indices, queries = validate_task(support, labels, queries)
    cosines = l2_normalize(queries) @ l2_normalize(support).T
    class_cosines = [np.sort(cosines[:, class_indices == index])[:, -k:].mean(axis=1) for index in range(len(classes))]
    return _create_result(classes, np.stack(class_cosines, axis=1))


def _create_result(classes: np.ndarray, cosines: Float32Array) -> FewShotResult:
    odds, max_cosines = np.exp(cosines), cosines.max(axis=1)
    probabilities = odds / odds.sum(axis=1, keepdims=True)
    return FewShotResult(classes, probabilities, np.float32(0.5) * (1 - max_cosines), -max_cosines)
