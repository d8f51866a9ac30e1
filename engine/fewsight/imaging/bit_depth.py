"""Scale 16-bit samples to 8 bits. Industrial cameras store 10, 12 or 14-bit values in them, unscaled."""

import functools
import logging
from typing import cast

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile

from fewsight.core.errors import BadFrame
from fewsight.core.typing import UInt8Array
from fewsight.imaging.image import composite_on_white

_FULL_DEPTH = 16
_PARTIAL_DEPTHS = (8, 10, 12, 14)
_MAX_PARTIAL_HIGH_BYTE = 2 ** (_PARTIAL_DEPTHS[-1] - 8) - 1
_BYTE_REPLICATION_FACTOR = 257  # 8-bit values that were scaled to 16 bits are multiples of this.
_PNG_BIT_DEPTH_OFFSET = 24

log = logging.getLogger(__name__)


def read_wide_samples(image: Image.Image, content: bytes | memoryview) -> np.ndarray | None:
    """Return the uint16 samples of a loaded image, with 1, 3 (RGB) or 4 (RGBA) channels.

    Returns None where Pillow's 8-bit pixels are correct. For color, Pillow keeps only the high byte of each sample.
    """
    if image.mode.startswith("I"):
        samples = np.asarray(image)[..., None]
        return samples if samples.dtype == np.uint16 else samples.clip(0, 2**_FULL_DEPTH - 1).astype(np.uint16)
    if image.mode not in ("RGB", "RGBA") or not _has_16_bit_color(image, content):
        return None
    if np.array(image.getextrema())[:3].max() > _MAX_PARTIAL_HIGH_BYTE:
        return None
    decoded = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if decoded is None or decoded.dtype != np.uint16 or decoded.shape[2:] not in ((3,), (4,)):
        raise BadFrame("cannot decode the image: its 16-bit samples are in an unsupported layout; save it with 8 bits")
    return cv2.cvtColor(decoded, cv2.COLOR_BGR2RGB if decoded.shape[2] == 3 else cv2.COLOR_BGRA2RGBA, decoded)


def decode_scaled_ppm(image: ImageFile.ImageFile, content: bytes | memoryview) -> UInt8Array | None:
    """Decode a binary PPM whose maximum value is not 255, for which Pillow has a Python loop. None for other files."""
    if image.format != "PPM" or image.mode not in ("L", "I", "RGB") or image.tile[0].codec_name != "ppm":
        return None
    max_value, shape = cast(tuple, image.tile[0].args)[-1], (image.height, image.width, len(image.getbands()))
    samples = np.frombuffer(content, ">u2" if max_value > 255 else "u1", int(np.prod(shape)), image.tile[0].offset)
    if max_value == 2**_FULL_DEPTH - 1:
        return scale_to_8_bits(samples.reshape(shape), image)
    levels = np.rint(np.arange(2**_FULL_DEPTH).clip(0, max_value) * (255 / max_value)).astype(np.uint8)
    return levels[samples].reshape(shape)


def scale_to_8_bits(samples: np.ndarray, image: Image.Image) -> UInt8Array:
    """Return opaque grayscale or RGB pixels for the result of `read_wide_samples`."""
    has_alpha = samples.shape[2] == 4
    colors = samples[..., :3]
    is_transparent = (
        colors == image.info["transparency"] if image.mode[0] == "I" and image.has_transparency_data else None
    )
    bit_depth = _infer_bit_depth(colors, image)
    pixels = _keep_high_bits(colors, bit_depth)
    if is_transparent is not None:
        pixels[is_transparent] = 255
    if not has_alpha:
        return pixels
    alpha = samples[..., 3:]
    alpha_depth = bit_depth if alpha.max() < 2**bit_depth else _FULL_DEPTH
    return composite_on_white(np.concatenate([pixels, _keep_high_bits(alpha, alpha_depth)], axis=2))


def _keep_high_bits(samples: np.ndarray, bit_depth: int) -> UInt8Array:
    return np.right_shift(samples, bit_depth - 8, out=np.empty(samples.shape, np.uint8), casting="unsafe")


def _get_tiff_tag(image: Image.Image, tag: int) -> int:
    """Return the largest value of a tag that has one for each channel, or 0 if it is absent."""
    return int(np.max(getattr(image, "tag_v2", {}).get(tag, 0)))


def _has_16_bit_color(image: Image.Image, content: bytes | memoryview) -> bool:
    if image.format == "PNG":
        return content[_PNG_BIT_DEPTH_OFFSET] == _FULL_DEPTH
    return _get_tiff_tag(image, ExifTags.Base.BitsPerSample) == _FULL_DEPTH


def _infer_bit_depth(samples: np.ndarray, image: Image.Image) -> int:
    """Return the depth that the file declares, or else the smallest that holds its values."""
    max_value = int(samples.max())
    candidates = [depth for depth in _PARTIAL_DEPTHS if max_value < 2**depth]
    if not candidates:
        return _FULL_DEPTH
    declared_depths = (
        _get_tiff_tag(image, ExifTags.Base.BitsPerSample),
        _get_tiff_tag(image, ExifTags.Base.MaxSampleValue).bit_length(),
    )
    for depth in declared_depths:
        if depth in candidates:
            return depth
    if not (samples % _BYTE_REPLICATION_FACTOR).any():
        return _FULL_DEPTH
    _warn_of_inferred_depth(image.size, candidates[0])
    return candidates[0]


@functools.lru_cache(64)  # Once for each size and depth, not for each frame of a camera.
def _warn_of_inferred_depth(size: tuple[int, int], bit_depth: int) -> None:
    log.warning(
        "a 16-bit %dx%d image has no value above %d, so it and others like it are read as %d-bit data. That brightens "
        "an image that is only dark; to avoid the guess, save with 8 bits, or as TIFF with MaxSampleValue",
        *size,
        2**bit_depth - 1,
        bit_depth,
    )
