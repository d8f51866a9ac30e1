"""JPEG encoding."""

import numpy as np
import simplejpeg

from fewsight.core.geometry import Box
from fewsight.core.typing import UInt8Array
from fewsight.imaging.image import DecodedImage


def encode_jpeg(rgb: UInt8Array, quality: int) -> bytes:
    """Encode without chroma subsampling, which would shift the image's embedding."""
    return simplejpeg.encode_jpeg(np.ascontiguousarray(rgb), quality, "RGB", "444", fastdct=False)


def encode_resized_jpeg(image: DecodedImage, max_side: int, quality: int, box: Box | None = None) -> bytes:
    """Encode `box`, or else the full image, downscaled so that neither side exceeds `max_side`."""
    x0, y0, x1, y1 = box = image.clip(box or image.full_box)
    scale = min(1, max_side / max(x1 - x0, y1 - y0))
    size = max(1, round((x1 - x0) * scale)), max(1, round((y1 - y0) * scale))
    return encode_jpeg(image.crop(size, box), quality)
