"""Show a gallery image as a camera might observe the same good part: rotated, shifted, relit and on other floors."""

from typing import NamedTuple

import cv2
import numpy as np

from fewsight.core.detections import CropMode
from fewsight.core.geometry import Box, Size, expand_to_square
from fewsight.core.typing import UInt8Array
from fewsight.gallery.augmentation import SEGMENTATION_SIZE, create_background, degrade_resolution, segment_object
from fewsight.imaging.image import DecodedImage

HELD_OUT_VIEW_COUNT = 4  # The first views of an image stand in for unseen good parts.

_MAX_SHIFT = 0.02  # In fractions of the crop.
_ZOOM_RANGE = (0.95, 1.05)
_LOOSE_ZOOM_RANGE, _LOOSE_BOX_PERIOD = (0.65, 1.1), 2  # A region or a sender's box has a margin around its object.
_GAIN_RANGE = (0.75, 1.25)
_MAX_WARMTH = 0.1  # The gain of red, and the loss of blue.
_MAX_SHADOW_OPACITY, _MAX_SHADOW_OFFSET, _SHADOW_BLUR = 0.3, 0.04, 0.02  # The last two in fractions of the crop.
_BACKGROUND_GAIN_RANGE = (0.6, 1.4)  # Of each channel, for green, blue and white belts.
_MAX_EROSION = 0.012  # In fractions of the crop.
_ORIGINAL_BACKGROUND_PERIOD = 3
_FREE_ANGLE_PERIOD = 2


class _Source(NamedTuple):
    """`outline` has shape (n, 2), and is None if the object has no uniform background."""

    pixels: UInt8Array
    outline: np.ndarray | None
    crop_mode: CropMode


class Views(NamedTuple):
    crops: UInt8Array  # RGB, shape (view_count, height, width, 3).
    is_unchanged: np.ndarray  # Whether each is a plain crop of the image.
    is_composite: np.ndarray  # Whether each has a generated background.


def create_views(
    image: DecodedImage, crop_mode: CropMode, size: Size, view_count: int, rng: np.random.Generator
) -> Views:
    contour = segment_object(image)
    if contour is None:
        box = expand_to_square(image.full_box, margin=0) if crop_mode == "square" else image.full_box
        source = _Source(original := image.crop_padded(size, box), None, "full_image")
    else:
        relative_outline = (contour[:, 0] + 0.5) / SEGMENTATION_SIZE
        image_size = np.array([image.width, image.height])
        x0, y0, x1, y1 = box = _compute_crop_box(relative_outline * image_size, crop_mode, image.full_box)
        original = image.crop_padded(size, box)
        # The image is first reduced to the crop's scale, because `warpAffine` does not filter.
        width, height = np.ceil(image_size * min(max(size) / max(x1 - x0, y1 - y0), 1)).astype(int).tolist()
        source = _Source(image.crop((width, height)), relative_outline * (width, height), crop_mode)
    originals, indices = {0: original}, range(view_count)
    if source.crop_mode == "box":
        # Boxes vary, so no unchanged view is held out. The whole image counts too: it may be a region's own crop.
        originals = {view_count - 2: original, view_count - 1: image.crop(size)}
    crops = [originals[i] if i in originals else _create_view(source, size, i, view_count, rng) for i in indices]
    is_unchanged = np.isin(indices, list(originals))
    return Views(np.stack(crops), is_unchanged, ~is_unchanged & [_is_composite(source, index) for index in indices])


def _is_composite(source: _Source, index: int) -> bool:
    return source.outline is not None and index % _ORIGINAL_BACKGROUND_PERIOD > 0


def _compute_crop_box(outline: np.ndarray, crop_mode: CropMode, full_box: Box) -> Box:
    (x0, y0), (x1, y1) = outline.min(axis=0).tolist(), outline.max(axis=0).tolist()
    return {"full_image": full_box, "box": (x0, y0, x1, y1), "square": expand_to_square((x0, y0, x1, y1))}[crop_mode]


def _create_view(source: _Source, size: Size, index: int, view_count: int, rng: np.random.Generator) -> UInt8Array:
    if source.outline is not None:
        angle = 360 * (index + rng.uniform(-0.5, 0.5)) / view_count
    elif index >= HELD_OUT_VIEW_COUNT and index % _FREE_ANGLE_PERIOD:
        angle = rng.uniform(0, 360)
    else:  # Other angles fill the corners with reflections, which no camera observes.
        angle = 90 * (index if index < HELD_OUT_VIEW_COUNT else index // 2)
    is_loose = source.crop_mode == "box" and index % _LOOSE_BOX_PERIOD
    transform = _compute_transform(
        source, size, angle, rng.uniform(*_LOOSE_ZOOM_RANGE if is_loose else _ZOOM_RANGE), rng
    )
    border_mode = cv2.BORDER_REFLECT if source.outline is None else cv2.BORDER_REPLICATE  # Never a second object.
    view = cv2.warpAffine(source.pixels, transform, size, borderMode=border_mode).astype(np.float32)
    if source.outline is not None and _is_composite(source, index):
        view = _replace_background(view, cv2.transform(source.outline[None], transform)[0], rng)
    gains = rng.uniform(*_GAIN_RANGE) * (1 + rng.uniform(-_MAX_WARMTH, _MAX_WARMTH) * np.array([1, 0, -1]))
    view = np.asarray(cv2.transform(view, np.diag(gains)), np.float32).clip(0, 255)
    return view.astype(np.uint8) if index % 2 else degrade_resolution(view, rng)


def _compute_transform(source: _Source, size: Size, angle: float, zoom: float, rng: np.random.Generator) -> np.ndarray:
    """Return the affine map, shape (2, 3), that rotates and may mirror the object, and then crops it."""
    height, width = source.pixels.shape[:2]
    outline = np.array([(0, 0), (width - 1, height - 1)]) if source.outline is None else source.outline
    center = (outline.min(axis=0) + outline.max(axis=0)) / 2
    rotation = cv2.getRotationMatrix2D((0, 0), angle, 1)[:, :2] * (rng.choice((-1, 1)), 1)
    x0, y0, x1, y1 = _compute_crop_box(
        (outline - center) @ rotation.T + center, source.crop_mode, (0, 0, width, height)
    )
    scale = np.divide(size, (x1 - x0, y1 - y0))
    center_in_crop = (center - (x0, y0)) * scale + rng.uniform(-_MAX_SHIFT, _MAX_SHIFT, 2) * size
    linear = zoom * scale[:, None] * rotation
    return np.column_stack([linear, center_in_crop - linear @ center])


def _replace_background(view: np.ndarray, outline: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    height, width = view.shape[:2]

    def rasterize_outline(offset: np.ndarray, sigma: float) -> np.ndarray:
        mask = cv2.fillPoly(np.zeros((height, width), np.float32), [(outline + offset).round().astype(np.int32)], (1,))
        return cv2.GaussianBlur(mask, (0, 0), sigma)

    shadow = rasterize_outline(rng.uniform(-_MAX_SHADOW_OFFSET, _MAX_SHADOW_OFFSET, 2) * width, _SHADOW_BLUR * width)
    background = create_background((width, height), rng) * (1 - rng.uniform(0, _MAX_SHADOW_OPACITY) * shadow)[..., None]
    background *= rng.uniform(*_BACKGROUND_GAIN_RANGE, 3)
    # The outline includes a fringe of the original background, which a real object does not carry with it.
    kernel = np.ones((2 * round(rng.uniform(0, _MAX_EROSION) * width) + 1,) * 2, np.uint8)
    alpha = cv2.erode(rasterize_outline(np.zeros(2), 1), kernel)
    return cv2.blendLinear(view, background.clip(0, 255).astype(np.float32), alpha, 1 - alpha)
