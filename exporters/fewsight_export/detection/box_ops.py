"""Tensor operations on xyxy boxes: delta coding, clipping, class-agnostic NMS and RoIAlign."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision import ops

from fewsight.core.geometry import Size

_MAX_LOG_SCALE = math.log(1000 / 16)  # Detectron's limit, which keeps exp() finite.
_CLASS_AGNOSTIC_NMS_IOU = 0.35
_MIN_BACKGROUND_PROBABILITY = 1e-30
_SAMPLING_RATIO = 2  # RoIAlign samples per bin, along each axis.


class BoxCoder(NamedTuple):
    """The R-CNN box parameterization (dx, dy, dw, dh). All arguments and results have shape (box_count, 4)."""

    center_weight: float
    size_weight: float

    def encode(self, target_boxes: Tensor, reference_boxes: Tensor) -> Tensor:
        """Return the deltas that transform `reference_boxes` into `target_boxes`."""
        target_centers, target_sizes = _get_centers_and_sizes(target_boxes)
        centers, sizes = _get_centers_and_sizes(reference_boxes)
        center_deltas = self.center_weight * (target_centers - centers) / sizes
        return torch.cat([center_deltas, self.size_weight * (target_sizes / sizes).log()], 1)

    def decode(self, deltas: Tensor, reference_boxes: Tensor) -> Tensor:
        """Apply `deltas` to `reference_boxes`."""
        reference_centers, reference_sizes = _get_centers_and_sizes(reference_boxes)
        centers = deltas[:, :2] / self.center_weight * reference_sizes + reference_centers
        half_sizes = 0.5 * ((deltas[:, 2:] / self.size_weight).clamp(max=_MAX_LOG_SCALE).exp() * reference_sizes)
        return torch.cat([centers - half_sizes, centers + half_sizes], 1)


def _get_centers_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    sizes = boxes[:, 2:] - boxes[:, :2]
    return boxes[:, :2] + 0.5 * sizes, sizes


def clip_boxes(boxes: Tensor, image_size: Size) -> Tensor:
    """Clip `boxes` to the image, keeping a width and height of at least one pixel."""
    limits = boxes.new_tensor(image_size)
    top_left = torch.minimum(boxes[:, :2].relu(), limits - 1)
    return torch.cat([top_left, torch.maximum(torch.minimum(boxes[:, 2:], limits), top_left + 1)], 1)


def apply_class_agnostic_nms(boxes: Tensor, probabilities: Tensor) -> tuple[Tensor, Tensor]:
    """Return the kept boxes and their class probabilities, without the last (background) column."""
    # Rank by odds: foreground probabilities near 1 would round to ties in float32.
    foreground_odds = probabilities[:, :-1].sum(1) / probabilities[:, -1].clamp(min=_MIN_BACKGROUND_PROBABILITY)
    keep = ops.nms(boxes, foreground_odds, _CLASS_AGNOSTIC_NMS_IOU)
    return boxes[keep], probabilities[:, :-1][keep]


def roi_align(feature_maps: Tensor, boxes: Sequence[Tensor], output_size: int) -> Tensor:
    """Pool each image's `boxes`, given in feature map cells, from `feature_maps` (batch_size, channels, height, width).

    Returns shape (total_box_count, output_size**2, channels).
    """
    # torchvision's CPU kernel is slower than a matrix product, and its CUDA backward pass is nondeterministic.
    if feature_maps.is_cuda and not torch.are_deterministic_algorithms_enabled():
        return roi_align_torchvision(feature_maps, boxes, output_size)
    pooled = [
        _roi_align_matmul(feature_map, image_boxes, output_size)
        for feature_map, image_boxes in zip(feature_maps, boxes, strict=True)
    ]
    return torch.cat(pooled)


def roi_align_torchvision(feature_maps: Tensor, boxes: Sequence[Tensor], output_size: int) -> Tensor:
    """Compute `roi_align` with torchvision's kernel."""
    pooled = ops.roi_align(feature_maps.float(), list(boxes), output_size, sampling_ratio=_SAMPLING_RATIO, aligned=True)
    return pooled.flatten(2).transpose(1, 2)


def _roi_align_matmul(feature_map: Tensor, boxes: Tensor, output_size: int) -> Tensor:
    """Compute `roi_align` for one image, as the product of bilinear weights and the flattened feature map."""
    channels, height, width = feature_map.shape
    sample_count = _SAMPLING_RATIO * output_size
    sample_fractions = (torch.arange(sample_count, device=boxes.device) + 0.5) / sample_count

    def compute_axis_weights(starts: Tensor, ends: Tensor, cell_count: int) -> Tensor:
        """Return the weight of each cell in each bin, shape (box_count, output_size, cell_count)."""
        positions = (starts[:, None] + (ends - starts)[:, None] * sample_fractions - 0.5).clamp(0, cell_count - 1)
        sample_weights = (1 - (positions[..., None] - torch.arange(cell_count, device=boxes.device)).abs()).relu()
        return sample_weights.view(-1, output_size, _SAMPLING_RATIO, cell_count).mean(2).to(feature_map.dtype)

    x0, y0, x1, y1 = boxes.unbind(1)
    y_weights, x_weights = compute_axis_weights(y0, y1, height), compute_axis_weights(x0, x1, width)
    weights = (y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]).reshape(-1, height * width)
    return (weights @ feature_map.flatten(1).T).view(-1, output_size**2, channels)
