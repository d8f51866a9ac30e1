"""Convert annotated images to network input batches: letterboxing and data augmentation."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from fewsight.core.geometry import Size
from fewsight.core.typing import Int64Array, UInt8Array
from fewsight.detection.letterbox import PADDING, compute_letterbox_scale, letterbox
from fewsight_export.detection.dataset import AnnotatedImage
from fewsight_export.training.augmentation import jitter_color

BACKGROUND_LABEL = -1  # As an index, it selects the last logit.
IGNORE_LABEL = -2

_SCALE_RANGE = (0.55, 1.35)
_MAX_LOG_STRETCH = 0.12  # Per axis.
_MAX_EXTRA_TRANSLATION = 0.08  # Fraction of the image size.
_MIN_VISIBILITY = 0.25  # A box with a smaller fraction of its area in the image is dropped.
_MIN_POSITIVE_VISIBILITY = 0.5  # A box with a smaller fraction gets IGNORE_LABEL.
_IMAGE_CACHE_BYTES = 2**31


class GroundTruth(NamedTuple):
    """The targets of one input image."""

    boxes: Tensor  # (box_count, 4), xyxy in input pixels.
    labels: Tensor  # (box_count,), a label or IGNORE_LABEL.


def encode_labels(images: Sequence[AnnotatedImage], class_names: Sequence[str]) -> Int64Array:
    """Return the class index of every box of every image, or IGNORE_LABEL, shape (total_box_count,)."""
    class_indices = {name: index for index, name in enumerate(class_names)}
    labels = [
        IGNORE_LABEL if annotation.is_ignored else class_indices.get(annotation.class_name, IGNORE_LABEL)
        for image in images
        for annotation in image.objects
    ]
    return np.array(labels, int)


class DetectionBatchLoader:
    """Loads batches of letterboxed images, with an LRU cache. `labels` is laid out as `encode_labels` returns it."""

    def __init__(
        self, images: Sequence[AnnotatedImage], labels: Int64Array, input_size: Size, device: torch.device
    ) -> None:
        self._images, self._input_size, self._device = images, input_size, device
        self._labels_by_image = np.split(labels, np.cumsum([len(image.objects) for image in images]))
        bytes_per_image = 3 * math.prod(input_size)
        self._load_letterboxed = functools.lru_cache(_IMAGE_CACHE_BYTES // bytes_per_image)(
            lambda index: letterbox(images[index].decode(input_size), input_size)
        )

    def load_batch(
        self, indices: Sequence[int], augmentation_rng: np.random.Generator | None = None
    ) -> tuple[Tensor, list[GroundTruth]]:
        """Return RGB pixels in [0, 1], shape (len(indices), 3, height, width), and each image's ground truth.

        With `augmentation_rng`, the images get a random affine transform and color jitter.
        """
        inputs, ground_truths = [], []
        for index in indices:
            image, pixels, labels = self._images[index], self._load_letterboxed(index), self._labels_by_image[index]
            scale = compute_letterbox_scale(image.size, self._input_size)
            boxes = np.reshape([annotation.box for annotation in image.objects], (-1, 4)) * scale
            if augmentation_rng:
                pixels, boxes, labels = _apply_random_affine(pixels, boxes, labels, augmentation_rng)
            inputs.append(pixels)
            ground_truths.append(GroundTruth(self._to_tensor(boxes).float(), self._to_tensor(labels).long()))
        batch = self._to_tensor(np.stack(inputs)).permute(0, 3, 1, 2) / 255
        return jitter_color(batch, 1) if augmentation_rng else batch, ground_truths

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)


def _apply_random_affine(
    pixels: UInt8Array, boxes: np.ndarray, labels: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Apply a random scale, translation and horizontal flip; return the new pixels, boxes and labels."""
    size = np.array(pixels.shape[1::-1])
    scale = np.exp(rng.uniform(*np.log(_SCALE_RANGE)) + rng.uniform(-_MAX_LOG_STRETCH, _MAX_LOG_STRETCH, 2))
    center = size * (0.5 + rng.uniform(-1, 1, 2) * (abs(1 - scale) / 2 + _MAX_EXTRA_TRANSLATION))
    scale[0] *= rng.choice([-1, 1])
    translation = center - scale * size / 2
    # OpenCV's origin is the center of the first pixel, while the boxes' origin is its corner.
    matrix = np.column_stack([np.diag(scale), translation + (scale - 1) / 2])
    warped = cv2.warpAffine(pixels, matrix, size.tolist(), borderValue=(PADDING,) * 3)
    corners = np.sort(boxes.reshape(-1, 2, 2) * scale + translation, axis=1)
    clipped_corners = corners.clip(0, size)
    visibility = (np.diff(clipped_corners, axis=1) / np.diff(corners, axis=1)).prod(axis=(1, 2))
    labels = np.where(visibility < _MIN_POSITIVE_VISIBILITY, IGNORE_LABEL, labels)
    keep = visibility >= _MIN_VISIBILITY
    return warped, clipped_corners[keep].reshape(-1, 4), labels[keep]
