"""Crop gallery images as the camera's detector crops objects, so that their embeddings are comparable."""

import cv2
import numpy as np

from fewsight.core.detections import CropMode
from fewsight.core.geometry import Box, Size, expand_to_square
from fewsight.core.typing import UInt8Array
from fewsight.detection.contours import compute_bounding_box, find_object_contours
from fewsight.gallery.embedding import IDENTITY_TRANSFORM, GalleryTransform
from fewsight.imaging.image import DecodedImage

# Segmentation. Lengths are in pixels of the downscaled image, and gradients in 8-bit intensity levels.
SEGMENTATION_SIZE = (96, 96)
_GRABCUT_MARGIN = 2
_GRABCUT_ITERATIONS = 2
_GRABCUT_MODEL_SHAPE = (1, 65)  # Required by OpenCV.
_BORDER_WIDTH = 2 * _GRABCUT_MARGIN
_KERNEL_SIZE = 3
_KERNEL = np.ones((_KERNEL_SIZE, _KERNEL_SIZE), np.uint8)
_MAX_BACKGROUND_GRADIENT = 6
_MIN_EDGE_GRADIENT = 16
_MIN_OBJECT_AREA_FRACTION = 0.004
_MAX_BORDER_FOREGROUND_FRACTION = 0.1  # Above this, the image truncates the object.
_MAX_SECOND_OBJECT_AREA_RATIO = 0.2
_MIN_CONTOUR_EDGE_FRACTION = 0.85  # Below this, the contour cuts through the object.

# Augmentation. Intensities are 8-bit levels.
_BACKGROUND_COUNT = 2
_TEXTURE_GRID_SIZES = (4, 16, 64)
_TEXTURE_STD_RANGE = (3, 18)
_BACKGROUND_BRIGHTNESS_RANGE = (40, 200)
_BACKGROUND_TINT_RANGE = (-25, 25)
_DOWNSCALE_RANGE = (0.45, 0.9)
_SENSOR_NOISE_STD = 2
_MAX_ZOOM = 3


def segment_object(image: DecodedImage) -> np.ndarray | None:
    """Return the contour, at `SEGMENTATION_SIZE`, of a single object on a uniform background, or else None."""
    thumbnail = image.crop(SEGMENTATION_SIZE)
    gradient = cv2.morphologyEx(cv2.medianBlur(thumbnail, _KERNEL_SIZE), cv2.MORPH_GRADIENT, _KERNEL).max(axis=2)
    is_border = np.ones(gradient.shape, bool)
    is_border[_BORDER_WIDTH:-_BORDER_WIDTH, _BORDER_WIDTH:-_BORDER_WIDTH] = False
    if np.median(gradient[is_border]) > _MAX_BACKGROUND_GRADIENT or gradient.max() <= _MIN_EDGE_GRADIENT:
        return None
    foreground = _compute_foreground_mask(thumbnail)
    contours = find_object_contours(foreground, min_area_fraction=_MIN_OBJECT_AREA_FRACTION)
    if not contours or np.count_nonzero(foreground[is_border]) > _MAX_BORDER_FOREGROUND_FRACTION * is_border.sum():
        return None
    largest = contours[0]
    if len(contours) > 1 and cv2.contourArea(contours[1]) > _MAX_SECOND_OBJECT_AREA_RATIO * cv2.contourArea(largest):
        return None
    x, y = largest[:, 0].T
    return largest if (gradient[y, x] > _MIN_EDGE_GRADIENT).mean() >= _MIN_CONTOUR_EDGE_FRACTION else None


def _compute_foreground_mask(thumbnail: UInt8Array) -> np.ndarray:
    height, width = thumbnail.shape[:2]
    pixel_labels = np.zeros((height, width), np.uint8)
    rectangle = (_GRABCUT_MARGIN, _GRABCUT_MARGIN, width - 2 * _GRABCUT_MARGIN, height - 2 * _GRABCUT_MARGIN)
    background_model, foreground_model = np.zeros(_GRABCUT_MODEL_SHAPE), np.zeros(_GRABCUT_MODEL_SHAPE)
    cv2.setRNGSeed(0)  # GrabCut is initialized by k-means. OpenCV's generator is thread-local.
    cv2.grabCut(
        thumbnail,
        pixel_labels,
        rectangle,
        background_model,
        foreground_model,
        _GRABCUT_ITERATIONS,
        cv2.GC_INIT_WITH_RECT,
    )
    is_foreground = np.isin(pixel_labels, (cv2.GC_FGD, cv2.GC_PR_FGD))
    return cv2.morphologyEx(is_foreground * np.uint8(255), cv2.MORPH_OPEN, _KERNEL)  # Removes thin background lines.


def _create_box_crops(image: DecodedImage, size: Size, _: np.random.Generator) -> UInt8Array:
    """A detector's box may be loose or tight, so return both the object's bounding box and the full image."""
    boxes = [image.full_box]
    if (contour := segment_object(image)) is not None:
        boxes.insert(0, compute_bounding_box(contour, SEGMENTATION_SIZE, image))
    return np.stack([image.crop(size, box) for box in boxes])


def _create_square_crops(image: DecodedImage, size: Size, rng: np.random.Generator) -> UInt8Array:
    """The background affects an embedding more than the crop box does, so also composite the object onto others."""
    contour = segment_object(image)
    if contour is None:
        return image.crop_padded(size, expand_to_square(image.full_box, margin=0))[None]
    crop_box = expand_to_square(compute_bounding_box(contour, SEGMENTATION_SIZE, image))
    crop = image.crop_padded(size, crop_box)
    alpha = compute_alpha_mask(contour, image, crop_box, size)
    composites = [crop * alpha + create_background(size, rng) * (1 - alpha) for _ in range(_BACKGROUND_COUNT)]
    return np.stack([crop, *(degrade_resolution(variant, rng) for variant in (crop, *composites))])


def compute_alpha_mask(contour: np.ndarray, image: DecodedImage, crop_box: Box, size: Size) -> np.ndarray:
    """Return the fraction of each crop pixel that the object covers, shape (height, width, 3)."""
    mask = cv2.fillPoly(np.zeros(SEGMENTATION_SIZE, np.uint8), [contour], (255,))
    box_scale = np.tile(np.divide(SEGMENTATION_SIZE, (image.width, image.height)), 2)
    x0, y0, x1, y1 = np.multiply(crop_box, box_scale).tolist()
    return DecodedImage.from_bgr(np.asarray(mask, np.uint8)).crop_padded(size, (x0, y0, x1, y1)) / 255


def create_background(size: Size, rng: np.random.Generator) -> np.ndarray:
    grid_size = rng.choice(_TEXTURE_GRID_SIZES)
    noise = rng.normal(0, rng.uniform(*_TEXTURE_STD_RANGE), (grid_size, grid_size))
    texture = cv2.resize(noise, size, interpolation=cv2.INTER_CUBIC)
    return rng.uniform(*_BACKGROUND_BRIGHTNESS_RANGE) + rng.uniform(*_BACKGROUND_TINT_RANGE, 3) + texture[..., None]


def degrade_resolution(crop: np.ndarray, rng: np.random.Generator) -> UInt8Array:
    """Simulate a distant object: downscale, add sensor noise, and upscale."""
    scale = rng.uniform(*_DOWNSCALE_RANGE)
    downscaled = cv2.resize(crop, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    noisy = (downscaled + rng.normal(0, _SENSOR_NOISE_STD, downscaled.shape)).clip(0, 255).astype(np.uint8)
    height, width = crop.shape[:2]
    return np.asarray(cv2.resize(noisy, (width, height)), np.uint8)


GALLERY_TRANSFORMS: dict[CropMode, GalleryTransform] = {
    "full_image": IDENTITY_TRANSFORM,
    "box": GalleryTransform("-box-1", _create_box_crops, averages_crops=True, max_zoom=_MAX_ZOOM),
    "square": GalleryTransform("-square-1", _create_square_crops, averages_crops=True, max_zoom=_MAX_ZOOM),
}
