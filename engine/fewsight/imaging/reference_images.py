"""Synthetic images with no object in them.

Their embeddings give a model's similarity between unrelated images, which a gallery of one or two classes cannot.
They also represent the output of a covered or faulty camera.
"""

import cv2
import numpy as np

from fewsight.core.geometry import Size
from fewsight.core.typing import UInt8Array
from fewsight.imaging.image import DecodedImage

VERSION = 1  # The seed, and part of the key of their cached embeddings.

_IMAGE_SIZE = 224
_FLAT_LEVELS = (0, 128, 255)
_NOISE_GRID_SIZES = (2, 4, 16, 64, _IMAGE_SIZE)
_SHAPE_IMAGE_COUNT = 16
_VERTEX_COUNTS = (2, 3, 4, 24)  # Lines, triangles, quadrilaterals and ellipses.
_BRIGHTNESS_JITTER = 15


def create_reference_images(size: Size) -> UInt8Array:
    """Return the same 24 RGB images on every call, shape (24, height, width, 3)."""
    rng = np.random.default_rng(VERSION)
    images = [np.full((_IMAGE_SIZE, _IMAGE_SIZE, 3), level, np.uint8) for level in _FLAT_LEVELS]
    images += [_draw_smooth_noise(rng, grid_size) for grid_size in _NOISE_GRID_SIZES]
    images += [draw_random_shapes(rng) for _ in range(_SHAPE_IMAGE_COUNT)]
    return np.stack([DecodedImage.from_bgr(image).crop(size) for image in images])


def _draw_smooth_noise(rng: np.random.Generator, grid_size: int) -> UInt8Array:
    grid = rng.integers(0, 256, (grid_size, grid_size, 3), np.uint8)
    return np.asarray(cv2.resize(grid, (_IMAGE_SIZE, _IMAGE_SIZE), interpolation=cv2.INTER_CUBIC), np.uint8)


def draw_random_shapes(rng: np.random.Generator) -> UInt8Array:
    """Draw 2 to 256 overlapping polygons of one vertex count, in 2 to 5 colors of random saturation."""
    palette = rng.uniform(0, 255, (rng.integers(2, 6), 3))
    palette += (palette.mean(axis=1, keepdims=True) - palette) * rng.random()
    image = np.full((_IMAGE_SIZE, _IMAGE_SIZE, 3), palette[0], np.uint8)
    shape_count, vertex_count = int(2 ** rng.uniform(1, 8)), rng.choice(_VERTEX_COUNTS)
    for _ in range(shape_count):
        angles = np.sort(rng.uniform(0, 2 * np.pi, vertex_count))
        # The radii shrink as the count grows, so that the shapes cover a similar area.
        contour = np.c_[np.cos(angles), np.sin(angles)] * rng.uniform(0.3, 1, 2) * _IMAGE_SIZE / shape_count**0.4
        points = (contour + rng.uniform(0, _IMAGE_SIZE, 2)).astype(np.int32)
        color = rng.choice(palette) + rng.normal(0, _BRIGHTNESS_JITTER)
        cv2.fillPoly(image, [points], color.tolist(), cv2.LINE_AA)
    return image
