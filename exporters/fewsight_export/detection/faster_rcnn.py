"""Faster R-CNN, split after FC1 into a feature extractor that fine-tuning freezes and a RoI head that it replaces."""

import copy
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision import ops
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.rpn import RegionProposalNetwork, RPNHead, concat_box_prediction_layers

from fewsight.config.limits import MAX_BOXES
from fewsight.core.geometry import Size
from fewsight_export.detection.box_ops import BoxCoder, apply_class_agnostic_nms, clip_boxes, roi_align
from fewsight_export.detection.transforms import GroundTruth
from fewsight_export.export.backbones import create_timm_model

FEATURE_STRIDE = 16
ROI_FEATURE_DIM = 1024
ROI_BOX_CODER = BoxCoder(center_weight=10, size_weight=5)
CLASSIFIER_INIT_STD = 0.01

_FEATURE_CHANNELS = 256
_ROI_OUTPUT_SIZE = 4  # The usual 7 would triple the cost of FC1, which dominates the second stage.
_BOX_REGRESSOR_INIT_STD = 0.001
_COSINE_SCALE = 20

_ANCHOR_ASPECT_RATIOS = (0.6, 1.2, 2.4)
_RPN_BOX_CODER = BoxCoder(center_weight=1, size_weight=1)
_RPN_CHANNELS = 96
_RPN_FOREGROUND_IOU, _RPN_BACKGROUND_IOU = 0.7, 0.3
_RPN_SAMPLES_PER_IMAGE, _RPN_POSITIVE_FRACTION = 256, 0.5
_RPN_NMS_IOU = 0.7
_MIN_PROPOSAL_COUNT = 16
_CELLS_PER_PROPOSAL = 4  # Feature map cells.
_PRE_NMS_BOXES_PER_PROPOSAL = 8

# Attribute path -> state dict key prefix. The values are a stored format, in base detector files and checkpoints.
_STORED_KEY_PREFIXES = {
    "extractor.pixel_mean": "trunk.mean",
    "extractor.pixel_std": "trunk.std",
    "extractor.backbone.": "trunk.backbone.",
    "extractor.lateral_convs.": "trunk.laterals.",
    "extractor.rpn_bottleneck.": "trunk.narrowing.",
    "extractor.rpn.": "trunk.rpn.",
    "extractor.fc1.": "trunk.fc1.",
    "roi_head.fc2_layers.": "head.fc2s.",
    "roi_head.classifiers.": "head.classifiers.",
    "roi_head.box_regressor.": "head.regressor.",
}


@dataclass(frozen=True)
class DetectorConfig:
    """The architecture settings that vary with the dataset."""

    backbone_name: str  # A timm model name.
    input_size: Size
    anchor_sizes: tuple[int, ...]  # In input pixels.


class Proposals(NamedTuple):
    """The region proposals of a batch of images."""

    boxes: Tensor  # (batch_size, proposal_count, 4)
    features: Tensor  # (batch_size * proposal_count, ROI_FEATURE_DIM), the output of FC1.


class RoiFeatureExtractor(nn.Module):
    """Backbone, single-level feature pyramid, RPN, RoIAlign and FC1. Backbone batch norm statistics are frozen."""

    def __init__(self, config: DetectorConfig, pretrained: bool) -> None:
        super().__init__()
        self.config = config
        width, height = config.input_size
        logging.getLogger("timm").setLevel(logging.ERROR)  # timm warns about the unused classifier weights.
        self.backbone = create_timm_model(config.backbone_name, pretrained, features_only=True, out_indices=(-2, -1))
        self.pixel_mean, self.pixel_std = (
            nn.Buffer(torch.tensor(self.backbone.pretrained_cfg[key])[:, None, None]) for key in ("mean", "std")
        )
        self.lateral_convs = nn.ModuleList(
            ops.Conv2dNormActivation(channels, _FEATURE_CHANNELS, kernel_size=1, activation_layer=None)
            for channels in self.backbone.feature_info.channels()
        )
        anchor_generator = AnchorGenerator((config.anchor_sizes,), (_ANCHOR_ASPECT_RATIOS,))
        grid_size = [height // FEATURE_STRIDE, width // FEATURE_STRIDE]
        (anchors,) = anchor_generator.grid_anchors([grid_size], [[FEATURE_STRIDE, FEATURE_STRIDE]])
        self.anchors = nn.Buffer(anchors + FEATURE_STRIDE / 2, persistent=False)
        self.rpn_bottleneck = ops.Conv2dNormActivation(_FEATURE_CHANNELS, _RPN_CHANNELS, kernel_size=1)
        self.rpn = RegionProposalNetwork(
            anchor_generator,
            RPNHead(_RPN_CHANNELS, anchor_generator.num_anchors_per_location()[0], conv_depth=2),
            fg_iou_thresh=_RPN_FOREGROUND_IOU,
            bg_iou_thresh=_RPN_BACKGROUND_IOU,
            batch_size_per_image=_RPN_SAMPLES_PER_IMAGE,
            positive_fraction=_RPN_POSITIVE_FRACTION,
            pre_nms_top_n={},  # Unused: `select_proposals` replaces torchvision's proposal filter.
            post_nms_top_n={},
            nms_thresh=_RPN_NMS_IOU,
        )
        cell_count = width * height // FEATURE_STRIDE**2
        self.proposal_count = max(_MIN_PROPOSAL_COUNT, min(cell_count // _CELLS_PER_PROPOSAL, MAX_BOXES))
        self.fc1 = nn.Linear(_FEATURE_CHANNELS * _ROI_OUTPUT_SIZE**2, ROI_FEATURE_DIM)

    @property
    def device(self) -> torch.device:
        return self.anchors.device

    def train(self, mode: bool = True) -> "RoiFeatureExtractor":
        super().train(mode)
        self.backbone.eval()
        return self

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Run the backbone and the RPN head on RGB `pixels` in [0, 1], shape (batch_size, 3, height, width).

        Returns:
            Feature maps (batch_size, channels, height / 16, width / 16), objectness logits (batch_size, anchor_count)
            and anchor deltas (batch_size, anchor_count, 4).
        """
        stage_outputs = self.backbone((pixels - self.pixel_mean) / self.pixel_std)
        fine, coarse = (conv(output) for conv, output in zip(self.lateral_convs, stage_outputs, strict=True))
        feature_maps = (fine + functional.interpolate(coarse, fine.shape[2:], mode="bilinear")).relu()
        objectness, deltas = concat_box_prediction_layers(*self.rpn.head([self.rpn_bottleneck(feature_maps)]))
        batch_size = len(feature_maps)
        return feature_maps, objectness.float().view(batch_size, -1), deltas.float().view(batch_size, -1, 4)

    def compute_rpn_loss(self, objectness: Tensor, deltas: Tensor, ground_truths: Sequence[GroundTruth]) -> Tensor:
        """Return the sum of the RPN's objectness and box regression losses, for the outputs of `forward`."""
        labels, matched_boxes = self.rpn.assign_targets_to_anchors(
            [self.anchors] * len(ground_truths), [{"boxes": ground_truth.boxes} for ground_truth in ground_truths]
        )
        target_deltas = [_RPN_BOX_CODER.encode(boxes, self.anchors) for boxes in matched_boxes]
        return torch.add(*self.rpn.compute_loss(objectness, deltas.flatten(0, 1), labels, target_deltas))

    def select_proposals(self, objectness: Tensor, deltas: Tensor) -> Tensor:
        """Decode one image's RPN outputs and apply NMS; return boxes of shape (proposal_count, 4)."""
        pre_nms_count = min(_PRE_NMS_BOXES_PER_PROPOSAL * self.proposal_count, len(objectness))
        scores, indices = objectness.detach().topk(pre_nms_count)
        boxes = _RPN_BOX_CODER.decode(deltas.detach()[indices], self.anchors[indices])
        boxes = clip_boxes(boxes, self.config.input_size)
        # Pad with the top-scoring box, because the exported graph needs a fixed proposal count.
        keep = torch.cat([ops.nms(boxes, scores, _RPN_NMS_IOU), indices.new_zeros(self.proposal_count)])
        return boxes[keep[torch.arange(self.proposal_count, device=keep.device)]]

    def extract_roi_features(self, feature_maps: Tensor, boxes: Sequence[Tensor]) -> Tensor:
        """Return the FC1 features of each image's `boxes`, shape (total_box_count, ROI_FEATURE_DIM)."""
        pooled = roi_align(feature_maps, [image_boxes / FEATURE_STRIDE for image_boxes in boxes], _ROI_OUTPUT_SIZE)
        return self.fc1(pooled.flatten(1)).relu()

    def compute_proposals(self, pixels: Tensor) -> Proposals:
        """Return the proposals and their FC1 features for a batch, given as for `forward`."""
        feature_maps, objectness, deltas = self(pixels)
        boxes = [self.select_proposals(*rpn_outputs) for rpn_outputs in zip(objectness, deltas, strict=True)]
        return Proposals(torch.stack(boxes), self.extract_roi_features(feature_maps, boxes))


class CosineClassifier(nn.Module):
    """Logits are scaled cosine similarities to the class weights, which start as a copy of `weight`."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.detach().clone())

    def forward(self, features: Tensor) -> Tensor:
        return _COSINE_SCALE * functional.normalize(features) @ functional.normalize(self.weight).T


class RoiHead(nn.Module):
    """Maps FC1 features to class logits, with background last, and class-agnostic box deltas.

    Each branch is an FC2 layer and a classifier, and the branches' logits are concatenated; only FADI has two.
    The box regressor reads the first branch. `fc2_layers` and `box_regressor` are copied.
    """

    def __init__(
        self, fc2_layers: Sequence[nn.Module], classifiers: Sequence[nn.Module], box_regressor: nn.Module
    ) -> None:
        super().__init__()
        self.fc2_layers = nn.ModuleList(copy.deepcopy(fc2_layers))
        self.classifiers = nn.ModuleList(classifiers)
        self.box_regressor = copy.deepcopy(box_regressor)

    def forward(self, fc1_features: Tensor) -> tuple[Tensor, Tensor]:
        return self.predict(self.compute_fc2_features(fc1_features))

    def compute_fc2_features(self, fc1_features: Tensor) -> Tensor:
        """Return the FC2 output of each branch, shape (roi_count, branch_count, ROI_FEATURE_DIM)."""
        return torch.stack([fc2(fc1_features).relu() for fc2 in self.fc2_layers], 1)

    def predict(self, fc2_features: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits (roi_count, class_count + 1) and box deltas (roi_count, 4)."""
        logits = [classifier(fc2_features[:, branch]) for branch, classifier in enumerate(self.classifiers)]
        return torch.cat(logits, 1).float(), self.box_regressor(fc2_features[:, 0]).float()


def create_base_head(class_count: int) -> RoiHead:
    """Return a randomly initialized head with one branch and a linear classifier."""
    fc2 = nn.Linear(ROI_FEATURE_DIM, ROI_FEATURE_DIM)
    classifier = nn.Linear(ROI_FEATURE_DIM, class_count + 1)
    box_regressor = nn.Linear(ROI_FEATURE_DIM, 4)
    nn.init.normal_(classifier.weight, std=CLASSIFIER_INIT_STD)
    nn.init.normal_(box_regressor.weight, std=_BOX_REGRESSOR_INIT_STD)
    return RoiHead([fc2], [classifier], box_regressor)


class FasterRcnn(nn.Module):
    """A two-stage detector. `train_digests` identifies the base training images, which evaluation excludes."""

    def __init__(
        self,
        extractor: RoiFeatureExtractor,
        roi_head: RoiHead,
        class_names: Sequence[str],
        train_digests: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.extractor, self.roi_head = extractor, roi_head
        self.class_names, self.train_digests = list(class_names), list(train_digests)
        self.register_state_dict_post_hook(_rename_to_stored_keys)
        self.register_load_state_dict_pre_hook(_rename_from_stored_keys)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Detect objects in one uint8 RGB image, shape (1, height, width, 3). This is the exported graph.

        Returns:
            Boxes (detection_count, 4) and class probabilities (detection_count, class_count).
        """
        proposals = self.extractor.compute_proposals(images.permute(0, 3, 1, 2).float() / 255)
        boxes, probabilities = self.classify_proposals(proposals)
        return apply_class_agnostic_nms(boxes[0], probabilities[0])

    def classify_proposals(self, proposals: Proposals) -> tuple[Tensor, Tensor]:
        """Run the RoI head.

        Returns:
            Refined boxes (batch_size, proposal_count, 4) and probabilities, with background last
            (batch_size, proposal_count, class_count + 1).
        """
        logits, deltas = self.roi_head(proposals.features)
        boxes = ROI_BOX_CODER.decode(deltas, proposals.boxes.flatten(0, 1))
        boxes = clip_boxes(boxes, self.extractor.config.input_size)
        return boxes.view_as(proposals.boxes), logits.softmax(1).unflatten(0, proposals.boxes.shape[:2])


def _rename_to_stored_keys(_module: nn.Module, state_dict: dict[str, Tensor], module_prefix: str, *_: object) -> None:
    _replace_key_prefixes(state_dict, module_prefix, _STORED_KEY_PREFIXES.items())


def _rename_from_stored_keys(_module: nn.Module, state_dict: dict[str, Tensor], module_prefix: str, *_: object) -> None:
    _replace_key_prefixes(state_dict, module_prefix, ((stored, path) for path, stored in _STORED_KEY_PREFIXES.items()))


def _replace_key_prefixes(
    state_dict: dict[str, Tensor], module_prefix: str, replacements: Iterable[tuple[str, str]]
) -> None:
    for old_prefix, new_prefix in replacements:
        for key in [key for key in state_dict if key.startswith(module_prefix + old_prefix)]:
            state_dict[module_prefix + new_prefix + key.removeprefix(module_prefix + old_prefix)] = state_dict.pop(key)
