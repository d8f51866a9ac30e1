"""Cross-validate a gallery on its own images, and derive warnings that say how to improve it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fewsight.classification.calibrator import CalibratorWeights
from fewsight.config.settings import compute_unknown_threshold
from fewsight.core.typing import l2_normalize
from fewsight.evaluation.cross_validation import CrossValidation, HeldOutPredictions, PredictionsByLabel
from fewsight.gallery.loader import Gallery
from fewsight.inference.presets import LARGE_PRESET, PRESETS

_MIN_RECOMMENDED_IMAGE_COUNT = 3
_MAX_LISTED_LABELS = 12
_MIN_MISLABEL_CONFIDENCE = 0.7
_MIN_OUTLIER_UNKNOWN_SCORE = 0.9
_MAX_OUTLIER_LABEL_PROBABILITY = 0.03
_MIN_ERROR_COUNT = 2  # A single error is not evidence about a class.
_MIN_CONFUSION_RATE = 0.1
_MIN_FALSE_UNKNOWN_RATE = 0.3
_CONFUSION_SIMILARITY = 0.6  # The normalized similarity that is typical of two images of one class.
# When to recommend `large`. benchmarks/gallery_audit.py measures its gain under these conditions.
_LARGE_MIN_CLASS_COUNT = 5
_LARGE_MAX_BALANCED_ACCURACY = 85
_LARGE_MIN_SINGLE_IMAGE_CLASS_COUNT = 10


@dataclass(frozen=True)
class GalleryWarning:
    """A problem with the classes in `labels`, or with one image. The values of `kind` are serialized."""

    kind: Literal["misfiled", "confused", "more photos", "larger model", "unreadable", "not loaded"]
    labels: list[str]
    text: str
    image_path: str | None = None

    def serialize(self) -> dict[str, Any]:
        """Return the form that `eval gallery --json` and `/api/warnings` share."""
        return {"kind": self.kind, "labels": self.labels, "text": self.text, "photo": self.image_path}


@dataclass(frozen=True)
class GalleryAudit:
    held_out: HeldOutPredictions
    warnings: list[GalleryWarning]


def audit_gallery(
    gallery: Gallery, calibrator: CalibratorWeights, threshold: float, model_name: str = ""
) -> GalleryAudit:
    """Cross-validate `gallery`, which must have one embedding for each image. See `audit_cross_validation`."""
    return audit_cross_validation(CrossValidation(gallery, calibrator), threshold, model_name)


def audit_cross_validation(cross_validation: CrossValidation, threshold: float, model_name: str) -> GalleryAudit:
    """Derive the warnings at the unknown-score `threshold`. `model_name` is the value of `--model`."""
    gallery, held_out = cross_validation.gallery, cross_validation.decide_predictions(threshold)
    warnings = [*_find_duplicate_images(gallery), *_find_mislabelled_images(gallery, held_out.known)]
    suspect_paths = {warning.image_path for warning in warnings}
    trusted_predictions = {
        label: [item for item, path in zip(predictions, gallery.paths[label], strict=True) if path not in suspect_paths]
        for label, predictions in held_out.known.items()
    }
    warnings += [
        *_find_confused_classes(trusted_predictions),
        *_find_similar_single_image_classes(gallery, cross_validation.calibrator, trusted_predictions),
        *_find_undersampled_classes(gallery, trusted_predictions),
    ]
    if model_name in PRESETS:  # Nothing is known about how a user's model compares with `large`.
        warnings = [*_recommend_large_preset(cross_validation), *warnings]
    return GalleryAudit(held_out, warnings)


def _recommend_large_preset(cross_validation: CrossValidation) -> Iterator[GalleryWarning]:
    gallery = cross_validation.gallery
    # At equal costs, because any other threshold lowers the balanced accuracy of every model.
    accuracies = cross_validation.decide_predictions(compute_unknown_threshold(1)).compute_class_accuracies()
    single_image_count = sum(len(gallery.paths[label]) == 1 for label in gallery.labels)
    if len(accuracies) >= _LARGE_MIN_CLASS_COUNT and accuracies.mean() < _LARGE_MAX_BALANCED_ACCURACY:
        evidence = f"The balanced accuracy on held-out images is {int(accuracies.mean())}%."
    elif single_image_count >= max(_LARGE_MIN_SINGLE_IMAGE_CLASS_COUNT, len(accuracies)):
        evidence = f"{single_image_count} classes have only one image."
    else:
        return
    text = (
        f"{evidence} On such galleries, --model {LARGE_PRESET} gains about 5 points on average, for a download of "
        "372 MB and much more CPU time. To measure it on this one, run `fewsight eval gallery` with "
        f"--model default --model {LARGE_PRESET}."
    )
    yield GalleryWarning("larger model", [], text)


def _find_duplicate_images(gallery: Gallery) -> Iterator[GalleryWarning]:
    for duplicate, original in gallery.find_duplicates():
        text = f"{duplicate.path} is the same image as {original.path}. Keep it in only one of the two classes."
        yield GalleryWarning("misfiled", [duplicate.label, original.label], text, duplicate.path)


def _find_mislabelled_images(gallery: Gallery, predictions_by_label: PredictionsByLabel) -> Iterator[GalleryWarning]:
    for label, predictions in predictions_by_label.items():
        correct_count = sum(prediction.label == label for prediction in predictions)
        if correct_count <= len(predictions) / 2:
            continue  # Without a consistent majority, no image is an outlier.
        for index, prediction in enumerate(predictions):
            path, nearest = gallery.paths[label][index], prediction.nearest
            if nearest and nearest != label and prediction.confidence >= _MIN_MISLABEL_CONFIDENCE:
                text = f"{path} is classified as {nearest}, not {label}. Check that it is in the correct directory."
                yield GalleryWarning("misfiled", [label, nearest], text, path)
            elif (
                prediction.unknown_score >= _MIN_OUTLIER_UNKNOWN_SCORE
                and dict(prediction.candidates).get(label, 0) < _MAX_OUTLIER_LABEL_PROBABILITY
            ):
                text = f"{path} is an outlier in {label}. Remove it if it is mislabelled, or add similar images."
                yield GalleryWarning("misfiled", [label], text, path)


def _find_confused_classes(predictions_by_label: PredictionsByLabel) -> Iterator[GalleryWarning]:
    confusion_counts = Counter(
        tuple(sorted((label, prediction.nearest)))
        for label, predictions in predictions_by_label.items()
        for prediction in predictions
        if prediction.nearest and prediction.nearest != label
    )
    for pair, error_count in confusion_counts.most_common():
        trial_count = sum(len(predictions_by_label.get(label, [])) for label in pair)
        if error_count >= max(_MIN_ERROR_COUNT, _MIN_CONFUSION_RATE * trial_count):
            yield _create_confusion_warning(pair, f"were confused in {error_count} of {trial_count} trials")


def _find_similar_single_image_classes(
    gallery: Gallery, calibrator: CalibratorWeights, predictions_by_label: PredictionsByLabel
) -> Iterator[GalleryWarning]:
    """A class with one image cannot be cross-validated, so compare it with the other classes' prototypes."""
    labels = gallery.labels
    if len(labels) <= 1 or predictions_by_label.keys() >= set(labels):
        return
    classifier = gallery.create_classifier(calibrator)
    prototypes = l2_normalize(np.stack([l2_normalize(gallery.embeddings[label]).mean(axis=0) for label in labels]))
    pairs = set()
    for index, label in enumerate(labels):
        if label in predictions_by_label:
            continue
        similarities = prototypes @ prototypes[index]
        similarities[index] = -np.inf
        nearest_index = int(similarities.argmax())
        if (
            classifier.compute_normalized_similarity(prototypes[index], prototypes[nearest_index])
            > _CONFUSION_SIMILARITY
        ):
            pairs.add(tuple(sorted((label, labels[nearest_index]))))
    for pair in sorted(pairs):
        yield _create_confusion_warning(pair, "are similar, and may be confused")


def _create_confusion_warning(pair: tuple[str, ...], evidence: str) -> GalleryWarning:
    text = f"{' and '.join(pair)} {evidence}. Add images that show their differences, or merge the classes."
    return GalleryWarning("confused", list(pair), text)


def _find_undersampled_classes(gallery: Gallery, predictions_by_label: PredictionsByLabel) -> Iterator[GalleryWarning]:
    small_classes = [label for label in gallery.labels if len(gallery.paths[label]) < _MIN_RECOMMENDED_IMAGE_COUNT]
    for label, predictions in predictions_by_label.items():
        rejected_count = sum(prediction.unknown for prediction in predictions)
        min_rejected_count = max(_MIN_ERROR_COUNT, _MIN_FALSE_UNKNOWN_RATE * len(predictions))
        if label not in small_classes and rejected_count >= min_rejected_count:
            text = (
                f"{rejected_count} of {len(predictions)} held-out images of {label} were classified as unknown. "
                "Add more images."
            )
            yield GalleryWarning("more photos", [label], text)
    if small_classes:
        label_list = ", ".join(small_classes[:_MAX_LISTED_LABELS])
        if len(small_classes) > _MAX_LISTED_LABELS:
            label_list += f" and {len(small_classes) - _MAX_LISTED_LABELS} more"
        text = (
            f"Fewer than {_MIN_RECOMMENDED_IMAGE_COUNT} images: {label_list}. "
            "Five images give about half the error rate of one."
        )
        yield GalleryWarning("more photos", small_classes, text)
