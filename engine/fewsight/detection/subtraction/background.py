"""The model of a fixed camera's empty scene: its pixels, its illumination, and the texture of its moving parts."""

import math

import cv2
import numpy as np

from fewsight.detection.subtraction.filters import (
    MaskedSmoother,
    compute_cell_means,
    compute_contrast,
    compute_edges,
    find_pixels_above,
    find_pixels_within,
)

DARK_LEVEL = 24  # In intensity levels. Below it a pixel is mostly noise.

_PIXEL_TIME_CONSTANT_S = 2.0
_NOISE_TIME_CONSTANT_S = 0.5
_ABSORPTION_DELAY_S = 0.75  # For which foreground that is not an object may still become one.
_MAX_STATIC_DIFFERENCE = 10  # In intensity levels, between two pixels that show the same surface.
_MAX_SURROUND_DIFFERENCE = 20  # The same, between a pixel and the mean of its surround.
_MIN_GHOST_RATIO = 3  # Of the background's difference from that mean to the frame's.
_GAIN_SAMPLES = np.s_[::6, ::6]
_MIN_BRIGHT_SAMPLE_FRACTION = 0.05
_GAIN_OFFSET = 2  # In intensity levels. It keeps the ratio of two black pixels at 1.
_NOISE_WINDOW = (15, 15)
_BELT_KERNEL = np.ones((7, 7), np.uint8)  # In cells.
_MOVING_TEXTURE_GAIN = 1.5  # The difference of two independent textures has about this multiple of their edges.


class BackgroundModel:
    """A running mean of the pixels outside objects. Under an object it follows only the surrounding illumination.

    Attributes:
        pixels: RGB, shape (rows, columns, 3), at the illumination of the last update.
        edges: Their `compute_edges`.
        level: Their mean intensity.
    """

    def __init__(self, frame: np.ndarray) -> None:
        self._mean, self._previous_frame = frame.astype(np.float32), frame
        self._noise = np.zeros(frame.shape[:2], np.float32)
        self._foreground_ages_s: np.ndarray = np.zeros(frame.shape[:2], np.float32)
        self._update_count = 0
        self._smoother = MaskedSmoother(np.full(frame.shape[:2], 255, np.uint8))
        self._reflectance = self._mean / self._compute_local_means()
        self._refresh_pixels()

    def estimate_gains(self, frame: np.ndarray, object_mask: np.ndarray) -> np.ndarray:
        """Return each channel's median ratio of `frame` to the background, outside `object_mask`."""
        ratios = (frame[_GAIN_SAMPLES] + np.float32(_GAIN_OFFSET)) / (self._mean[_GAIN_SAMPLES] + _GAIN_OFFSET)
        is_visible = object_mask[_GAIN_SAMPLES] == 0
        is_bright = is_visible & (self.pixels[_GAIN_SAMPLES].max(axis=2) >= DARK_LEVEL)  # Not a black belt's noise.
        visible = ratios[is_bright if is_bright.mean() >= _MIN_BRIGHT_SAMPLE_FRACTION else is_visible]
        if not len(visible):
            return np.ones(3, np.float32)
        return np.asarray(np.partition(visible, len(visible) // 2, axis=0)[len(visible) // 2], np.float32)

    def estimate_noise(self, difference_edges: np.ndarray, object_mask: np.ndarray) -> np.ndarray:
        """Return the local mean of `difference_edges` that an empty scene would have, such as on a moving belt.

        The current frame counts at once, so that a belt can start. An object that has just arrived also has edges, so
        they count only over areas wider than most objects, and as far as the background's own texture explains them.
        """
        cells = compute_cell_means(cv2.copyTo(self._learned_noise, object_mask, difference_edges.copy()))
        current = cv2.resize(cv2.morphologyEx(cells, cv2.MORPH_OPEN, _BELT_KERNEL), object_mask.shape[::-1])
        return cv2.max(self._learned_noise, cv2.min(current, self._max_texture_noise))

    def update(
        self,
        frame: np.ndarray,
        elapsed_s: float,
        *,
        object_mask: np.ndarray,
        foreground_mask: np.ndarray,
        stale_mask: np.ndarray,
        noise_sample: np.ndarray,
    ) -> None:
        """Learn from one frame.

        Args:
            frame: RGB, of the background's shape.
            elapsed_s: Since the last update.
            object_mask: Where an object hides the background. It is never learned.
            foreground_mask: Where an object may hide it. It is learned after a delay.
            stale_mask: Where the background is known to be wrong. It is replaced at once.
            noise_sample: See `sample_noise`.
        """
        self._update_count += 1
        ages_s = self._foreground_ages_s = cv2.copyTo(self._foreground_ages_s + elapsed_s, foreground_mask)
        expired_mask = find_pixels_within(ages_s, _ABSORPTION_DELAY_S, math.inf)
        static_mask = find_pixels_within(compute_contrast(frame, self._previous_frame), 0, _MAX_STATIC_DIFFERENCE)
        stale_mask = (stale_mask | (expired_mask & static_mask)) & ~object_mask
        visible_mask = ~(object_mask | (foreground_mask & ~expired_mask)) | stale_mask

        smoother = MaskedSmoother(visible_mask)
        surround = smoother.compute_means(frame)
        gains = (surround + _GAIN_OFFSET) / (smoother.compute_means(self.pixels) + _GAIN_OFFSET)
        self._mean *= smoother.upscale(gains)
        cv2.threshold(self._mean, 255, 0, cv2.THRESH_TRUNC, self._mean)
        cv2.accumulateWeighted(frame, self._mean, self._compute_rate(elapsed_s, _PIXEL_TIME_CONSTANT_S), visible_mask)
        if cv2.countNonZero(object_mask):
            stale_mask |= object_mask & self._find_uncovered_pixels(frame, smoother, surround)
        cv2.accumulateWeighted(frame, self._mean, 1, stale_mask)
        self._anchor_hidden_pixels(object_mask & ~stale_mask)

        surrounding_noise = smoother.upscale_to_uint8(smoother.compute_means(noise_sample))
        noise = cv2.copyTo(noise_sample, visible_mask, surrounding_noise)
        noise_rate = self._compute_rate(elapsed_s, _NOISE_TIME_CONSTANT_S)
        cv2.accumulateWeighted(cv2.blur(noise, _NOISE_WINDOW), self._noise, noise_rate)
        self._previous_frame = frame
        self._refresh_pixels()

    def _anchor_hidden_pixels(self, hidden_mask: np.ndarray) -> None:
        """Keep each hidden pixel's ratio to its local mean, so that errors in the gains do not accumulate in a stop."""
        local_means = self._compute_local_means()
        cv2.copyTo(self._reflectance * local_means, hidden_mask, self._mean)
        cv2.copyTo(self._mean / local_means, ~hidden_mask, self._reflectance)

    def _compute_local_means(self) -> np.ndarray:
        return self._smoother.upscale(self._smoother.compute_means(self._mean) + _GAIN_OFFSET)

    def _compute_rate(self, elapsed_s: float, time_constant_s: float) -> float:
        """The first updates form a plain mean, so that the first frame has no special weight."""
        return max(1 - math.exp(-elapsed_s / time_constant_s), 1 / (self._update_count + 1))

    def _find_uncovered_pixels(self, frame: np.ndarray, smoother: MaskedSmoother, surround: np.ndarray) -> np.ndarray:
        """Return the mask of the pixels where `frame` continues a uniform surround, and the background does not.

        An object that was learned as background leaves such pixels behind it, while it still overlaps them.
        """
        expected = smoother.upscale_to_uint8(surround)
        deviation = compute_contrast(frame, expected)
        surround_deviation = smoother.upscale_to_uint8(smoother.compute_means(deviation))
        deviation = cv2.max(deviation, surround_deviation)
        min_ghost_contrast = cv2.convertScaleAbs(deviation, alpha=_MIN_GHOST_RATIO)
        ghost_mask = find_pixels_above(compute_contrast(self.pixels, expected), min_ghost_contrast)
        return ghost_mask & find_pixels_within(deviation, 0, _MAX_SURROUND_DIFFERENCE)

    def _refresh_pixels(self) -> None:
        self.pixels = cv2.convertScaleAbs(self._mean)
        self.edges, self.level = compute_edges(self.pixels), sum(cv2.mean(self.pixels)) / 3
        self._learned_noise = cv2.convertScaleAbs(self._noise)
        self._max_texture_noise = cv2.convertScaleAbs(cv2.blur(self.edges, _NOISE_WINDOW), alpha=_MOVING_TEXTURE_GAIN)
