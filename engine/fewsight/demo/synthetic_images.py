"""Render simple objects on a plain background, with random pose, lighting and noise.

Each `_draw_<label>` function draws on a transparent BGRA sprite. Its numbers are pixel coordinates and BGR colors.
"""

from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from fewsight.core.geometry import Size
from fewsight.core.typing import UInt8Array
from fewsight.imaging.io import write_image

Color = tuple[int, int, int]
SpriteRenderer = Callable[[UInt8Array], None]

IMAGES_PER_CLASS = 3

_SPRITE_SIZE = 400
_CENTER = (_SPRITE_SIZE // 2, _SPRITE_SIZE // 2)
_STEEL, _DARK_GRAY, _WHITE, _BACKGROUND = (190, 184, 178), (45, 42, 40), (240, 240, 240), (205, 212, 216)
_OPAQUE = 255
_ROTATION_RANGE_DEGREES = (-50, 50)
_SCALE_RANGE = (0.8, 1)  # Of the sprite, as a fraction of the image height.
_POSITION_RANGE = (0.45, 0.55)  # Of the sprite's center, as a fraction of the image size.
_BRIGHTNESS_RANGE = (0.85, 1.08)
_NOISE_STD = 2
_SHADOW_OPACITY = 0.4
# The image's width or height is divided by these.
_SHADOW_X_DIVISOR, _SHADOW_Y_DIVISOR, _SHADOW_BLUR_DIVISOR = 60, 40, 50


def _fill_circle(sprite: UInt8Array, center: tuple[int, int], radius: int, color: Color | None) -> None:
    """A `color` of None makes the circle transparent."""
    cv2.circle(sprite, center, radius, (*color, _OPAQUE) if color else (0, 0, 0, 0), cv2.FILLED, cv2.LINE_AA)


def _fill_rectangle(sprite: UInt8Array, x0: int, y0: int, x1: int, y1: int, color: Color) -> None:
    cv2.rectangle(sprite, (x0, y0), (x1, y1), (*color, _OPAQUE), cv2.FILLED)


def _fill_polygon(sprite: UInt8Array, points: np.ndarray | list[tuple[int, int]], color: Color) -> None:
    cv2.fillPoly(sprite, [np.array(points, np.int32)], (*color, _OPAQUE), cv2.LINE_AA)


def _compute_radial_points(radii: list[int]) -> np.ndarray:
    """Return points at equal angles around the sprite's center, shape (len(radii), 2)."""
    angles = np.linspace(0, 2 * np.pi, len(radii), endpoint=False)
    return _CENTER + np.c_[np.cos(angles), np.sin(angles)] * np.array(radii)[:, None]


def _draw_gear(sprite: UInt8Array) -> None:
    _fill_polygon(sprite, _compute_radial_points([170, 170, 135, 135] * 14), (60, 170, 215))
    _fill_circle(sprite, _CENTER, 105, (40, 135, 180))
    for x, y in _compute_radial_points([70] * 5).astype(int).tolist():
        _fill_circle(sprite, (x, y), 20, None)
    _fill_circle(sprite, _CENTER, 26, None)


def _draw_bolt(sprite: UInt8Array) -> None:
    _fill_rectangle(sprite, 90, 165, 365, 235, _STEEL)
    for x in range(170, 360, 16):
        _fill_polygon(sprite, [(x, 160), (x + 6, 160), (x + 16, 240), (x + 10, 240)], (105, 100, 95))
    _fill_rectangle(sprite, 35, 130, 95, 270, (150, 145, 140))
    _fill_rectangle(sprite, 35, 172, 95, 228, (220, 215, 210))


def _draw_chip(sprite: UInt8Array) -> None:
    _fill_rectangle(sprite, 50, 80, 350, 320, (60, 130, 20))
    for offset in range(135, 270, 18):
        _fill_rectangle(sprite, offset, 115, offset + 8, 285, _STEEL)
        _fill_rectangle(sprite, 70, offset, 330, offset + 2, (90, 190, 200))
    _fill_rectangle(sprite, 125, 140, 280, 260, _DARK_GRAY)


def _draw_die(sprite: UInt8Array) -> None:
    _fill_rectangle(sprite, 80, 80, 320, 320, (50, 45, 205))
    for center in [(135, 135), (265, 135), _CENTER, (135, 265), (265, 265)]:
        _fill_circle(sprite, center, 24, _WHITE)


def _draw_pencil(sprite: UInt8Array) -> None:
    _fill_polygon(sprite, [(20, 200), (95, 172), (95, 228)], (150, 200, 235))
    _fill_polygon(sprite, [(20, 200), (48, 190), (48, 210)], _DARK_GRAY)
    _fill_rectangle(sprite, 95, 172, 335, 228, (190, 100, 30))
    _fill_rectangle(sprite, 335, 172, 378, 228, (170, 150, 240))


def _draw_star(sprite: UInt8Array) -> None:
    _fill_polygon(sprite, _compute_radial_points([175, 72] * 5), (190, 70, 160))


KNOWN_OBJECTS: dict[str, SpriteRenderer] = {
    "gear": _draw_gear,
    "bolt": _draw_bolt,
    "chip": _draw_chip,
    "die": _draw_die,
}
UNKNOWN_OBJECTS: dict[str, SpriteRenderer] = {"pencil": _draw_pencil, "star": _draw_star}


def render_object(label: str, rng: np.random.Generator, size: Size = (320, 240)) -> UInt8Array:
    """Return a BGR image of one object, shape (height, width, 3). `size` is (width, height)."""
    width, height = size
    sprite = np.zeros((_SPRITE_SIZE, _SPRITE_SIZE, 4), np.uint8)
    (KNOWN_OBJECTS | UNKNOWN_OBJECTS)[label](sprite)
    angle, scale = rng.uniform(*_ROTATION_RANGE_DEGREES), height / _SPRITE_SIZE * rng.uniform(*_SCALE_RANGE)
    transform = cv2.getRotationMatrix2D(_CENTER, angle, scale)
    transform[:, 2] += np.array(size) * rng.uniform(*_POSITION_RANGE, 2) - _CENTER
    foreground = cv2.warpAffine(cv2.GaussianBlur(sprite, (3, 3), 0), transform, size).astype(np.float32)
    alpha = foreground[..., 3:] / _OPAQUE
    shifted_alpha = np.roll(alpha, (height // _SHADOW_Y_DIVISOR, width // _SHADOW_X_DIVISOR), (0, 1))
    shadow = cv2.GaussianBlur(shifted_alpha, (0, 0), height / _SHADOW_BLUR_DIVISOR)[..., None]
    background = np.array(_BACKGROUND) * (1 - _SHADOW_OPACITY * shadow)
    brightness = np.linspace(rng.uniform(*_BRIGHTNESS_RANGE), rng.uniform(*_BRIGHTNESS_RANGE), width)[:, None]
    image = (background * (1 - alpha) + foreground[..., :3]) * brightness  # The foreground is premultiplied.
    return (image + rng.normal(0, _NOISE_STD, image.shape)).clip(0, 255).astype(np.uint8)


def write_gallery(directory: Path, rng: np.random.Generator) -> Path:
    """Write a gallery of `KNOWN_OBJECTS`, and return `directory`."""
    for label in KNOWN_OBJECTS:
        for index in range(IMAGES_PER_CLASS):
            write_image(directory / label / f"{index}.jpg", render_object(label, rng))
    return directory
