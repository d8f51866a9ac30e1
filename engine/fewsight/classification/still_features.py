"""Compare one query with the gallery: its similarity to each class, and the still network's inputs.

Like the stream network's, they derive from similarities only. Any change needs a new calibrator `FORMAT_VERSION`.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from fewsight.classification.class_space import compute_class_cosines, project_query
from fewsight.classification.class_statistics import (
    LOG_DISTANCE_OFFSET,
    LOG_DISTANCE_SCALE,
    MIN_RAW_DISTANCE,
    ClassStatistic,
)
from fewsight.classification.color import (
    GALLERY_HISTOGRAM_COUNT,
    QUERY_HISTOGRAM_COUNT,
    ColorHistogram,
    blend_similarity,
    describe_query_colors,
)
from fewsight.classification.kernels.jit import Kernel, subroutine
from fewsight.classification.kernels.linalg import ONE, TILE_SIZE, ZERO, allocate_zeros, dot, dot_rows, find_top_k
from fewsight.classification.support_set import SupportSet, clip_similarity, normalize_similarity, whiten_in_place
from fewsight.core.typing import Float32Array, Int64Array, UInt8Array

TOP_K = TILE_SIZE  # The classes nearest to the query, which the networks score.

# Each class costs one dot product. Only the nearest are compared in each orientation, and fewer image by image.
_ORIENTED_CLASS_COUNT, _REFINED_CLASS_COUNT = 16, 8
_ROTATION_PENALTY = np.float32(0.03)  # Offsets the chance of a better match among more orientations.
_MAX_LOG_RATIO = 2.0


class StillFeature(IntEnum):
    """The columns for a query and a class, before those of `ClassStatistic`. An undefined one is 0."""

    SIMILARITY = 0  # To the best oriented prototype, with color.
    MARGIN = 1  # Over the nearest other class.
    UPRIGHT_SIMILARITY = 2  # These four are of the embedding alone.
    ORIENTED_SIMILARITY = 3
    IMAGE_SIMILARITY = 4
    IMAGE_LOG_DISTANCE = 5
    CENTERED_COSINE = 6
    WHITENED_COSINE = 7
    PROTOTYPE_COLOR_SIMILARITY = 8
    CENTER_LOG_DISTANCE = 9  # These four are of the nearest image's histogram.
    OBJECT_LOG_DISTANCE = 10
    RELIT_OBJECT_LOG_DISTANCE = 11
    BORDER_LOG_DISTANCE = 12
    SIBLING_LOG_RATIO = 13  # These three are the raw distance to the nearest image, over each of `distance_baselines`.
    MEAN_SIBLING_LOG_RATIO = 14
    IMPOSTOR_LOG_RATIO = 15
    NEGATIVE_MARGIN = 16  # Of the nearest image over the nearest negative.
    # The remaining columns are the same for all classes.
    MEAN_SIMILARITY = 17
    SIMILARITY_STD = 18
    RUNNER_UP_SIMILARITY = 19  # The mean over the top k, without the first.
    RETAINED_NORM = 20
    NEGATIVE_SIMILARITY = 21
    REFERENCE_SIMILARITY = 22
    LOG_CENTERED_NORM = 23  # Relative to the distance between classes.
    WHITENED_NORM = 24  # Relative to the centered norm.
    HAS_COLOR = 25
    MEAN_COLOR_SIMILARITY = 26
    CENTER_BORDER_SIMILARITY = 27  # It is low for an object on a plain background.


_STATISTIC_OFFSET = len(StillFeature)
STILL_FEATURE_COUNT = _STATISTIC_OFFSET + len(ClassStatistic)


class GalleryComparison(NamedTuple):
    """All similarities are normalized, and include color if the query has it."""

    colors: Float32Array  # The query's histograms, or no rows.
    prototype_similarities: Float32Array  # (k,)
    image_similarities: Float32Array  # (k,): to the nearest image, or else to the prototype.
    top_k_classes: Int64Array  # (s,), the nearest first.
    features: Float32Array  # (s, STILL_FEATURE_COUNT)


def compute_still_features(
    support_set: SupportSet, embeddings: Float32Array, thumbnails: UInt8Array
) -> tuple[Int64Array, Float32Array]:
    """Return the `top_k_classes` and `features` of each query, for training. `thumbnails` has one each, or none."""
    top_k = min(TOP_K, len(support_set.prototypes))
    top_k_classes = np.empty((len(embeddings), top_k), np.int64)
    features = np.empty((len(embeddings), top_k, STILL_FEATURE_COUNT), np.float32)
    _compare_batch(support_set, np.array(embeddings, np.float32, order="C"), thumbnails, top_k_classes, features)
    return top_k_classes, features


@Kernel
def _compare_batch(
    support_set: SupportSet,
    vectors: Float32Array,
    thumbnails: UInt8Array,
    top_k_classes: Int64Array,
    features: Float32Array,
) -> None:
    for row in range(len(vectors)):
        comparison = compare_with_gallery(support_set, vectors[row], get_thumbnail(thumbnails, row))
        for rank in range(len(comparison.top_k_classes)):
            top_k_classes[row, rank] = comparison.top_k_classes[rank]
            for column in range(STILL_FEATURE_COUNT):
                features[row, rank, column] = comparison.features[rank, column]


@subroutine
def get_thumbnail(thumbnails: UInt8Array, row: int) -> UInt8Array:
    """Return `thumbnails[row]`, or one with no pixels if there are none."""
    return thumbnails[row] if len(thumbnails) else thumbnails.reshape(0, 0, 3)


@subroutine
def compare_with_gallery(support_set: SupportSet, vector: Float32Array, thumbnail: UInt8Array) -> GalleryComparison:
    """Whiten `vector` in place, and compare the query with the gallery."""
    whitening = whiten_in_place(support_set.whitening_directions, support_set.whitening_strengths, vector)
    colors, space = describe_query_colors(support_set.colors, thumbnail), support_set.class_space
    class_count, baseline = len(support_set.prototypes), support_set.inter_class_cosine
    similarities, color_similarities = np.empty(class_count, np.float32), np.zeros(class_count, np.float32)
    dot_rows(support_set.prototypes, vector, similarities)
    projected = project_query(space, similarities)
    if len(colors):
        dot_rows(support_set.colors.prototypes, colors[ColorHistogram.OBJECT.value], color_similarities)
    upright, oriented = _refine_orientations(support_set, vector, len(colors) > 0, color_similarities, similarities)

    image_similarities, nearest_classes = similarities.copy(), find_top_k(similarities, _REFINED_CLASS_COUNT)
    features = allocate_zeros(len(nearest_classes), STILL_FEATURE_COUNT)
    offsets, image_count, negative_similarity = support_set.class_offsets, len(support_set.images), ZERO
    if offsets[-1] < image_count:
        unused_row = np.empty(STILL_FEATURE_COUNT, np.float32)
        negative_similarity, _ = _compare_images(
            support_set, vector, whitening, colors, offsets[-1], image_count, unused_row
        )
    for rank, class_index in enumerate(nearest_classes):
        row, similarity = features[rank], clip_similarity(similarities[class_index])
        start, end = offsets[class_index], offsets[class_index + 1]
        image_similarities[class_index], raw_cosine = _compare_images(
            support_set, vector, whitening, colors, start, end, row
        )
        log_distance = np.log(1 + MIN_RAW_DISTANCE - min(raw_cosine, ONE))
        for index, log_baseline in enumerate(support_set.distance_baselines[class_index]):
            if not np.isnan(log_baseline):
                log_ratio = min(max(log_distance - log_baseline, -_MAX_LOG_RATIO), _MAX_LOG_RATIO)
                row[StillFeature.SIBLING_LOG_RATIO.value + index] = log_ratio
        runner_up = clip_similarity(similarities[nearest_classes[0 if rank else 1]]) if class_count > 1 else ZERO
        row[StillFeature.SIMILARITY.value], row[StillFeature.MARGIN.value] = similarity, similarity - runner_up
        row[StillFeature.UPRIGHT_SIMILARITY.value] = clip_similarity(upright[class_index])
        row[StillFeature.ORIENTED_SIMILARITY.value] = clip_similarity(oriented[class_index])
        centered_cosine, whitened_cosine = compute_class_cosines(space, projected, class_index)
        row[StillFeature.CENTERED_COSINE.value] = centered_cosine
        row[StillFeature.WHITENED_COSINE.value] = whitened_cosine
        row[StillFeature.PROTOTYPE_COLOR_SIMILARITY.value] = color_similarities[class_index]
        if offsets[-1] < image_count:
            row[StillFeature.NEGATIVE_MARGIN.value] = image_similarities[class_index] - negative_similarity

    top_k, shared = min(TOP_K, class_count), features[0]
    _fill_distribution_features(shared, similarities, color_similarities, nearest_classes[:top_k])
    shared[StillFeature.RETAINED_NORM.value] = whitening[0]
    shared[StillFeature.NEGATIVE_SIMILARITY.value] = negative_similarity
    reference_similarity = normalize_similarity(float(_compute_max_product(support_set.references, vector)), baseline)
    shared[StillFeature.REFERENCE_SIMILARITY.value] = clip_similarity(reference_similarity)
    log_norm = np.log(projected.centered_norm / np.sqrt(1 - baseline))
    shared[StillFeature.LOG_CENTERED_NORM.value] = min(max(log_norm, -_MAX_LOG_RATIO), _MAX_LOG_RATIO)
    shared[StillFeature.WHITENED_NORM.value] = projected.whitened_norm / projected.centered_norm
    if len(colors):
        center, border = colors[ColorHistogram.CENTER.value], colors[ColorHistogram.BORDER.value]
        shared[StillFeature.HAS_COLOR.value] = 1
        shared[StillFeature.CENTER_BORDER_SIMILARITY.value] = dot(center, border)
    statistics = support_set.class_statistics
    for rank in range(top_k):
        for column in range(StillFeature.MEAN_SIMILARITY.value, _STATISTIC_OFFSET):
            features[rank, column] = shared[column]
        for column in range(statistics.shape[1]):
            features[rank, _STATISTIC_OFFSET + column] = statistics[nearest_classes[rank], column]
    return GalleryComparison(colors, similarities, image_similarities, nearest_classes[:top_k], features[:top_k])


@subroutine
def _refine_orientations(
    support_set: SupportSet,
    vector: Float32Array,
    has_color: bool,
    color_similarities: Float32Array,
    similarities: Float32Array,
) -> tuple[Float32Array, Float32Array]:
    """Turn the cosines in `similarities` into `prototype_similarities`.

    Returns the embedding's similarities to the upright prototypes and to the best oriented ones, shape (k,).
    """
    baseline, color_baseline = support_set.inter_class_cosine, support_set.colors.inter_class_similarity
    upright = np.empty(len(similarities), np.float32)
    for index in range(len(similarities)):
        similarities[index] = upright[index] = normalize_similarity(similarities[index], baseline)
        if has_color:
            similarities[index] = blend_similarity(upright[index], color_similarities[index], color_baseline)
    oriented, cosines = upright.copy(), np.empty(support_set.oriented_prototypes.shape[1], np.float32)
    if len(cosines) > 1:
        for index in find_top_k(similarities, _ORIENTED_CLASS_COUNT):
            dot_rows(support_set.oriented_prototypes[index], vector, cosines)
            upright[index] = normalize_similarity(cosines[0], baseline)
            similarities[index] = oriented[index] = _select_orientation(cosines, baseline)
            if has_color:
                similarities[index] = blend_similarity(oriented[index], color_similarities[index], color_baseline)
    return upright, oriented


@subroutine
def _select_orientation(cosines: Float32Array, baseline_cosine: float) -> np.float32:
    """Return the best normalized similarity. The first of `cosines` is the upright one."""
    best = np.float32(normalize_similarity(cosines[0], baseline_cosine))
    for index in range(1, len(cosines)):
        best = max(best, np.float32(normalize_similarity(cosines[index], baseline_cosine)) - _ROTATION_PENALTY)
    return best


@subroutine
def _compare_images(
    support_set: SupportSet,
    vector: Float32Array,
    whitening: tuple[np.float32, Float32Array],
    colors: Float32Array,
    start: int,
    end: int,
    features: Float32Array,
) -> tuple[np.float32, np.float32]:
    """Set the `features` of the images from `start` to `end`. `whitening` is the result of `whiten_in_place`.

    Returns the highest clipped similarity, and the highest cosine without whitening.
    """
    images, gallery_colors = support_set.images[start:end], support_set.colors
    image_count, orientation_count, embedding_dim = images.shape
    cosines = np.empty((image_count, orientation_count), np.float32)
    dot_rows(images.reshape(cosines.size, embedding_dim), vector, cosines.reshape(cosines.size))
    color_similarities = np.empty((GALLERY_HISTOGRAM_COUNT, image_count), np.float32)
    best_colors = np.zeros(GALLERY_HISTOGRAM_COUNT, np.float32)
    if len(colors):
        for kind in range(GALLERY_HISTOGRAM_COUNT):
            histogram = colors[kind if kind < QUERY_HISTOGRAM_COUNT else ColorHistogram.OBJECT.value]
            dot_rows(gallery_colors.images[kind][start:end], histogram, color_similarities[kind])
            for index in range(image_count):
                best_colors[kind] = max(best_colors[kind], color_similarities[kind, index])
        best_object = best_colors[ColorHistogram.OBJECT.value]
        best_relit = max(best_colors[ColorHistogram.WARM_OBJECT.value], best_colors[ColorHistogram.COOL_OBJECT.value])
        features[StillFeature.CENTER_LOG_DISTANCE.value] = _to_log_distance(best_colors[ColorHistogram.CENTER.value])
        features[StillFeature.BORDER_LOG_DISTANCE.value] = _to_log_distance(best_colors[ColorHistogram.BORDER.value])
        features[StillFeature.OBJECT_LOG_DISTANCE.value] = _to_log_distance(best_object)
        features[StillFeature.RELIT_OBJECT_LOG_DISTANCE.value] = _to_log_distance(max(best_object, best_relit))
    (retained_norm, coefficients), image_norms = whitening, support_set.retained_norms[start:end]
    removed_products = np.empty((image_count, orientation_count), np.float32)
    removed_parts = support_set.removed_parts[start:end].reshape(cosines.size, len(coefficients))
    dot_rows(removed_parts, coefficients, removed_products.reshape(cosines.size))
    best = best_blended = best_raw = -ONE
    for index in range(image_count):
        for orientation in range(orientation_count):
            retained_product = retained_norm * image_norms[index, orientation] * cosines[index, orientation]
            best_raw = max(best_raw, retained_product + removed_products[index, orientation])
        similarity = _select_orientation(cosines[index], support_set.inter_class_cosine)
        best = max(best, similarity)
        if len(colors):
            color_similarity = color_similarities[ColorHistogram.OBJECT.value, index]
            similarity = blend_similarity(similarity, color_similarity, gallery_colors.inter_class_similarity)
        best_blended = max(best_blended, similarity)
    features[StillFeature.IMAGE_SIMILARITY.value] = best
    features[StillFeature.IMAGE_LOG_DISTANCE.value] = _to_log_distance(best)
    return best_blended, best_raw


@subroutine
def _fill_distribution_features(
    features: Float32Array, similarities: Float32Array, color_similarities: Float32Array, top_k_classes: Int64Array
) -> None:
    class_count, total, squares, color_total, runner_up_total = len(similarities), ZERO, ZERO, ZERO, ZERO
    for index in range(class_count):
        total += similarities[index]
        squares += similarities[index] * similarities[index]
        color_total += color_similarities[index]
    for rank in range(1, len(top_k_classes)):
        runner_up_total += clip_similarity(similarities[top_k_classes[rank]])
    mean = total / class_count
    features[StillFeature.MEAN_SIMILARITY.value] = clip_similarity(mean)
    variance = min(max(squares / class_count - mean * mean, 0.0), 1.0)
    features[StillFeature.SIMILARITY_STD.value] = np.sqrt(variance)  # type: ignore[arg-type]
    features[StillFeature.RUNNER_UP_SIMILARITY.value] = runner_up_total / max(len(top_k_classes) - 1, 1)
    features[StillFeature.MEAN_COLOR_SIMILARITY.value] = color_total / class_count


@subroutine
def _compute_max_product(rows: Float32Array, vector: Float32Array) -> np.float32:
    products, best = np.empty(len(rows), np.float32), -ONE
    dot_rows(rows, vector, products)
    for index in range(len(rows)):
        best = max(best, products[index])
    return best


@subroutine
def _to_log_distance(similarity: np.float32) -> float:
    """Resolve similarities near 1, where nearly identical parts and their variants lie."""
    return LOG_DISTANCE_SCALE * np.log(LOG_DISTANCE_OFFSET - min(float(similarity), 1.0))
