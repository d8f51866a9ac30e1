"""Accuracy and AUROC on grocery streams through a real daemon, with the same trials for every checkout."""

import tempfile
from pathlib import Path

import numpy as np

import repository_path  # noqa: F401
from harness.benchmark_run import RELEASE
from harness.load import collect_results
from harness.servers import Daemon
from tests.helpers.datasets import DATA_DIRECTORY

TRIAL_COUNT = 10
KNOWN_CLASS_COUNT, CLASS_COUNT = 5, 10
SHOTS, QUERIES_PER_CLASS = 5, 11


def sample_trial(seed, gallery_directory):
    """Link the support images into `gallery_directory`, and return the shuffled paths of the queries."""
    rng = np.random.default_rng(seed)
    class_directories = rng.choice(sorted((DATA_DIRECTORY / "grocery").iterdir()), CLASS_COUNT, replace=False)
    paths_by_class = [rng.permutation(sorted(directory.iterdir())) for directory in class_directories]
    for paths in paths_by_class[:KNOWN_CLASS_COUNT]:
        class_directory = gallery_directory / paths[0].parent.name
        class_directory.mkdir(parents=True)
        for path in paths[:SHOTS]:
            (class_directory / path.name).symlink_to(path)
    return rng.permutation([path for paths in paths_by_class for path in paths[SHOTS : SHOTS + QUERIES_PER_CLASS]])


def score_trial(checkout, device, gallery_directory, query_paths):
    """Return the accuracy on known objects, without rejection, and the AUROC of the unknown score, in percent."""
    from sklearn.metrics import roc_auc_score  # Its import is slow, and no other case needs it.

    with Daemon(checkout, gallery_directory, "default", device) as daemon:
        payloads = [path.read_bytes() for path in query_paths]
        results, _ = collect_results(daemon, payloads, max_in_flight=len(payloads))
    objects = [result["objects"][0] for result in results]
    true_labels = np.array([path.parent.name for path in query_paths])
    is_known = np.array([(gallery_directory / label).exists() for label in true_labels])
    accuracy = np.mean(np.array([item["nearest"] for item in objects]) == true_labels, where=is_known)
    auroc = roc_auc_score(~is_known, [item["unknown_score"] for item in objects])
    return 100 * accuracy, 100 * auroc


def measure_accuracy(run):
    root = Path(run.stack.enter_context(tempfile.TemporaryDirectory()))
    trials = [(root / str(seed), sample_trial(seed, root / str(seed))) for seed in range(TRIAL_COUNT)]
    mean_scores = {}
    for name, checkout in run.checkouts.items():
        with run.record_failure(name):
            mean_scores[name] = np.mean([score_trial(checkout, run.device, *trial) for trial in trials], axis=0)
            print(f"  {name}: accuracy {mean_scores[name][0]:.2f}, AUROC {mean_scores[name][1]:.2f}")
    columns = ("accuracy", "AUROC", f"accuracy - {RELEASE}", f"AUROC - {RELEASE}")
    rows = {
        name: dict(zip(columns, [*scores, *(scores - mean_scores.get(RELEASE, np.nan))], strict=True))
        for name, scores in mean_scores.items()
    }
    title = f"{TRIAL_COUNT} grocery streams, {KNOWN_CLASS_COUNT} of {CLASS_COUNT} classes known, {SHOTS} shots"
    run.report(f"{title}, {run.device}", rows)
