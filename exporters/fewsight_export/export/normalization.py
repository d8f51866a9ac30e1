"""Measure the normalization that a model's own image processor applies, and verify it."""

from collections.abc import Callable

import numpy as np

from fewsight.config.model import Preprocessing
from fewsight.core.errors import FewsightError
from fewsight.core.geometry import Size
from fewsight.core.typing import Float32Array, UInt8Array
from fewsight.imaging.reference_images import create_reference_images

# Maps RGB images of shape (n, height, width, 3) to model inputs of shape (n, 3, height, width), without resizing.
ImageProcessor = Callable[[UInt8Array], Float32Array]

_TEST_IMAGE_COUNT = 4
_MAX_PIXEL_ERROR = 0.1 / 255  # A tenth of a gray level.
_SIGNIFICANT_DIGITS = 6  # Removes float32 rounding noise from the measured mean and std.


def create_test_images(size: Size) -> UInt8Array:
    """Return a fixed batch of textured RGB images, shape (4, height, width, 3)."""
    return create_reference_images(size)[-_TEST_IMAGE_COUNT:]


def normalize_images(images: UInt8Array, preprocessing: Preprocessing) -> Float32Array:
    """Apply `preprocessing` to RGB images as an exported graph does. Returns shape (n, 3, height, width)."""
    reordered = images[..., ::-1] if preprocessing.channel_order == "bgr" else images
    normalized = (reordered / 255 - preprocessing.mean) / preprocessing.std
    return np.ascontiguousarray(normalized.transpose(0, 3, 1, 2), np.float32)


def measure_preprocessing(processor: ImageProcessor, size: Size) -> Preprocessing | None:
    """Return the preprocessing that reproduces `processor`, or None if no mean, std and channel order do.

    A processor's attributes are not enough: EfficientNet's, for example, divides by `image_std` twice.
    """
    width, height = size
    colors = np.array([(0, 0, 0), (255, 255, 255), (255, 0, 0)], np.uint8)
    outputs = processor(np.tile(colors[:, None, None], (1, height, width, 1)))
    if outputs.shape != (len(colors), 3, height, width):
        return None
    black, white, red = outputs[:, :, 0, 0].astype(np.float64)
    if not np.all(white > black):
        return None
    std = 1 / (white - black)
    is_bgr = np.argmax(red - black) == 2
    try:
        preprocessing = Preprocessing(_round_values(-black * std), _round_values(std), size, "bgr" if is_bgr else "rgb")
    except FewsightError:  # The mean is out of range.
        return None
    return preprocessing if matches_processor(preprocessing, processor, size) else None


def matches_processor(preprocessing: Preprocessing, processor: ImageProcessor, size: Size) -> bool:
    """Return whether `preprocessing` and `processor` give the same model inputs for the test images."""
    images = create_test_images(size)
    expected, actual = processor(images), normalize_images(images, preprocessing)
    tolerance = _MAX_PIXEL_ERROR / np.reshape(preprocessing.std, (-1, 1, 1))
    return expected.shape == actual.shape and bool(np.all(np.abs(actual - expected) <= tolerance))


def _round_values(values: np.ndarray) -> tuple[float, ...]:
    return tuple(float(f"{value:.{_SIGNIFICANT_DIGITS}g}") for value in values)
