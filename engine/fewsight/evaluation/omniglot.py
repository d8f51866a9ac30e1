"""Evaluate on Omniglot (Lake, Salakhutdinov and Tenenbaum, Science 2015), with the engine's preprocessing."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fewsight.classification.calibrator import CalibratorWeights
from fewsight.core.errors import FewsightError
from fewsight.core.geometry import Size
from fewsight.core.typing import Float32Array, UInt8Array
from fewsight.datasets.archives import FileReaders, open_files
from fewsight.datasets.image_dataset import (
    group_images_by_class,
    load_image_dataset,
    load_resized_images,
    merge_class_groups,
)
from fewsight.evaluation.episodes import evaluate_episodes
from fewsight.evaluation.metrics import TrialsByMethod, compute_cosine_similarity, compute_episode_accuracies
from fewsight.evaluation.samplers import OneShotEpisode, sample_one_shot_episodes, sample_verification_pairs
from fewsight.evaluation.stream_simulation import StreamEvaluator
from fewsight.gallery.embedding import embed_reference_images
from fewsight.gallery.loader import Gallery
from fewsight.pipeline.verifier import Verifier

_NATIVE_SIZE = (105, 105)
_LABEL_FILE_NAME = "class_labels.txt"
_ONE_SHOT_WAY_COUNTS = (4, 10, 20)
_ONE_SHOT_EPISODE_COUNT = 1000
_PAIR_COUNT = 10_000
_SAME_CLASS_THRESHOLD = 0.5
_OPEN_SET_WAY_COUNT = 5
_OPEN_SET_SHOT_COUNTS = (1, 5)
_OPEN_SET_QUERY_COUNT = 15
_OPEN_SET_EPISODE_COUNT = 200
_OPEN_SET_STREAM_COUNT = 30


@dataclass(frozen=True)
class OmniglotResults:
    """The test names appear in `--json`.

    Attributes:
        one_shot_accuracies: The accuracy in percent of each episode or pair, by test name.
        open_set_trials: Predictions by shot count and test name.
    """

    one_shot_accuracies: dict[str, list[float]]
    open_set_trials: dict[tuple[int, str], TrialsByMethod]

    @property
    def one_shot_stream_trials(self) -> TrialsByMethod:
        return self.open_set_trials[1, "mixed streams"]


def evaluate_omniglot(directory: Path, verifier: Verifier, seed: int) -> OmniglotResults:
    """`directory` holds `all_runs` and `images_evaluation`, as zip archives or directories."""
    embedder, rng = verifier.embedder, np.random.default_rng(seed)
    similarity = embedder.head.compute_logits if embedder.head else compute_cosine_similarity
    runs_source, evaluation_source = _find_source(directory, "all_runs"), _find_source(directory, "images_evaluation")
    with open_files(runs_source) as files:
        run_images, episodes = _load_published_episodes(files, embedder.input_size)
        native_images, _ = _load_published_episodes(files, _NATIVE_SIZE)
    run_embeddings = embedder.embed(run_images)
    pixel_vectors = native_images[..., 0].reshape(len(native_images), -1).astype(np.float32)
    accuracies = {
        "Lake's 400 trials": compute_episode_accuracies(episodes, run_embeddings, similarity),
        "Lake's 400 trials, by cosine": compute_episode_accuracies(episodes, run_embeddings, compute_cosine_similarity),
        "Lake's 400 trials, by pixels": compute_episode_accuracies(episodes, pixel_vectors, _compute_pixel_similarity),
    }

    with open_files(evaluation_source) as files:
        dataset = load_image_dataset(files, group_images_by_class(files, "grouped"), embedder.input_size)
    embeddings, merged_groups = embedder.embed(dataset.images), merge_class_groups(dataset.groups)
    for scope, groups in (("within alphabets", dataset.groups), ("across alphabets", merged_groups)):
        for way_count in _ONE_SHOT_WAY_COUNTS:
            episodes = sample_one_shot_episodes(rng, groups, way_count, _ONE_SHOT_EPISODE_COUNT)
            accuracies[f"{way_count}-way, {scope}"] = compute_episode_accuracies(episodes, embeddings, similarity)
    pairs = sample_verification_pairs(rng, dataset.groups, _PAIR_COUNT)
    is_predicted_same = (
        verifier.compare_embeddings(embeddings[pairs.left], embeddings[pairs.right]) > _SAME_CLASS_THRESHOLD
    )
    accuracies["verification, within alphabets"] = (100.0 * (is_predicted_same == pairs.is_same)).tolist()

    class_embeddings = {str(index): embeddings[image_indices] for index, image_indices in enumerate(merged_groups[0])}
    gallery = Gallery(class_embeddings, embed_reference_images(embedder))
    return OmniglotResults(accuracies, _evaluate_open_set(gallery, seed))


def _evaluate_open_set(dataset: Gallery, seed: int) -> dict[tuple[int, str], TrialsByMethod]:
    stream_evaluator = StreamEvaluator(dataset, CalibratorWeights.load(), way_count=_OPEN_SET_WAY_COUNT)
    trials = {}
    for shot_count in _OPEN_SET_SHOT_COUNTS:
        trials[shot_count, "episodes"] = evaluate_episodes(
            dataset,
            way_count=_OPEN_SET_WAY_COUNT,
            shot_count=shot_count,
            query_count=_OPEN_SET_QUERY_COUNT,
            episode_count=_OPEN_SET_EPISODE_COUNT,
            broad=False,
            seed=seed,
        )
        trials[shot_count, "mixed streams"] = stream_evaluator.run("mixed", shot_count, _OPEN_SET_STREAM_COUNT, seed)
    return trials


def _find_source(directory: Path, name: str) -> Path:
    for source in (directory / f"{name}.zip", directory / name):
        if source.exists():
            return source
    raise FewsightError(
        f"{directory} has no {name}.zip; it is in the python directory of github.com/brendenlake/omniglot"
    )


def _load_published_episodes(files: FileReaders, size: Size) -> tuple[UInt8Array, list[OneShotEpisode]]:
    """Each line of a run's label file holds the path of a query, then the path of its support image."""
    paths_per_episode = [
        [label_path.parent.parent / name for name in read().decode("utf-8-sig", "replace").split()]
        for label_path, read in files.items()
        if label_path.name == _LABEL_FILE_NAME
    ]
    all_paths = [path for paths in paths_per_episode for path in paths]
    if missing_paths := [path for path in all_paths if path not in files]:
        raise FewsightError(f"all_runs is incomplete: {_LABEL_FILE_NAME} lists {missing_paths[0]}, which is missing")
    if not paths_per_episode or not all(paths and len(paths) % 2 == 0 for paths in paths_per_episode):
        raise FewsightError(f"all_runs is incomplete: a {_LABEL_FILE_NAME} is missing or truncated")
    images, index_by_path = load_resized_images(files, all_paths, size)
    if unreadable_paths := set(all_paths) - index_by_path.keys():
        raise FewsightError(f"all_runs is damaged: {min(unreadable_paths)} cannot be read")
    indices_per_episode = (np.array([index_by_path[path] for path in paths]) for paths in paths_per_episode)
    return images, [OneShotEpisode(support=indices[1::2], queries=indices[::2]) for indices in indices_per_episode]


def _compute_pixel_similarity(first: Float32Array, second: Float32Array) -> Float32Array:
    """Return the negative squared Euclidean distance."""
    return -np.square(first - second).sum(axis=-1)
