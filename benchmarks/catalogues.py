"""Accuracy on product catalogues, through the engine's classifier. docs/recognition.md has the results.

python benchmarks/catalogues.py [--model MODEL]... [--case CASE]... [--calibrator default|FILE]

Each case uses a calibrator that was trained without its data set. The first run embeds the images and trains those
calibrators, which takes about an hour on one core, and caches both.
"""

import argparse
import functools
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

import repository_path  # noqa: F401
from calibration_datasets import IMAGE_COUNTS, list_images
from calibrators import BACKBONES, DOMAIN_WEIGHTS, get_or_train_variant, load_embedder
from fewsight.classification.baselines import prototypes
from fewsight.classification.calibrator import CalibratorWeights
from fewsight.cli.output import print_table
from fewsight.evaluation.metrics import UNKNOWN_TRUE_LABEL, PredictionSet
from fewsight.evaluation.stream_simulation import StreamEvaluator, classify_single_images
from fewsight.gallery.embedding import IDENTITY_TRANSFORM
from fewsight.gallery.loader import embed_gallery
from fewsight.imaging.io import write_image
from fewsight.utils.cache_paths import get_cache_directory
from tests.helpers.datasets import DATA_DIRECTORY
from tests.helpers.eth_objects import move_to_other_scene

THRESHOLD = 0.5
BACKBONE_IMAGE_COUNT = 7  # Of each class. It is small, for speed.
MIN_CLASS_DRAWS, MIN_TRIAL_COUNT = 800, 10  # Small galleries vary more, so they get more trials.
STREAM_TRIAL_COUNT = 40
COLUMNS = ("case", "model", "balanced", "best threshold", "top-1", "prototypes", "AUROC", "prototypes")


@dataclass(frozen=True)
class Case:
    dataset: str
    known_count: int
    unknown_count: int
    shot_count: int
    gallery: str | None = None  # Another source of the gallery images.
    queries: str | None = None  # A key of `QUERY_RENDERERS`.
    is_stream: bool = False


QUERY_RENDERERS = {
    "rotated": lambda path, index: np.rot90(cv2.imread(path), 1 + index % 3),
    "moved": lambda path, index: move_to_other_scene(path, np.random.default_rng([index, *path.name.encode()])),
}
CASES = {
    "grocery-5": Case("grocery", 5, 5, 1),
    "grocery-60": Case("grocery", 60, 21, 5),
    "catalogue": Case("grocery", 60, 21, 1, gallery="grocery-catalogue"),
    "catalogue-stream": Case("grocery", 60, 21, 1, gallery="grocery-catalogue", is_stream=True),
    "products": Case("products", 70, 30, 5),
    "eth": Case("eth", 20, 20, 5),
    "eth-rotated": Case("eth", 20, 20, 5, queries="rotated"),
    "eth-moved": Case("eth", 20, 20, 5, queries="moved"),
    "fruits": Case("fruits", 90, 39, 5),
    "grocery-1": Case("grocery", 1, 9, 5),
}


def list_dataset_images(name, model):
    image_count = BACKBONE_IMAGE_COUNT if model in BACKBONES else IMAGE_COUNTS.get(name, 1)
    return list_images(sorted((DATA_DIRECTORY / name).iterdir()), image_count)


@functools.cache
def load_dataset(name, model):
    return embed_gallery(list_dataset_images(name, model), load_embedder(model), IDENTITY_TRANSFORM)


@functools.cache
def load_rendered_queries(name, model, renderer):
    """Render each class's images at odd indices. Those at even indices are for the gallery."""
    directory, rendered_paths = get_cache_directory(f"benchmarks/{renderer}/{name}"), {}
    for label, paths in list_dataset_images(name, model).items():
        rendered_paths[label] = [str(directory / f"{label}-{index}.png") for index in range(len(paths) // 2)]
        for index, (path, rendered_path) in enumerate(zip(paths[1::2], rendered_paths[label], strict=True)):
            if not Path(rendered_path).exists():
                write_image(Path(rendered_path), QUERY_RENDERERS[renderer](Path(path), index))
    return embed_gallery(rendered_paths, load_embedder(model), replace(IDENTITY_TRANSFORM, has_views=False))


def sample_still_trials(case, model):
    """Yield a gallery, and the embeddings, thumbnails and true labels of all other images of the sampled classes."""
    rng, class_count = np.random.default_rng(0), case.known_count + case.unknown_count
    source = load_dataset(case.gallery or case.dataset, model).fuse()
    queries = (
        load_rendered_queries(case.dataset, model, case.queries) if case.queries else load_dataset(case.dataset, model)
    )
    queries, has_separate_queries, stride = queries.fuse(), case.gallery or case.queries, 2 if case.queries else 1
    for _ in range(max(MIN_TRIAL_COUNT, MIN_CLASS_DRAWS // min(class_count, 5 * case.known_count))):
        labels = rng.permutation(queries.labels)[:class_count].tolist()
        shots = {
            label: rng.permutation(np.arange(0, len(source.embeddings[label]), stride))[: case.shot_count]
            for label in labels[: case.known_count]
        }
        rows = {label: np.arange(len(queries.embeddings[label])) for label in labels}
        if not has_separate_queries:
            rows |= {label: np.delete(rows[label], shots[label]) for label in shots}
        yield (
            source.select(shots),
            np.concatenate([queries.embeddings[label][rows[label]] for label in labels]),
            np.concatenate([queries.thumbnails[label][rows[label]] for label in labels]),
            [label if label in shots else UNKNOWN_TRUE_LABEL for label in labels for _ in rows[label]],
        )


def run_case(case, model, calibrator):
    """Return the engine's predictions and those of plain prototypes, each pooled over the trials."""
    if case.is_stream:
        evaluator = StreamEvaluator(
            load_dataset(case.dataset, model),
            calibrator,
            catalogue=load_dataset(case.gallery, model),
            way_count=case.known_count,
            unknown_class_count=case.unknown_count,
        )
        trials = evaluator.run("mixed", case.shot_count, STREAM_TRIAL_COUNT, seed=0)
        return PredictionSet.concatenate(trials["fewsight"]), PredictionSet.concatenate(trials["prototypes"])
    trials, baseline_trials = [], []
    for gallery, embeddings, thumbnails, true_labels in sample_still_trials(case, model):
        predictions = classify_single_images(gallery.create_classifier(calibrator), embeddings, THRESHOLD, thumbnails)
        trials.append(PredictionSet.from_predictions(true_labels, predictions))
        support, labels = np.concatenate(list(gallery.embeddings.values())), np.repeat(gallery.labels, case.shot_count)
        baseline_trials.append(PredictionSet.from_few_shot_result(true_labels, prototypes(support, labels, embeddings)))
    return PredictionSet.concatenate(trials), PredictionSet.concatenate(baseline_trials)


def summarize_case(predictions, baseline):
    """Return the numbers of `COLUMNS`."""
    metrics, baseline_metrics = predictions.compute_metrics(), baseline.compute_metrics()
    rankings = [source[name] for name in ("accuracy", "auroc") for source in (metrics, baseline_metrics)]
    return [metrics["balanced_accuracy"], predictions.compute_best_balanced_accuracy(), *rankings]


def select_calibrator(case, option):
    if option or case.dataset not in DOMAIN_WEIGHTS:
        return CalibratorWeights.load(None if option == "default" else option)
    return get_or_train_variant(case.dataset, has_stream_network=case.dataset == "grocery")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", action="append", help=f"a preset, an ONNX file, or one of {list(BACKBONES)}")
    parser.add_argument("--case", action="append", choices=CASES)
    parser.add_argument("--calibrator", help="use this file, or `default`, for all cases")
    arguments, rows = parser.parse_args(), []
    for name in arguments.case or CASES:
        calibrator = select_calibrator(CASES[name], arguments.calibrator)
        for model in arguments.model or ("default", "large"):
            values = summarize_case(*run_case(CASES[name], model, calibrator))
            rows.append([name, model, *(f"{value:.1f}" for value in values)])
    print_table("Known and unknown classes", COLUMNS, rows)


if __name__ == "__main__":
    main()
