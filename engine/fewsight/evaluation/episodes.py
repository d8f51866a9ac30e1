"""The OSLO paper's protocol: class-balanced episodes whose queries are classified transductively."""

import functools
from collections.abc import Callable

import numpy as np

from fewsight.classification.baselines import nearest_neighbours, prototypes
from fewsight.classification.oslo import FewShotResult, oslo
from fewsight.evaluation.metrics import UNKNOWN_TRUE_LABEL, PredictionSet, TrialsByMethod
from fewsight.evaluation.samplers import sample_classes
from fewsight.gallery.loader import Gallery
from fewsight.utils.progress import track_progress

_METHODS: dict[str, Callable[..., FewShotResult]] = {  # The keys appear in `--json`.
    "OSLO": oslo,
    "standard likelihood": functools.partial(oslo, standard_likelihood=True),
    "prototypes": prototypes,
    "k-NN": nearest_neighbours,
}


def evaluate_episodes(
    dataset: Gallery, *, way_count: int, shot_count: int, query_count: int, episode_count: int, broad: bool, seed: int
) -> TrialsByMethod:
    """Return each method's predictions for each episode.

    An episode has `query_count` queries from each of `way_count` known classes, and equally many unknown queries.
    Those come from `way_count` other classes or, if `broad`, from all other classes.
    """
    rng, labels = np.random.default_rng(seed), dataset.labels
    class_embeddings = [dataset.embeddings[label] for label in labels]
    class_sizes, images_per_class = list(map(len, class_embeddings)), shot_count + query_count
    trials: TrialsByMethod = {method: [] for method in _METHODS}
    for _ in track_progress(range(episode_count), "Episodes"):
        class_indices = sample_classes(rng, class_sizes, 2 * way_count, images_per_class)
        samples = [rng.choice(class_embeddings[index], images_per_class, replace=False) for index in class_indices]
        known_indices, known_samples = class_indices[:way_count], samples[:way_count]
        unknown_queries = np.concatenate([sample[:query_count] for sample in samples[way_count:]])
        if broad:
            unknown_pool = np.concatenate(
                [embeddings for index, embeddings in enumerate(class_embeddings) if index not in known_indices]
            )
            unknown_queries = rng.choice(unknown_pool, len(unknown_queries), replace=False)
        known_labels = [labels[index] for index in known_indices]
        support = np.concatenate([sample[:shot_count] for sample in known_samples])
        queries = np.concatenate([*(sample[shot_count:] for sample in known_samples), unknown_queries])
        true_labels = [*np.repeat(known_labels, query_count), *[UNKNOWN_TRUE_LABEL] * len(unknown_queries)]
        for method, classify in _METHODS.items():
            result = classify(support, np.repeat(known_labels, shot_count), queries)
            trials[method].append(PredictionSet.from_few_shot_result(true_labels, result))
    return trials
