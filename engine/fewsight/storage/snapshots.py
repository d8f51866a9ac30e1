"""Encode the crop that the model received as a JPEG, in the object's true aspect ratio."""

import cv2
import numpy as np
import simplejpeg

from fewsight.core.geometry import Size
from fewsight.imaging.encoding import encode_jpeg
from fewsight.imaging.image import DecodedImage
from fewsight.tracking.observations import ObjectCrop

_MAX_SIDE = 1024
_QUALITY = 95


def encode_snapshot(crop: ObjectCrop) -> bytes:
    """For a crop that is likely to be enrolled: it changes the embedding the least."""
    resized = cv2.resize(crop.pixels, _compute_size(crop), interpolation=cv2.INTER_CUBIC)
    return encode_jpeg(np.asarray(resized, np.uint8), _QUALITY)


def encode_snapshot_fast(crop: ObjectCrop) -> bytes:
    """With linear interpolation and chroma subsampling, it takes half the time of `encode_snapshot`."""
    height, width = crop.pixels.shape[:2]
    size = _compute_size(crop)
    pixels = np.ascontiguousarray(crop.pixels)
    resized = pixels if size == (width, height) else DecodedImage(pixels, "rgb", width, height).crop(size)
    return simplejpeg.encode_jpeg(resized, _QUALITY, "RGB", "420", fastdct=False)


def _compute_size(crop: ObjectCrop) -> Size:
    height, width = crop.pixels.shape[:2]
    x0, y0, x1, y1 = crop.detection.crop_box
    stretch = (x1 - x0) / (y1 - y0) * height / width
    return min(round(width * max(stretch, 1)), _MAX_SIDE), min(round(height / min(stretch, 1)), _MAX_SIDE)
