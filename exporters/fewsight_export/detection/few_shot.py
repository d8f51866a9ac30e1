"""Few-shot fine-tuning of the RoI head: FADI (Cao et al., NeurIPS 2021) and TFA (Wang et al., ICML 2020)."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fewsight.core.errors import FewsightError
from fewsight_export.detection.class_association import AssociationOptions, ClassAssociation, associate_classes
from fewsight_export.detection.dataset import (
    AnnotatedImage,
    count_boxes,
    list_classes,
    resolve_class_names,
    sample_shots,
)
from fewsight_export.detection.faster_rcnn import CLASSIFIER_INIT_STD, CosineClassifier, FasterRcnn, RoiHead
from fewsight_export.detection.losses import compute_box_loss, compute_classification_loss, compute_margin_loss
from fewsight_export.detection.roi_sampling import RoiSamples, label_proposals
from fewsight_export.detection.transforms import DetectionBatchLoader, encode_labels
from fewsight_export.training.loop import TrainingBudget, fit_model

_MIN_AUGMENTED_BOXES_PER_CLASS = 12
_IMAGE_BATCH_SIZE = 8
_ROI_BATCH_SIZE = 512
_BOX_LOSS_WEIGHT = 2
_MOMENTUM, _WEIGHT_DECAY = 0.9, 1e-4
_MAX_GRADIENT_NORM = 3  # The margin loss's gradient spikes where two probabilities are almost equal.
_MAX_LEARNING_RATE_SCALE = 10


class _Schedule(NamedTuple):
    learning_rate: float
    step_count: int

    def scale_by_shots(self, shot_count: int) -> "_Schedule":
        """Scale the learning rate with `shot_count`, where the papers scale the step count."""
        return _Schedule(self.learning_rate * min(shot_count, _MAX_LEARNING_RATE_SCALE), self.step_count)


_TFA_SCHEDULE = _Schedule(learning_rate=3e-4, step_count=200)
_ASSOCIATION_SCHEDULE = _Schedule(learning_rate=0.1, step_count=80)
_DISCRIMINATION_SCHEDULE = _Schedule(learning_rate=4e-4, step_count=200)


class FewShotTask:
    """One K-shot support set, sampled from `images`, and the fine-tuning methods that use it.

    The frozen feature extractor runs once, in the constructor. No method modifies `base_detector`.

    Attributes:
        class_names: The base classes, then the novel classes. Labels index this list.
        shot_count: K, limited to the box count of the largest novel class.
        support_images: The images with a sampled box. All their other boxes are ignored.
        samples: The labeled RoIs of augmented support images, as FC1 features.
    """

    def __init__(
        self,
        base_detector: FasterRcnn,
        images: Sequence[AnnotatedImage],
        novel_classes: Sequence[str],
        shot_count: int,
        seed: int,
    ) -> None:
        self.base_detector, self.novel_classes, self._seed = base_detector, novel_classes, seed
        self.class_names = [*base_detector.class_names, *novel_classes]
        box_counts = count_boxes(images)
        # With more shots than any novel class has, the base classes would dominate the loss.
        self.shot_count = min(shot_count, max(1, *(box_counts[name] for name in novel_classes)))
        self.support_images = sample_shots(images, self.class_names, self.shot_count, seed)
        self.samples = self._extract_samples()

    @torch.no_grad()
    def associate_classes(self, options: AssociationOptions) -> list[ClassAssociation]:
        """Choose a base class for each novel class. Visual similarity is the cosine between mean FC2 features."""
        base_classes, base_head = self.base_detector.class_names, self.base_detector.roi_head
        feature_sums = [
            base_head.compute_fc2_features(self.samples.rois[self.samples.labels == label]).sum((0, 1))
            for label in range(len(self.class_names))
        ]
        prototypes = functional.normalize(torch.stack(feature_sums))
        visual_similarity = prototypes[len(base_classes) :] @ prototypes[: len(base_classes)].T
        return associate_classes(base_classes, self.novel_classes, visual_similarity, options)

    def train_association(self, associations: Sequence[ClassAssociation]) -> RoiHead:
        """Run FADI's first step: train only FC2, with each novel class pseudo-labeled as its base class."""
        torch.manual_seed(self._seed)
        base_head = self.base_detector.roi_head
        classifier = CosineClassifier(base_head.classifiers[0].weight)
        head = RoiHead(base_head.fc2_layers, [classifier], base_head.box_regressor)
        pseudo_labels = {
            self.class_names.index(association.novel_class): self.class_names.index(association.base_class)
            for association in associations
        }
        # The real samples of the associated base classes are dropped.
        associated_labels = self.samples.labels.new_tensor([*pseudo_labels.values()])
        samples = self.samples.select(~torch.isin(self.samples.labels, associated_labels))
        for novel_label, base_label in pseudo_labels.items():
            samples.labels[samples.labels == novel_label] = base_label

        def compute_loss(batch: RoiSamples) -> Tensor:
            logits, _ = head(batch.rois)
            return compute_classification_loss(logits, batch.labels)

        _train_layers(head, [head.fc2_layers], samples, compute_loss, _ASSOCIATION_SCHEDULE)
        return head

    def train_discrimination(self, associated_head: RoiHead, *, use_margin_loss: bool = True) -> FasterRcnn:
        """Run FADI's second step: base classes use the base FC2, novel classes and background the associated FC2."""
        torch.manual_seed(self._seed)
        base_head = self.base_detector.roi_head
        base_weights = base_head.classifiers[0].weight[:-1]
        novel_and_background_weights = _initialize_class_weights(len(self.novel_classes) + 1, like=base_weights)
        head = RoiHead(
            [*base_head.fc2_layers, *associated_head.fc2_layers],
            [CosineClassifier(base_weights), CosineClassifier(novel_and_background_weights)],
            base_head.box_regressor,
        )
        return self._train_predictors(head, _DISCRIMINATION_SCHEDULE, use_margin_loss=use_margin_loss)

    def train_tfa(self, initial_head: RoiHead) -> FasterRcnn:
        """Run TFA: add classifier weights for the novel classes to a copy of `initial_head`, and train it."""
        torch.manual_seed(self._seed)
        weights = initial_head.classifiers[0].weight
        novel_weights = _initialize_class_weights(len(self.novel_classes), like=weights)
        classifier = CosineClassifier(torch.cat([weights[:-1], novel_weights, weights[-1:]]))  # Background stays last.
        head = RoiHead(initial_head.fc2_layers, [classifier], initial_head.box_regressor)
        return self._train_predictors(head, _TFA_SCHEDULE, use_margin_loss=False)

    def _train_predictors(self, head: RoiHead, schedule: _Schedule, *, use_margin_loss: bool) -> FasterRcnn:
        """Train only the classifiers and the box regressor of `head`, and return a detector with that head."""
        base_class_count = len(self.base_detector.class_names)

        def compute_loss(batch: RoiSamples) -> Tensor:
            logits, deltas = head.predict(batch.rois)
            loss = compute_classification_loss(logits, batch.labels)
            loss = loss + _BOX_LOSS_WEIGHT * compute_box_loss(deltas, batch.target_deltas, batch.labels)
            if use_margin_loss:
                loss = loss + compute_margin_loss(logits.softmax(1), batch.labels, base_class_count, self.shot_count)
            return loss

        with torch.no_grad():
            fc2_samples = self.samples._replace(rois=head.compute_fc2_features(self.samples.rois))
        layers = [head.classifiers, head.box_regressor]
        _train_layers(head, layers, fc2_samples, compute_loss, schedule.scale_by_shots(self.shot_count))
        return FasterRcnn(self.base_detector.extractor, head, self.class_names)

    @torch.no_grad()
    def _extract_samples(self) -> RoiSamples:
        extractor = self.base_detector.extractor
        input_size = extractor.config.input_size
        labels = encode_labels(self.support_images, self.class_names)
        loader = DetectionBatchLoader(self.support_images, labels, input_size, extractor.device)
        repeat_count = math.ceil(_MIN_AUGMENTED_BOXES_PER_CLASS / self.shot_count)
        image_indices = [*range(len(self.support_images))] * repeat_count
        torch.manual_seed(self._seed)
        rng, batches = np.random.default_rng(self._seed), []
        for start in range(0, len(image_indices), _IMAGE_BATCH_SIZE):
            pixels, ground_truths = loader.load_batch(image_indices[start : start + _IMAGE_BATCH_SIZE], rng)
            feature_maps, objectness, anchor_deltas = extractor(pixels)
            samples_by_image = [
                label_proposals(extractor.select_proposals(*rpn_outputs), ground_truth, input_size)
                for *rpn_outputs, ground_truth in zip(objectness, anchor_deltas, ground_truths, strict=True)
            ]
            features = extractor.extract_roi_features(feature_maps, [samples.rois for samples in samples_by_image])
            batches.append(RoiSamples.concatenate(samples_by_image)._replace(rois=features))
        return RoiSamples.concatenate(batches)


def select_novel_classes(
    base_classes: Sequence[str], images: Sequence[AnnotatedImage], requested_names: Sequence[str]
) -> list[str]:
    """Validate `requested_names`; if it is empty, return all classes of `images` that are not base classes."""
    dataset_classes = list_classes(images)
    novel_classes = resolve_class_names(requested_names, dataset_classes, "--novel")
    novel_classes = novel_classes or sorted({*dataset_classes} - {*base_classes})
    if overlap := [name for name in novel_classes if name in base_classes]:
        raise FewsightError(f"the base detector was trained on {', '.join(overlap)}; train one with --leave-out")
    if not novel_classes:
        raise FewsightError("the dataset has no novel class: the base detector was trained on all of its classes")
    return novel_classes


def _initialize_class_weights(class_count: int, like: Tensor) -> Tensor:
    return CLASSIFIER_INIT_STD * torch.randn(class_count, like.shape[1], device=like.device)


def _train_layers(
    head: RoiHead,
    layers: Sequence[nn.Module],
    samples: RoiSamples,
    compute_loss: Callable[[RoiSamples], Tensor],
    schedule: _Schedule,
) -> None:
    """Train `layers` in place with SGD, and freeze the rest of `head`."""
    head.requires_grad_(False)
    parameters = [parameter.requires_grad_() for layer in layers for parameter in layer.parameters()]
    optimizer = torch.optim.SGD(parameters, schedule.learning_rate, momentum=_MOMENTUM, weight_decay=_WEIGHT_DECAY)

    def clip_gradients(*_: object) -> None:
        nn.utils.clip_grad_norm_(parameters, _MAX_GRADIENT_NORM)

    optimizer.register_step_pre_hook(clip_gradients)
    budget = TrainingBudget(1, schedule.step_count)  # The step count overrides the duration.
    fit_model(head, optimizer, lambda _: compute_loss(samples.sample(_ROI_BATCH_SIZE)), budget, seed=0, quiet=True)
