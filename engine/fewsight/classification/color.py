"""Color histograms of a crop's thumbnail. Most backbones are trained to ignore color, which tells variants apart."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from fewsight.classification.kernels.jit import Kernel, subroutine
from fewsight.classification.kernels.linalg import ONE, ZERO, normalize_in_place
from fewsight.core.typing import Float32Array, Int64Array, UInt8Array, l2_normalize

_CHROMA_BINS, _LUMA_BINS = 11, 3  # The chroma plane has this many on each axis.
COLOR_DIM = _CHROMA_BINS * _CHROMA_BINS * _LUMA_BINS
WHITE_BIN = COLOR_DIM // 2 + _LUMA_BINS // 2

_SAMPLE_STRIDE = 2
_CENTER_SIGMA, _BORDER_START = 0.45, 0.85  # In fractions of half the thumbnail's size.
_DARK_LEVEL = np.float32(24)  # Added to the brightness that divides chroma, so that noise in shadows has no hue.
_RED_GREEN_SCALE = np.float32(3**0.5 / 2)
_NEUTRAL_CHROMA = np.float32(0.05)  # Above it, chroma is compressed by a square root, so that pale hues differ too.
_MAX_MONOCHROME_DIFF = 2  # Between channels, in 8-bit levels.
_ILLUMINANT_WARMTH = np.float32(1.15)  # The gain of red, and the attenuation of blue.
_MIN_MASS = np.float32(1e-9)
_COLOR_WEIGHT = np.float32(0.3)  # Of the color distance, against 1 for the embedding's.


class ColorHistogram(IntEnum):
    """A query has the first three, and a gallery image has all."""

    CENTER = 0
    OBJECT = 1  # The center, less the colors that it shares with the border.
    BORDER = 2
    WARM_OBJECT = 3  # Under another illuminant.
    COOL_OBJECT = 4


QUERY_HISTOGRAM_COUNT, GALLERY_HISTOGRAM_COUNT = ColorHistogram.BORDER + 1, len(ColorHistogram)


class GalleryColors(NamedTuple):
    """Histograms are square roots of unit length, so a dot product is their Bhattacharyya coefficient.

    Attributes:
        images: Shape (GALLERY_HISTOGRAM_COUNT, image_count, COLOR_DIM). Without thumbnails, the counts are 0.
        prototypes: The mean `OBJECT` histogram of each class, shape (k, COLOR_DIM).
        inter_class_similarity: The mean over all pairs of prototypes, or 1 with one class.
        is_monochrome: Whether all images are.
    """

    images: Float32Array
    prototypes: Float32Array
    inter_class_similarity: float
    is_monochrome: bool


def describe_gallery_colors(thumbnails: UInt8Array, class_offsets: Int64Array) -> GalleryColors:
    """`thumbnails` has one for each image, or none. `class_offsets` are those of `SupportSet`."""
    images = np.empty((GALLERY_HISTOGRAM_COUNT, len(thumbnails), COLOR_DIM), np.float32)
    is_monochrome = _describe_images(thumbnails, images)
    if not len(thumbnails):
        return GalleryColors(images, np.empty((0, COLOR_DIM), np.float32), 1.0, is_monochrome)
    prototypes = l2_normalize(np.add.reduceat(images[ColorHistogram.OBJECT, : class_offsets[-1]], class_offsets[:-1]))
    class_count, total = len(prototypes), prototypes.sum(axis=0, dtype=np.float64)
    pair_count = class_count * (class_count - 1)
    similarity = float(total @ total - class_count) / pair_count if pair_count else 1.0
    return GalleryColors(images, prototypes, similarity, is_monochrome)


@subroutine
def describe_query_colors(gallery: GalleryColors, thumbnail: UInt8Array) -> Float32Array:
    """Return the histograms, shape (QUERY_HISTOGRAM_COUNT, COLOR_DIM), or no rows if they cannot be compared.

    That is so without thumbnails, and if only one side is monochrome, like a camera in infrared mode.
    """
    histograms = np.empty((QUERY_HISTOGRAM_COUNT, COLOR_DIM), np.float32)
    if len(thumbnail) and len(gallery.prototypes):
        is_monochrome = _compute_histograms(thumbnail, ONE, histograms)
        if is_monochrome == gallery.is_monochrome:
            return histograms
    return histograms[:0]


@subroutine
def blend_similarity(similarity: np.float32, color_similarity: np.float32, inter_class_similarity: float) -> np.float32:
    """Add color to a normalized similarity, which stays 0 between classes and 1 for identical images."""
    distance = ONE - similarity + _COLOR_WEIGHT * (ONE - color_similarity)
    return ONE - distance / (ONE + _COLOR_WEIGHT * (ONE - np.float32(inter_class_similarity)))


@Kernel
def _describe_images(thumbnails: UInt8Array, images: Float32Array) -> bool:
    """Fill `images`, and return whether all `thumbnails` are monochrome."""
    histograms, is_monochrome = np.empty((QUERY_HISTOGRAM_COUNT, COLOR_DIM), np.float32), True
    for index in range(len(thumbnails)):
        is_monochrome &= _compute_histograms(thumbnails[index], ONE, histograms)
        for kind in range(QUERY_HISTOGRAM_COUNT):
            for column in range(COLOR_DIM):
                images[kind, index, column] = histograms[kind, column]
        for kind, warmth in (
            (ColorHistogram.WARM_OBJECT.value, _ILLUMINANT_WARMTH),
            (ColorHistogram.COOL_OBJECT.value, ONE / _ILLUMINANT_WARMTH),
        ):
            _compute_histograms(thumbnails[index], warmth, histograms)
            for column in range(COLOR_DIM):
                images[kind, index, column] = histograms[ColorHistogram.OBJECT.value, column]
    return is_monochrome


@subroutine
def _compute_histograms(thumbnail: UInt8Array, warmth: np.float32, histograms: Float32Array) -> bool:
    """Fill `histograms` from a square RGB `thumbnail`, and return whether it is monochrome."""
    side = len(thumbnail) // _SAMPLE_STRIDE
    channels, max_diff = np.empty((3, side * side), np.float32), 0
    for row in range(side):
        for column in range(side):
            y, x, sample = row * _SAMPLE_STRIDE, column * _SAMPLE_STRIDE, row * side + column
            red, green, blue = np.int64(thumbnail[y, x, 0]), np.int64(thumbnail[y, x, 1]), np.int64(thumbnail[y, x, 2])
            max_diff = max(max_diff, abs(int(red - green)), abs(int(green - blue)))
            channels[0, sample], channels[1, sample], channels[2, sample] = red, green, blue
    _convert_to_bin_coordinates(channels[0], channels[1], channels[2], warmth)

    center, border = histograms[ColorHistogram.CENTER.value], histograms[ColorHistogram.BORDER.value]
    for index in range(COLOR_DIM):
        center[index] = border[index] = 0
    profile, margin = np.empty(side, np.float32), round(side * (1 - _BORDER_START) / 2)
    for index in range(side):
        profile[index] = np.exp(-(((2 * index + 1) / side - 1) ** 2) / (2 * _CENTER_SIGMA**2))
    center_mass = border_mass = ZERO
    for row in range(side):
        for column in range(side):
            sample, weight = row * side + column, profile[row] * profile[column]
            u, v, luma = channels[0, sample], channels[1, sample], channels[2, sample]
            _add_sample(center, u, v, luma, weight)
            center_mass += weight
            if min(row, column) < margin or max(row, column) >= side - margin:
                _add_sample(border, u, v, luma, ONE)
                border_mass += ONE

    foreground = histograms[ColorHistogram.OBJECT.value]
    for index in range(COLOR_DIM):
        center_share, border_share = center[index] / center_mass, border[index] / border_mass
        center[index], border[index] = np.sqrt(center_share), np.sqrt(border_share)
        foreground[index] = center[index] * center_share / (center_share + border_share + _MIN_MASS)
    normalize_in_place(foreground)
    return max_diff <= _MAX_MONOCHROME_DIFF


@subroutine
def _convert_to_bin_coordinates(
    reds: Float32Array, greens: Float32Array, blues: Float32Array, warmth: np.float32
) -> None:
    """Overwrite the channels with two opponent chroma axes, which do not depend on brightness, and luma."""
    half, max_level, radius = np.float32(0.5), np.float32(255), np.float32((_CHROMA_BINS - 1) / 2)
    for index in range(len(reds)):
        red, green, blue = min(reds[index] * warmth, max_level), greens[index], min(blues[index] / warmth, max_level)
        inverse_brightness = ONE / (max(red, green, blue) + _DARK_LEVEL)
        u = (red - green) * _RED_GREEN_SCALE * inverse_brightness
        v = ((red + green) * half - blue) * inverse_brightness
        # Chroma is below 0.92, so the coordinates stay strictly inside the grid.
        scale = radius / np.sqrt(np.sqrt(u * u + v * v) + _NEUTRAL_CHROMA)
        reds[index], greens[index] = radius + u * scale, radius + v * scale
        blues[index] = (red + green + blue) * np.float32((_LUMA_BINS - 1) / (3 * 256))


@subroutine
def _add_sample(histogram: Float32Array, u: np.float32, v: np.float32, luma: np.float32, weight: np.float32) -> None:
    """Spread `weight` over the eight nearest bins, trilinearly."""
    u_bin, v_bin, luma_bin = np.int32(u), np.int32(v), np.int32(luma)
    u_share, v_share, luma_share = u - np.float32(u_bin), v - np.float32(v_bin), luma - np.float32(luma_bin)
    first = (u_bin * _CHROMA_BINS + v_bin) * _LUMA_BINS + luma_bin
    for u_step in range(2):
        u_weight = weight * (u_share if u_step else ONE - u_share)
        for v_step in range(2):
            share = u_weight * (v_share if v_step else ONE - v_share)
            index = first + (u_step * _CHROMA_BINS + v_step) * _LUMA_BINS
            histogram[np.uint64(index)] += share * (ONE - luma_share)
            histogram[np.uint64(index + 1)] += share * luma_share
