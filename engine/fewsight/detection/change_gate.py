"""Decide whether a frame needs a run of its detector's model."""

from typing import NamedTuple

import cv2

from fewsight.core.geometry import Size
from fewsight.core.typing import UInt8Array
from fewsight.imaging.image import DecodedImage

_THUMBNAIL_SIZE = (80, 60)  # A cell is smaller than any object that a detector finds, and averages out sensor noise.
# Limits on the largest difference of a cell, in intensity levels. The mean difference estimates the noise.
_BASE_DIFFERENCE, _DIFFERENCE_PER_NOISE_LEVEL, _MAX_DIFFERENCE = 4, 6, 16
_MAX_REUSE_S = 2.0  # Bounds the delay for a change that stays below those limits.


class FrameSignature(NamedTuple):
    thumbnail: UInt8Array
    frame_size: Size


def compute_frame_signature(image: DecodedImage) -> FrameSignature:
    """The costly part of the gate. It has no state, so it may run in any order."""
    return FrameSignature(image.crop(_THUMBNAIL_SIZE), (image.width, image.height))


class FrameChangeGate:
    """The gate of one stream. Frames are compared with the last one that passed, so a slow change accumulates."""

    def __init__(self) -> None:
        self._reference: FrameSignature | None = None
        self._timestamp = 0.0

    def reset(self) -> None:
        """Let the next frame pass."""
        self._reference = None

    def has_changed(self, signature: FrameSignature, timestamp: float) -> bool:
        """Return False if the detections of the last frame that passed are still valid. Call it in frame order."""
        is_recent = 0 <= timestamp - self._timestamp < _MAX_REUSE_S
        if self._reference is not None and is_recent and _are_equivalent(self._reference, signature):
            return False
        self._reference, self._timestamp = signature, timestamp
        return True


def _are_equivalent(first: FrameSignature, second: FrameSignature) -> bool:
    max_difference = cv2.norm(first.thumbnail, second.thumbnail, cv2.NORM_INF)
    if max_difference > _MAX_DIFFERENCE or first.frame_size != second.frame_size:
        return False
    noise_level = cv2.norm(first.thumbnail, second.thumbnail, cv2.NORM_L1) / first.thumbnail.size
    return max_difference <= _BASE_DIFFERENCE + _DIFFERENCE_PER_NOISE_LEVEL * noise_level
