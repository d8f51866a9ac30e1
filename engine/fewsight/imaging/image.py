"""Decoded pixels, and their conversion to the model's input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from fewsight.core.errors import BadFrame
from fewsight.core.geometry import Box, Size
from fewsight.core.typing import UInt8Array
from fewsight.imaging import _ops

ColorTransform = Callable[[UInt8Array], UInt8Array]  # From RGB pixels to RGB pixels.

_MIN_BOX_SIZE = 1e-3  # In pixels.


class Chroma(NamedTuple):
    """The chroma planes of a planar YUV image, and its color matrix.

    `planes` is U and V, each of shape (rows, columns, 1), or one interleaved plane of shape (rows, columns, 2). Each
    axis has the size of the luma plane, or half of it. The weights are those of red and blue in luma (Kr and Kb).
    """

    planes: tuple[UInt8Array, ...]
    red_weight: float
    blue_weight: float
    is_full_range: bool


@dataclass(slots=True)
class DecodedImage:
    """Pixels as the decoder produced them. Color conversion and rotation are applied to crops only.

    Attributes:
        pixels: Shape (rows, columns, channels). For the format "yuv", the luma plane.
        format: "bgr", "rgb", "bgrx", "gray", "nv12", "yuyv" or "yuv".
        width, height: The size of the upright image at full resolution, which is the frame of reference of all boxes.
        reduction: The factor by which the decoder downscaled `pixels`.
        to_srgb: The conversion from the image's color space, or None for sRGB.
        chroma: Only for the format "yuv".
        quarter_turns: The counterclockwise rotation that makes `pixels` upright, from 0 to 3.
    """

    pixels: UInt8Array
    format: str
    width: int
    height: int
    reduction: int = 1
    to_srgb: ColorTransform | None = None
    chroma: Chroma | None = None
    quarter_turns: int = 0

    @classmethod
    def from_bgr(cls, image: UInt8Array) -> "DecodedImage":
        """Wrap a grayscale, BGR or BGRA array in OpenCV's layout. Raises BadFrame for anything else."""
        if not isinstance(image, np.ndarray) or image.dtype != np.uint8:
            actual_type = image.dtype if isinstance(image, np.ndarray) else type(image).__name__
            raise BadFrame(f"expected an image as a uint8 NumPy array, got {actual_type}")
        pixels = image[..., None] if image.ndim == 2 else image
        if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or pixels.size == 0:
            raise BadFrame(f"expected an image of shape (height, width, 3), got {image.shape}")
        if pixels.shape[2] == 4:
            pixels = composite_on_white(pixels)
        height, width, channel_count = pixels.shape
        if pixels.strides[1:] != (channel_count, 1):
            pixels = np.ascontiguousarray(pixels)
        return cls(pixels, "gray" if channel_count == 1 else "bgr", width, height)

    @property
    def full_box(self) -> Box:
        return (0, 0, self.width, self.height)

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes + (sum(plane.nbytes for plane in self.chroma.planes) if self.chroma else 0)

    def clip(self, box: Sequence[float]) -> Box:
        """Return the intersection of `box` with the image. Raises BadFrame if it has no area."""
        x0, y0, x1, y1 = box
        clipped = (max(x0, 0), max(y0, 0), min(x1, self.width), min(y1, self.height))
        if clipped[2] - clipped[0] < _MIN_BOX_SIZE or clipped[3] - clipped[1] < _MIN_BOX_SIZE:
            raise BadFrame(f"the box {list(box)} has no area inside the {self.width}x{self.height} frame")
        return clipped

    def crop_into(self, box: Box, out: UInt8Array, *, allow_padding: bool = False) -> None:
        """Crop, resize and convert `box` into `out`, a contiguous sRGB array of shape (height, width, 3)."""
        _ops.crop_and_resize(self, box, out, allow_padding)
        if self.to_srgb:
            out[:] = self.to_srgb(out)

    def crop(self, size: Size, box: Box | None = None) -> UInt8Array:
        """Return `box`, which lies inside the image, or else the full image, as an sRGB array of `size`."""
        out = np.empty((size[1], size[0], 3), np.uint8)
        self.crop_into(box or self.full_box, out)
        return out

    def crop_padded(self, size: Size, box: Box) -> UInt8Array:
        """Like `crop`, for a box that may extend past the image. The padding replicates the edge pixels."""
        self.clip(box)
        out = np.empty((size[1], size[0], 3), np.uint8)
        self.crop_into(box, out, allow_padding=True)
        return out

    def to_bgr(self) -> UInt8Array:
        """Return a new upright BGR array in sRGB, at the decoded resolution."""
        if self.format == "bgr" and not self.to_srgb and not self.quarter_turns:
            return self.pixels.copy()
        width, height = -(-self.width // self.reduction), -(-self.height // self.reduction)
        pixels = self.crop((width, height))
        cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR, pixels)
        return pixels


def composite_on_white(pixels_with_alpha: UInt8Array) -> UInt8Array:
    """Blend with a white background, so that colors under transparent pixels cannot affect an embedding."""
    inverted, alpha = 255 - pixels_with_alpha[..., :3], np.repeat(pixels_with_alpha[..., 3:], 3, axis=2)
    return 255 - np.asarray(cv2.multiply(inverted, alpha, scale=1 / 255), np.uint8)
