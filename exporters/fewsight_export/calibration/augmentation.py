"""Render a training image under the conditions that separate a gallery from a camera."""

from collections.abc import Callable
from enum import Enum

import cv2
import numpy as np

from fewsight.core.typing import UInt8Array
from fewsight.gallery.augmentation import compute_alpha_mask, create_background, segment_object
from fewsight.imaging.image import DecodedImage
from fewsight.imaging.reference_images import draw_random_shapes

RENDER_SIZE = 224

_SIZE = (RENDER_SIZE, RENDER_SIZE)
_MAX_CROP_MARGIN = 0.18
_BRIGHTNESS_RANGE, _CHANNEL_GAIN_STD, _LOG_GAMMA_STD = (0.6, 1.25), 0.03, 0.2
_MAX_LOG_WARMTH = 0.18  # The logarithm of red's gain, and of blue's attenuation.
_BLUR_SIGMA_RANGE = (0.2, 1.3)
_MAX_NOISE_STD = 5
_OBJECT_SCALE_RANGE, _OBJECT_POSITION_RANGE = (0.5, 0.62), (0.4, 0.6)
_BACKGROUND = draw_random_shapes(np.random.default_rng(7)) // 2 + 50  # At half contrast.
_HUE_SHIFT_RANGE, _HUE_PERIOD = (40, 140), 180  # In OpenCV's units of 2 degrees.
_CATALOGUE_SCALE_RANGE, _WHITE = (0.65, 0.95), 255
_COPY_COUNTS, _COPY_SCALE_RANGE, _MAX_COPY_ANGLE = (1, 1, 3, 8, 20), (0.7, 0.95), 40
_MIN_BORDER_WHITENESS = 240
_UNSEGMENTED_RADIUS = 0.46  # Of the disk that stands in for an object that cannot be segmented.


class Condition(Enum):
    CLEAN = "clean"
    DEGRADED = "degraded"  # Another crop, light and focus.
    COMPOSITED = "composited"  # Small, on one fixed background.
    ROTATED = "rotated"  # At any angle, on another floor and under another light.
    RECOLORED = "recolored"  # In another hue, which makes it another class.
    CATALOGUE = "catalogue"  # Cut out, on white.
    CLUTTERED = "cluttered"  # One or many copies, on a random background.


def render_conditions(
    image: DecodedImage, conditions: list[Condition], rng: np.random.Generator
) -> dict[Condition, UInt8Array]:
    """Return an RGB image of `RENDER_SIZE` for each of `conditions`, which exclude `Condition.CLEAN`."""
    pixels = image.crop(_SIZE)
    alpha = _compute_object_mask(image, pixels)
    return {condition: _to_uint8(_RENDERERS[condition](pixels, alpha, rng)) for condition in conditions}


def _compute_object_mask(image: DecodedImage, pixels: UInt8Array) -> np.ndarray | None:
    """Return the object's coverage of each pixel, shape (height, width, 3), or None without a plain background."""
    is_white = pixels.min(axis=2) > _MIN_BORDER_WHITENESS
    if is_white[[0, 0, -1, -1], [0, -1, 0, -1]].all():  # GrabCut fails where the object touches the border.
        return np.repeat(~is_white[..., None], 3, axis=2).astype(np.float32)
    contour = segment_object(image)
    return None if contour is None else compute_alpha_mask(contour, image, image.full_box, _SIZE).astype(np.float32)


def _to_uint8(pixels: np.ndarray) -> UInt8Array:
    return pixels.clip(0, 255).astype(np.uint8)


def _change_light(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    log_gains = rng.uniform(-_MAX_LOG_WARMTH, _MAX_LOG_WARMTH) * np.array([1, 0, -1])
    gains = rng.uniform(*_BRIGHTNESS_RANGE) * np.exp(log_gains + rng.normal(0, _CHANNEL_GAIN_STD, 3))
    table = 255 * gains * np.linspace(0, 1, 256)[:, None, None] ** np.exp(rng.normal(0, _LOG_GAMMA_STD))
    blurred = cv2.GaussianBlur(cv2.LUT(_to_uint8(pixels), _to_uint8(table)), (0, 0), rng.uniform(*_BLUR_SIGMA_RANGE))
    return blurred + rng.uniform(0, _MAX_NOISE_STD) * rng.standard_normal(blurred.shape, np.float32)


def _paste_object(
    scene: np.ndarray, pixels: UInt8Array, alpha: np.ndarray | None, scale: float, angle: float, center: np.ndarray
) -> np.ndarray:
    """Return `scene` with the object at `center`, in fractions of the size. Without `alpha`, paste the whole image."""
    matrix = cv2.getRotationMatrix2D((RENDER_SIZE / 2, RENDER_SIZE / 2), angle, scale)
    matrix[:, 2] += (center - 0.5) * RENDER_SIZE
    coverage = cv2.warpAffine(np.ones(pixels.shape, np.float32) if alpha is None else alpha, matrix, _SIZE)
    return scene + (cv2.warpAffine(pixels, matrix, _SIZE, borderMode=cv2.BORDER_REPLICATE) - scene) * coverage


def _get_cutout_mask(alpha: np.ndarray | None) -> np.ndarray:
    if alpha is not None:
        return alpha
    center, radius = (RENDER_SIZE // 2, RENDER_SIZE // 2), int(_UNSEGMENTED_RADIUS * RENDER_SIZE)
    return cv2.circle(np.zeros((*_SIZE, 3), np.float32), center, radius, (1, 1, 1), cv2.FILLED)


def _render_degraded(pixels: UInt8Array, _: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
    left, top, right, bottom = (RENDER_SIZE * rng.uniform(0, _MAX_CROP_MARGIN, 4)).astype(int)
    return _change_light(cv2.resize(pixels[top : RENDER_SIZE - bottom, left : RENDER_SIZE - right], _SIZE), rng)


def _render_composited(pixels: UInt8Array, alpha: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
    """Imitate a fixed camera, whose background fills most of each frame and makes all classes similar."""
    scale, center = rng.uniform(*_OBJECT_SCALE_RANGE), rng.uniform(*_OBJECT_POSITION_RANGE, 2)
    return _paste_object(_BACKGROUND.astype(np.float32), pixels, alpha, scale, 0, center)


def _render_rotated(pixels: UInt8Array, alpha: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
    angle = rng.uniform(0, 360)
    if alpha is None:
        matrix = cv2.getRotationMatrix2D((RENDER_SIZE / 2, RENDER_SIZE / 2), angle, 1)
        return _change_light(cv2.warpAffine(pixels, matrix, _SIZE, borderMode=cv2.BORDER_REFLECT), rng)
    floor = create_background(_SIZE, rng).astype(np.float32)
    return _change_light(_paste_object(floor, pixels, alpha, 1, angle, np.full(2, 0.5)), rng)


def _render_recolored(pixels: UInt8Array, alpha: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
    hsv = cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV)
    hsv[..., 0] = (hsv[..., 0].astype(int) + rng.integers(*_HUE_SHIFT_RANGE)) % _HUE_PERIOD
    recolored = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB).astype(np.float32)
    return recolored if alpha is None else pixels + (recolored - pixels) * alpha


def _render_catalogue(pixels: UInt8Array, alpha: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
    scene, scale = np.full(pixels.shape, _WHITE, np.float32), rng.uniform(*_CATALOGUE_SCALE_RANGE)
    return _paste_object(scene, pixels, _get_cutout_mask(alpha), scale, 0, np.full(2, 0.5))


def _render_cluttered(pixels: UInt8Array, alpha: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
    """Imitate a shelf or a crate."""
    scene = (draw_random_shapes(rng) + create_background(_SIZE, rng)).astype(np.float32) / 2
    copy_count, mask = int(rng.choice(_COPY_COUNTS)), _get_cutout_mask(alpha)
    spread = 0.5 - 0.4 / copy_count**0.5
    for _ in range(copy_count):
        scale = rng.uniform(*_COPY_SCALE_RANGE) / copy_count**0.25
        angle, center = rng.uniform(-_MAX_COPY_ANGLE, _MAX_COPY_ANGLE), 0.5 + rng.uniform(-spread, spread, 2)
        scene = _paste_object(scene, pixels, mask, scale, angle, center)
    return _change_light(scene, rng)


_RENDERERS: dict[Condition, Callable[[UInt8Array, np.ndarray | None, np.random.Generator], np.ndarray]] = {
    Condition.DEGRADED: _render_degraded,
    Condition.COMPOSITED: _render_composited,
    Condition.ROTATED: _render_rotated,
    Condition.RECOLORED: _render_recolored,
    Condition.CATALOGUE: _render_catalogue,
    Condition.CLUTTERED: _render_cluttered,
}
