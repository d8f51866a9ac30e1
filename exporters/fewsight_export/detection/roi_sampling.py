"""Assign ground truth to region proposals, and sample RoIs to train the RoI head."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision import ops

from fewsight.core.geometry import Size
from fewsight_export.detection.box_ops import clip_boxes
from fewsight_export.detection.faster_rcnn import ROI_BOX_CODER
from fewsight_export.detection.transforms import BACKGROUND_LABEL, IGNORE_LABEL, GroundTruth

_FOREGROUND_IOU = 0.5
_MAX_FOREGROUND_FRACTION = 0.25
_JITTERED_COPY_COUNT = 4
_JITTER_STD = 0.1  # Fraction of the box size.


class RoiSamples(NamedTuple):
    """Training samples for the RoI head, one per row."""

    rois: Tensor  # Boxes (roi_count, 4), or their FC1 or FC2 features.
    labels: Tensor  # (roi_count,), a label or BACKGROUND_LABEL.
    target_deltas: Tensor  # (roi_count, 4), to the matched ground-truth box.

    @classmethod
    def concatenate(cls, batches: Sequence["RoiSamples"]) -> "RoiSamples":
        return cls(*map(torch.cat, zip(*batches, strict=True)))

    def select(self, rows: Tensor) -> "RoiSamples":
        """Return a copy of `rows`, given as indices or a boolean mask."""
        return RoiSamples(*(column[rows] for column in self))

    def sample(self, sample_count: int) -> "RoiSamples":
        """Return up to `sample_count` random rows, with a capped fraction of foreground."""
        is_background = self.labels == BACKGROUND_LABEL
        foreground_rows, background_rows = _shuffle_indices(~is_background), _shuffle_indices(is_background)
        max_foreground_count = int(sample_count * _MAX_FOREGROUND_FRACTION)
        return self.select(torch.cat([foreground_rows[:max_foreground_count], background_rows])[:sample_count])


def _shuffle_indices(mask: Tensor) -> Tensor:
    """Return the indices where `mask` is true, in random order."""
    (indices,) = torch.where(mask)
    return indices[torch.randperm(len(indices), device=indices.device)]


def label_proposals(proposals: Tensor, ground_truth: GroundTruth, input_size: Size) -> RoiSamples:
    """Match one image's `proposals` to `ground_truth` by IoU, and drop those that match an ignored box.

    The ground-truth boxes and jittered copies are added, so a class has positives before the RPN proposes it.
    """
    if not len(ground_truth.boxes):
        labels = torch.full((len(proposals),), BACKGROUND_LABEL, device=proposals.device)
        return RoiSamples(proposals, labels, torch.zeros_like(proposals))
    copies = ground_truth.boxes.repeat(_JITTERED_COPY_COUNT, 1)
    jittered = copies + _JITTER_STD * torch.randn_like(copies) * (copies[:, 2:] - copies[:, :2]).repeat(1, 2)
    boxes = torch.cat([proposals, clip_boxes(torch.cat([ground_truth.boxes, jittered]), input_size)])
    ious, matched_indices = ops.box_iou(boxes, ground_truth.boxes).max(1)
    labels = torch.where(ious >= _FOREGROUND_IOU, ground_truth.labels[matched_indices], BACKGROUND_LABEL)
    target_deltas = ROI_BOX_CODER.encode(ground_truth.boxes[matched_indices], boxes)
    return RoiSamples(boxes, labels, target_deltas).select(labels != IGNORE_LABEL)
