"""Training of the calibrator."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from fewsight.classification.calibrator import CalibratorWeights
from fewsight.classification.query_window import NO_SLOT
from fewsight.evaluation.metrics import summarize_trials
from fewsight.evaluation.stream_simulation import SINGLE_IMAGE_SCENARIO, StreamEvaluator
from fewsight.gallery.loader import load_gallery
from fewsight.imaging._ops import THUMBNAIL_SIZE
from fewsight_export.calibration.datasets import Images
from fewsight_export.calibration.model import StillNetwork, StreamNetwork
from fewsight_export.calibration.samples import record_stills, record_window
from fewsight_export.calibration.simulation import Task
from fewsight_export.calibration.train import collate_samples
from tests.helpers.datasets import list_split_classes

CALIBRATOR = CalibratorWeights.load()


def create_task(class_count, query_count):
    rng = np.random.default_rng(1)
    centers, colors = rng.normal(0, 1, (class_count, 1, 32)), rng.uniform(40, 215, (class_count, 1, 1, 3))

    def sample_images(class_indices):
        embeddings = (centers[class_indices] + rng.normal(0, 0.8, (len(class_indices), 4, 32))).astype(np.float32)
        noise = rng.uniform(-40, 40, (len(class_indices), THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3))
        return Images(embeddings[:, 0], embeddings[:, 1:], (colors[class_indices] + noise).astype(np.uint8))

    gallery = {str(index): sample_images([index] * 3) for index in range(class_count)}
    targets = np.arange(query_count) % class_count
    return Task(gallery, rng.normal(0, 1, (4, 32)), sample_images(targets), targets, has_views=True, has_color=True)


def assert_matches_logits(probabilities, logits):
    """The engine keeps the ratios between the classes, and weighs unknown against the best of them."""
    actual, class_logits = np.array(list(probabilities.labels.values())), logits[: len(probabilities.labels)]
    np.testing.assert_allclose(actual / actual.sum(), class_logits.softmax(0).tolist(), atol=1e-4)
    assert probabilities.unknown == pytest.approx((-class_logits.max()).sigmoid().item(), rel=1e-3)


@pytest.mark.parametrize("class_count", [1, 4, 6, 20])
def test_still_kernel_matches_pytorch_network(class_count):
    task, network = create_task(class_count, 3), StillNetwork()
    network.load_weights(CALIBRATOR.still)
    results = task.create_classifier(CALIBRATOR).classify_independently(*task.queries[::2])
    features, class_counts, *_ = map(torch.from_numpy, record_stills(task, CALIBRATOR, np.float32))
    for probabilities, logits in zip(results, network(features, class_counts), strict=True):
        assert_matches_logits(probabilities, logits)


@pytest.mark.parametrize(("class_count", "query_count"), [(1, 2), (4, 9), (6, 30), (7, 50), (11, 120)])
def test_stream_kernel_matches_pytorch_network(class_count, query_count):
    task, network = create_task(class_count, query_count), StreamNetwork()
    network.load_weights(CALIBRATOR.stream)
    classifier, (embeddings, _, thumbnails) = task.create_classifier(CALIBRATOR), task.queries
    window = classifier.create_window()
    (*_, actual), (*_, slot) = classifier.classify(
        embeddings, [window] * query_count, [NO_SLOT] * query_count, thumbnails
    )
    sample = record_window(window, slot, np.zeros(query_count, np.int64), np.ones(query_count), np.float32)
    still_network, still_share = StillNetwork(), 2 / (window.entry_count + 1)
    still_network.load_weights(CALIBRATOR.still)
    features, class_counts, *_ = map(torch.from_numpy, record_stills(task, CALIBRATOR, np.float32))
    stream_logits, top_k = network(collate_samples([sample])[0])[0, 0], len(actual.labels)
    assert_matches_logits(
        actual, stream_logits[:top_k].lerp(still_network(features, class_counts)[-1, :top_k], still_share)
    )


def test_train_calibrator_short_run_learns(tmp_path, data, embedder, cli):
    for split, image_count in (("fit", 6), ("report", 14)):
        for directory in list_split_classes("eth", split)[::2]:
            (tmp_path / split / directory.name).mkdir(parents=True)
            for path in sorted(directory.iterdir())[::3][:image_count]:
                (tmp_path / split / directory.name / path.name).symlink_to(path)
    cli("train", "calibrator", tmp_path / "fit", "--streams", "300", "-o", tmp_path / "calibrator.npz")
    weights = CalibratorWeights.load(tmp_path / "calibrator.npz")
    evaluator = StreamEvaluator(load_gallery(tmp_path / "report", embedder), weights)
    for scenario in ("mixed", SINGLE_IMAGE_SCENARIO):
        trials = evaluator.run(scenario, 5, trial_count=10, seed=0)["fewsight"]
        assert summarize_trials(trials)["balanced_accuracy"]["mean"] > 78
