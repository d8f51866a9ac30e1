"""Cosines after centering on the gallery's mean, and after whitening by the covariance of its prototypes.

Both suppress what all classes share, such as a catalogue's white background. They are computed from
a query's dot products with the prototypes, so they cost nothing in the embedding's dimension.
"""

import math
from typing import NamedTuple

import numpy as np

from fewsight.classification.kernels.jit import subroutine
from fewsight.classification.kernels.linalg import ONE, ZERO, dot, dot_rows
from fewsight.core.typing import Float32Array

_MAX_RANK = 96
_MAX_SAMPLED_CLASSES = 512
_MIN_SQUARED_NORM = np.float32(1e-4)


class ClassSpace(NamedTuple):
    """The geometry of k unit prototypes, in their first r principal directions.

    Attributes:
        mean_cosines: The dot product of each prototype with their mean, shape (k,).
        nearest_cosines: Each prototype's highest cosine to a sample of the others, or NaN, shape (k,).
        projection: Maps centered dot products with the prototypes to `coordinates`, shape (r, k).
        coordinates: Their dot product is the part of a centered one that whitening removes, shape (k, r).
        mean_squared_norm: Of the prototypes' mean.
    """

    mean_cosines: Float32Array
    nearest_cosines: Float32Array
    projection: Float32Array
    coordinates: Float32Array
    mean_squared_norm: float


class ProjectedQuery(NamedTuple):
    centered_products: Float32Array  # With the centered prototypes, shape (k,).
    coordinates: Float32Array  # (r,)
    centered_norm: np.float32
    whitened_norm: np.float32


def fit_class_space(prototypes: Float32Array) -> ClassSpace:
    class_count, mean = len(prototypes), prototypes.mean(axis=0)
    mean_cosines, mean_squared_norm = prototypes @ mean, float(mean @ mean)
    sampled = np.arange(0, class_count, math.ceil(class_count / _MAX_SAMPLED_CLASSES))
    cosines = prototypes @ prototypes[sampled].T
    centered = cosines - mean_cosines[:, None] - mean_cosines[sampled] + np.float32(mean_squared_norm)
    variances, eigenvectors = np.linalg.eigh(centered[sampled])
    ridge = max(variances.mean(), _MIN_SQUARED_NORM)
    basis = (eigenvectors / np.sqrt(variances.clip(0) + ridge))[:, -_MAX_RANK:]
    projection = np.zeros((basis.shape[1], class_count), np.float32)
    projection[:, sampled] = basis.T
    cosines[sampled, np.arange(len(sampled))] = np.nan
    return ClassSpace(mean_cosines, np.fmax.reduce(cosines, axis=1), projection, centered @ basis, mean_squared_norm)


@subroutine
def project_query(space: ClassSpace, cosines: Float32Array) -> ProjectedQuery:
    """`cosines` are a unit query's to the prototypes, shape (k,)."""
    mean_cosine, mean_squared_norm = ZERO, np.float32(space.mean_squared_norm)
    for index in range(len(cosines)):
        mean_cosine += cosines[index]
    mean_cosine /= np.float32(len(cosines))
    products, coordinates = np.empty(len(cosines), np.float32), np.empty(len(space.projection), np.float32)
    for index in range(len(cosines)):
        products[index] = cosines[index] - mean_cosine - space.mean_cosines[index] + mean_squared_norm
    dot_rows(space.projection, products, coordinates)
    centered_norm, whitened_norm = _compute_norms(ONE - mean_cosine - mean_cosine + mean_squared_norm, coordinates)
    return ProjectedQuery(products, coordinates, centered_norm, whitened_norm)


@subroutine
def compute_class_cosines(space: ClassSpace, query: ProjectedQuery, class_index: int) -> tuple[np.float32, np.float32]:
    """Return the centered cosine and the whitened cosine between `query` and a class."""
    mean_cosine, coordinates = space.mean_cosines[class_index], space.coordinates[class_index]
    squared_norm = ONE - mean_cosine - mean_cosine + np.float32(space.mean_squared_norm)
    centered_norm, whitened_norm = _compute_norms(squared_norm, coordinates)
    product = query.centered_products[class_index]
    return (
        product / (centered_norm * query.centered_norm),
        (product - dot(coordinates, query.coordinates)) / (whitened_norm * query.whitened_norm),
    )


@subroutine
def _compute_norms(squared_norm: np.float32, coordinates: Float32Array) -> tuple[np.float32, np.float32]:
    whitened_squared_norm = squared_norm - dot(coordinates, coordinates)
    return np.sqrt(max(squared_norm, _MIN_SQUARED_NORM)), np.sqrt(max(whitened_squared_norm, _MIN_SQUARED_NORM))
