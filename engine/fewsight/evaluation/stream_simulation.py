"""Evaluate the engine on simulated streams, against prototypes and plain OSLO."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from fewsight.classification.baselines import prototypes
from fewsight.classification.calibrator import CalibratorWeights
from fewsight.classification.classifier import OpenSetClassifier, Thumbnails
from fewsight.classification.decision import decide_prediction
from fewsight.classification.fusion import scale_fused_embeddings
from fewsight.classification.oslo import oslo
from fewsight.core.errors import FewsightError
from fewsight.core.geometry import Size
from fewsight.core.prediction import UNKNOWN_LABEL, Prediction
from fewsight.core.typing import Float32Array, UInt8Array
from fewsight.evaluation.metrics import UNKNOWN_TRUE_LABEL, PredictionSet, TrialsByMethod
from fewsight.evaluation.samplers import (
    STREAM_SCENARIOS,
    UNKNOWN_TARGET,
    ImageIndex,
    StreamSample,
    StreamScenario,
    sample_stream,
)
from fewsight.gallery.embedding import GalleryTransform
from fewsight.gallery.loader import Gallery
from fewsight.imaging.image import DecodedImage
from fewsight.pipeline.replay import replay_embeddings

SINGLE_IMAGE_SCENARIO = "alone"  # A value of `--kinds`: each object is classified without a stream's context.

_WARM_UP_OBJECT_COUNT = 8  # Not scored. The single-image scenario measures the start of a stream.
_DWELL_FRAME_COUNT = 12
_MAX_JITTER_PIXELS = 4
_BASELINE_WINDOW_SIZE = 64
_MAX_SAMPLES_PER_TRIAL = 50


def _create_jittered_crops(image: DecodedImage, size: Size, rng: np.random.Generator) -> UInt8Array:
    """Simulate the frames of a dwelling object by small random translations."""
    bgr, crops = image.to_bgr(), []
    height, width = bgr.shape[:2]
    for dx, dy in rng.integers(-_MAX_JITTER_PIXELS, _MAX_JITTER_PIXELS + 1, (_DWELL_FRAME_COUNT, 2)):
        translation = np.array([[1, 0, dx], [0, 1, dy]], np.float32)
        translated = cv2.warpAffine(bgr, translation, (width, height), borderMode=cv2.BORDER_REFLECT)
        crops.append(DecodedImage.from_bgr(np.asarray(translated, np.uint8)).crop(size))
    return np.stack(crops)


JITTER_TRANSFORM = GalleryTransform("-jitter-1", _create_jittered_crops, has_views=False)


@dataclass(frozen=True)
class StreamEvaluator:
    """Samples galleries and streams from a dataset, and classifies them with each method.

    Attributes:
        dataset: The embedded images of all classes. With a refiner, streams run through the cascade.
        calibrator: The engine's calibrator.
        threshold: The unknown score above which the engine rejects an object.
        jittered_dataset: `dataset` embedded with `JITTER_TRANSFORM`. Only scenarios with dwell need it.
        catalogue: If set, the gallery images come from it instead of from `dataset`.
        way_count: The number of known classes. `sample_stream` describes the remaining attributes.
    """

    dataset: Gallery
    calibrator: CalibratorWeights
    threshold: float = 0.5
    jittered_dataset: Gallery | None = None
    catalogue: Gallery | None = None
    way_count: int = 5
    unknown_class_count: int = 5
    negatives_per_class: int = 0
    active_class_count: int | None = None
    adjacent_shots: bool = False

    def run(self, scenario_name: str, shot_count: int, trial_count: int, seed: int) -> TrialsByMethod:
        """Return each method's predictions on `trial_count` streams that have both known and unknown objects."""
        is_single_image = scenario_name == SINGLE_IMAGE_SCENARIO
        scenario = STREAM_SCENARIOS["mixed" if is_single_image else scenario_name]
        warm_up_count = 0 if is_single_image else _WARM_UP_OBJECT_COUNT
        rng = np.random.default_rng([seed, shot_count, *scenario_name.encode()])
        labels = [label for label in self.dataset.labels if not self.catalogue or label in self.catalogue.embeddings]
        class_sizes = [len(self.dataset.embeddings[label]) for label in labels]
        trials: TrialsByMethod = {}
        for _ in range(_MAX_SAMPLES_PER_TRIAL * trial_count):
            sample = sample_stream(
                rng,
                class_sizes,
                [shot_count] * self.way_count,
                self.unknown_class_count,
                scenario,
                negatives_per_class=self.negatives_per_class,
                active_class_count=self.active_class_count,
                adjacent_shots=self.adjacent_shots,
            )
            is_unknown = sample.targets[warm_up_count:] == UNKNOWN_TARGET
            if is_unknown.all() or not is_unknown.any():
                continue
            for method, predictions in self._run_trial(sample, labels, scenario, is_single_image).items():
                trials.setdefault(method, []).append(predictions)
            if len(trials["fewsight"]) == trial_count:
                return trials
        raise FewsightError(f"the classes have too few images for a {scenario_name} stream; about 20 each are needed")

    def _run_trial(
        self, sample: StreamSample, labels: list[str], scenario: StreamScenario, is_single_image: bool
    ) -> dict[str, PredictionSet]:
        """Return predictions for the last frame of each scored object. The keys appear in `--json`."""
        gallery = self._create_gallery(sample, labels)
        fused_gallery = gallery.fuse()
        frame_source = self.jittered_dataset if scenario.has_dwell else self.dataset
        assert frame_source, "a scenario with dwell needs jittered_dataset"
        frames_per_object = _DWELL_FRAME_COUNT if scenario.has_dwell else 1
        frames = fused_frames = _gather_rows(frame_source.embeddings, labels, sample.objects, frames_per_object)
        thumbnails = None
        if frame_source.thumbnails:
            thumbnails = _gather_rows(frame_source.thumbnails, labels, sample.objects).repeat(frames_per_object, axis=0)
        classifier, refiner = fused_gallery.create_classifier(self.calibrator), None
        if self.dataset.refined:  # It has one embedding of each object.
            refined = _gather_rows(self.dataset.refined.embeddings, labels, sample.objects)
            refiner = classifier, refined.repeat(frames_per_object, axis=0)
            fused_frames = scale_fused_embeddings(np.hstack([frames, refiner[1]]), fused_gallery.refiner_offset)
        if is_single_image:
            predictions = classify_single_images(classifier, fused_frames, self.threshold, thumbnails)
        else:
            tracking_classifier = gallery.create_classifier(self.calibrator) if refiner else classifier
            predictions = replay_embeddings(tracking_classifier, frames, self.threshold, thumbnails, refiner)

        warm_up_count = 0 if is_single_image else _WARM_UP_OBJECT_COUNT
        scored_indices = range(frames_per_object - 1, len(frames), frames_per_object)[warm_up_count:]
        true_labels = [
            UNKNOWN_TRUE_LABEL if target == UNKNOWN_TARGET else labels[class_index]
            for (class_index, _), target in zip(sample.objects, sample.targets, strict=True)
        ][warm_up_count:]

        known_classes = {label: fused_gallery.embeddings[label] for label in gallery.labels}
        support = np.concatenate(list(known_classes.values()))
        support_labels = np.repeat(list(known_classes), list(map(len, known_classes.values())))
        window_size = 1 if is_single_image else _BASELINE_WINDOW_SIZE
        oslo_results = [
            oslo(support, support_labels, fused_frames[max(0, index + 1 - window_size) : index + 1])
            for index in scored_indices
        ]
        prototype_result = prototypes(support, support_labels, fused_frames[scored_indices])
        return {
            "fewsight": PredictionSet.from_predictions(true_labels, [predictions[index] for index in scored_indices]),
            "prototypes": PredictionSet.from_few_shot_result(true_labels, prototype_result),
            "plain OSLO": PredictionSet(
                true_labels=np.array(true_labels),
                nearest_labels=np.array([result.labels[-1] for result in oslo_results]),
                unknown_scores=np.array([result.outlier_logits[-1] for result in oslo_results]),
            ),
        }

    def _create_gallery(self, sample: StreamSample, labels: list[str]) -> Gallery:
        rows = {labels[images[0][0]]: [image_index for _, image_index in images] for images in sample.support}
        if self.catalogue:
            gallery = self.catalogue.select({label: range(len(self.catalogue.embeddings[label])) for label in rows})
        else:
            gallery = self.dataset.select(rows)
        return _add_negatives(gallery, self.dataset, labels, sample.negatives) if sample.negatives else gallery


def _add_negatives(gallery: Gallery, dataset: Gallery, labels: Sequence[str], images: Sequence[ImageIndex]) -> Gallery:
    def extend_rows(rows: dict[str, np.ndarray], source: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return rows and rows | {UNKNOWN_LABEL: _gather_rows(source, labels, images)}

    return replace(
        gallery,
        embeddings=extend_rows(gallery.embeddings, dataset.embeddings),
        views=extend_rows(gallery.views, dataset.views),
        thumbnails=extend_rows(gallery.thumbnails, dataset.thumbnails),
        refined=gallery.refined
        and dataset.refined
        and _add_negatives(gallery.refined, dataset.refined, labels, images),
    )


def _gather_rows(
    arrays: Mapping[str, np.ndarray], labels: Sequence[str], images: Sequence[ImageIndex], rows_per_image: int = 1
) -> np.ndarray:
    """Return the `len(images) * rows_per_image` rows of `images`. `arrays` is by label."""
    return np.concatenate(
        [
            arrays[labels[class_index]][image_index * rows_per_image : (image_index + 1) * rows_per_image]
            for class_index, image_index in images
        ]
    )


def classify_single_images(
    classifier: OpenSetClassifier, embeddings: Float32Array, threshold: float, thumbnails: Thumbnails = None
) -> list[Prediction]:
    """Classify each embedding without stream context. The gallery must have no `_empty` class."""
    predictions = (
        decide_prediction(probabilities, threshold)
        for probabilities in classifier.classify_independently(embeddings, thumbnails)
    )
    return [prediction for prediction in predictions if prediction]
