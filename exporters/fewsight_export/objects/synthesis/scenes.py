"""Compose backgrounds, objects, shadows and camera effects into labelled scenes."""

import math
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import cv2
import numpy as np

from fewsight.core.geometry import Size
from fewsight_export.objects.synthesis import drawing
from fewsight_export.objects.synthesis.assets import SceneAssets
from fewsight_export.objects.synthesis.backgrounds import create_rotation, generate_background, sample_view
from fewsight_export.objects.synthesis.camera import simulate_camera
from fewsight_export.objects.synthesis.layouts import Layout, Placement
from fewsight_export.objects.synthesis.sampler import Sampler
from fewsight_export.objects.synthesis.sprites import MIN_OBJECT_ALPHA, Sprite, generate_arm, generate_sprite

Item = TypeVar("Item")

_BACKGROUND_SIZE = (400, 400)
_SMALL_SPRITE_LENGTH, _LARGE_SPRITE_LENGTH = 112, 224
_BORDER_LEVELS = (0, 114)  # A video's black bars, and the detector's padding.
_SHADOW_STRIDE = 2
# An object with less than this in view is unlabelled.
_MIN_VISIBLE_FRACTION, _MIN_VISIBLE_AREA = 0.12, 25


class Scene(NamedTuple):
    """Attributes:
    pixels: RGB, shape (height, width, 3).
    boxes: The extents (x0, y0, x1, y1) of the visible part of each object, shape (object_count, 4).
    instance_map: For each pixel, 1 + the index of its box, or 0.
    """

    pixels: np.ndarray
    boxes: np.ndarray
    instance_map: np.ndarray


class _Pool(Generic[Item]):
    """Reuses items that are slow to generate, `1 / refresh_probability` times on average."""

    _CAPACITY = 200

    def __init__(self, sampler: Sampler, generate_item: Callable[[], Item], refresh_probability: float) -> None:
        self._sampler, self._generate_item, self._refresh_probability = sampler, generate_item, refresh_probability
        self._items: list[Item] = []

    def sample_item(self) -> Item:
        if self._items and not self._sampler.sample_bool(self._refresh_probability):
            return self._sampler.choice(self._items)
        self._items = [self._generate_item(), *self._items[: self._CAPACITY - 1]]
        return self._items[0]


class SceneGenerator:
    """The sequence of scenes depends only on `assets`, `seed` and the requested sizes."""

    def __init__(self, assets: SceneAssets, seed: int) -> None:
        self._assets = assets
        self._sampler = sampler = Sampler(seed)
        self._backgrounds = _Pool(sampler, lambda: generate_background(sampler, assets, _BACKGROUND_SIZE), 0.2)
        self._small_sprites = _Pool(sampler, lambda: generate_sprite(sampler, assets, _SMALL_SPRITE_LENGTH), 0.17)
        self._large_sprites = _Pool(sampler, lambda: generate_sprite(sampler, assets, _LARGE_SPRITE_LENGTH), 0.17)

    def generate_scene(self, size: Size) -> Scene:
        sampler = self._sampler
        if self._assets.backgrounds and sampler.sample_bool(self._assets.background_fraction):
            pixels = sample_view(sampler, sampler.choice(self._assets.backgrounds), size, distortion=0.1)
        else:
            pixels = sample_view(sampler, self._backgrounds.sample_item(), size, distortion=1)
        floor_color = pixels[size[1] // 2, ::8].mean(axis=0)
        placements = Layout(sampler, self._sample_sprite, size, floor_color).arrange_randomly()
        arms = [self._place_arm(size)] if sampler.sample_bool(0.04) else []
        instance_map = drawing.create_mask(size)
        pixels = self._draw_floor_shadows(pixels, placements + arms)
        contact_shadow = sampler.choice([0, sampler.uniform(0.1, 0.7), sampler.uniform(0.1, 0.7)])
        for instance_id, placement in [*enumerate(placements, 1), *((0, arm) for arm in arms)]:
            self._draw_object(pixels, instance_map, placement, instance_id, contact_shadow)
        pixels = simulate_camera(sampler, pixels)
        if sampler.sample_bool(0.1):
            self._draw_borders(pixels, instance_map)
        return Scene(pixels, *_extract_boxes(instance_map, placements))

    def _sample_sprite(self, length: float) -> Sprite:
        return (self._large_sprites if length > _SMALL_SPRITE_LENGTH else self._small_sprites).sample_item()

    def _place_arm(self, size: Size) -> Placement:
        sampler = self._sampler
        length, angle = min(size) * sampler.uniform(0.6, 1.3), sampler.uniform(0, 2 * math.pi)
        rotation = create_rotation(angle)
        pixels = generate_arm(sampler).render(length, rotation)
        outward = rotation[:, 1]
        edge_point = np.array(size) / 2 * (1 + outward / abs(outward).max())
        center = edge_point + outward * length * sampler.uniform(-0.3, 0.2)
        return Placement(pixels, int(center[0] - pixels.shape[1] / 2), int(center[1] - pixels.shape[0] / 2))

    def _draw_floor_shadows(self, pixels: np.ndarray, placements: list[Placement]) -> np.ndarray:
        """Cast the shadows of up to two lights, each as long as the object is tall."""
        sampler, size = self._sampler, drawing.get_size(pixels)
        field_size = (size[0] // _SHADOW_STRIDE, size[1] // _SHADOW_STRIDE)
        gain = np.ones(field_size[::-1], np.float32)
        for _ in range(sampler.choice([0, 1, 1, 1, 1, 2])):
            direction = sampler.arrays.normal(0, sampler.choice([0.04, 0.08, 0.2]), 2)
            shadow = drawing.create_mask(field_size)
            for object_pixels, x, y in placements:
                alpha = object_pixels[::_SHADOW_STRIDE, ::_SHADOW_STRIDE, 3]
                offset = direction * min(alpha.shape) * sampler.uniform(0.3, 1.3)
                for fraction in (0.5, 1):
                    left, top = (np.array([x, y]) / _SHADOW_STRIDE + fraction * offset).astype(int).tolist()
                    field_index, index = drawing.get_overlap(field_size, drawing.get_size(alpha), left, top)
                    np.maximum(shadow[field_index], alpha[index], out=shadow[field_index])
            shadow = drawing.blur(shadow, sampler.sample_log_uniform(1, 12))
            gain *= 1 - drawing.convert_to_opacity(shadow) * sampler.uniform(0.12, 0.65)
        return drawing.multiply(pixels, cv2.resize(gain, size))

    def _draw_object(
        self, pixels: np.ndarray, instance_map: np.ndarray, placement: Placement, instance_id: int, shadow: float
    ) -> None:
        """Paste an object over a contact shadow of opacity `shadow`, which also falls on its neighbors."""
        margin = self._sampler.choice([2, 2, 4, 6])
        rgba = cv2.copyMakeBorder(placement.pixels, *(margin,) * 4, cv2.BORDER_CONSTANT)
        x, y = placement.x - margin, placement.y - margin
        scene_index, index = drawing.get_overlap(drawing.get_size(pixels), drawing.get_size(rgba), x, y)
        if not (rgba := rgba[index]).size:
            return
        alpha = cv2.extractChannel(rgba, 3)
        opacity = drawing.convert_to_opacity(alpha)
        background_weights = 1 - opacity
        if shadow:
            # The shadow's weight is given to black, by darkening the background before the blend.
            shadow_gain = 1 - shadow * cv2.blur(opacity, (2 * margin + 1,) * 2)
            pixels[scene_index] = drawing.multiply(pixels[scene_index], shadow_gain)
        foreground = cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB)
        pixels[scene_index] = cv2.blendLinear(pixels[scene_index], foreground, background_weights, opacity)
        instance_map[scene_index][alpha > MIN_OBJECT_ALPHA] = instance_id

    def _draw_borders(self, pixels: np.ndarray, instance_map: np.ndarray) -> None:
        sampler = self._sampler
        level, axis = sampler.choice(_BORDER_LEVELS), sampler.randrange(2)
        thickness = int(pixels.shape[axis] * sampler.uniform(0.03, 0.25))
        for layer, value in ((pixels, level), (instance_map, 0)):
            rows = layer.swapaxes(0, axis)
            if level == 0:
                rows[:thickness] = rows[-thickness:] = value
            else:
                rows[-2 * thickness :] = value


def _extract_boxes(instance_map: np.ndarray, placements: list[Placement]) -> tuple[np.ndarray, np.ndarray]:
    """Return the boxes of the sufficiently visible objects, and the instance map renumbered to match."""
    boxes, new_ids = [], np.zeros(256, np.uint8)
    for instance_id, (pixels, x, y) in enumerate(placements, 1):
        scene_index, _ = drawing.get_overlap(drawing.get_size(instance_map), drawing.get_size(pixels), x, y)
        is_visible = instance_map[scene_index] == instance_id
        full_area = np.count_nonzero(pixels[..., 3] > MIN_OBJECT_ALPHA)
        if np.count_nonzero(is_visible) >= max(_MIN_VISIBLE_FRACTION * full_area, _MIN_VISIBLE_AREA):
            left, top, width, height = cv2.boundingRect(is_visible.view(np.uint8))
            left, top = left + max(x, 0), top + max(y, 0)
            boxes.append((left, top, left + width, top + height))
            new_ids[instance_id] = len(boxes)
    return np.array(boxes, np.float32).reshape(-1, 4), cv2.LUT(instance_map, new_ids)
