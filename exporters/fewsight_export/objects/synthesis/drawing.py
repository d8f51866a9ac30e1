"""Raster operations on uint8 images."""

import cv2
import numpy as np

from fewsight.core.geometry import Size
from fewsight_export.objects.synthesis.sampler import Color, Sampler


def get_size(image: np.ndarray) -> Size:
    return image.shape[1], image.shape[0]


def create_canvas(size: Size, color: Color) -> np.ndarray:
    return cv2.rectangle(np.empty((size[1], size[0], 3), np.uint8), (0, 0), size, color, cv2.FILLED)


def create_mask(size: Size) -> np.ndarray:
    return np.zeros((size[1], size[0]), np.uint8)


def create_grid(size: Size) -> tuple[np.ndarray, np.ndarray]:
    """Return x of shape (1, width) and y of shape (height, 1), both from -1 to 1."""
    x, y = (np.linspace(-1, 1, length, dtype=np.float32) for length in size)
    return x[None], y[:, None]


def multiply(image: np.ndarray, gain: np.ndarray) -> np.ndarray:
    """Multiply all channels by a float32 `gain` of shape (height, width), with saturation."""
    return cv2.multiply(image, cv2.cvtColor(gain, cv2.COLOR_GRAY2RGB), dtype=cv2.CV_8U)


def blend(background: np.ndarray, foreground: np.ndarray, opacity: np.ndarray) -> np.ndarray:
    """Interpolate two images by a float32 `opacity` of shape (height, width)."""
    return cv2.blendLinear(background, foreground, 1 - opacity, opacity)


def convert_to_opacity(mask: np.ndarray) -> np.ndarray:
    return mask * np.float32(1 / 255)


def blur(image: np.ndarray, radius: float) -> np.ndarray:
    """Apply a triangular filter, whose cost is independent of `radius`."""
    kernel_size = (2 * round(radius / 2) + 1,) * 2
    return cv2.blur(cv2.blur(image, kernel_size), kernel_size)


def draw_polygon(image: np.ndarray, points: np.ndarray, color: Color | int) -> None:
    cv2.fillPoly(image, [np.rint(points).astype(np.int32)], color, cv2.LINE_AA)


def create_rounded_rectangle(size: Size, radius: float, inset: float = 0) -> np.ndarray:
    """Return the corner points of a rectangle that is `inset` pixels inside an image of `size`."""
    half_size = np.array(size) / 2 - inset
    radius = min(radius, *half_size)
    angles = (np.arange(4)[:, None] + np.linspace(0, 1, 6)).reshape(-1, 1) * np.pi / 2
    corner_signs = np.repeat([(1, 1), (-1, 1), (-1, -1), (1, -1)], 6, axis=0)
    arcs = radius * np.hstack([np.cos(angles), np.sin(angles)])
    return (np.array(size) - 1) / 2 + corner_signs * (half_size - radius) + arcs


def sample_crop(
    sampler: Sampler, image: np.ndarray, size: Size, min_fraction: float, max_fraction: float
) -> np.ndarray:
    """Return a random part of `image`, resized to `size`. The fractions bound its longer side."""
    scale = sampler.uniform(min_fraction, max_fraction) * min(image.shape[:2]) / max(size)
    width, height = (max(1, int(scale * length)) for length in size)
    x, y = (int(sampler.triangular(0, margin)) for margin in (image.shape[1] - width, image.shape[0] - height))
    return cv2.resize(image[y : y + height, x : x + width], size)


def get_overlap(canvas_size: Size, patch_size: Size, x: int, y: int) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """Return the indices into a canvas and into a patch at (x, y) of their intersection, which may be empty."""
    x0, y0 = max(x, 0), max(y, 0)
    x1, y1 = max(min(x + patch_size[0], canvas_size[0]), x0), max(min(y + patch_size[1], canvas_size[1]), y0)
    return np.s_[y0:y1, x0:x1], np.s_[y0 - y : y1 - y, x0 - x : x1 - x]


def paste(canvas: np.ndarray, patch: np.ndarray, mask: np.ndarray, x: int, y: int) -> None:
    """Composite `patch` through a uint8 `mask` onto `canvas`, with its top left corner at (x, y)."""
    canvas_index, patch_index = get_overlap(get_size(canvas), get_size(patch), x, y)
    if canvas[canvas_index].size:
        canvas[canvas_index] = blend(canvas[canvas_index], patch[patch_index], convert_to_opacity(mask[patch_index]))
