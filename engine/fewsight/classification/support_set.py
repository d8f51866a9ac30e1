"""A gallery's embeddings, partially whitened, with class prototypes and similarity statistics."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fewsight.classification.class_space import ClassSpace, fit_class_space
from fewsight.classification.class_statistics import compute_class_statistics, compute_distance_baselines
from fewsight.classification.color import GalleryColors, describe_gallery_colors
from fewsight.classification.kernels.jit import subroutine
from fewsight.classification.kernels.linalg import ONE, add_weighted_rows, dot_rows, normalize_in_place
from fewsight.core.typing import Float32Array, Int64Array, UInt8Array, l2_normalize

_MAX_DIRECTIONS = 96
_MAX_DIRECTION_FRACTION = 0.25  # Of the embedding's dimensions.
_MAX_RESIDUALS = 512
_MIN_VARIANCE, _MIN_NORM = 1e-4, np.float32(1e-12)
_SHRINKAGE = 0.5  # Regularizes the intra-class covariance, which is estimated from few images.
_MAX_BASELINE_COSINE = 0.98  # Keeps the denominator of `normalize_similarity` away from 0.
_MIN_SIMILARITY = -ONE  # Where classes look alike, unrelated objects would reach -10 or less.
_MIN_DOMAIN_SIMILARITY = -0.2
_WHITENING_BLOCK_SIZE = 1024  # Rows. It bounds the temporary arrays.


class SupportSet(NamedTuple):
    """The gallery of k classes in d dimensions and o orientations. All vectors are whitened, and have unit length.

    Attributes:
        whitening_directions: The r principal directions of intra-class variation, shape (r, d).
        whitening_strengths: The fraction of each direction that whitening removes, shape (r,).
        prototypes: The class means over all orientations, which select the classes to refine, shape (k, d).
        oriented_prototypes: The class means in each orientation, upright first, shape (k, o, d).
        images: The embeddings of all classes, in class order, and then those of `_unknown`, shape (image_count, o, d).
        retained_norms: The length of each of `images` after whitening and before normalizing, shape (image_count, o).
        removed_parts: With those of `whiten_in_place`, they restore the raw cosine, shape (image_count, o, r).
        class_offsets: The first row of each class in `images`, then that of `_unknown`, shape (k + 1,).
        references: The embeddings of the reference images, shape (reference_count, d).
        colors: The color histograms of `images`.
        class_space: The geometry of `prototypes`.
        class_statistics: Shape (k, len(ClassStatistic)).
        distance_baselines: From `compute_distance_baselines`.
        intra_class_cosines: The mean cosine between two images of a class, or NaN with one image, shape (k,).
        negative_cosines: Each prototype's highest cosine to a negative, or NaN without any, shape (k,).
        mean_intra_class_cosine: The mean over the classes with several images, or NaN.
        inter_class_cosine: The expected cosine between upright images of different classes.
        domain_similarity: `inter_class_cosine`, normalized by the cosine between classes and reference images.
    """

    whitening_directions: Float32Array
    whitening_strengths: Float32Array
    prototypes: Float32Array
    oriented_prototypes: Float32Array
    images: Float32Array
    retained_norms: Float32Array
    removed_parts: Float32Array
    class_offsets: Int64Array
    references: Float32Array
    colors: GalleryColors
    class_space: ClassSpace
    class_statistics: Float32Array
    distance_baselines: Float32Array
    intra_class_cosines: Float32Array
    negative_cosines: Float32Array
    mean_intra_class_cosine: float
    inter_class_cosine: float
    domain_similarity: float


def create_support_set(
    images: Float32Array, class_sizes: Sequence[int], thumbnails: UInt8Array, references: Float32Array
) -> SupportSet:
    """Build the support set. It takes ownership of `images` and `references`, which must be C-contiguous.

    Args:
        images: Raw embeddings, in the shape and order of `SupportSet.images`.
        class_sizes: The image count of each class. The remaining images are negatives.
        thumbnails: One for each image, or none.
        references: Raw embeddings, shape (reference_count, d).
    """
    class_offsets, image_counts = np.cumsum([0, *class_sizes], dtype=np.int64), np.array(class_sizes, np.float32)
    if not (image_counts.all() and len(references)):
        raise ValueError("each class, and references, must have at least one embedding")
    _normalize_rows(images)
    _normalize_rows(references)
    distance_baselines = compute_distance_baselines(images, class_offsets)
    directions, strengths = _fit_whitening(images[: class_offsets[-1], 0], class_offsets)
    retained_norms, coordinates = _whiten_rows(directions, strengths, images)
    _whiten_rows(directions, strengths, references)

    oriented_means = _compute_class_means(images, class_offsets)
    means = oriented_means[:, 0]
    with np.errstate(invalid="ignore", divide="ignore"):
        intra_class_cosines = (image_counts * np.einsum("kd,kd->k", means, means) - 1) / (image_counts - 1)
    intra_class_cosines[image_counts == 1] = np.nan

    class_count, mean_sum = len(means), means.sum(axis=0, dtype=np.float64)
    reference_cosine = min(float(mean_sum @ references.mean(axis=0)) / class_count, _MAX_BASELINE_COSINE)
    # The mean over all pairs of classes, with `reference_cosine` as a prior that counts as one more pair.
    pair_sum = (mean_sum @ mean_sum - np.einsum("kd,kd->", means, means, dtype=np.float64)) / 2
    inter_class_cosine = float(pair_sum + reference_cosine) / (math.comb(class_count, 2) + 1)
    inter_class_cosine = min(inter_class_cosine, _MAX_BASELINE_COSINE)
    domain_similarity = max(normalize_similarity(inter_class_cosine, reference_cosine), _MIN_DOMAIN_SIMILARITY)

    # Upright objects are the most common, so their mean counts twice.
    prototypes, oriented_prototypes = l2_normalize(means + oriented_means.sum(axis=1)), l2_normalize(oriented_means)
    negative_cosines = oriented_prototypes[:, 0] @ images[class_offsets[-1] :, 0].T
    negative_cosines = np.fmax.reduce(negative_cosines, axis=1, initial=np.nan)
    colors, space = describe_gallery_colors(thumbnails, class_offsets), fit_class_space(prototypes)
    return SupportSet(
        whitening_directions=directions,
        whitening_strengths=strengths,
        prototypes=prototypes,
        oriented_prototypes=oriented_prototypes,
        images=images,
        retained_norms=retained_norms,
        removed_parts=coordinates * (strengths - 2),
        class_offsets=class_offsets,
        references=references,
        colors=colors,
        class_space=space,
        class_statistics=compute_class_statistics(
            images,
            class_offsets,
            colors,
            space,
            intra_class_cosines,
            negative_cosines,
            inter_class_cosine,
            domain_similarity,
        ),
        distance_baselines=distance_baselines,
        intra_class_cosines=intra_class_cosines,
        negative_cosines=negative_cosines,
        mean_intra_class_cosine=float(np.nanmean(intra_class_cosines)) if (image_counts > 1).any() else np.nan,
        inter_class_cosine=inter_class_cosine,
        domain_similarity=domain_similarity,
    )


@subroutine
def clip_similarity(similarity: float | np.float32) -> np.float32:
    return max(np.float32(similarity), _MIN_SIMILARITY)


@subroutine
def normalize_similarity(cosine: float, baseline_cosine: float) -> float:
    """Rescale `cosine` linearly, so that `baseline_cosine` becomes 0 and 1 stays 1."""
    return (cosine - baseline_cosine) / (1 - baseline_cosine)


@subroutine
def whiten_in_place(
    directions: Float32Array, strengths: Float32Array, vector: Float32Array
) -> tuple[np.float32, Float32Array]:
    """Attenuate intra-class variation (pose, lighting) in `vector`, and normalize it.

    Returns the fraction of its norm that was retained, and the multiple of each direction that was added.
    """
    normalize_in_place(vector)
    coefficients = np.empty(len(directions), np.float32)
    dot_rows(directions, vector, coefficients)
    for index in range(len(coefficients)):
        coefficients[index] *= -strengths[index]
    add_weighted_rows(directions, coefficients, vector)
    return normalize_in_place(vector), coefficients


def _normalize_rows(vectors: Float32Array) -> Float32Array:
    """Scale `vectors` to unit length along the last axis, in place, and return their previous lengths."""
    norms = np.sqrt(np.einsum("...d,...d->...", vectors, vectors))
    vectors /= np.maximum(norms, _MIN_NORM)[..., None]
    return norms


def _whiten_rows(
    directions: Float32Array, strengths: Float32Array, vectors: Float32Array
) -> tuple[Float32Array, Float32Array]:
    """Whiten the unit `vectors` in place. Returns their retained norms, and their coordinates along `directions`."""
    rows = vectors.reshape(-1, vectors.shape[-1])
    coordinates = rows @ directions.T
    for start in range(0, len(rows), _WHITENING_BLOCK_SIZE):
        block = np.s_[start : start + _WHITENING_BLOCK_SIZE]
        rows[block] -= (coordinates[block] * strengths) @ directions
    return _normalize_rows(vectors), coordinates.reshape(*vectors.shape[:-1], len(directions))


def _compute_class_means(images: Float32Array, class_offsets: Int64Array) -> Float32Array:
    return np.stack([images[start:end].mean(axis=0) for start, end in pairwise(class_offsets)])


def _fit_whitening(images: Float32Array, class_offsets: Int64Array) -> tuple[Float32Array, Float32Array]:
    """Return the principal directions of `images` around their class means, and the strength for each."""
    image_counts = np.diff(class_offsets)
    class_indices = np.repeat(np.arange(len(image_counts)), image_counts)
    eligible_rows = np.flatnonzero(image_counts[class_indices] > 1)
    sampled_rows = eligible_rows[:: max(1, math.ceil(len(eligible_rows) / _MAX_RESIDUALS))]
    residuals = images[sampled_rows] - _compute_class_means(images, class_offsets)[class_indices[sampled_rows]]
    variances, eigenvectors = np.linalg.eigh(residuals @ residuals.T)
    variances, eigenvectors = variances[::-1], eigenvectors[:, ::-1]
    max_rank = min(_MAX_DIRECTIONS, int(images.shape[1] * _MAX_DIRECTION_FRACTION))
    rank = min(int((variances > _MIN_VARIANCE).sum()), max_rank)
    directions = l2_normalize(np.ascontiguousarray(eigenvectors[:, :rank].T) @ residuals)
    if rank == 0:
        return directions, np.zeros(0, np.float32)
    ridge = _SHRINKAGE * variances.sum() / min(len(residuals), _MAX_DIRECTIONS)
    residual_variance = max(variances[rank], 0) if rank < len(variances) else 0
    return directions, (1 - np.sqrt((residual_variance + ridge) / (variances[:rank] + ridge))).astype(np.float32)
