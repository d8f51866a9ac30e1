"""Select the pooling that reduces a module's output to one vector for each image."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fewsight.core.errors import FewsightError
from fewsight.core.geometry import Size

_NCHW_SPATIAL_AXES = (2, 3)
_NHWC_SPATIAL_AXES = (1, 2)
_CLASS_TOKEN_NAME = re.compile(r"(cls|class)(_?(tokens?|emb|embed|embedding))?$")
_REMEDY = "pool it to shape (n, d) inside the module"


@dataclass(frozen=True)
class Pooling:
    """Averages over `axes`, or takes the first index of its one axis if `uses_class_token`. No axes: identity."""

    axes: tuple[int, ...] = ()
    uses_class_token: bool = False

    def __call__(self, features: Tensor) -> Tensor:
        if self.uses_class_token:
            return features.select(self.axes[0], 0)
        return features.mean(self.axes) if self.axes else features

    def __str__(self) -> str:
        return "the class token" if self.uses_class_token else f"the mean over axes {self.axes}"


class PooledModule(nn.Module):
    def __init__(self, module: nn.Module, pooling: Pooling) -> None:
        super().__init__()
        self.module, self.pooling = module, pooling

    def forward(self, pixels: Tensor) -> Tensor:
        return self.pooling(self.module(pixels))


def infer_pooling(module: nn.Module, size: Size) -> Pooling:
    """Return the pooling for the output of `module`, in evaluation mode, on inputs of `size`.

    A feature map, channels first or last, is averaged. Tokens give the class token if there is one, else their mean.

    Raises:
        FewsightError: If the module fails at `size`, its output is not one tensor, or the layout is ambiguous.
    """
    shape = _compute_output_shape(module, size)
    if len(shape) == 2:
        return Pooling()
    if len(shape) not in (3, 4):
        raise FewsightError(f"the module returns shape {shape} for one image; {_REMEDY}")
    varying_axes = _find_size_dependent_axes(module, size, shape)
    if len(shape) == 3:
        token_axis = 2 if varying_axes == (2,) else 1
        uses_class_token = _has_class_token(module) and not _is_patch_count(shape[token_axis], size)
        return Pooling((token_axis,), uses_class_token)
    layouts = (_NCHW_SPATIAL_AXES, _NHWC_SPATIAL_AXES)
    if varying_axes in layouts:
        return Pooling(varying_axes)
    candidates = [axes for axes in layouts if _is_spatial_grid(shape[axes[0]], shape[axes[1]], size)]
    if len(candidates) != 1:
        raise FewsightError(f"cannot determine the channel axis of the module's output, shape {shape}; {_REMEDY}")
    return Pooling(candidates[0])


@contextmanager
def report_input_size_error(size: Size) -> Iterator[None]:
    """Convert the failure of a forward pass at `size` to a FewsightError."""
    try:
        yield
    except Exception as error:  # Modules reject a size with any exception type, such as timm's AssertionError.
        raise FewsightError(
            f"the model fails on an RGB input of {size[0]}x{size[1]} ({type(error).__name__}: {error}). "
            "Use a --size that it supports, such as its native size."
        ) from error


@torch.no_grad()
def _compute_output_shape(module: nn.Module, size: Size) -> tuple[int, ...]:
    width, height = size
    with report_input_size_error(size):
        features = module(torch.zeros(1, 3, height, width))
    if not isinstance(features, Tensor):
        raise FewsightError(f"the module must return one tensor, not a {type(features).__name__}")
    return tuple(features.shape)


def _find_size_dependent_axes(module: nn.Module, size: Size, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the output axes that change when the input size doubles; none if the module has a fixed input size."""
    try:
        doubled_shape = _compute_output_shape(module, (2 * size[0], 2 * size[1]))
    except FewsightError:
        return ()
    return tuple(axis for axis, lengths in enumerate(zip(shape, doubled_shape, strict=False)) if len(set(lengths)) > 1)


def _has_class_token(module: nn.Module) -> bool:
    """Return whether a parameter is named like a class token, or has its usual shape, (1, 1, d)."""
    return any(
        _CLASS_TOKEN_NAME.search(name.lower()) or parameter.shape[:-1] == (1, 1)
        for name, parameter in module.named_parameters()
    )


def _is_patch_count(token_count: int, size: Size) -> bool:
    """Return whether square patches tile the input in exactly `token_count`, which leaves no room for a class token."""
    width, height = size
    common_divisor = math.gcd(width, height)
    patch_sizes = (divisor for divisor in range(1, common_divisor + 1) if common_divisor % divisor == 0)
    return any(token_count * patch_size**2 == width * height for patch_size in patch_sizes)


def _is_spatial_grid(row_count: int, column_count: int, size: Size) -> bool:
    """Return whether the grid is square, or has the input's aspect ratio up to one cell of rounding on each axis."""
    width, height = size
    return row_count == column_count or abs(row_count * width - column_count * height) < max(width, height)
