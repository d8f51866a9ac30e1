"""The still network's inputs that depend only on the gallery. Similarities are normalized, or 0 if undefined."""

import math
from enum import IntEnum
from itertools import pairwise

import numpy as np

from fewsight.classification.class_space import ClassSpace
from fewsight.classification.color import WHITE_BIN, ColorHistogram, GalleryColors
from fewsight.core.typing import Float32Array, Int64Array

LOG_COUNT_SCALE = 0.25
LOG_DISTANCE_OFFSET, LOG_DISTANCE_SCALE = 1.02, -0.4
MIN_RAW_DISTANCE = 2e-3  # Added to 1 - cosine before taking its logarithm.

_MAX_COMPARED_IMAGES, _MAX_IMPOSTOR_SAMPLES = 24, 64
_MAX_CLASS_COUNT = 200  # The largest gallery in training.


class ClassStatistic(IntEnum):
    """An image's *sibling* is the nearest other image of its class, and its *impostor* the nearest of another class.

    A *mean* is over the classes that define it.
    """

    HAS_SIBLINGS = 0
    SIBLING_SIMILARITY = 1
    SIBLING_LOG_DISTANCE = 2
    SIBLING_OBJECT_LOG_DISTANCE = 3
    HAS_MEAN_SIBLINGS = 4
    MEAN_SIBLING_SIMILARITY = 5
    MEAN_SIBLING_LOG_DISTANCE = 6
    MEAN_SIBLING_OBJECT_LOG_DISTANCE = 7
    INTRA_CLASS_SIMILARITY = 8
    MEAN_INTRA_CLASS_SIMILARITY = 9
    NEAREST_CLASS_SIMILARITY = 10
    MEAN_NEAREST_CLASS_SIMILARITY = 11
    HAS_ROTATIONS = 12
    ROTATION_SIMILARITY = 13  # Between an image and its rotated copies.
    HAS_NEGATIVES = 14
    NEGATIVE_SIMILARITY = 15
    INVERSE_IMAGE_COUNT = 16
    INVERSE_CLASS_COUNT = 17
    LOG_CLASS_COUNT = 18
    DOMAIN_SIMILARITY = 19
    INTER_CLASS_COLOR_SIMILARITY = 20
    BORDER_UNIFORMITY = 21  # Over the gallery. It is 1 if all images have the same background.
    BORDER_WHITENESS = 22
    IMPOSTOR_OBJECT_LOG_DISTANCE = 23


def compute_distance_baselines(images: Float32Array, class_offsets: Int64Array) -> Float32Array:
    """Return the log distances that a query's to its nearest image is measured against, shape (k, 3), or NaN.

    They are those of the class's siblings, of all siblings, and of all impostors. A known query is distributed like
    a sibling and an unknown one like an impostor, whatever the model and the objects. That holds only for `images`
    that are not whitened, because whitening is fitted to them.
    """
    siblings = np.log(1 + MIN_RAW_DISTANCE - _compute_sibling_cosines(images, class_offsets))
    mean_sibling = np.nan if np.isnan(siblings).all() else np.nanmean(siblings)
    impostors = np.log(1 + MIN_RAW_DISTANCE - _compute_impostor_cosines(images, class_offsets))
    return np.stack(np.broadcast_arrays(siblings, mean_sibling, impostors.mean()), axis=1, dtype=np.float32)


def compute_class_statistics(
    images: Float32Array,
    class_offsets: Int64Array,
    colors: GalleryColors,
    space: ClassSpace,
    intra_class_cosines: Float32Array,
    negative_cosines: Float32Array,
    inter_class_cosine: float,
    domain_similarity: float,
) -> Float32Array:
    """Return shape (k, len(ClassStatistic)). `images` has shape (image_count, orientation_count, d)."""

    def normalize_cosines(cosines: np.ndarray) -> np.ndarray:
        return ((cosines - inter_class_cosine) / (1 - inter_class_cosine)).clip(-1, 1)

    image_counts, class_count = np.diff(class_offsets), len(class_offsets) - 1
    siblings = normalize_cosines(_compute_sibling_cosines(images, class_offsets))
    color_siblings = _compute_sibling_cosines(colors.images[ColorHistogram.OBJECT, :, None], class_offsets)
    intra_class, nearest_class = normalize_cosines(intra_class_cosines), normalize_cosines(space.nearest_cosines)
    columns: dict[ClassStatistic, np.ndarray | float] = {
        ClassStatistic.HAS_SIBLINGS: image_counts > 1,
        ClassStatistic.SIBLING_SIMILARITY: siblings,
        ClassStatistic.SIBLING_LOG_DISTANCE: _compute_log_distance(siblings),
        ClassStatistic.SIBLING_OBJECT_LOG_DISTANCE: _compute_log_distance(color_siblings),
        ClassStatistic.HAS_MEAN_SIBLINGS: image_counts.max() > 1,
        ClassStatistic.MEAN_SIBLING_SIMILARITY: _average_defined(siblings),
        ClassStatistic.MEAN_SIBLING_LOG_DISTANCE: _average_defined(_compute_log_distance(siblings)),
        ClassStatistic.MEAN_SIBLING_OBJECT_LOG_DISTANCE: _average_defined(_compute_log_distance(color_siblings)),
        ClassStatistic.INTRA_CLASS_SIMILARITY: intra_class,
        ClassStatistic.MEAN_INTRA_CLASS_SIMILARITY: _average_defined(intra_class),
        ClassStatistic.NEAREST_CLASS_SIMILARITY: nearest_class,
        ClassStatistic.MEAN_NEAREST_CLASS_SIMILARITY: _average_defined(nearest_class),
        ClassStatistic.HAS_NEGATIVES: len(images) > class_offsets[-1],
        ClassStatistic.NEGATIVE_SIMILARITY: normalize_cosines(negative_cosines),
        ClassStatistic.INVERSE_IMAGE_COUNT: 1 / image_counts,
        ClassStatistic.INVERSE_CLASS_COUNT: 1 / class_count,
        ClassStatistic.LOG_CLASS_COUNT: np.log(min(class_count, _MAX_CLASS_COUNT)) * LOG_COUNT_SCALE,
        ClassStatistic.DOMAIN_SIMILARITY: domain_similarity,
    }
    if images.shape[1] > 1:
        cosines = np.einsum("nd,nod->no", images[:, 0], images[:, 1:])[: class_offsets[-1]].mean(axis=1)
        columns[ClassStatistic.HAS_ROTATIONS] = True
        columns[ClassStatistic.ROTATION_SIMILARITY] = normalize_cosines(
            np.add.reduceat(cosines, class_offsets[:-1]) / image_counts
        )
    if len(colors.prototypes):
        mean_border = colors.images[ColorHistogram.BORDER, : class_offsets[-1]].mean(axis=0)
        columns[ClassStatistic.INTER_CLASS_COLOR_SIMILARITY] = colors.inter_class_similarity
        color_impostors = _compute_impostor_cosines(colors.images[ColorHistogram.OBJECT, :, None], class_offsets)
        columns[ClassStatistic.IMPOSTOR_OBJECT_LOG_DISTANCE] = _compute_log_distance(color_impostors).mean()
        columns[ClassStatistic.BORDER_UNIFORMITY] = mean_border @ mean_border
        columns[ClassStatistic.BORDER_WHITENESS] = mean_border[WHITE_BIN] ** 2
    statistics = np.zeros((class_count, len(ClassStatistic)), np.float32)
    for column, values in columns.items():
        statistics[:, column] = values
    statistics[np.isnan(statistics)] = 0
    return statistics


def _compute_sibling_cosines(images: Float32Array, class_offsets: Int64Array) -> np.ndarray:
    """Return each class's mean cosine between an upright image and its sibling in any orientation, or NaN."""
    cosines = np.full(len(class_offsets) - 1, np.nan)
    for class_index, (start, end) in enumerate(pairwise(class_offsets.tolist())):
        rows = images[start : min(end, start + _MAX_COMPARED_IMAGES)]
        if len(rows) > 1:
            pair_cosines = (rows @ rows[:, 0].T).max(axis=1)
            np.fill_diagonal(pair_cosines, -1)
            cosines[class_index] = pair_cosines.max(axis=0).mean()
    return cosines


def _compute_impostor_cosines(images: Float32Array, class_offsets: Int64Array) -> np.ndarray:
    """Return the cosine between a sample of the upright images and their impostors, or NaN with one class."""
    class_indices = np.repeat(np.arange(len(class_offsets) - 1), np.diff(class_offsets))
    sampled = slice(0, len(class_indices), math.ceil(len(class_indices) / _MAX_IMPOSTOR_SAMPLES))
    cosines = images[: len(class_indices), 0] @ images[sampled, 0].T
    return np.fmax.reduce(np.where(class_indices[:, None] == class_indices[sampled], np.nan, cosines), axis=0)


def _compute_log_distance(similarities: np.ndarray) -> np.ndarray:
    return LOG_DISTANCE_SCALE * np.log(LOG_DISTANCE_OFFSET - similarities)


def _average_defined(values: np.ndarray) -> float:
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else 0
