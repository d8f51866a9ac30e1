"""Evaluate detectors by AP50, and compare FADI with TFA, its ablations and a gallery baseline."""

import contextlib
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor
from torchvision import ops

from fewsight.classification.calibrator import CalibratorWeights
from fewsight.classification.classifier import OpenSetClassifier
from fewsight.config.model import ModelConfig
from fewsight.core.errors import FewsightError
from fewsight.core.typing import Float32Array
from fewsight.detection.letterbox import compute_letterbox_scale
from fewsight.evaluation.metrics import compute_mean_and_interval
from fewsight.evaluation.reporting import Report, Table
from fewsight.gallery.embedding import embed_reference_images
from fewsight.inference.embedder import Embedder
from fewsight.utils.progress import track_progress
from fewsight_export.detection.box_ops import apply_class_agnostic_nms
from fewsight_export.detection.class_association import AssociationOptions, ClassAssociation
from fewsight_export.detection.dataset import (
    TEST_SPLIT_INTERVAL,
    AnnotatedImage,
    list_classes,
    open_dataset,
    split_dataset,
)
from fewsight_export.detection.faster_rcnn import FasterRcnn, Proposals, RoiFeatureExtractor
from fewsight_export.detection.few_shot import FewShotTask, select_novel_classes
from fewsight_export.detection.serialization import load_base_detector
from fewsight_export.detection.transforms import DetectionBatchLoader, encode_labels
from fewsight_export.training.device import select_device

_IMAGE_BATCH_SIZE = 8
_MATCH_IOU = 0.5
_SCORE_THRESHOLD = 0.01
_PER_CLASS_NMS_IOU = 0.5
_MAX_DETECTIONS_PER_IMAGE = 100
_BASELINE_OBJECTNESS_THRESHOLD = 0.05  # Far below the engine's threshold, because low-scoring detections raise AP.


class ClassAp(dict[str, float]):
    """AP50 in percent, by class name, for the classes that occur in the test images."""

    def compute_mean(self, class_names: Iterable[str]) -> float:
        """Return the mAP over `class_names`, or NaN if none of them occurs."""
        return float(np.mean([self[name] for name in class_names if name in self] or np.nan))


class DetectionEvaluator:
    """Computes AP50 with pycocotools. Proposals are computed once, so each evaluation runs only the RoI head."""

    @torch.no_grad()
    def __init__(
        self, extractor: RoiFeatureExtractor, images: Sequence[AnnotatedImage], class_names: Sequence[str]
    ) -> None:
        self.images, self._class_names = images, class_names
        input_size = extractor.config.input_size
        self.image_scales = [compute_letterbox_scale(image.size, input_size) for image in images]
        loader = DetectionBatchLoader(images, encode_labels(images, class_names), input_size, extractor.device)
        proposal_batches = []
        for start in range(0, len(images), _IMAGE_BATCH_SIZE):
            pixels, _ = loader.load_batch(range(start, min(start + _IMAGE_BATCH_SIZE, len(images))))
            proposal_batches.append(extractor.compute_proposals(pixels))
        self.proposals = Proposals(*map(torch.cat, zip(*proposal_batches, strict=True)))
        self._ground_truth = self._create_coco_dataset(
            _create_coco_record(image_id, class_names.index(name), np.multiply(box, scale).tolist(), iscrowd=is_ignored)
            for image_id, (image, scale) in enumerate(zip(images, self.image_scales, strict=True))
            for name, box, is_ignored in image.objects
            if name in class_names
        )

    @torch.no_grad()
    def evaluate_detector(self, detector: FasterRcnn) -> ClassAp:
        """Evaluate a `detector` that shares the constructor's `extractor` and `class_names`."""
        boxes, probabilities = detector.classify_proposals(self.proposals)
        return self.evaluate_detections(zip(boxes, probabilities[..., :-1], strict=True))

    def evaluate_detections(self, detections: Iterable[tuple[Tensor, Tensor]]) -> ClassAp:
        """Evaluate each image's boxes (box_count, 4), in input pixels, and scores (box_count, class_count)."""
        records = []
        for image_id, (boxes, scores) in enumerate(detections):
            rows, labels = torch.where(scores > _SCORE_THRESHOLD)
            boxes, scores = boxes[rows], scores[rows, labels]
            keep = ops.batched_nms(boxes, scores, labels, _PER_CLASS_NMS_IOU)[:_MAX_DETECTIONS_PER_IMAGE]
            kept_detections = zip(labels[keep].tolist(), boxes[keep].tolist(), scores[keep].tolist(), strict=True)
            records += [_create_coco_record(image_id, label, box, score=score) for label, box, score in kept_detections]
        coco_eval = COCOeval(self._ground_truth, self._create_coco_dataset(records), "bbox")
        coco_eval.params.iouThrs = np.array([_MATCH_IOU])
        coco_eval.params.maxDets = [_MAX_DETECTIONS_PER_IMAGE]
        coco_eval.params.areaRng = [[0, np.inf]]
        with contextlib.redirect_stdout(io.StringIO()):
            coco_eval.evaluate()
            coco_eval.accumulate()
        # The axes are (IoU threshold, recall, class, area range, detection limit). An absent class has -1.
        class_aps = coco_eval.eval["precision"].mean(axis=(0, 1, 3, 4)).tolist()
        return ClassAp({name: 100 * ap for name, ap in zip(self._class_names, class_aps, strict=True) if ap >= 0})

    def _create_coco_dataset(self, records: Iterable[dict[str, Any]]) -> COCO:
        coco = COCO()
        coco.dataset = {
            "images": [{"id": image_id} for image_id in range(len(self.images))],
            "categories": [{"id": label} for label in range(len(self._class_names))],
            # Ids start at 1, because COCOeval uses 0 for "unmatched".
            "annotations": [record | {"id": record_id} for record_id, record in enumerate(records, 1)],
        }
        with contextlib.redirect_stdout(io.StringIO()):
            coco.createIndex()
        return coco


def _create_coco_record(image_id: int, label: int, xyxy: Sequence[float], **fields: float) -> dict[str, Any]:
    x0, y0, x1, y1 = xyxy
    width, height = x1 - x0, y1 - y0
    bbox = [x0, y0, width, height]
    return {"image_id": image_id, "category_id": label, "bbox": bbox, "area": width * height, **fields}


class _EmbeddedDetections(NamedTuple):
    boxes: Tensor
    objectness: Tensor
    embeddings: Float32Array


class GalleryBaseline:
    """The training-free baseline: the base detector's boxes, classified against a gallery of the support crops."""

    @torch.no_grad()
    def __init__(self, base_detector: FasterRcnn, evaluator: DetectionEvaluator) -> None:
        self._embedder = Embedder(ModelConfig())
        self._detections: list[_EmbeddedDetections] = []
        head_outputs = base_detector.classify_proposals(evaluator.proposals)
        rows = zip(evaluator.images, evaluator.image_scales, *head_outputs, strict=True)
        for image, scale, *image_outputs in track_progress(rows, "Embedding boxes", len(evaluator.images)):
            boxes, probabilities = (tensor.cpu() for tensor in apply_class_agnostic_nms(*image_outputs))
            objectness = probabilities.sum(1)
            # A box must cover at least one pixel of the image, and not only letterbox padding.
            overlaps_image = (boxes[:, :2] / scale + 1 < torch.tensor(image.size)).all(1)
            keep = overlaps_image & (objectness > _BASELINE_OBJECTNESS_THRESHOLD)
            embeddings = image.embed_boxes(self._embedder, (boxes[keep] / scale).tolist())
            self._detections.append(_EmbeddedDetections(boxes[keep], objectness[keep], embeddings))

    def classify_detections(self, task: FewShotTask) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each test image's boxes and class scores. Each box is classified with no context from the others."""
        classifier = self._create_classifier(task)
        for boxes, objectness, embeddings in self._detections:
            probabilities = np.zeros((len(boxes), len(task.class_names)), np.float32)
            for row, result in enumerate(classifier.classify_independently(embeddings)):
                for label, probability in result.labels.items():
                    probabilities[row, int(label)] = probability
            yield boxes, torch.from_numpy(probabilities) * objectness[:, None]

    def _create_classifier(self, task: FewShotTask) -> OpenSetClassifier:
        support_embeddings: dict[str, list[Float32Array]] = {name: [] for name in task.class_names}
        for image in task.support_images:
            shots = [annotation for annotation in image.objects if not annotation.is_ignored]
            embeddings = image.embed_boxes(self._embedder, [shot.box for shot in shots])
            for shot, embedding in zip(shots, embeddings, strict=True):
                support_embeddings[shot.class_name].append(embedding)
        # Gallery labels are class indices, so a class name cannot collide with a reserved one such as `_unknown`.
        by_label = {str(label): np.stack(support_embeddings[name]) for label, name in enumerate(task.class_names)}
        return OpenSetClassifier(by_label, embed_reference_images(self._embedder), CalibratorWeights.load())


def compare_methods(
    dataset_path: Path,
    base_path: Path,
    *,
    novel_classes: Sequence[str],
    shot_count: int,
    trial_count: int,
    association_options: AssociationOptions,
    seed: int,
) -> Report:
    """Run `fewsight eval detector`: evaluate every method on the same support sets and test images.

    Args:
        dataset_path: A directory or zip file with Pascal VOC or COCO annotations, or a COCO file.
        base_path: A base detector from `train_base_detector`.
        novel_classes: If empty, all classes that the base detector was not trained on.
        shot_count: Support boxes per class.
        trial_count: The number of support sets to sample.
        association_options: Overrides of the class association.
        seed: The seed of the first trial; each further trial adds 1.

    Returns:
        The mean novel and base AP50 of each method, with 95% confidence intervals.

    Raises:
        FewsightError: An input is invalid, or the test split has no novel class or no base class.
    """
    base_detector = load_base_detector(base_path, select_device())
    base_classes, train_digests = base_detector.class_names, set(base_detector.train_digests)
    with open_dataset(dataset_path, base_classes) as images:
        novel_classes = select_novel_classes(base_classes, images, novel_classes)
        train_images, test_images = split_dataset(images)
        test_images = [image for image in test_images if image.digest not in train_digests]
        for group_name, class_names in (("novel", novel_classes), ("base", base_classes)):
            if set(class_names).isdisjoint(list_classes(test_images)):
                raise FewsightError(
                    f"the test split has no image of a {group_name} class; "
                    f"a class needs {TEST_SPLIT_INTERVAL} images to get one test image"
                )
        evaluator = DetectionEvaluator(base_detector.extractor, test_images, [*base_classes, *novel_classes])
        baseline = GalleryBaseline(base_detector, evaluator)
        trial_results = []
        for trial_seed in track_progress(range(seed, seed + trial_count), "Trials"):
            task = FewShotTask(base_detector, train_images, novel_classes, shot_count, trial_seed)
            trial_results.append(_run_trial(task, evaluator, baseline, association_options, trial_seed))
    return _create_report(trial_results, base_classes, novel_classes, task.shot_count, len(test_images))


def _run_trial(
    task: FewShotTask, evaluator: DetectionEvaluator, baseline: GalleryBaseline, options: AssociationOptions, seed: int
) -> dict[str, ClassAp]:
    """Train and evaluate each method on `task`. The keys are those of the `--json` output."""
    associated_head = task.train_association(task.associate_classes(options))
    shuffled_base_classes = np.random.default_rng(seed).permutation(task.base_detector.class_names).tolist()
    randomly_associated_head = task.train_association(
        [
            ClassAssociation(novel_class, base_class, "random")
            for novel_class, base_class in zip(task.novel_classes, shuffled_base_classes, strict=False)
        ]
    )
    detectors = {
        "fadi": task.train_discrimination(associated_head),
        "tfa": task.train_tfa(task.base_detector.roi_head),
        "association_only": task.train_tfa(associated_head),
        "no_margin_loss": task.train_discrimination(associated_head, use_margin_loss=False),
        "random_pairs": task.train_discrimination(randomly_associated_head),
    }
    results = {method: evaluator.evaluate_detector(detector) for method, detector in detectors.items()}
    return results | {"gallery": evaluator.evaluate_detections(baseline.classify_detections(task))}


def _create_report(
    trial_results: Sequence[Mapping[str, ClassAp]],
    base_classes: Sequence[str],
    novel_classes: Sequence[str],
    shot_count: int,
    test_image_count: int,
) -> Report:
    trial_count = len(trial_results)
    json_data: dict[str, Any] = {"shots": shot_count, "draws": trial_count, "test_photos": test_image_count}
    rows = []
    for method in trial_results[0]:
        novel_ap, base_ap = (
            compute_mean_and_interval([results[method].compute_mean(class_names) for results in trial_results])
            for class_names in (novel_classes, base_classes)
        )
        json_data[method] = {
            "novel_ap50": novel_ap["mean"],
            "base_ap50": base_ap["mean"],
            "novel_ap50_interval": novel_ap["interval"],
            "base_ap50_interval": base_ap["interval"],
        }
        rows.append({"method": method.replace("_", " "), "novel_ap50": novel_ap, "base_ap50": base_ap})
    return Report(
        f"{shot_count}-shot detection of {', '.join(novel_classes)}",
        json_data,
        [Table.from_records(f"On {test_image_count} test images", rows, ["method", "novel_ap50", "base_ap50"])],
        list,  # No plots.
        [f"Percentages, with 95% confidence intervals over {trial_count} sampled support sets."],
    )
