"""Image filters of the background subtraction."""

import functools

import cv2
import numpy as np

CELL_SIZE = 8  # Of the coarse grid. An image's sides must be multiples of it.

_GRADIENT_KERNEL = np.ones((3, 3), np.uint8)
_NARROW_SIGMA_CELLS, _WIDE_SIGMA_CELLS = 1.0, 4.0
_WIDE_WEIGHT, _UNIFORM_WEIGHT = 0.01, 1e-4  # Of the kernel's tails, which decide the mean in a large hole.


class MaskedSmoother:
    """Normalized convolution on the coarse grid: local means over the pixels of a mask, which extend over its holes."""

    def __init__(self, mask: np.ndarray) -> None:
        self._mask, self._size = mask, mask.shape[::-1]
        self._weights = _blur_on_grid(mask) / 255 + np.finfo(np.float32).tiny

    def compute_means(self, image: np.ndarray) -> np.ndarray:
        """Return the mean around each cell, shape (grid rows, grid columns, channels)."""
        return _blur_on_grid(cv2.copyTo(image, self._mask)) / self._weights

    def upscale(self, cells: np.ndarray) -> np.ndarray:
        return cv2.resize(cells, self._size)

    def upscale_to_uint8(self, cells: np.ndarray) -> np.ndarray:
        return cv2.resize(cv2.convertScaleAbs(cells), self._size)


def _blur_on_grid(image: np.ndarray) -> np.ndarray:
    cells = compute_cell_means(image.astype(np.float32, copy=False))
    rows, columns = cells.shape[:2]
    blurred_rows = (_create_blur_matrix(rows) @ cells.reshape(rows, -1)).reshape(rows, columns, -1)
    return np.asarray(_create_blur_matrix(columns) @ blurred_rows, np.float32)


@functools.cache
def _create_blur_matrix(length: int) -> np.ndarray:
    """Return a heavy-tailed, unnormalized smoothing kernel along one axis, shape (length, length)."""
    distances = np.subtract.outer(np.arange(length), np.arange(length))
    narrow, wide = (np.exp(-((distances / sigma) ** 2) / 2) for sigma in (_NARROW_SIGMA_CELLS, _WIDE_SIGMA_CELLS))
    return np.asarray(narrow + _WIDE_WEIGHT * wide + _UNIFORM_WEIGHT, np.float32)


def compute_cell_means(image: np.ndarray) -> np.ndarray:
    """Downscale `image` to the coarse grid."""
    return cv2.resize(image, None, fx=1 / CELL_SIZE, fy=1 / CELL_SIZE, interpolation=cv2.INTER_AREA)


def compute_contrast(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the absolute difference of two RGB images, in the channel where it is largest."""
    return _compute_channel_max(cv2.absdiff(first, second))


def compute_edges(rgb: np.ndarray) -> np.ndarray:
    """Return the range of intensities around each pixel, in the channel where it is largest."""
    return _compute_channel_max(cv2.morphologyEx(rgb, cv2.MORPH_GRADIENT, _GRADIENT_KERNEL))


def dilate_mask(mask: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    return cv2.dilate(mask, kernel)


def find_pixels_above(image: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return the mask of `image > thresholds`."""
    return cv2.compare(image, thresholds, cv2.CMP_GT)


def find_pixels_within(image: np.ndarray, low: float, high: float) -> np.ndarray:
    """Return the mask of `low <= image <= high`."""
    return cv2.inRange(image, (low,), (high,))


def _compute_channel_max(rgb: np.ndarray) -> np.ndarray:
    red, green, blue = cv2.split(rgb)
    return cv2.max(cv2.max(red, green), blue)
