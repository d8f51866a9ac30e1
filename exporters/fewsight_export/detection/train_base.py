"""Train a Faster R-CNN on the base classes."""

import logging
import math
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fewsight.config.model import ModelConfig
from fewsight.core.errors import FewsightError
from fewsight.core.geometry import Size
from fewsight.detection.letterbox import compute_letterbox_scale
from fewsight.inference.embedder import Embedder
from fewsight.utils.filesystem import check_writable
from fewsight.utils.progress import track_progress
from fewsight_export.detection.dataset import (
    AnnotatedImage,
    list_classes,
    open_dataset,
    resolve_class_names,
    split_dataset,
)
from fewsight_export.detection.evaluation import DetectionEvaluator
from fewsight_export.detection.faster_rcnn import (
    FEATURE_STRIDE,
    ROI_FEATURE_DIM,
    DetectorConfig,
    FasterRcnn,
    RoiFeatureExtractor,
    create_base_head,
)
from fewsight_export.detection.losses import compute_box_loss, compute_classification_loss
from fewsight_export.detection.onnx_export import export_detector
from fewsight_export.detection.roi_sampling import RoiSamples, label_proposals
from fewsight_export.detection.serialization import get_base_checkpoint_path, save_base_detector
from fewsight_export.detection.transforms import BACKGROUND_LABEL, IGNORE_LABEL, DetectionBatchLoader, encode_labels
from fewsight_export.export.backbones import DEFAULT_TIMM_NAME
from fewsight_export.training.device import autocast_bfloat16, select_device
from fewsight_export.training.fine_tuning import compute_pca, unfreeze_last_layers
from fewsight_export.training.loop import TrainingBudget, fit_model

_IMAGE_BATCH_SIZE = 8
_SAMPLED_ROI_FRACTION = 0.8  # Of the proposal count, per image.
_DISTILLATION_LOSS_WEIGHT = 20
_LEARNING_RATE, _BACKBONE_LEARNING_RATE = 1e-3, 2e-4
_WEIGHT_DECAY = 0.05
_TRAINABLE_BACKBONE_FRACTION = 0.5
_FINALIZATION_S = 25  # Reserved from the time budget for evaluation and export.

# The size of an input or a box is the square root of its area, in input pixels.
_MIN_INPUT_SIZE, _MAX_INPUT_SIZE = 224, 640
_SMALL_BOX_QUANTILE, _TARGET_SMALL_BOX_SIZE = 0.1, 40
_BACKBONE_STRIDE = 2 * FEATURE_STRIDE
_MIN_BACKBONE_CELLS = 2  # Along each axis.
_ANCHOR_SIZE_COUNT = 4
_ANCHOR_QUANTILES = (0.05, 0.95)
_SMALLEST_ANCHOR_SCALE = 0.7

log = logging.getLogger("fewsight.training")


def train_base_detector(
    dataset_path: str | Path,
    output_path: str | Path,
    *,
    excluded_classes: Sequence[str] = (),
    minutes: float = 10,
    step_count: int | None = None,
    input_size: Size | None = None,
    seed: int = 0,
) -> float:
    """Run `fewsight train detector`. An interrupted run resumes when it is called again with the same arguments.

    Args:
        dataset_path: A directory or zip file with Pascal VOC or COCO annotations, or a COCO file.
        output_path: The base detector file. Its ONNX export is written beside it, as `<stem>-finder.onnx`.
        excluded_classes: Classes reserved for few-shot fine-tuning. Images that contain one are not used.
        minutes: The time budget of the whole call.
        step_count: If set, replaces `minutes`, which makes the run reproducible.
        input_size: (width, height), rounded to multiples of 32. By default it is derived from the box sizes.
        seed: Seeds initialization, sampling and augmentation.

    Returns:
        The mean AP50 on the test split in percent, or NaN if that split has no boxes.

    Raises:
        FewsightError: An input is invalid, or `output_path` is not writable.
    """
    start_time, output_path, budget = time.monotonic(), Path(output_path), TrainingBudget(60 * minutes, step_count)
    check_writable(output_path)
    with open_dataset(dataset_path) as images:
        train_images, test_images = _split_base_images(images, excluded_classes)
        if not (class_names := list_classes(train_images)):
            raise FewsightError("every annotated training image contains a class of --leave-out")
        config = create_detector_config(train_images, input_size)
        log.info(
            "training on %d images of %d classes, at %dx%d", len(train_images), len(class_names), *config.input_size
        )
        torch.manual_seed(seed)
        extractor = RoiFeatureExtractor(config, pretrained=True)
        train_digests = [image.digest for image in train_images]
        detector = FasterRcnn(extractor, create_base_head(len(class_names)), class_names, train_digests)
        checkpoint_path = get_base_checkpoint_path(train_images, config, budget, seed)
        remaining_budget = budget.subtract_time(time.monotonic() - start_time + _FINALIZATION_S)
        _fit_detector(detector, train_images, remaining_budget, seed, checkpoint_path)
        save_base_detector(detector, output_path)
        checkpoint_path.unlink()
        ap50 = math.nan
        if list_classes(test_images):
            evaluator = DetectionEvaluator(extractor, test_images, class_names)
            ap50 = evaluator.evaluate_detector(detector).compute_mean(class_names)
    onnx_path = output_path.with_name(f"{output_path.stem}-finder.onnx")
    export_detector(detector, onnx_path, "base detector")
    log.info("wrote %s, and %s for --find", output_path, onnx_path)
    if not math.isnan(ap50):
        log.info("AP50 is %.1f on %d test images", ap50, len(test_images))
    return ap50


def _split_base_images(images: Sequence[AnnotatedImage], excluded_classes: Sequence[str]) -> list[list[AnnotatedImage]]:
    """Return the train and test splits, without the images that contain one of `excluded_classes`."""
    all_classes = sorted({name for image in images for name in image.class_names})
    excluded = set(resolve_class_names(excluded_classes, all_classes, "--leave-out"))
    # Dropping only the boxes would train the excluded classes as background.
    return [[image for image in split if excluded.isdisjoint(image.class_names)] for split in split_dataset(images)]


def create_detector_config(images: Sequence[AnnotatedImage], input_size: Size | None = None) -> DetectorConfig:
    """Fit the anchor sizes, and the input size unless it is given, to the boxes of `images`."""
    input_size = _round_input_size(*(input_size or _estimate_input_size(images)))
    small_box_size, large_box_size = np.quantile(_compute_box_sizes(images, input_size), _ANCHOR_QUANTILES)
    smallest_anchor = max(_SMALLEST_ANCHOR_SCALE * small_box_size, FEATURE_STRIDE / 2)
    largest_anchor = max(large_box_size, 2 * FEATURE_STRIDE)
    anchor_sizes = np.geomspace(smallest_anchor, largest_anchor, _ANCHOR_SIZE_COUNT).round().astype(int)
    return DetectorConfig(DEFAULT_TIMM_NAME, input_size, tuple(anchor_sizes.tolist()))


def _estimate_input_size(images: Sequence[AnnotatedImage]) -> tuple[float, float]:
    """Return the smallest (width, height) with the median aspect ratio at which small boxes reach the target size."""
    sqrt_aspect_ratio = math.sqrt(np.median([image.size[0] / image.size[1] for image in images]))
    smallest_input = _round_input_size(_MIN_INPUT_SIZE * sqrt_aspect_ratio, _MIN_INPUT_SIZE / sqrt_aspect_ratio)
    small_box_size = np.quantile(_compute_box_sizes(images, smallest_input), _SMALL_BOX_QUANTILE)
    size = np.clip(_MIN_INPUT_SIZE * _TARGET_SMALL_BOX_SIZE / small_box_size, _MIN_INPUT_SIZE, _MAX_INPUT_SIZE)
    return size * sqrt_aspect_ratio, size / sqrt_aspect_ratio


def _round_input_size(width: float, height: float) -> Size:
    column_count, row_count = (max(_MIN_BACKBONE_CELLS, round(length / _BACKBONE_STRIDE)) for length in (width, height))
    return _BACKBONE_STRIDE * column_count, _BACKBONE_STRIDE * row_count


def _compute_box_sizes(images: Sequence[AnnotatedImage], input_size: Size) -> list[float]:
    return [
        compute_letterbox_scale(image.size, input_size) * math.sqrt((x1 - x0) * (y1 - y0))
        for image in images
        for _, (x0, y0, x1, y1), _ in image.objects
    ]


def _compute_appearance_embeddings(images: Sequence[AnnotatedImage]) -> Tensor:
    """Return the engine's embedding of every box, PCA-reduced and L2-normalized, shape (total_box_count, dim)."""
    embedder = Embedder(ModelConfig("fast"))
    embeddings_by_image = [
        image.embed_boxes(embedder, [annotation.box for annotation in image.objects])
        for image in track_progress(images, "Embedding boxes")
    ]
    embeddings = functional.normalize(torch.from_numpy(np.concatenate(embeddings_by_image)))
    embeddings -= embeddings.mean(0)
    return functional.normalize(embeddings @ compute_pca(embeddings).T)


def _fit_detector(
    detector: FasterRcnn, images: Sequence[AnnotatedImage], budget: TrainingBudget, seed: int, checkpoint_path: Path
) -> None:
    """Train `detector` in place, with the Faster R-CNN losses and a distillation loss.

    The distillation loss makes FC2 predict each box's appearance embedding. Without it, FC2 would keep only the
    features that separate the base classes.
    """
    device, extractor, head = select_device(), detector.extractor, detector.roi_head
    input_size, rois_per_image = extractor.config.input_size, round(_SAMPLED_ROI_FRACTION * extractor.proposal_count)
    class_labels = encode_labels(images, detector.class_names)
    appearance_embeddings = _compute_appearance_embeddings(images).to(device)
    # RoIs are labeled with the dataset-wide index of their box, which selects both its class and its embedding.
    box_indices = np.where(class_labels == IGNORE_LABEL, IGNORE_LABEL, np.arange(len(class_labels)))
    loader = DetectionBatchLoader(images, box_indices, input_size, device)
    labels_by_box_index = torch.tensor([*class_labels, BACKGROUND_LABEL], device=device)  # Index -1 is background.
    projection = nn.Linear(ROI_FEATURE_DIM, appearance_embeddings.shape[1])
    model = nn.ModuleList([detector, projection]).to(device, memory_format=torch.channels_last)
    parameter_groups = [
        {"params": [parameter for name, parameter in model.named_parameters() if ".backbone." not in name]},
        {
            "params": unfreeze_last_layers(extractor.backbone, _TRAINABLE_BACKBONE_FRACTION),
            "lr": _BACKBONE_LEARNING_RATE,
        },
    ]
    optimizer = torch.optim.AdamW(parameter_groups, _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, fused=True)

    def compute_batch_loss(rng: np.random.Generator) -> Tensor:
        pixels, ground_truths = loader.load_batch(rng.integers(len(images), size=_IMAGE_BATCH_SIZE).tolist(), rng)
        with autocast_bfloat16(device):
            feature_maps, objectness, anchor_deltas = extractor(pixels)
        samples_by_image = [
            label_proposals(extractor.select_proposals(*rpn_outputs), ground_truth, input_size).sample(rois_per_image)
            for *rpn_outputs, ground_truth in zip(objectness, anchor_deltas, ground_truths, strict=True)
        ]
        _, matched_indices, target_deltas = RoiSamples.concatenate(samples_by_image)
        is_foreground, labels = matched_indices != BACKGROUND_LABEL, labels_by_box_index[matched_indices]
        with autocast_bfloat16(device):
            fc1_features = extractor.extract_roi_features(feature_maps, [samples.rois for samples in samples_by_image])
            fc2_features = head.compute_fc2_features(fc1_features)
            logits, deltas = head.predict(fc2_features)
            predicted_embeddings = projection(fc2_features[is_foreground, 0])
        target_embeddings = appearance_embeddings[matched_indices[is_foreground]]
        cosine_distances = 1 - functional.cosine_similarity(predicted_embeddings.float(), target_embeddings)
        distillation_loss = cosine_distances.sum() / len(labels)
        roi_loss = (
            compute_classification_loss(logits, labels)
            + compute_box_loss(deltas, target_deltas, labels)
            + _DISTILLATION_LOSS_WEIGHT * distillation_loss
        )
        return extractor.compute_rpn_loss(objectness, anchor_deltas, ground_truths) + roi_loss

    fit_model(model, optimizer, compute_batch_loss, budget, seed=seed, checkpoint=checkpoint_path)
