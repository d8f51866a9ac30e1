"""Check the advice of `fewsight eval gallery` on images and classes that it never saw. docs/gallery.md has the results.

python benchmarks/gallery_audit.py [fit|report]

The rule that recommends `large` was chosen on the `fit` classes.
"""

import itertools
import sys
from typing import NamedTuple

import numpy as np

import repository_path  # noqa: F401
from fewsight.classification.calibrator import CalibratorWeights
from fewsight.cli.output import print_table
from fewsight.config.model import ModelConfig
from fewsight.config.settings import compute_unknown_threshold
from fewsight.evaluation.cross_validation import CrossValidation
from fewsight.evaluation.gallery_audit import audit_cross_validation
from fewsight.evaluation.operating_point import ErrorTarget, UnreachableTargetError
from fewsight.gallery.embedding import IDENTITY_TRANSFORM
from fewsight.gallery.loader import embed_gallery
from fewsight.inference.embedder import Embedder
from tests.helpers.datasets import list_split_classes

IMAGES_PER_CLASS = {"grocery": 10, "products": 12, "fruits": 8, "eth": 10, "caltech": 8}
CLASS_COUNTS, SHOT_COUNTS, DRAW_COUNT = (3, 5, 10, 15, 30), (1, 3, 5), 4
MIN_UNKNOWN_CLASS_COUNT, MAX_UNKNOWN_CLASS_COUNT = 5, 15
TARGETS = [ErrorTarget(error, percent) for error in ("missed", "false unknown") for percent in (2, 5, 10)]
THRESHOLD = 0.5
CLEAR_GAIN = 3  # Points of balanced accuracy.


class TestScores(NamedTuple):
    known: np.ndarray
    is_correct: np.ndarray
    unknown: np.ndarray

    def compute_balanced_accuracy(self):
        return 50 * (np.mean(self.is_correct & (self.known <= THRESHOLD)) + np.mean(self.unknown > THRESHOLD))

    def compute_error_rate(self, target, threshold):
        return 100 * np.mean(self.unknown <= threshold if target.error == "missed" else self.known > threshold)


class Trial(NamedTuple):
    dataset_name: str
    cross_validation: CrossValidation
    default_scores: TestScores
    gain: float


def load_dataset(name, split, embedder):
    paths_by_label, count = {}, IMAGES_PER_CLASS[name]
    for directory in list_split_classes(name, split):
        paths = sorted(map(str, directory.iterdir()))
        paths_by_label[directory.name] = [paths[index * len(paths) // count] for index in range(count)]
    return embed_gallery(paths_by_label, embedder, IDENTITY_TRANSFORM)


def score_queries(dataset, support, queries, calibrator):
    classifier, test_set = dataset.select(support).create_classifier(calibrator), dataset.select(queries)
    known, is_correct, unknown = [], [], []
    for label, embeddings in test_set.embeddings.items():
        for result in classifier.classify_independently(embeddings, test_set.thumbnails[label]):
            (known if label in support else unknown).append(result.unknown)
            if label in support:
                is_correct.append(max(result.labels, key=result.labels.get) == label)
    return TestScores(*map(np.array, (known, is_correct, unknown)))


def run_trials(split):
    calibrator, rng = CalibratorWeights.load(), np.random.default_rng(0)
    embedders = [Embedder(ModelConfig(name)) for name in ("default", "large")]
    for name, image_count in IMAGES_PER_CLASS.items():
        default, large = (load_dataset(name, split, embedder).fuse() for embedder in embedders)
        for class_count, shot_count, _ in itertools.product(CLASS_COUNTS, SHOT_COUNTS, range(DRAW_COUNT)):
            if class_count + MIN_UNKNOWN_CLASS_COUNT > len(default.labels):
                continue
            labels = rng.permutation(default.labels).tolist()[: class_count + MAX_UNKNOWN_CLASS_COUNT]
            orders = {label: rng.permutation(image_count) for label in labels}
            support = {label: orders[label][:shot_count] for label in labels[:class_count]}
            queries = {label: order[shot_count:] for label, order in orders.items()}
            default_scores, large_scores = (
                score_queries(item, support, queries, calibrator) for item in (default, large)
            )
            gain = large_scores.compute_balanced_accuracy() - default_scores.compute_balanced_accuracy()
            yield Trial(name, CrossValidation(default.select(support), calibrator), default_scores, gain)


def print_recommendations(trials):
    def is_recommended(trial):
        warnings = audit_cross_validation(trial.cross_validation, THRESHOLD, "default").warnings
        return any(warning.kind == "larger model" for warning in warnings)

    recommended, gains = np.array(list(map(is_recommended, trials))), np.array([trial.gain for trial in trials])
    names, rows = np.array([trial.dataset_name for trial in trials]), []
    for name, is_selected in itertools.product([*IMAGES_PER_CLASS, "all"], (True, False)):
        group = gains[(recommended == is_selected) & ((names == name) | (name == "all"))]
        if len(group):
            shares = (f"{np.mean(group > limit):.0%}" for limit in (0, CLEAR_GAIN))
            rows.append([name, "yes" if is_selected else "no", len(group), f"{group.mean():+.1f}", *shares])
    columns = ["data set", "recommended", "galleries", "mean gain", "gain above 0", f"gain above {CLEAR_GAIN}"]
    print_table("The gain of large in balanced accuracy, on new images", columns, rows)


def print_targets(trials):
    rows = []
    for target in TARGETS:
        rates = []
        for trial in trials:
            scores = trial.cross_validation.get_unknown_scores(of_unknown_objects=target.error == "missed")
            try:
                threshold = compute_unknown_threshold(target.compute_miss_cost(scores))
            except UnreachableTargetError:
                continue
            rates.append(trial.default_scores.compute_error_rate(target, threshold))
        rows.append(
            [target.error, target.percent, len(rates), f"{np.mean(rates):.1f}", f"{np.quantile(rates, 0.9):.1f}"]
        )
    print_table(
        "Error rates on new images, in percent", ["error", "target", "galleries", "mean", "90th percentile"], rows
    )


if __name__ == "__main__":
    all_trials = list(run_trials(sys.argv[1] if sys.argv[1:] else "report"))
    print_recommendations(all_trials)
    print_targets(all_trials)
