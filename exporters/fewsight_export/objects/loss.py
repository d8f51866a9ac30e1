"""Every cell on an object regresses its box. The score learns whether that box is central and correct."""

from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fewsight_export.objects.network import OUTPUT_STRIDE, get_cell_centers
from fewsight_export.objects.synthesis.scenes import Scene

_CENTER_SIGMA = 0.2  # As a fraction of the box's side.
_MIN_REGRESSION_WEIGHT = 0.08  # Relative to an object's central cell.
_IOU_RAMP = (0.25, 0.75)  # The score's target rises from 0 to 1 over this range of IoU.
_REFERENCE_CELL_COUNT = 30  # Objects that cover more cells get a lower score weight in each.
_SCORE_WEIGHT_RANGE = (0.2, 2.0)
_SCORE_LOSS_WEIGHT = 0.5
# Large objects are rare, so they count more.
_REFERENCE_AREA, _AREA_EXPONENT, _OBJECT_WEIGHT_RANGE = 56**2, 0.35, (0.7, 2.5)
_EPSILON = 1e-6


class Targets(NamedTuple):
    """Each has the shape (rows, columns), with a last axis of 4 for `boxes`, and a first one in a batch.

    Attributes:
        boxes: The box of the object that the cell lies on.
        centrality: 1 at the object's most central cell, and 0 on the background.
        box_weights: On each object they sum to its weight, which grows with its size.
    """

    boxes: Tensor
    centrality: Tensor
    box_weights: Tensor
    score_weights: Tensor


def create_targets(scene: Scene) -> Targets:
    """Assign cells by the objects' masks, because the boxes of slanted and touching objects overlap."""
    centers = np.s_[OUTPUT_STRIDE // 2 :: OUTPUT_STRIDE, OUTPUT_STRIDE // 2 :: OUTPUT_STRIDE]
    dilated = cv2.dilate(scene.instance_map, np.ones((OUTPUT_STRIDE - 3,) * 2, np.uint8))  # For thin objects.
    owners = torch.from_numpy(
        np.where(scene.instance_map[centers], scene.instance_map[centers], dilated[centers])
    ).long()
    is_object, ids = owners > 0, owners.flatten()
    boxes = torch.cat([torch.tensor([[0.0, 0, 1, 1]]), torch.from_numpy(scene.boxes)])[owners]

    def reduce_by_object(values: Tensor, reduction: str) -> Tensor:
        return torch.zeros(len(scene.boxes) + 1).scatter_reduce(0, ids, values.flatten(), reduction)[owners] + _EPSILON

    sides = (boxes[..., 2:] - boxes[..., :2]).clamp(min=2 * OUTPUT_STRIDE)
    offsets = (get_cell_centers(owners[None]) - (boxes[..., :2] + boxes[..., 2:]) / 2) / sides
    centrality = torch.exp(-offsets.square().sum(-1) / (2 * _CENTER_SIGMA**2)) * is_object
    centrality /= reduce_by_object(centrality, "amax")
    box_weights = (centrality + _MIN_REGRESSION_WEIGHT) * is_object
    cell_counts = reduce_by_object(is_object.float(), "sum")
    score_weights = (_REFERENCE_CELL_COUNT / cell_counts).sqrt().clamp(*_SCORE_WEIGHT_RANGE)
    object_weights = ((sides.prod(-1) / _REFERENCE_AREA) ** _AREA_EXPONENT).clamp(*_OBJECT_WEIGHT_RANGE)
    box_weights *= object_weights / reduce_by_object(box_weights, "sum")
    return Targets(boxes, centrality, box_weights, (score_weights * object_weights).where(is_object, 1))


def compute_loss(boxes: Tensor, logits: Tensor, targets: Targets) -> Tensor:
    """Return the sum of the GIoU loss and the quality focal loss, for a batch of `ObjectNetwork` outputs."""
    # An object in a crowd counts less than a lone one, but not so little that crowds are ignored.
    object_counts = targets.box_weights.sum((1, 2), keepdim=True)
    scene_weights = (object_counts + 2).rsqrt()
    iou, generalized_iou = _compute_ious(boxes, targets.boxes)
    correctness = ((iou.detach() - _IOU_RAMP[0]) / (_IOU_RAMP[1] - _IOU_RAMP[0])).clamp(0, 1)
    expected_scores = targets.centrality * correctness
    score_losses = functional.binary_cross_entropy_with_logits(logits, expected_scores, reduction="none")
    score_losses = score_losses * (logits.sigmoid() - expected_scores).square() * targets.score_weights
    losses = (1 - generalized_iou) * targets.box_weights + _SCORE_LOSS_WEIGHT * score_losses
    return (losses * scene_weights).sum() / (object_counts * scene_weights).sum().clamp(min=1)


def _compute_ious(boxes: Tensor, true_boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the IoU and the generalized IoU of corresponding boxes."""

    def compute_area(start: Tensor, end: Tensor) -> Tensor:
        width, height = (end - start).clamp(min=0).unbind(-1)
        return width * height

    (start, end), (true_start, true_end) = boxes.split(2, -1), true_boxes.split(2, -1)
    intersection = compute_area(start.maximum(true_start), end.minimum(true_end))
    union = compute_area(start, end) + compute_area(true_start, true_end) - intersection
    hull = compute_area(start.minimum(true_start), end.maximum(true_end))
    return intersection / union, intersection / union - (hull - union) / hull
