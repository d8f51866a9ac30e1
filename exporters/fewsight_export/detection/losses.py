"""Losses of the RoI head. `labels` has shape (roi_count,), and holds class indices or BACKGROUND_LABEL."""

import torch
from torch import Tensor
from torch.nn import functional

from fewsight_export.detection.transforms import BACKGROUND_LABEL

# The margin loss's hyperparameters are those of the FADI reference implementation.
_NOVEL_TO_BASE_WEIGHT_RATIO = 3
_BACKGROUND_MARGIN_WEIGHT = 0.001
_MIN_MARGIN = 1e-7
_HIGH_SHOT_COUNT = 10
_LOW_SHOT_LOSS_CAP, _HIGH_SHOT_LOSS_CAP = 1, 0.5


def compute_classification_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the mean cross-entropy; the last column of `logits` is background."""
    return functional.cross_entropy(logits, labels % logits.shape[1])


def compute_box_loss(deltas: Tensor, target_deltas: Tensor, labels: Tensor) -> Tensor:
    """Return the L1 loss of the foreground RoIs, divided by the number of all RoIs."""
    return (deltas - target_deltas)[labels != BACKGROUND_LABEL].abs().sum() / len(labels)


def compute_margin_loss(probabilities: Tensor, labels: Tensor, base_class_count: int, shot_count: int) -> Tensor:
    """Return FADI's set-specialized margin loss. Labels from `base_class_count` upward are novel classes."""
    column_count = probabilities.shape[1]
    is_target = functional.one_hot(labels % column_count, column_count).bool()
    margins = (probabilities[is_target][:, None] - probabilities).clamp(_MIN_MARGIN, 1)
    roi_losses = -margins.log().masked_fill(is_target, 0).sum(1) / len(labels)
    is_background, is_novel = labels == BACKGROUND_LABEL, labels >= base_class_count
    novel_weight = 1 / shot_count
    weighted_sets = (
        (~is_background & ~is_novel, novel_weight / _NOVEL_TO_BASE_WEIGHT_RATIO),
        (is_novel, novel_weight),
        (is_background, _BACKGROUND_MARGIN_WEIGHT),
    )
    set_losses = torch.stack([weight * roi_losses[mask].sum() for mask, weight in weighted_sets])
    return set_losses.clamp(max=_LOW_SHOT_LOSS_CAP if shot_count < _HIGH_SHOT_COUNT else _HIGH_SHOT_LOSS_CAP).sum()
