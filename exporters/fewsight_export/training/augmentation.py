"""Batched data augmentation. Pixels are from 0 to 1, shape (n, channels, height, width).

The limits below apply at `strength` 1, and scale linearly with it.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

# The bits of an index into the dihedral group: four rotations by 90 degrees, each with and without a reflection.
FLIP_VERTICAL, FLIP_HORIZONTAL, TRANSPOSE = 1, 2, 4
DIHEDRAL_COUNT = 8

_DRAWING_MAX_SCALE = 0.2
_DRAWING_MAX_SHEAR = 0.3
_DRAWING_MAX_ROTATION = math.radians(10)
_DRAWING_MAX_TRANSLATION = 4 / 105  # Two pixels of 105, in grid coordinates from -1 to 1.
_DRAWING_ELASTIC_STD = 0.04

_PHOTO_MEAN_ZOOM = 0.2  # The crop loses between 0 and twice this fraction of the size.
_PHOTO_MAX_LOG_ASPECT = 0.15
_PHOTO_MAX_ROTATION = math.radians(15)

_MAX_LOG_CHANNEL_GAIN = 0.06  # Small, because hue often separates similar classes.
_MAX_LOG_GAIN = 0.3
_MAX_BRIGHTNESS_OFFSET = 0.08

_CONTROL_GRID_SIZE = 5


def apply_dihedral(pixels: Tensor, transform_index: int) -> Tensor:
    """Apply one of the `DIHEDRAL_COUNT` symmetries to square images."""
    flip_axes = [axis for axis, bit in ((2, FLIP_VERTICAL), (3, FLIP_HORIZONTAL)) if transform_index & bit]
    pixels = pixels.flip(flip_axes) if flip_axes else pixels
    return pixels.transpose(2, 3) if transform_index & TRANSPOSE else pixels


def augment_drawings(pixels: Tensor, strength: float) -> Tensor:
    """Apply the affine distortions of Koch et al. (2015), each with probability 0.5, and an elastic deformation."""

    def sample_or_zero(limit: float) -> Tensor:
        return _sample_uniform(pixels, strength * limit) * (_sample_uniform(pixels, 1) > 0)

    zeros = torch.zeros_like(sample_or_zero(0))  # Advances the RNG; seeded results depend on it.
    scale_x, scale_y = (1 + sample_or_zero(_DRAWING_MAX_SCALE) for _ in range(2))
    shear_x, shear_y = (sample_or_zero(_DRAWING_MAX_SHEAR) for _ in range(2))
    translation = torch.stack([sample_or_zero(_DRAWING_MAX_TRANSLATION) for _ in range(2)], 1)
    rotation = _create_rotation_matrices(sample_or_zero(_DRAWING_MAX_ROTATION))
    shear = _stack_matrices(1 + zeros, shear_x, shear_y, 1 + zeros)
    scale = _stack_matrices(scale_x, zeros, zeros, scale_y)
    grid = _create_sampling_grid(rotation @ shear @ scale, translation, pixels, strength * _DRAWING_ELASTIC_STD)
    return functional.grid_sample(pixels, grid, padding_mode="border", align_corners=False)


def augment_photos(pixels: Tensor, strength: float) -> Tensor:
    """Apply a random resized crop, horizontal flip, rotation and color jitter."""
    crop_scale = 1 - (_sample_uniform(pixels, _PHOTO_MEAN_ZOOM) + _PHOTO_MEAN_ZOOM) * strength
    aspect = _sample_uniform(pixels, _PHOTO_MAX_LOG_ASPECT * strength).exp()
    flip_sign = _sample_uniform(pixels, 1).sign()
    zeros = torch.zeros_like(crop_scale)
    crop = _stack_matrices(crop_scale * aspect * flip_sign, zeros, zeros, crop_scale / aspect)
    translation = torch.stack([_sample_uniform(pixels, 1) for _ in range(2)], 1) * (1 - crop_scale[:, None])
    rotation = _create_rotation_matrices(_sample_uniform(pixels, _PHOTO_MAX_ROTATION * strength))
    grid = _create_sampling_grid(rotation @ crop, translation, pixels)
    return jitter_color(functional.grid_sample(pixels, grid, padding_mode="reflection", align_corners=False), strength)


def jitter_color(pixels: Tensor, strength: float) -> Tensor:
    """Apply a random gain, white balance and brightness offset to RGB `pixels`, in place, and return them."""
    log_channel_gains = torch.stack([_sample_uniform(pixels, _MAX_LOG_CHANNEL_GAIN * strength) for _ in range(3)], 1)
    gains = (_sample_uniform(pixels, _MAX_LOG_GAIN * strength)[:, None] + log_channel_gains).exp()[..., None, None]
    offsets = _sample_uniform(pixels, _MAX_BRIGHTNESS_OFFSET * strength)[:, None, None, None]
    return pixels.mul_(gains).add_(offsets).clamp_(0, 1)


def _sample_uniform(pixels: Tensor, limit: float) -> Tensor:
    """Return one value from U(-limit, limit) for each image."""
    return (2 * torch.rand(len(pixels), device=pixels.device) - 1) * limit


def _stack_matrices(*entries: Tensor) -> Tensor:
    """Build matrices of shape (n, 2, 2) from four entries of shape (n,), in row-major order."""
    return torch.stack(entries, 1).view(-1, 2, 2)


def _create_rotation_matrices(angles: Tensor) -> Tensor:
    return _stack_matrices(angles.cos(), -angles.sin(), angles.sin(), angles.cos())


def _create_sampling_grid(matrices: Tensor, translations: Tensor, pixels: Tensor, elastic_std: float = 0) -> Tensor:
    """Return a grid for `grid_sample`. Upsampling control points is much faster than `affine_grid` at full size."""
    affine = torch.cat([matrices, translations[..., None]], 2)
    control_shape = [len(affine), 1, _CONTROL_GRID_SIZE, _CONTROL_GRID_SIZE]
    control_points = functional.affine_grid(affine, control_shape, align_corners=True)
    control_points = (control_points + elastic_std * torch.randn_like(control_points)).permute(0, 3, 1, 2)
    row_weights, column_weights = (_compute_interpolation_weights(size).to(pixels.device) for size in pixels.shape[2:])
    return (row_weights @ control_points @ column_weights.T).permute(0, 2, 3, 1)


def _compute_interpolation_weights(size: int) -> Tensor:
    """Return the linear interpolation matrix from control points to pixels, shape (size, control_grid_size)."""
    positions = (torch.arange(size) + 0.5) / size * (_CONTROL_GRID_SIZE - 1)
    return (1 - (positions[:, None] - torch.arange(_CONTROL_GRID_SIZE)).abs()).relu()
