"""Fit a frame into a detector's input, and map boxes back."""

from typing import NamedTuple

import cv2
import numpy as np

from fewsight.config.detector import ResizeMode
from fewsight.core.geometry import Size
from fewsight.core.typing import UInt8Array
from fewsight.imaging.image import DecodedImage

PADDING = 114  # The gray level that all YOLO families are trained with.
MAX_FILL_DISTORTION = 1.4  # The largest change of aspect ratio in the mode "fill".


class InputTransform(NamedTuple):
    """A frame's pixel (x, y) is at `scale * (x, y) + offset` in the input, where the frame covers `size`.

    If `is_transposed`, x and y are swapped first.
    """

    scale: tuple[float, float]
    offset: tuple[int, int]
    size: Size
    is_transposed: bool


def compute_letterbox_scale(image_size: Size, input_size: Size) -> float:
    return min(input_size[0] / image_size[0], input_size[1] / image_size[1])


def compute_input_transform(image_size: Size, input_size: Size, mode: ResizeMode) -> InputTransform:
    (width, height), (input_width, input_height) = image_size, input_size
    is_transposed = mode == "fill" and (width - height) * (input_width - input_height) < 0
    if is_transposed:
        width, height = height, width
    max_distortion = {"stretch": np.inf, "fill": MAX_FILL_DISTORTION}.get(mode, 1)
    max_scale = max_distortion * compute_letterbox_scale((width, height), input_size)
    scale = (min(input_width / width, max_scale), min(input_height / height, max_scale))
    size = (max(1, round(scale[0] * width)), max(1, round(scale[1] * height)))
    offset = ((input_width - size[0]) // 2, (input_height - size[1]) // 2) if mode == "letterbox" else (0, 0)
    return InputTransform(scale, offset, size, is_transposed)


def letterbox(image: DecodedImage, input_size: Size, mode: ResizeMode = "pad") -> UInt8Array:
    """Return `image` as an RGB array of `input_size`."""
    _, (left, top), size, is_transposed = compute_input_transform((image.width, image.height), input_size, mode)
    resized = np.asarray(cv2.transpose(image.crop(size[::-1])), np.uint8) if is_transposed else image.crop(size)
    if size == input_size:
        return resized
    pixels = np.full((input_size[1], input_size[0], 3), PADDING, np.uint8)
    pixels[top : top + size[1], left : left + size[0]] = resized
    return pixels


def map_boxes_to_frame(boxes: np.ndarray, image_size: Size, input_size: Size, mode: ResizeMode) -> np.ndarray:
    """Convert `boxes`, shape (n, 4), from input pixels to the frame's. They are not clipped."""
    scale, offset, _, is_transposed = compute_input_transform(image_size, input_size, mode)
    boxes = (boxes - (*offset, *offset)) / (*scale, *scale)
    return boxes[:, [1, 0, 3, 2]] if is_transposed else boxes
