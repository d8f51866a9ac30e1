"""Infer how to pool a network's output from its shape. ONNX does not record which axis holds the channels."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from fewsight.core.errors import FewsightError
from fewsight.core.geometry import Size

PATCH_SIZES = (4, 8, 14, 16, 32, 64)
MAX_PREFIX_TOKENS = 8  # A class token, and any distillation or register tokens.
_GRID_TOLERANCE_CELLS = 1  # Rounding and unpadded convolutions change the aspect ratio of a feature map.


class OutputPooling(NamedTuple):
    """`average` is over all axes but the batch and `channel_axis`, which is 1 or the last axis."""

    method: Literal["flatten", "average", "class_token"]
    channel_axis: int = 1


def infer_output_pooling(feature_shape: Sequence[int], input_size: Size) -> OutputPooling:
    """Choose the pooling that reduces an output to one vector per image.

    Args:
        feature_shape: The output's shape without the batch axis.
        input_size: (width, height) of the input.

    Raises:
        FewsightError: The shape fits no known layout, or more than one.
    """
    if feature_shape and sum(length > 1 for length in feature_shape) <= 1:
        return OutputPooling("flatten")
    candidates = []
    if len(feature_shape) == 2:
        candidates = _match_token_layouts(feature_shape, input_size)
    elif len(feature_shape) == 3:
        candidates = _match_feature_map_layouts(feature_shape, input_size)
    if len(candidates) != 1:
        shape = ", ".join(["n", *map(str, feature_shape)])
        raise FewsightError(
            f"cannot determine the channel axis of the model's output, which has shape ({shape}) for "
            f"{input_size[0]}x{input_size[1]} images. Export the model with its pooling, so that the output has "
            "shape (n, d), or select such an output with --output-name"
        )
    return candidates[0]


def _match_feature_map_layouts(feature_shape: Sequence[int], input_size: Size) -> list[OutputPooling]:
    """A feature map is no larger than the input, and usually has its aspect ratio."""
    width, height = input_size
    tolerance = 0 if width == height else _GRID_TOLERANCE_CELLS * (width + height)
    fitting, proportional = [], []
    for channel_axis, (rows, columns) in ((1, feature_shape[1:]), (3, feature_shape[:2])):
        if rows <= height and columns <= width:
            fitting.append(OutputPooling("average", channel_axis))
            if abs(rows * width - columns * height) <= tolerance:
                proportional.append(fitting[-1])
    return proportional or fitting


def _match_token_layouts(feature_shape: Sequence[int], input_size: Size) -> list[OutputPooling]:
    """The token axis has one entry per patch, after any prefix tokens."""
    width, height = input_size
    patch_counts = {(width // size) * (height // size) for size in PATCH_SIZES} - {0}
    patch_counts |= {-(-width // size) * -(-height // size) for size in PATCH_SIZES}
    has_prefix_tokens = any(0 < feature_shape[0] - count <= MAX_PREFIX_TOKENS for count in patch_counts)
    if has_prefix_tokens and feature_shape[0] not in patch_counts:
        return [OutputPooling("class_token", channel_axis=2)]
    token_counts = {2: feature_shape[0], 1: feature_shape[1]}  # By channel axis.
    return [OutputPooling("average", axis) for axis, count in token_counts.items() if count in patch_counts]
