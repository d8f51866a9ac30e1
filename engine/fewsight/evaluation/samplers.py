"""Sample classes, streams, one-shot episodes and verification pairs from labelled images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.typing import Int64Array
from fewsight.datasets.image_dataset import ClassGroups

ImageIndex = tuple[int, int]  # (class index, image index within the class)

UNKNOWN_TARGET = -1
_DEFAULT_STREAM_LENGTH = 110


@dataclass(frozen=True)
class StreamScenario:
    """`run_length` objects of one class arrive consecutively. With `has_dwell`, each stays for several frames."""

    unknown_fraction: float
    run_length: int = 1
    has_dwell: bool = False


STREAM_SCENARIOS = {  # The keys are the values of `--kinds`.
    "mixed": StreamScenario(0.5),
    "rare": StreamScenario(0.08),
    "flood": StreamScenario(0.9),
    "runs": StreamScenario(0.5, run_length=15),
    "dwell": StreamScenario(0.5, has_dwell=True),
}


@dataclass(frozen=True)
class StreamSample:
    """A gallery, and a stream of objects to classify against it.

    Attributes:
        support: The gallery images of each known class.
        negatives: The images in `_unknown/`.
        objects: One image for each object, in order of arrival.
        targets: Each object's index in `support`, or `UNKNOWN_TARGET`.
    """

    support: list[list[ImageIndex]]
    negatives: list[ImageIndex]
    objects: list[ImageIndex]
    targets: Int64Array


class OneShotEpisode(NamedTuple):
    """Image indices, shape (way_count,). `queries[i]` has the class of `support[i]`."""

    support: Int64Array
    queries: Int64Array


class VerificationPairs(NamedTuple):
    """Image indices and same-class flags, shape (pair_count,)."""

    left: Int64Array
    right: Int64Array
    is_same: np.ndarray


def sample_classes(
    rng: np.random.Generator, class_sizes: Sequence[int], class_count: int, min_image_count: int
) -> list[int]:
    """Return the indices of `class_count` distinct classes that have at least `min_image_count` images each."""
    eligible_classes = np.flatnonzero(np.asarray(class_sizes) >= min_image_count)
    if len(eligible_classes) < class_count:
        raise FewsightError(
            f"the evaluation needs {class_count} classes with at least {min_image_count} images, "
            f"and there are {len(eligible_classes)}; use fewer classes or shots"
        )
    return rng.choice(eligible_classes, class_count, replace=False).tolist()


def sample_stream(
    rng: np.random.Generator,
    class_sizes: Sequence[int],
    shot_counts: Sequence[int],
    unknown_class_count: int,
    scenario: StreamScenario,
    max_length: int = _DEFAULT_STREAM_LENGTH,
    negatives_per_class: int = 0,
    active_class_count: int | None = None,
    adjacent_shots: bool = False,
) -> StreamSample:
    """Sample a gallery and a stream. No image is used twice.

    Args:
        rng: The random generator.
        class_sizes: The image count of each class in the dataset.
        shot_counts: The number of gallery images for each known class.
        unknown_class_count: The number of classes that appear only in the stream.
        scenario: The composition of the stream.
        max_length: The number of objects, if the classes have enough images.
        negatives_per_class: The number of images of each unknown class that go to `_unknown/`.
        active_class_count: The number of known classes that appear in the stream. None means all.
        adjacent_shots: Use gallery images that are adjacent by file name, and so were often captured together.
    """
    way_count = len(shot_counts)
    min_image_count = max(*shot_counts, negatives_per_class) + 1
    class_indices = sample_classes(rng, class_sizes, way_count + unknown_class_count, min_image_count)
    pools = [
        [(class_index, image_index) for image_index in rng.permutation(class_sizes[class_index]).tolist()]
        for class_index in class_indices
    ]
    known_pools, unknown_pools = pools[:way_count], pools[way_count:]
    support = []
    for pool, shot_count in zip(known_pools, shot_counts, strict=True):
        if adjacent_shots:
            _move_adjacent_images_to_end(pool, shot_count)
        support.append([pool.pop() for _ in range(shot_count)])
    negatives = [pool.pop() for pool in unknown_pools for _ in range(negatives_per_class)]

    sources = [
        (known_pools[:active_class_count], 1 - scenario.unknown_fraction),
        (unknown_pools, scenario.unknown_fraction),
    ]
    length = int(min(max_length, *(sum(map(len, source)) / fraction for source, fraction in sources if fraction)))
    runs = [
        run
        for source, fraction in sources
        for run in _pop_runs(rng, source, round(length * fraction), scenario.run_length)
    ]
    objects = [image for run_index in rng.permutation(len(runs)) for image in runs[run_index]]
    target_by_class = {class_index: target for target, class_index in enumerate(class_indices[:way_count])}
    targets = np.array([target_by_class.get(class_index, UNKNOWN_TARGET) for class_index, _ in objects], np.int64)
    return StreamSample(support, negatives, objects, targets)


def _move_adjacent_images_to_end(pool: list[ImageIndex], image_count: int) -> None:
    """`pool` is a permutation of a whole class. The images start at its first element, and wrap around."""
    (_, start_index), class_size = pool[0], len(pool)
    pool.sort(key=lambda image: (image[1] - start_index) % class_size < image_count)


def _pop_runs(
    rng: np.random.Generator, pools: list[list[ImageIndex]], image_count: int, run_length: int
) -> list[list[ImageIndex]]:
    """Remove `image_count` images from `pools`, round-robin, in single-class runs."""
    runs: list[list[ImageIndex]] = []
    while image_count and any(pools):
        for pool_index in rng.permutation(len(pools)):
            pool = pools[pool_index]
            runs.append([pool.pop() for _ in range(min(run_length, image_count, len(pool)))])
            image_count -= len(runs[-1])
    return runs


def sample_one_shot_episodes(
    rng: np.random.Generator, groups: ClassGroups, way_count: int, episode_count: int
) -> list[OneShotEpisode]:
    """Sample each episode from one group, round-robin. A group with fewer than `way_count` classes gives them all."""
    groups = [group for group in groups if len(group) > 1]
    episodes = []
    for episode_index in range(episode_count):
        group = groups[episode_index % len(groups)]
        class_indices = rng.permutation(len(group))[:way_count]
        support, queries = np.transpose([rng.permutation(group[class_index])[:2] for class_index in class_indices])
        episodes.append(OneShotEpisode(support, queries))
    return episodes


def sample_verification_pairs(rng: np.random.Generator, groups: ClassGroups, pair_count: int) -> VerificationPairs:
    """Sample equally many pairs within each group. Half of the pairs are of one class."""
    groups = [group for group in groups if len(group) > 1]
    classes = [image_indices for group in groups for image_indices in group]
    class_sizes, group_sizes = np.array(list(map(len, classes))), np.array(list(map(len, groups)))
    class_offsets, group_offsets = np.cumsum(class_sizes) - class_sizes, np.cumsum(group_sizes) - group_sizes

    def sample_different(indices: Int64Array, sizes: Int64Array) -> Int64Array:
        return (indices + rng.integers(1, sizes)) % sizes

    is_same, group_indices = np.arange(pair_count) % 2 == 0, np.arange(pair_count) // 2 % len(groups)
    left_in_group = rng.integers(group_sizes[group_indices])
    right_in_group = np.where(is_same, left_in_group, sample_different(left_in_group, group_sizes[group_indices]))
    left_classes, right_classes = group_offsets[group_indices] + [left_in_group, right_in_group]
    left_in_class = rng.integers(class_sizes[left_classes])
    right_in_class = np.where(
        is_same, sample_different(left_in_class, class_sizes[left_classes]), rng.integers(class_sizes[right_classes])
    )
    all_indices = np.concatenate(classes)
    return VerificationPairs(
        all_indices[class_offsets[left_classes] + left_in_class],
        all_indices[class_offsets[right_classes] + right_in_class],
        is_same,
    )
