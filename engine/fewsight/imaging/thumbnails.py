"""Change detection between crops, on thumbnails in which sensor noise has averaged out."""

from collections.abc import Sequence

import cv2
import numpy as np

from fewsight.core.geometry import Box, Size
from fewsight.core.typing import UInt8Array
from fewsight.imaging import _ops
from fewsight.imaging.image import DecodedImage

# In 8-bit intensity levels; cpp_ops/frame_difference.hpp defines the statistics. docs/speed.md gives their effect.
_BASE_GRADIENT_DIFF, _GRADIENT_DIFF_PER_NOISE_LEVEL, _MAX_GRADIENT_DIFF = 8, 4, 16
_MAX_CHROMA_DIFF = 3.5
_MAX_BLOCK_DIFF, _MAX_MEAN_BLOCK_DIFF = 20, 5
_MAX_SIMILAR_BLOCK_DIFF, _MAX_SIMILAR_MEAN_BLOCK_DIFF = 40, 10
_MAX_SAMPLE_DIFF, _MAX_CHANGED_FRACTION = 16, 1 / 3

compute_thumbnail = _ops.compute_thumbnail


def crop_with_thumbnails(
    images: Sequence[DecodedImage], boxes: Sequence[Box], size: Size
) -> tuple[list[UInt8Array], list[UInt8Array]]:
    """Return `crop_padded` and its thumbnail for each pair of image and box, as separately allocated arrays.

    The batch is one native call, which releases the GIL. Raises BadFrame if a box has no area inside its image.
    """
    try:
        crops, thumbnails = _ops.crop_with_thumbnails(images, boxes, size)
    except ValueError:
        for image, box in zip(images, boxes, strict=True):
            image.clip(box)  # Raises the error that names the box.
        raise
    for index, image in enumerate(images):
        if image.to_srgb:
            crops[index][:] = image.to_srgb(crops[index])
            thumbnails[index] = compute_thumbnail(crops[index])
    return crops, thumbnails


def is_unchanged(previous: UInt8Array, current: UInt8Array) -> bool:
    """Compare two thumbnails: strictly in edges and chroma, which identify an object, and loosely in illumination."""
    max_block_diff, mean_block_diff, max_chroma_diff = _ops.compute_block_difference(previous, current)
    if max_block_diff > _MAX_BLOCK_DIFF or mean_block_diff > _MAX_MEAN_BLOCK_DIFF or max_chroma_diff > _MAX_CHROMA_DIFF:
        return False
    max_gradient_diff, noise_level = _ops.compute_gradient_difference(previous, current)
    threshold = _BASE_GRADIENT_DIFF + _GRADIENT_DIFF_PER_NOISE_LEVEL * noise_level
    return max_gradient_diff <= threshold and max_gradient_diff <= _MAX_GRADIENT_DIFF


def compare_thumbnails(previous: UInt8Array, current: UInt8Array) -> tuple[float, bool]:
    """Return their mean difference, and whether they can show one object that moved over another background."""
    max_block_diff, mean_diff, _ = _ops.compute_block_difference(previous, current)
    return mean_diff, max_block_diff <= _MAX_SIMILAR_BLOCK_DIFF and mean_diff <= _MAX_SIMILAR_MEAN_BLOCK_DIFF


def is_mostly_unchanged(previous: UInt8Array, current: UInt8Array) -> bool:
    """Return whether less than a third of the samples differ by more than noise. An empty thumbnail gives False."""
    if not previous.size:
        return False
    changed_count = int(np.count_nonzero(cv2.absdiff(previous, current) > _MAX_SAMPLE_DIFF))
    return changed_count < _MAX_CHANGED_FRACTION * previous.size
