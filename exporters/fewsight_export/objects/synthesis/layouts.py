"""Where the objects of a scene lie."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import cv2
import numpy as np

from fewsight.core.geometry import Size
from fewsight_export.objects.synthesis import drawing
from fewsight_export.objects.synthesis.backgrounds import create_rotation
from fewsight_export.objects.synthesis.sampler import Sampler
from fewsight_export.objects.synthesis.sprites import MIN_OBJECT_ALPHA, Sprite

MAX_OBJECT_COUNT = 48

_MAX_STRETCH = 1.45  # The detector's input does not keep the frame's aspect ratio.
_MIN_LENGTH = 14
_OCCUPANCY_STRIDE = 4

SpriteSource = Callable[[float], Sprite]  # From the expected length in pixels.


class Placement(NamedTuple):
    """RGBA pixels, and the position of their top left corner in the scene."""

    pixels: np.ndarray
    x: int
    y: int


class _Pose(NamedTuple):
    sprite: Sprite
    length: float
    angle: float
    color_matrix: np.ndarray


class Layout:
    """Arranges the objects of one scene. Each `arrange_*` method yields them from the bottom to the top."""

    def __init__(self, sampler: Sampler, get_sprite: SpriteSource, size: Size, floor_color: np.ndarray) -> None:
        self._sampler, self._get_sprite, self._size, self._floor_color = sampler, get_sprite, size, floor_color
        self._side = math.sqrt(size[0] * size[1])
        stretch = math.sqrt(sampler.sample_log_uniform(1 / _MAX_STRETCH, _MAX_STRETCH))
        self._stretch = np.diag([stretch, 1 / stretch])
        self._camouflage_probability = sampler.choice([0, 0, 0.1, 0.25])
        self._aligned_probability = sampler.choice([0.1, 0.3, 0.9])
        self._sprite_candidate_count = 1

    def arrange_randomly(self) -> list[Placement]:
        arrangements = {
            self.arrange_pile: 38,
            self.arrange_queue: 16,
            self.arrange_scattered: 22,
            self.arrange_grid: 7,
            self.arrange_close_up: 14,
            lambda: iter(()): 3,
        }
        return list(self._sampler.sample_weighted(arrangements)())[:MAX_OBJECT_COUNT]

    def arrange_pile(self) -> Iterator[Placement]:
        """Objects that touch or overlap, as at a till."""
        sampler = self._sampler
        scale = sampler.sample_log_uniform(0.115, 0.35)
        count = sampler.randint(3, min(26, int(0.8 / scale**2)))
        center = np.array(self._size) * sampler.arrays.uniform(0.3, 0.7, 2)
        max_overlap = sampler.choice([0.01, 0.04, 0.08, 0.15, 0.25])
        spread = self._side * sampler.choice([0.05, 0.1, 0.25])
        return self._pack(count, scale, max_overlap, lambda: center + sampler.arrays.normal(0, spread, 2))

    def arrange_queue(self) -> Iterator[Placement]:
        """Objects that have run into each other on a belt."""
        sampler = self._sampler
        self._favor_irregular_objects()
        self._aligned_probability = 0.8
        scale, count = sampler.sample_log_uniform(0.12, 0.3), sampler.randint(2, 7)
        step = np.roll([scale * self._side * sampler.uniform(0.7, 1.1), 0], sampler.randrange(2))
        center = np.array(self._size) * sampler.arrays.uniform(0.3, 0.7, 2)
        targets = (center + step * (index - (count - 1) / 2) for index in range(count))
        return self._pack(count, scale, sampler.choice([0.02, 0.08, 0.2]), lambda: next(targets))

    def arrange_scattered(self) -> Iterator[Placement]:
        """A few objects anywhere, including across the frame's edges."""
        sampler = self._sampler
        self._favor_irregular_objects()
        scale = sampler.choice([sampler.sample_log_uniform(0.055, 0.3), sampler.uniform(0.2, 0.5)])
        count = sampler.randint(1, sampler.choice([2, 5, min(12, int(0.8 / scale**2))]))
        return self._pack(count, scale, 0.02, lambda: np.array(self._size) * sampler.arrays.uniform(-0.03, 1.03, 2))

    def arrange_close_up(self) -> Iterator[Placement]:
        """One object that fills much of the frame, or more."""
        self._favor_irregular_objects()
        pixels = self._render(self._sample_pose(self._sampler.uniform(0.35, 1), variation=0.05))
        center = np.array(self._size) * self._sampler.arrays.normal(0.5, self._sampler.choice([0.02, 0.06, 0.2]), 2)
        yield _place_at_center(pixels, center)

    def arrange_grid(self) -> Iterator[Placement]:
        """Rows of objects, often identical, that touch or nearly touch."""
        sampler = self._sampler
        scale = sampler.sample_log_uniform(0.08, 0.35)
        pose = self._sample_pose(scale)._replace(angle=sampler.choice([0, math.pi / 2]))
        is_mixed, jitter = sampler.sample_bool(0.35), sampler.choice([0.01, 0.04, 0.15])
        tilt = sampler.choice([0, 0, sampler.uniform(-0.8, 0.8)])
        axes = self._stretch @ create_rotation(tilt) @ np.linalg.inv(self._stretch)
        gap = sampler.choice([sampler.uniform(0.93, 1.03), sampler.uniform(1, 1.15), sampler.uniform(1.1, 1.8)])
        pitch = np.array(drawing.get_size(self._render(pose))) * gap
        counts = [sampler.randint(2, 8), sampler.choice([1, 1, 2, 3, 4, 6])][:: sampler.choice([1, -1])]
        column_count, row_count = np.minimum(counts, np.array(self._size) // pitch + 1).astype(int)
        center = np.array(self._size) * sampler.arrays.uniform(0.35, 0.65, 2)
        for row, column in np.ndindex(row_count, column_count):
            if is_mixed:
                other = self._sample_pose(scale)
                is_similar = abs(math.log(other.sprite.aspect_ratio / pose.sprite.aspect_ratio)) < 0.4
                pose = other._replace(length=pose.length, angle=pose.angle) if is_similar else pose
            offset = np.array([column - (column_count - 1) / 2, row - (row_count - 1) / 2])
            offset += sampler.arrays.normal(0, jitter / 2, 2)
            angle = pose.angle + tilt + sampler.gauss(0, jitter) + sampler.choice([0, 0, 0, math.pi])
            if sampler.sample_bool(0.92):
                yield _place_at_center(self._render(pose._replace(angle=angle)), center + axes @ (offset * pitch))

    def _pack(
        self, count: int, scale: float, max_overlap: float, sample_target: Callable[[], np.ndarray]
    ) -> Iterator[Placement]:
        """Put each object as near to its target as `max_overlap`, a fraction of its area, allows."""
        sampler = self._sampler
        grid_width, grid_height = (length // _OCCUPANCY_STRIDE for length in self._size)
        occupancy = np.zeros((grid_height, grid_width), np.float32)
        columns, rows = np.arange(grid_width, dtype=np.float32), np.arange(grid_height, dtype=np.float32)[:, None]
        repeat_probability = sampler.choice([0, 0.3, 0.3, 0.5, 0.5, 1])
        pose, center = None, np.zeros(2)
        for _ in range(count):
            target = sample_target()
            if pose is None or not sampler.sample_bool(repeat_probability):
                pose = self._sample_pose(scale)
            elif sampler.sample_bool(0.5):  # Side by side with its twin.
                angle = pose.angle + sampler.gauss(0, 0.08) + sampler.choice([0, math.pi])
                pose, target = pose._replace(angle=angle), center + sampler.arrays.normal(0, 3, 2)
            else:
                pose = pose._replace(angle=self._sample_angle())
            pixels = self._render(pose)
            start = _OCCUPANCY_STRIDE // 2
            footprint = (pixels[start::_OCCUPANCY_STRIDE, start::_OCCUPANCY_STRIDE, 3] > MIN_OBJECT_ALPHA).astype("f4")
            if not (area := footprint.sum()):
                continue
            overlaps = cv2.filter2D(occupancy, -1, footprint, borderType=cv2.BORDER_CONSTANT)
            target_column, target_row = (target / _OCCUPANCY_STRIDE).tolist()
            costs = (columns - target_column) ** 2 + (rows - target_row) ** 2
            costs[overlaps > max_overlap * area * sampler.uniform(0.3, 1) + 0.5] = np.inf
            row, column = divmod(int(costs.argmin()), grid_width)
            if np.isinf(costs[row, column]):
                continue
            left, top = column - footprint.shape[1] // 2, row - footprint.shape[0] // 2
            grid_index, index = drawing.get_overlap((grid_width, grid_height), drawing.get_size(footprint), left, top)
            occupancy[grid_index] += footprint[index]
            center = np.array([column, row]) * _OCCUPANCY_STRIDE
            x, y = (cell * _OCCUPANCY_STRIDE + sampler.randint(-1, 1) for cell in (left, top))
            yield Placement(pixels, x, y)

    def _favor_irregular_objects(self) -> None:
        """A lone object with limbs resembles a pile of small ones, so the network must see many."""
        self._sprite_candidate_count = self._sampler.choice([1, 5])

    def _sample_angle(self) -> float:
        if self._sampler.sample_bool(self._aligned_probability):
            return self._sampler.randrange(4) * math.pi / 2 + self._sampler.gauss(0, 0.08)
        return self._sampler.uniform(0, 2 * math.pi)

    def _sample_pose(self, scale: float, variation: float = 0.28) -> _Pose:
        """`scale` is the typical size as a fraction of the frame, and `variation` the deviation of its logarithm."""
        sampler = self._sampler
        length = scale * self._side * math.exp(sampler.gauss(0, variation))
        candidates = [self._get_sprite(length) for _ in range(self._sprite_candidate_count)]
        sprite = min(candidates, key=lambda candidate: candidate.mean_alpha)
        length = min(max(length, _MIN_LENGTH) * sprite.aspect_ratio**0.4, 1.2 * self._side)
        color_matrix = np.eye(4, 5)
        if sampler.sample_bool(0.15 if sprite.is_cutout else 0.3):
            color_matrix[:3] = color_matrix[sampler.sample(range(3), 3)]
        color_matrix[:3] *= sampler.uniform(0.7, 1.1)
        if sampler.sample_bool(self._camouflage_probability):
            contrast = sampler.uniform(0.5, 1)
            mean_level = np.mean(cv2.mean(sprite.mipmaps[-1])[:3])
            color_matrix[:3, :3] = contrast * (0.25 * np.eye(3) + 0.25)
            color_matrix[:3, 4] = self._floor_color + sampler.gauss(0, 14) - contrast * mean_level
        return _Pose(sprite, length, self._sample_angle(), color_matrix)

    def _render(self, pose: _Pose) -> np.ndarray:
        jitter = np.eye(2) + self._sampler.arrays.normal(0, 0.025, (2, 2))
        pixels = pose.sprite.render(pose.length, self._stretch @ create_rotation(pose.angle) @ jitter)
        color_matrix = pose.color_matrix.copy()
        color_matrix[:3] *= self._sampler.uniform(0.94, 1.06)
        return cv2.transform(pixels, color_matrix)


def _place_at_center(pixels: np.ndarray, center: np.ndarray) -> Placement:
    return Placement(pixels, int(center[0] - pixels.shape[1] / 2), int(center[1] - pixels.shape[0] / 2))
