"""The classifier's accuracy, on classes that the calibrator was not trained on."""

from itertools import pairwise

import numpy as np
import pytest

from fewsight.classification.calibrator import CalibratorWeights
from fewsight.classification.classifier import OpenSetClassifier
from fewsight.config.settings import compute_unknown_threshold
from fewsight.evaluation.metrics import summarize_trials
from fewsight.evaluation.stream_simulation import SINGLE_IMAGE_SCENARIO, StreamEvaluator, classify_single_images
from fewsight.gallery.embedding import IDENTITY_TRANSFORM
from fewsight.gallery.loader import embed_gallery
from fewsight.gallery.scanner import list_classes
from fewsight.imaging.image import DecodedImage
from fewsight.pipeline.replay import replay_embeddings
from tests.helpers.datasets import get_split

CALIBRATOR = CalibratorWeights.load()
THRESHOLD = 0.5


@pytest.fixture(scope="module")
def grocery(data, embedder):
    classes = list_classes(get_split("grocery", "report"))
    return embed_gallery({label: classes[label] for label in list(classes)[::2]}, embedder, IDENTITY_TRANSFORM)


def measure_metrics(dataset, scenario, shot_count, **options):
    """Return the mean of each metric, by method."""
    results = StreamEvaluator(dataset, CALIBRATOR, **options).run(scenario, shot_count, trial_count=20, seed=1)
    return {
        method: {name: summary["mean"] for name, summary in summarize_trials(trials).items()}
        for method, trials in results.items()
    }


def create_classifier(dataset, class_count=5):
    classes = list(dataset.embeddings.values())[::4][:class_count]
    gallery = {str(index): embeddings[::5] for index, embeddings in enumerate(classes)}
    return OpenSetClassifier(gallery, dataset.references, CALIBRATOR)


@pytest.mark.parametrize("scenario", ["mixed", "rare", "flood", "runs"])
@pytest.mark.parametrize("shot_count", [1, 5])
def test_classifier_auroc_exceeds_baselines(grocery, scenario, shot_count):
    metrics = measure_metrics(grocery, scenario, shot_count)
    assert metrics["fewsight"]["auroc"] > max(metrics["prototypes"]["auroc"], metrics["plain OSLO"]["auroc"])


@pytest.mark.parametrize("class_count", [1, 2])
def test_classifier_tiny_gallery_is_accurate_on_single_images(grocery, class_count):
    assert (
        measure_metrics(grocery, SINGLE_IMAGE_SCENARIO, 5, way_count=class_count)["fewsight"]["balanced_accuracy"] > 85
    )


def test_classifier_negatives_raise_balanced_accuracy(grocery):
    without_negatives, with_negatives = (
        measure_metrics(grocery, SINGLE_IMAGE_SCENARIO, 1, negatives_per_class=count)["fewsight"] for count in (0, 1)
    )
    assert with_negatives["balanced_accuracy"] > without_negatives["balanced_accuracy"] + 5


def test_miss_cost_trades_missed_unknowns_for_false_unknowns(grocery):
    low_cost, high_cost = (
        measure_metrics(grocery, "mixed", 5, threshold=compute_unknown_threshold(cost))["fewsight"] for cost in (0.2, 5)
    )
    assert high_cost["missed_strangers"] < low_cost["missed_strangers"] / 2
    assert low_cost["false_alarms"] < high_cost["false_alarms"] / 2


@pytest.mark.parametrize("class_count", [1, 2, 5])
def test_classifier_blank_and_noise_frames_are_unknown(grocery, embedder, class_count):
    rng = np.random.default_rng(1)
    frames = [np.full((480, 640, 3), level, np.uint8) for level in (0, 30, 200, 255)]
    frames += [rng.integers(0, limit, (480, 640, 3), np.uint8) for limit in (20, 256)]
    embeddings = embedder.embed_images(list(map(DecodedImage.from_bgr, frames)))
    predictions = classify_single_images(create_classifier(grocery, class_count), embeddings, THRESHOLD)
    assert [prediction.unknown for prediction in predictions] == [True] * len(frames)


def test_classifier_bimodal_class_is_recognized(grocery):
    front, back, first, second, *_ = list(grocery.embeddings.values())[::3]
    gallery = {"box": np.concatenate([front[:12:4], back[:12:4]]), "a": first[::4], "b": second[::4]}
    classifier = OpenSetClassifier(gallery, grocery.references, CALIBRATOR)
    predictions = classify_single_images(classifier, np.concatenate([front[12:], back[12:]]), THRESHOLD)
    assert np.mean([prediction.nearest == "box" for prediction in predictions]) > 0.9
    assert np.mean([prediction.label == "box" for prediction in predictions]) > 0.6


@pytest.mark.parametrize("pattern", ["static", "drifting", "repeated"])
def test_classifier_long_run_of_one_unknown_causes_no_drift(grocery, pattern):
    rng = np.random.default_rng(1)
    classifier, classes = create_classifier(grocery), list(grocery.embeddings.values())
    unknown_class = classes[6]
    blend = np.linspace(0, 1, 400, dtype=np.float32)[:, None]
    run = {
        "static": np.repeat(unknown_class[:1], 9000, axis=0),
        "drifting": np.concatenate([start * (1 - blend) + end * blend for start, end in pairwise(unknown_class)]),
        "repeated": unknown_class[rng.integers(len(unknown_class), size=9000)],
    }[pattern]
    run = run * rng.normal(1, 0.15, run.shape).astype(np.float32)
    mixed = rng.permutation(np.concatenate([embeddings[1::2] for embeddings in classes[::2]]))
    before, after = mixed[:60], mixed[60:]

    predictions = replay_embeddings(classifier, np.concatenate([before, run, after]), THRESHOLD)
    assert np.mean([prediction.unknown for prediction in predictions[-len(after) - 3000 : -len(after)]]) > 0.97
    pairs = zip(predictions[-len(after) :], replay_embeddings(classifier, mixed, THRESHOLD)[60:], strict=True)
    assert np.mean([actual.label == expected.label for actual, expected in pairs]) > 0.9
