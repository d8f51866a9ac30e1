"""Open-set accuracy on classes that the calibrator was not trained on. docs/recognition.md has the results.

python benchmarks/recognition.py [CASE...]
"""

import functools
import itertools
import sys
import time

import numpy as np

import repository_path  # noqa: F401
from calibration_datasets import DATASET_NAMES, IMAGE_COUNTS, list_images
from calibrators import load_embedder
from fewsight.classification.calibrator import CalibratorWeights
from fewsight.classification.query_window import NO_SLOT
from fewsight.cli.output import print_table
from fewsight.config.settings import compute_unknown_threshold
from fewsight.evaluation.metrics import PredictionSet
from fewsight.evaluation.plots import compute_reliability_curve
from fewsight.evaluation.samplers import STREAM_SCENARIOS
from fewsight.evaluation.stream_simulation import JITTER_TRANSFORM, SINGLE_IMAGE_SCENARIO, StreamEvaluator
from fewsight.gallery.embedding import IDENTITY_TRANSFORM
from fewsight.gallery.loader import Gallery, embed_gallery
from fewsight.pipeline.replay import replay_embeddings
from tests.helpers.datasets import list_split_classes

TRIAL_COUNT, SHORT_TRIAL_COUNT = 20, 8
SHOT_COUNTS = (1, 5)
THRESHOLD = 0.5
BASELINES = ("prototypes", "plain OSLO")
DECISION_METRICS = (
    "auroc",
    "balanced_accuracy",
    "accuracy",
    "top5_recall",
    "wrong_names",
    "false_alarms",
    "missed_strangers",
)
COMPARISON_COLUMNS = ("AUROC proto", "OSLO", "ours", "margin", "balanced", "accuracy proto", "OSLO", "ours")


@functools.cache
def load_dataset(name, model="default", transform=IDENTITY_TRANSFORM):
    return embed_paths(list_images(list_split_classes(name, "report"), IMAGE_COUNTS[name]), model, transform)


def embed_paths(paths_by_label, model="default", transform=IDENTITY_TRANSFORM):
    return embed_gallery(paths_by_label, load_embedder(model), transform)


def run_trials(
    shot_count,
    scenario="mixed",
    datasets=DATASET_NAMES,
    model="default",
    trial_count=TRIAL_COUNT,
    **options,
):
    """Return each method's predictions on `trial_count` streams of each data set, given by name or as a `Gallery`."""
    results = {}
    for dataset in datasets:
        gallery = load_dataset(dataset, model) if isinstance(dataset, str) else dataset
        tracking_model = "default" if model == "large" else model
        jittered = load_dataset(dataset, tracking_model, JITTER_TRANSFORM) if scenario == "dwell" else None
        evaluator = StreamEvaluator(gallery, CalibratorWeights.load(), jittered_dataset=jittered, **options)
        for method, trials in evaluator.run(scenario, shot_count, trial_count, seed=0).items():
            results.setdefault(method, []).extend(trials)
    return results


def compute_mean_metrics(trials):
    metrics = [trial.compute_metrics() for trial in trials]
    return {name: np.mean([trial_metrics[name] for trial_metrics in metrics]) for name in metrics[0]}


def compare_methods(results):
    """Return the values of `COMPARISON_COLUMNS`."""
    metrics = [compute_mean_metrics(results[method]) for method in (*BASELINES, "fewsight")]
    aurocs, accuracies = ([method_metrics[name] for method_metrics in metrics] for name in ("auroc", "accuracy"))
    return [*aurocs, aurocs[-1] - max(aurocs[:-1]), metrics[-1]["balanced_accuracy"], *accuracies]


def compare_over_scenarios(shot_count, scenarios=STREAM_SCENARIOS, **options):
    return np.mean([compare_methods(run_trials(shot_count, scenario, **options)) for scenario in scenarios], axis=0)


def print_results(title, columns, rows):
    print_table(title, columns, [[f"{cell:.1f}" if isinstance(cell, float) else cell for cell in row] for row in rows])


def measure_streams():
    rows, all_trials = [], []
    for shot_count in SHOT_COUNTS:
        results = {scenario: run_trials(shot_count, scenario) for scenario in STREAM_SCENARIOS}
        comparisons = {scenario: compare_methods(by_method) for scenario, by_method in results.items()}
        comparisons["mean"] = np.mean(list(comparisons.values()), axis=0)
        rows += [(shot_count, scenario, *values) for scenario, values in comparisons.items()]
        all_trials += [trial for by_method in results.values() for trial in by_method["fewsight"]]
    print_results("Five stream scenarios", ("shots", "scenario", *COMPARISON_COLUMNS), rows)
    predictions, weights = (
        PredictionSet.concatenate(all_trials),
        np.concatenate([trial.balancing_weights for trial in all_trials]),
    )
    for name, probabilities, outcomes in (
        ("confidence", predictions.confidences, predictions.is_nearest_correct),
        ("unknown_score", predictions.unknown_scores, predictions.is_unknown),
    ):
        predicted, observed, bin_weights = compute_reliability_curve(probabilities, outcomes, weights)
        print(f"Expected calibration error of {name}: {100 * bin_weights @ abs(predicted - observed):.1f} points")


def measure_other_cases():
    all_paths = {
        f"{name}/{label}": paths for name in DATASET_NAMES for label, paths in load_dataset(name).paths.items()
    }
    large_gallery = {"way_count": 80, "datasets": [embed_paths(all_paths)]}
    bimodal_datasets = [merge_class_pairs(load_dataset(name)) for name in DATASET_NAMES]
    cases = {
        "5 classes": {},
        "5 classes, single images": {"scenario": SINGLE_IMAGE_SCENARIO},
        "1 class": {"way_count": 1},
        "1 class, single images": {"way_count": 1, "scenario": SINGLE_IMAGE_SCENARIO},
        "20 classes": {"way_count": 20, "datasets": DATASET_NAMES[:2]},
        "80 classes, all data sets": large_gallery,
        "80 classes, of which 5 occur": large_gallery | {"active_class_count": 5},
        "5 classes, shots from one session": {"adjacent_shots": True},
        "5 bimodal classes": {"datasets": bimodal_datasets, "shot_counts": [6]},
        "5 classes, 1 negative for each unknown class": {"negatives_per_class": 1},
        "the same, single images": {"negatives_per_class": 1, "scenario": SINGLE_IMAGE_SCENARIO},
        "miss cost 0.2": {"threshold": compute_unknown_threshold(0.2)},
        "miss cost 5": {"threshold": compute_unknown_threshold(5)},
    }
    rows = []
    for name, options in cases.items():
        for shot_count in options.pop("shot_counts", SHOT_COUNTS):
            results = run_trials(shot_count, trial_count=SHORT_TRIAL_COUNT, **options)
            baseline_auroc = max(compute_mean_metrics(results[method])["auroc"] for method in BASELINES)
            metrics = compute_mean_metrics(results["fewsight"])
            rows.append((name, shot_count, baseline_auroc, *(metrics[key] for key in DECISION_METRICS)))
    print_results("Other cases, on mixed streams", ("case", "shots", "baseline AUROC", *DECISION_METRICS), rows)


def merge_class_pairs(gallery):
    """Make bimodal classes, such as the front and back of a box."""
    classes, pair_count = list(gallery.paths.values()), len(gallery.paths) // 2
    return embed_paths({str(index): classes[index] + classes[pair_count + index] for index in range(pair_count)})


def measure_presets(models=("fast", "default", "stock", "accurate"), scenarios=("mixed",), datasets=("grocery",)):
    rows = [
        (model, shot_count, *compare_over_scenarios(shot_count, scenarios, model=model, datasets=datasets))
        for model, shot_count in itertools.product(models, SHOT_COUNTS)
    ]
    print_results(f"Presets, over {', '.join(scenarios)}", ("model", "shots", *COMPARISON_COLUMNS), rows)


def run_drift_trial(dataset, shot_count, prefix_length, seed, run_length=1000, scored_count=60):
    """Insert a run of one unknown class, with noise, after `prefix_length` objects of a mixed stream.

    Returns the unknown rate at the start and end of the run, and the accuracy after it, without and with the run.
    """
    rng, known_count, mixed_count = np.random.default_rng(seed), 5, 10
    labels = rng.permutation(dataset.labels)[: mixed_count + 1].tolist()
    shuffled = dataset.select({label: rng.permutation(len(dataset.paths[label])) for label in labels})
    gallery = shuffled.select(dict.fromkeys(labels[:known_count], range(shot_count)))
    classifier = gallery.create_classifier(CalibratorWeights.load())
    mixed = rng.permutation(list(itertools.product(range(mixed_count), range(5, 16))))[: prefix_length + scored_count]
    expected = [labels[class_index] if class_index < known_count else None for class_index, _ in mixed[prefix_length:]]
    run = [(mixed_count, row) for row in rng.integers(len(shuffled.paths[labels[-1]]), size=run_length)]
    images = [*mixed[:prefix_length], *run, *mixed[prefix_length:]]
    embeddings, thumbnails = (
        np.stack([rows[labels[class_index]][row] for class_index, row in images])
        for rows in (shuffled.embeddings, shuffled.thumbnails)
    )
    in_run = np.s_[prefix_length:-scored_count]
    embeddings[in_run] *= rng.normal(1, 0.15, embeddings[in_run].shape).astype(np.float32)
    with_run = replay_embeddings(classifier, embeddings, THRESHOLD, thumbnails)
    without_run = replay_embeddings(
        classifier, np.delete(embeddings, in_run, axis=0), THRESHOLD, np.delete(thumbnails, in_run, axis=0)
    )
    is_unknown = [prediction.unknown for prediction in with_run[prefix_length:-scored_count]]
    accuracies = [
        np.mean(np.equal([prediction.label for prediction in predictions[-scored_count:]], expected))
        for predictions in (without_run, with_run)
    ]
    return np.mean(is_unknown[:20]), np.mean(is_unknown[-20:]), *accuracies


def measure_drift():
    rows = []
    for shot_count, prefix_length in itertools.product(SHOT_COUNTS, (0, 50)):
        trials = [
            run_drift_trial(load_dataset(name), shot_count, prefix_length, seed)
            for seed, name in itertools.product(range(SHORT_TRIAL_COUNT), DATASET_NAMES)
        ]
        rows.append((shot_count, prefix_length, *100 * np.mean(trials, axis=0)))
    columns = ("shots", "objects before", "unknown: first 20", "last 20", "next 60 correct: without the run", "with it")
    print_results("A long run of one unknown class", columns, rows)


def measure_large_galleries():
    """Classes are made by permuting the dimensions of real embeddings, which keeps their statistics."""
    rng, grocery, rows = np.random.default_rng(0), load_dataset("grocery"), []
    calibrator, embedding_dim = CalibratorWeights.load(), grocery.references.shape[1]
    order = rng.permutation(sum(map(len, grocery.paths.values())))  # Shuffled, so that the whole window is in use.
    queries, thumbnails = (
        np.concatenate(list(rows.values()))[order] for rows in (grocery.embeddings, grocery.thumbnails)
    )
    Gallery({}, grocery.references).create_classifier(calibrator)  # Loads the kernels.
    for class_count in (5, 100, 1000, 10_000):
        gallery = Gallery({}, grocery.references)
        for index in range(class_count):
            source, columns = grocery.labels[index % len(grocery.labels)], rng.permutation(embedding_dim)
            gallery.embeddings[str(index)] = grocery.embeddings[source][:5].take(columns, axis=1)
            gallery.views[str(index)] = grocery.views[source][:5].take(columns, axis=2)
            gallery.thumbnails[str(index)] = grocery.thumbnails[source][:5]
        start_time = time.process_time()
        classifier = gallery.create_classifier(calibrator)
        build_s, start_time = time.process_time() - start_time, time.thread_time()
        classifier.classify(queries, [classifier.create_window()] * len(queries), [NO_SLOT] * len(queries), thumbnails)
        query_ms = 1000 * (time.thread_time() - start_time) / len(queries)
        rows.append((class_count, f"{build_s:.2f}", f"{query_ms:.2f}"))
    print_table(
        "Large galleries, 5 images for each class", ("classes", "CPU s to build", "CPU ms for each query"), rows
    )


CASES = {
    "streams": measure_streams,
    "first_cases": measure_other_cases,
    "drift": measure_drift,
    "presets": measure_presets,
    "large": functools.partial(measure_presets, ("large",), tuple(STREAM_SCENARIOS), DATASET_NAMES),
    "large_galleries": measure_large_galleries,
}

if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        CASES[case]()
