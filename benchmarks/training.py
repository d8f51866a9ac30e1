"""Measure trained embeddings in the engine. docs/training.md has the results.

python benchmarks/training.py groceries            fine-tune on 50 classes, and test on the other 31
python benchmarks/training.py alphabets MODEL      serve a model that was trained on Omniglot's background set
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import fewsight
import repository_path  # noqa: F401
from fewsight.cli.output import print_table
from fewsight.config.model import ModelConfig
from fewsight.datasets.archives import open_files
from fewsight.datasets.image_dataset import group_images_by_class
from fewsight.gallery.loader import load_gallery
from fewsight.inference.embedder import Embedder
from fewsight.server.subprocess import start_daemon
from recognition import compute_mean_metrics, run_trials
from tests.helpers.datasets import DATA_DIRECTORY

FINE_TUNING_STEPS = 400
TRAINING_CLASS_COUNT = 50
METRIC_NAMES = ("accuracy", "auroc", "balanced_accuracy")
CHARACTERS_PER_ALPHABET = 10
FIRST_QUERY_INDEX = 10  # A character's earlier drawings are reserved for the gallery.


def measure_fine_tuning():
    from fewsight_export.training.train import train_embedding

    with tempfile.TemporaryDirectory() as temporary_directory:
        training_directory, test_directory, model_path = (
            Path(temporary_directory, name) for name in ("training", "test", "model.onnx")
        )
        class_directories = np.random.default_rng(0).permutation(sorted((DATA_DIRECTORY / "grocery").iterdir()))
        for index, class_directory in enumerate(class_directories):
            split_directory = training_directory if index < TRAINING_CLASS_COUNT else test_directory
            split_directory.mkdir(exist_ok=True)
            (split_directory / class_directory.name).symlink_to(class_directory)
        train_embedding("triplet", training_directory, model_path, steps=FINE_TUNING_STEPS)
        rows = []
        for model_name, model in (("default", "default"), ("fine-tuned", model_path)):
            gallery = load_gallery(test_directory, Embedder(ModelConfig(model)))
            for ways in (5, 20):
                for method, trials in run_trials(1, datasets=[gallery], trial_count=200, way_count=ways).items():
                    metrics = compute_mean_metrics(trials)
                    rows.append(
                        (model_name, ways, method, *(f"{metrics.get(key, np.nan):.1f}" for key in METRIC_NAMES))
                    )
    print_table("One image per class, mixed streams", ("model", "classes", "", "accuracy", "AUROC", "balanced"), rows)


def measure_alphabets(model_path):
    """Enroll ten characters of one evaluation alphabet. Ten of the next alphabet are the unknown classes."""
    rng, rows = np.random.default_rng(0), []
    with open_files(DATA_DIRECTORY / "omniglot/images_evaluation.zip") as files:
        alphabets = [characters[:CHARACTERS_PER_ALPHABET] for characters in group_images_by_class(files)]
        for shots in (1, 5):
            accuracies = [
                measure_daemon_accuracy(model_path, files, known_classes, unknown_classes, shots, rng)
                for known_classes, unknown_classes in zip(alphabets[::2], alphabets[1::2], strict=True)
            ]
            rows.append((shots, *(f"{100 * accuracy:.1f}" for accuracy in np.mean(accuracies, axis=0))))
    print_table("Through a daemon, with default settings", ("shots", "known: correct", "unknown: flagged"), rows)


def measure_daemon_accuracy(model_path, files, known_classes, unknown_classes, shots, rng):
    """Return the accuracy on the known queries and on the unknown queries, which must be equally many."""
    queries = [(f"{label}", path) for label, paths in enumerate(known_classes) for path in paths[FIRST_QUERY_INDEX:]]
    queries += [(None, path) for paths in unknown_classes for path in paths[FIRST_QUERY_INDEX:]]
    with tempfile.TemporaryDirectory() as gallery_directory:
        for label, paths in enumerate(known_classes):
            Path(gallery_directory, f"{label}").mkdir()
            for path in paths[:shots]:
                Path(gallery_directory, f"{label}", path.name).write_bytes(files[path]())
        with (
            start_daemon("--gallery", gallery_directory, "--model", model_path) as daemon,
            fewsight.Subscriber(daemon.results_address, events=False, timeout=30) as results,
            fewsight.Camera("desk", daemon.lossless_endpoint) as camera,
        ):
            is_correct = np.zeros(len(queries), bool)
            for index in rng.permutation(len(queries)):
                expected_label, path = queries[index]
                camera.send(files[path]())
                is_correct[index] = next(results)["objects"][0]["label"] == expected_label
    return is_correct.reshape(2, -1).mean(axis=1)


if __name__ == "__main__":
    {"groceries": measure_fine_tuning, "alphabets": measure_alphabets}[sys.argv[1]](*sys.argv[2:])
