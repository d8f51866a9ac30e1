"""Detect a dataset's image type, and split its classes into a training and a validation set."""

import cv2
import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.typing import Int64Array, UInt8Array
from fewsight.datasets.image_dataset import ClassGroups, merge_class_groups

_MIN_CLASS_COUNT = 4
_VALIDATION_GROUP_DIVISOR = 10
_VALIDATION_CLASS_DIVISOR = 5
_MIN_VALIDATION_CLASSES = 2
_MAX_VALIDATION_CLASSES = 200
_MAX_VALIDATION_IMAGES_PER_CLASS = 20

# Contrast thresholds are fractions of the image's maximum contrast with its median.
_MIN_STROKE_CONTRAST = 0.25
_MAX_BACKGROUND_CONTRAST = 0.1
_MIN_BACKGROUND_FRACTION = 0.55
_MAX_MEAN_CHROMA = 12  # Range of a pixel's three channels, out of 255.
_EROSION_KERNEL_DIVISOR = 7  # The kernel is this many times smaller than the image.
_MAX_SOLID_FRACTION = 0.1  # Of the foreground, remaining after erosion.


def is_drawing_dataset(images: UInt8Array) -> bool:
    """Return whether most of the RGB `images`, shape (n, height, width, 3), are line drawings."""
    return 2 * sum(map(_is_drawing, images)) > len(images)


def _is_drawing(image: UInt8Array) -> bool:
    """Test for thin, colorless strokes on a uniform background. Erosion rules out a solid gray object."""
    green = image[..., 1]
    contrast = np.abs(green - np.median(green))
    foreground = (contrast > _MIN_STROKE_CONTRAST * contrast.max()).astype(np.uint8)
    kernel_size = len(image) // _EROSION_KERNEL_DIVISOR
    eroded = cv2.erode(foreground, np.ones((kernel_size, kernel_size), np.uint8))
    is_colorless = np.ptp(image, axis=2).mean() < _MAX_MEAN_CHROMA
    has_uniform_background = np.mean(contrast <= _MAX_BACKGROUND_CONTRAST * contrast.max()) > _MIN_BACKGROUND_FRACTION
    is_thin = eroded.sum() < _MAX_SOLID_FRACTION * foreground.sum()
    return bool(is_colorless and has_uniform_background and is_thin)


def split_dataset(groups: ClassGroups, rng: np.random.Generator) -> tuple[ClassGroups, ClassGroups]:
    """Return training and validation groups with disjoint classes. Whole groups are held out if there are enough."""
    classes = merge_class_groups(groups)[0]
    if len(classes) < _MIN_CLASS_COUNT:
        raise FewsightError(
            f"training needs {_MIN_CLASS_COUNT} classes with at least two images each; the dataset has {len(classes)}"
        )
    held_out_group_count = len(groups) // _VALIDATION_GROUP_DIVISOR
    if held_out_group_count and min(map(len, groups)) > 1:
        shuffled = [groups[index] for index in rng.permutation(len(groups))]
        return shuffled[held_out_group_count:], _subsample_validation_set(shuffled[:held_out_group_count], rng)

    held_out_count = np.clip(
        len(classes) // _VALIDATION_CLASS_DIVISOR, _MIN_VALIDATION_CLASSES, _MAX_VALIDATION_CLASSES
    )
    held_out_classes = [classes[index] for index in rng.permutation(len(classes))[:held_out_count]]
    held_out_ids = {image_indices[0] for image_indices in held_out_classes}  # A class's first image identifies it.
    training_groups = [[indices for indices in group if indices[0] not in held_out_ids] for group in groups]
    if min(map(len, training_groups)) < 2:  # A group needs two classes to supply negatives.
        training_groups = merge_class_groups(training_groups)
    return training_groups, _subsample_validation_set([held_out_classes], rng)


def _subsample_validation_set(groups: ClassGroups, rng: np.random.Generator) -> ClassGroups:
    classes_per_group = max(_MIN_VALIDATION_CLASSES, _MAX_VALIDATION_CLASSES // len(groups))
    return [
        [rng.permutation(indices)[:_MAX_VALIDATION_IMAGES_PER_CLASS] for indices in group[:classes_per_group]]
        for group in groups
    ]


def get_image_indices(groups: ClassGroups) -> Int64Array:
    """Return the indices of all images in `groups`, in class order."""
    return np.concatenate(merge_class_groups(groups)[0])
