"""Conversion from ICC profiles to sRGB.

Phones save Display P3. Interpreted as sRGB it loses saturation, enough to confuse similar products.
"""

import functools
import io

import numpy as np
from PIL import Image, ImageCms

from fewsight.config.limits import MAX_PROFILE_BYTES
from fewsight.core.typing import UInt8Array
from fewsight.imaging.image import ColorTransform

# A profile that changes no color of this 6x6x6 grid by more than the tolerance is sRGB, whatever its name.
_PROBE_COLORS = (51 * np.indices((6, 6, 6)).reshape(3, 1, -1).T).astype(np.uint8)
_SRGB_TOLERANCE = 2


def get_color_transform(icc_profile: object) -> ColorTransform | None:
    """Return the conversion of RGB arrays from `icc_profile` to sRGB, or None if none applies."""
    transform = get_profile_transform(icc_profile, "RGB")
    return functools.partial(_apply_transform, transform) if transform else None


def get_profile_transform(icc_profile: object, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if the profile is absent, malformed, too large, not for `mode`, or equivalent to sRGB."""
    is_usable = isinstance(icc_profile, bytes) and 0 < len(icc_profile) <= MAX_PROFILE_BYTES
    return _build_transform(icc_profile, mode) if is_usable else None


@functools.lru_cache(8)
def _build_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(io.BytesIO(icc_profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    if mode != "RGB":
        return transform
    deviation = np.abs(_apply_transform(transform, _PROBE_COLORS).astype(int) - _PROBE_COLORS).max()
    return transform if deviation > _SRGB_TOLERANCE else None


def _apply_transform(transform: ImageCms.ImageCmsTransform, rgb: UInt8Array) -> UInt8Array:
    return np.asarray(transform.apply(Image.fromarray(rgb)))
