"""Lit objects, ready to be pasted at any size and angle."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from fewsight_export.objects.synthesis import drawing
from fewsight_export.objects.synthesis.assets import SceneAssets
from fewsight_export.objects.synthesis.sampler import Sampler, convert_hsv
from fewsight_export.objects.synthesis.shading import Surface, inflate_mask, shade_surface
from fewsight_export.objects.synthesis.shapes import SHAPE_WEIGHTS

MIN_OBJECT_ALPHA = 60  # A pixel with a lower alpha is not part of the object.

_MIPMAP_LEVEL_COUNT = 3


@dataclass(frozen=True)
class Sprite:
    """`mipmaps` are RGBA images, each half the size of the one before. A cutout keeps its colors when it is reused."""

    mipmaps: list[np.ndarray]
    is_cutout: bool = False

    @classmethod
    def from_rgba(cls, pixels: np.ndarray, *, is_cutout: bool = False) -> "Sprite":
        x, y, width, height = cv2.boundingRect(cv2.extractChannel(pixels, 3))
        mipmaps = [pixels[y : y + max(height, 1), x : x + max(width, 1)]]
        for _ in range(_MIPMAP_LEVEL_COUNT - 1):
            half_size = tuple(max(1, length // 2) for length in drawing.get_size(mipmaps[-1]))
            mipmaps.append(cv2.resize(mipmaps[-1], half_size))
        return cls(mipmaps, is_cutout)

    @property
    def aspect_ratio(self) -> float:
        return max(self.mipmaps[0].shape[:2]) / min(self.mipmaps[0].shape[:2])

    @property
    def mean_alpha(self) -> float:
        return cv2.mean(self.mipmaps[-1])[3]

    def render(self, length: float, transform: np.ndarray) -> np.ndarray:
        """Return RGBA pixels, scaled to a longer side of `length` and then mapped by a 2x2 `transform`."""
        level = int(math.log2(max(self.mipmaps[0].shape[:2]) / length) + 0.3)
        pixels = self.mipmaps[min(max(level, 0), _MIPMAP_LEVEL_COUNT - 1)]
        source_size = np.array(drawing.get_size(pixels))
        matrix = transform * (length / source_size.max())
        size = (abs(matrix) @ source_size).astype(int) + 3
        offset = (size - 1) / 2 - matrix @ (source_size - 1) / 2
        # Replicating the colors, with a transparent border, prevents a dark outline.
        bordered = cv2.copyMakeBorder(pixels, 1, 1, 1, 1, cv2.BORDER_REPLICATE)
        bordered[[0, -1], :, 3] = bordered[:, [0, -1], 3] = 0
        rendered = cv2.warpAffine(bordered, np.column_stack([matrix, offset - matrix.sum(1)]), size.tolist())
        x, y, width, height = cv2.boundingRect(cv2.extractChannel(rendered, 3))
        return rendered[y : y + max(height, 1), x : x + max(width, 1)]


def generate_sprite(sampler: Sampler, assets: SceneAssets, length: int) -> Sprite:
    """Return a cutout or a procedural object. `length` is the resolution of the latter."""
    if assets.cutouts and sampler.sample_bool(assets.cutout_fraction):
        return Sprite.from_rgba(sampler.choice(assets.cutouts), is_cutout=True)
    surface = sampler.sample_weighted(SHAPE_WEIGHTS)(sampler, assets, length)
    return Sprite.from_rgba(shade_surface(sampler, surface))


def generate_arm(sampler: Sampler) -> Sprite:
    """Return a hand and its forearm, which enters from the bottom. It is never labelled as an object."""
    size = (90, 240)
    alpha = drawing.create_mask(size)
    drawing.draw_polygon(alpha, np.array([(32, 80), (60, 80), (68, 240), (24, 240)]), 255)
    cv2.ellipse(alpha, ((46, 68), (40, 52), 0), 255, cv2.FILLED)
    spread, reach = sampler.uniform(0.9, 2), sampler.uniform(10, 38)
    for x in (-15, -5, 5, 15):
        cv2.line(alpha, (46 + x, 55), (int(46 + x * spread), int(48 - reach + abs(x) / 2)), 255, 8)
    cv2.line(alpha, (34, 82), (sampler.randint(6, 22), sampler.randint(48, 66)), 255, 10)
    skin_color = convert_hsv(sampler.uniform(0.02, 0.08), sampler.uniform(0.2, 0.55), sampler.uniform(0.35, 0.95))
    albedo = drawing.create_canvas(size, skin_color)
    if sampler.sample_bool(0.5):  # A sleeve.
        cuff_y = sampler.randint(100, 190)
        albedo[cuff_y:], alpha[cuff_y:, 20:72] = sampler.sample_color(), 255
    heights = inflate_mask(alpha) + sampler.sample_noise(size, 12)
    return Sprite.from_rgba(shade_surface(sampler, Surface(albedo, alpha, heights, "matte")))
