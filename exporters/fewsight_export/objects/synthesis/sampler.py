"""The source of all randomness in a scene."""

import colorsys
import math
import random
from collections.abc import Mapping
from typing import TypeVar

import cv2
import numpy as np

from fewsight.core.geometry import Size

Color = tuple[float, float, float]
Option = TypeVar("Option")


class Sampler(random.Random):
    """Scalars come from `random`, which is several times faster for them than NumPy."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.arrays = np.random.default_rng(seed)

    def sample_bool(self, probability: float) -> bool:
        return self.random() < probability

    def sample_log_uniform(self, low: float, high: float) -> float:
        return math.exp(self.uniform(math.log(low), math.log(high)))

    def sample_weighted(self, weights: Mapping[Option, float]) -> Option:
        return self.choices(list(weights), list(weights.values()))[0]

    def sample_point(self, size: Size) -> tuple[int, int]:
        return self.randrange(size[0]), self.randrange(size[1])

    def sample_color(self) -> Color:
        """Return a color of paint or print: often saturated, and often white or black."""
        saturation, value = self.sample_weighted(
            {
                (self.uniform(0.55, 1), self.uniform(0.55, 1)): 4,
                (self.random(), self.uniform(0.15, 1)): 3,
                (self.uniform(0, 0.12), self.uniform(0.75, 1)): 2,
                (self.uniform(0, 0.3), self.uniform(0.03, 0.25)): 1,
                (self.uniform(0, 0.1), self.uniform(0.25, 0.75)): 0.7,
            }
        )
        return convert_hsv(self.uniform(0, 0.17) if self.sample_bool(0.3) else self.random(), saturation, value)

    def sample_surface_color(self) -> Color:
        """Return a color of a belt, table or wall: usually dull."""
        saturation = self.uniform(0.2, 0.9) if self.sample_bool(0.3) else self.uniform(0, 0.15)
        return convert_hsv(self.random(), saturation, 0.06 + 0.9 * self.random() ** 0.7)

    def sample_noise(self, size: Size, cell_width: float, cell_height: float | None = None) -> np.ndarray:
        """Return smooth float32 noise of about unit variance, whose features have the given size in pixels."""
        shape = (int(size[1] / (cell_height or cell_width)) + 2, int(size[0] / cell_width) + 2)
        return cv2.resize(self.arrays.standard_normal(shape, np.float32), size, interpolation=cv2.INTER_CUBIC)

    def sample_fractal_noise(self, size: Size, cell_size: float) -> np.ndarray:
        """Return three octaves of `sample_noise`."""
        persistence = self.uniform(0.3, 0.8)
        noise = self.sample_noise(size, cell_size)
        for octave in (1, 2):
            noise += persistence**octave * self.sample_noise(size, max(cell_size / 3**octave, 1.5))
        return noise


def convert_hsv(hue: float, saturation: float, value: float) -> Color:
    """Convert components between 0 and 1 to RGB between 0 and 255."""
    return colorsys.hsv_to_rgb(hue, saturation, 255 * value)
