"""Simulate the galleries and streams that occur in use."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from fewsight.classification.calibrator import CalibratorWeights
from fewsight.classification.classifier import OpenSetClassifier
from fewsight.core.prediction import UNKNOWN_LABEL
from fewsight.core.typing import Float32Array, Int64Array
from fewsight.evaluation.samplers import (
    STREAM_SCENARIOS,
    UNKNOWN_TARGET,
    ImageIndex,
    StreamSample,
    StreamScenario,
    sample_stream,
)
from fewsight_export.calibration.augmentation import Condition
from fewsight_export.calibration.datasets import Domain, EmbeddingDataset, Images, TrainingClass
from fewsight_export.calibration.perturbation import (
    RandomModel,
    compute_class_mean,
    create_manufactured_classes,
    jitter_images,
    list_recolored_images,
    merge_class_pairs,
    pull_images,
    select_families,
)

Option = TypeVar("Option")

# The task. A value that is listed twice is twice as likely.
_KNOWN_CLASS_COUNTS = (1, 1, 1, 2, 2, 3, 4, 5, 5, 5, 5, 5, 6, 8, 10, 14, 20, 20, 30, 30, 60, 60, 90, 200)
_UNKNOWN_CLASS_COUNTS = (1, 2, 3, 5, 5, 5, 5, 5, 8, 15, 20, 30)
_SHOT_COUNTS, _BIMODAL_SHOT_COUNTS = (1, 1, 1, 1, 1, 2, 3, 5, 5, 5, 5, 10, 20), (5, 8, 10)
_MAX_SUPPORT_SIZE, _MAX_SUPPORT_FRACTION = 360, 0.75
_MIXED_DOMAIN_PROBABILITY, _UNEVEN_SHOTS_PROBABILITY = 0.05, 0.2
_SMALL_DOMAIN_MIXING_PROBABILITY = 0.25  # Otherwise a task with too many classes for its domain gets fewer.
_BIMODAL_PROBABILITY, _MIN_SPARE_CLASSES, _MAX_BIMODAL_DIVISOR = 0.07, 4, 3
_MANUFACTURED_PROBABILITY, _MAX_MANUFACTURED_CLASS_COUNT = 0.06, 25

# The model.
_RANDOM_MODEL_PROBABILITY, _MEAN_CLASS_COUNT = 0.4, 8
_TIGHTENING_PROBABILITY, _TIGHTENING_RANGE = 0.15, (0.6, 1)  # A more invariant model has tighter classes.
_FAMILY_PROBABILITY, _FAMILY_TIGHTENING_RANGE = 0.3, (0.4, 1)  # A more semantic one merges the variants of a product.
_MIN_FAMILY_CLASS_COUNT = 4

# The gallery.
_SESSION_PROBABILITY = 0.15  # Its images were taken in one session, and so are each other's nearest neighbors.
_BELT_SESSION_PROBABILITY = 0.5  # A detector finds parts in any pose, and a gallery seldom has them all.
_VIDEO_GALLERY_PROBABILITY, _VIDEO_JITTER_RANGE = 0.06, (0.15, 0.6)  # A class's images are frames of one short video.
_NEGATIVES_PROBABILITY, _RELEVANT_NEGATIVE_PROBABILITY = 0.15, 0.7
_MAX_IRRELEVANT_NEGATIVE_CLASSES, _MAX_NEGATIVES_PER_CLASS = 4, 3
_NO_COLOR_PROBABILITY, _NO_VIEWS_PROBABILITY = 0.12, 0.6  # The second applies without color, as in `Verifier`.

# The stream.
_STREAM_LENGTHS, _STILL_COUNT = (40, 110, 110, 110, 200), 32
_SCENARIO_ODDS = {
    STREAM_SCENARIOS["mixed"]: 4,
    STREAM_SCENARIOS["rare"]: 4,
    STREAM_SCENARIOS["flood"]: 3,
    STREAM_SCENARIOS["runs"]: 3,
    StreamScenario(0.0): 2.5,
    StreamScenario(1.0): 0.5,
    StreamScenario(0.03): 0.5,
    StreamScenario(0.25): 1.5,
    StreamScenario(0.75): 1,
    StreamScenario(0.5, run_length=40): 0.5,
}
_PLAIN_BELT_CONDITIONS = ((Condition.CATALOGUE, Condition.CLEAN, Condition.COMPOSITED), (Condition.CATALOGUE,))
# A gallery image averages its conditions, as `GALLERY_TRANSFORMS` do. A query has a random one of its own.
_CONDITION_ODDS: dict[tuple[tuple[Condition, ...], tuple[Condition, ...]], float] = {
    ((Condition.CLEAN,), (Condition.CLEAN,)): 20,
    ((Condition.CLEAN,), (Condition.CLEAN, Condition.DEGRADED)): 1.5,
    ((Condition.CLEAN,), (Condition.DEGRADED,)): 2,
    ((Condition.CLEAN,), (Condition.ROTATED,)): 2,
    ((Condition.CLEAN,), (Condition.COMPOSITED,)): 0.5,
    ((Condition.CLEAN,), (Condition.CLUTTERED,)): 4,
    ((Condition.COMPOSITED,), (Condition.COMPOSITED,)): 2.5,
    ((Condition.COMPOSITED,), (Condition.CLEAN,)): 0.5,
    ((Condition.CATALOGUE,), (Condition.CATALOGUE,)): 1,
    ((Condition.CATALOGUE,), (Condition.CLEAN,)): 3,
    ((Condition.CATALOGUE,), (Condition.CLUTTERED,)): 2,
    ((Condition.CLEAN, Condition.CATALOGUE, Condition.COMPOSITED), (Condition.CLEAN,)): 1,
    ((Condition.CLEAN, Condition.CATALOGUE, Condition.COMPOSITED), (Condition.ROTATED,)): 1,
    ((Condition.CLEAN, Condition.COMPOSITED), (Condition.CATALOGUE,)): 3,
    _PLAIN_BELT_CONDITIONS: 4,
}
_QUARTER_TURN_PROBABILITY = 0.2
_VARIANT_PROBABILITY, _MAX_VARIANT_FRACTION = 0.25, 0.6  # Some unknown objects are known ones in another color.
# A production line often runs only a few of its classes at a time.
_ACTIVE_CLASS_COUNTS, _MAX_SMALL_GALLERY_SIZE = (1, 2, 3, 5, 8), 8
_SMALL_GALLERY_SUBSET_PROBABILITY, _LARGE_GALLERY_SUBSET_PROBABILITY = 0.12, 0.35
# Or it runs one product, often with no wrong part. Its few images are repeated with jitter, to fill the window.
_SINGLE_PRODUCT_PROBABILITY, _BELT_SINGLE_PRODUCT_PROBABILITY = 0.03, 0.5
_SINGLE_PRODUCT_UNKNOWN_FRACTIONS = (0, 0, 0, 0, 0.08, 0.25)
_SINGLE_PRODUCT_LENGTH, _SINGLE_PRODUCT_JITTER_RANGE = 50, (0.3, 0.8)
# The same few objects pass repeatedly, in much the same pose.
_REPEAT_PROBABILITY, _REPEATED_OBJECT_COUNTS = 0.05, (2, 6, 20)
_REPEAT_RATE_RANGE, _REPEAT_JITTER_RANGE = (0.5, 1.1), (0.2, 0.5)
_OUT_OF_DOMAIN_PROBABILITY = 0.12
_GALLERY_IMAGE_PROBABILITY = 0.05  # Users often try one of the gallery's own images first.


class Task(NamedTuple):
    """A gallery, and queries in order of arrival."""

    gallery: dict[str, Images]  # The classes in order of their index, and then any `_unknown`.
    references: Float32Array
    queries: Images  # Without views.
    targets: Int64Array  # Each query's class index, or `UNKNOWN_TARGET`.
    has_views: bool
    has_color: bool

    def create_classifier(self, calibrator: CalibratorWeights) -> OpenSetClassifier:
        return OpenSetClassifier(
            {label: images.embeddings for label, images in self.gallery.items()},
            self.references,
            calibrator,
            views={label: images.views for label, images in self.gallery.items() if self.has_views},
            thumbnails={label: images.thumbnails for label, images in self.gallery.items() if self.has_color},
        )


def simulate_task(rng: np.random.Generator, dataset: EmbeddingDataset, *, is_still: bool) -> Task:
    """A task for stills has few queries, half of them unknown."""
    domains, pool, shot_counts, unknown_class_count = _sample_classes(rng, dataset)
    conditions = {key: odds for key, odds in _CONDITION_ODDS.items() if _has_conditions(pool, key[0] + key[1])}
    gallery_conditions, query_conditions = _sample_option(rng, conditions)
    tightening = 1.0
    family_means: list[Float32Array] = []
    if rng.random() < _FAMILY_PROBABILITY and len(shot_counts) >= _MIN_FAMILY_CLASS_COUNT:
        pool = [member for member, size in zip(pool, _list_class_sizes(pool), strict=True) if size > max(shot_counts)]
        pool, family_means = select_families(rng, pool, len(shot_counts) + unknown_class_count)
        tightening = rng.uniform(*_FAMILY_TIGHTENING_RANGE)
    elif rng.random() < _TIGHTENING_PROBABILITY:
        tightening = rng.uniform(*_TIGHTENING_RANGE)
    is_on_belt = (gallery_conditions, query_conditions) == _PLAIN_BELT_CONDITIONS
    single_product_probability = _BELT_SINGLE_PRODUCT_PROBABILITY if is_on_belt else _SINGLE_PRODUCT_PROBABILITY
    is_single_product = not is_still and rng.random() < single_product_probability
    stream = _sample_stream(rng, pool, shot_counts, unknown_class_count, is_still, is_single_product)

    def get_images(class_index: int, rows: Sequence[int], conditions: Sequence[Condition]) -> Images:
        parts = [pool[class_index][condition].take(rows) for condition in conditions]
        images = parts[0]
        if len(parts) > 1:
            embeddings, views, _ = (np.mean(arrays, axis=0) for arrays in zip(*parts, strict=True))
            images = Images(embeddings, views, images.thumbnails)
        if tightening == 1:
            return images
        center = family_means[class_index] if family_means else compute_class_mean(pool[class_index])
        return pull_images(images, center, tightening)

    is_session = rng.random() < (_BELT_SESSION_PROBABILITY if is_on_belt else _SESSION_PROBABILITY)
    gallery, used_images = {}, set()
    class_images = dict(enumerate(stream.support)) | _sample_negatives(rng, pool, stream)
    for target, images in class_images.items():
        parts = []
        for class_index in dict.fromkeys(class_index for class_index, _ in images):
            rows = [row for other, row in images if other == class_index]
            rows = _select_gallery_rows(pool[class_index], rows, gallery_conditions, is_session)
            used_images |= {(class_index, row) for row in rows}
            parts.append(get_images(class_index, rows, gallery_conditions))
        gallery[UNKNOWN_LABEL if target == UNKNOWN_TARGET else str(target)] = Images.concatenate(parts)
    if rng.random() < _VIDEO_GALLERY_PROBABILITY and len(gallery) <= _MAX_MANUFACTURED_CLASS_COUNT:
        strength = rng.uniform(*_VIDEO_JITTER_RANGE)
        for label, frames in gallery.items():
            if label != UNKNOWN_LABEL:
                gallery[label] = jitter_images(rng, pool, frames.take([0] * len(frames.embeddings)), strength)

    queries, targets = [], []
    is_turned = rng.random() < _QUARTER_TURN_PROBABILITY and not dataset.is_fused
    for (class_index, row), target in zip(stream.objects, stream.targets, strict=True):
        condition = query_conditions[rng.integers(len(query_conditions))]
        row %= len(pool[class_index][condition].embeddings)
        if (class_index, row) not in used_images:
            used_images.add((class_index, row))
            queries.append(_convert_to_query(rng, get_images(class_index, [row], [condition]), is_turned))
            targets.append(target)
    if not queries:
        return simulate_task(rng, dataset, is_still=is_still)
    task = Task(gallery, dataset.references, Images.concatenate(queries), np.array(targets), True, True)
    if gallery_conditions == query_conditions == (Condition.CLEAN,) and rng.random() < _VARIANT_PROBABILITY:
        for index in _sample_unknown_queries(rng, task, _MAX_VARIANT_FRACTION):
            class_index, _ = stream.support[rng.integers(len(stream.support))][0]
            if rows := list_recolored_images(pool[class_index]):
                variant = get_images(class_index, [rng.choice(rows)], [Condition.RECOLORED])
                _replace_query(task, index, variant, 0, UNKNOWN_TARGET)
    if is_single_product:
        sources = np.resize(np.arange(len(targets)), _SINGLE_PRODUCT_LENGTH)
        task = _repeat_queries(rng, task, pool, sources, rng.uniform(*_SINGLE_PRODUCT_JITTER_RANGE))
    task = _insert_special_queries(rng, task, dataset, domains, pool, is_still)
    return _vary_model(rng, task, dataset)


def _sample_option(rng: np.random.Generator, odds: Mapping[Option, float]) -> Option:
    return list(odds)[rng.choice(len(odds), p=np.divide(list(odds.values()), sum(odds.values())))]


def _has_conditions(pool: list[TrainingClass], conditions: Sequence[Condition]) -> bool:
    return all(condition in training_class for training_class in pool for condition in conditions)


def _sample_classes(
    rng: np.random.Generator, dataset: EmbeddingDataset
) -> tuple[list[Domain], list[TrainingClass], list[int], int]:
    """Return the domains in use, their classes, the shot count of each known class, and the unknown class count."""
    known_count, unknown_count = int(rng.choice(_KNOWN_CLASS_COUNTS)), int(rng.choice(_UNKNOWN_CLASS_COUNTS))
    odds = {index: domain.weight for index, domain in enumerate(dataset.domains)}
    domains = [dataset.domains[_sample_option(rng, odds)]]
    is_too_small = len(domains[0].classes) <= known_count
    if rng.random() < (_SMALL_DOMAIN_MIXING_PROBABILITY if is_too_small else _MIXED_DOMAIN_PROBABILITY):
        domains = dataset.domains
    pool = [training_class for domain in domains for training_class in domain.classes]
    known_count = min(known_count, len(pool) - max(1, min(unknown_count, len(pool) // 4)))
    class_count = known_count + unknown_count
    if rng.random() < _MANUFACTURED_PROBABILITY and class_count <= _MAX_MANUFACTURED_CLASS_COUNT:
        pool = create_manufactured_classes(rng, pool, class_count)
    if rng.random() < _BIMODAL_PROBABILITY and len(pool) >= class_count + _MIN_SPARE_CLASSES:
        pool = merge_class_pairs(rng, pool, min(len(pool) - class_count, len(pool) // _MAX_BIMODAL_DIVISOR))
        max_shots = int(rng.choice(_BIMODAL_SHOT_COUNTS))
    else:
        max_shots = int(rng.choice(_SHOT_COUNTS))
    min_class_size = sorted(_list_class_sizes(pool))[-min(class_count, len(pool))]
    max_shots = min(max_shots, int(min_class_size * _MAX_SUPPORT_FRACTION), 1 + _MAX_SUPPORT_SIZE // known_count)
    is_uneven = rng.random() < _UNEVEN_SHOTS_PROBABILITY
    shot_counts = rng.integers(1, max_shots + 1, known_count).tolist() if is_uneven else [max_shots] * known_count
    return domains, pool, shot_counts, min(unknown_count, len(pool) - known_count)


def _list_class_sizes(pool: list[TrainingClass]) -> list[int]:
    return [len(training_class[Condition.CLEAN].embeddings) for training_class in pool]


def _sample_stream(
    rng: np.random.Generator,
    pool: list[TrainingClass],
    shot_counts: list[int],
    unknown_count: int,
    is_still: bool,
    is_single_product: bool,
) -> StreamSample:
    class_sizes = _list_class_sizes(pool)
    if is_still:
        return sample_stream(rng, class_sizes, shot_counts, unknown_count, STREAM_SCENARIOS["mixed"], _STILL_COUNT)
    scenario, length = _sample_option(rng, _SCENARIO_ODDS), int(rng.choice(_STREAM_LENGTHS))
    is_small = len(shot_counts) <= _MAX_SMALL_GALLERY_SIZE
    is_subset = rng.random() < (_SMALL_GALLERY_SUBSET_PROBABILITY if is_small else _LARGE_GALLERY_SUBSET_PROBABILITY)
    active_count = int(rng.choice(_ACTIVE_CLASS_COUNTS)) if is_subset else None
    if is_single_product:
        scenario, active_count = StreamScenario(float(rng.choice(_SINGLE_PRODUCT_UNKNOWN_FRACTIONS))), 1
    return sample_stream(
        rng, class_sizes, shot_counts, unknown_count, scenario, length, active_class_count=active_count
    )


def _sample_negatives(
    rng: np.random.Generator, pool: list[TrainingClass], stream: StreamSample
) -> dict[int, list[ImageIndex]]:
    """Return any images for `_unknown/`, under `UNKNOWN_TARGET`: of the stream's unknown classes, and of others."""
    if rng.random() > _NEGATIVES_PROBABILITY:
        return {}
    known_classes, class_sizes = {images[0][0] for images in stream.support}, _list_class_sizes(pool)
    unknown_classes = sorted({class_index for class_index, _ in stream.objects} - known_classes)
    classes = [class_index for class_index in unknown_classes if rng.random() < _RELEVANT_NEGATIVE_PROBABILITY]
    other_classes = rng.choice(len(pool), rng.integers(_MAX_IRRELEVANT_NEGATIVE_CLASSES + 1)).tolist()
    classes += [class_index for class_index in other_classes if class_index not in known_classes]
    count = rng.integers(1, _MAX_NEGATIVES_PER_CLASS + 1)
    negatives = [(index, row) for index in classes for row in rng.permutation(class_sizes[index])[:count].tolist()]
    return {UNKNOWN_TARGET: negatives} if negatives else {}


def _select_gallery_rows(
    training_class: TrainingClass, rows: list[int], conditions: Sequence[Condition], is_session: bool
) -> list[int]:
    """Map `rows` to distinct ones that exist in all of `conditions`."""
    row_count = min(len(training_class[condition].embeddings) for condition in conditions)
    if is_session:
        embeddings = training_class[Condition.CLEAN].embeddings[:row_count]
        return np.argsort(-embeddings @ embeddings[rows[0] % row_count])[: len(rows)].tolist()
    return list(dict.fromkeys(row % row_count for row in rows))


def _convert_to_query(rng: np.random.Generator, image: Images, is_turned: bool) -> Images:
    """Drop the views of one image, after turning it into a random one. Its colors do not change."""
    orientation = rng.integers(image.views.shape[1] + 1) if is_turned else 0
    embeddings = image.views[:, orientation - 1] if orientation else image.embeddings
    return Images(embeddings, image.views[:, :0], image.thumbnails)


def _replace_query(task: Task, index: int, images: Images, row: int, target: int) -> None:
    task.queries.embeddings[index], task.queries.thumbnails[index] = images.embeddings[row], images.thumbnails[row]
    task.targets[index] = target


def _sample_unknown_queries(rng: np.random.Generator, task: Task, max_fraction: float) -> np.ndarray:
    is_selected = rng.random(len(task.targets)) < rng.uniform(0, max_fraction)
    return np.flatnonzero(is_selected & (task.targets == UNKNOWN_TARGET))


def _repeat_queries(
    rng: np.random.Generator, task: Task, pool: list[TrainingClass], sources: np.ndarray, strength: float
) -> Task:
    return task._replace(
        queries=jitter_images(rng, pool, task.queries.take(sources), strength), targets=task.targets[sources]
    )


def _insert_special_queries(
    rng: np.random.Generator,
    task: Task,
    dataset: EmbeddingDataset,
    domains: list[Domain],
    pool: list[TrainingClass],
    is_still: bool,
) -> Task:
    """Add repeated objects, objects of other domains, and the gallery's own images."""
    length = len(task.targets)
    if rng.random() < _REPEAT_PROBABILITY and not is_still:
        sources = rng.integers(min(length, rng.choice(_REPEATED_OBJECT_COUNTS)), size=length)
        sources = np.where(rng.random(length) < rng.uniform(*_REPEAT_RATE_RANGE), sources, np.arange(length))
        task = _repeat_queries(rng, task, pool, sources, rng.uniform(*_REPEAT_JITTER_RANGE))
    if rng.random() < _OUT_OF_DOMAIN_PROBABILITY:
        for index in _sample_unknown_queries(rng, task, max_fraction=1):
            domain = dataset.domains[rng.integers(len(dataset.domains))]
            if any(domain is used_domain for used_domain in domains):  # A covered or faulty camera.
                task.queries.embeddings[index] = dataset.references[rng.integers(len(dataset.references))]
                task.queries.thumbnails[index] = rng.integers(256, size=rng.choice([1, 3]))  # Gray or colored.
            else:
                images = domain.classes[rng.integers(len(domain.classes))][Condition.CLEAN]
                _replace_query(task, index, images, int(rng.integers(len(images.embeddings))), UNKNOWN_TARGET)
    if rng.random() < _GALLERY_IMAGE_PROBABILITY:
        target = int(rng.integers(len(task.gallery) - (UNKNOWN_LABEL in task.gallery)))
        _replace_query(task, int(rng.integers(length)), task.gallery[str(target)], 0, target)
    return task


def _vary_model(rng: np.random.Generator, task: Task, dataset: EmbeddingDataset) -> Task:
    if rng.random() < _RANDOM_MODEL_PROBABILITY:
        class_means = [
            compute_class_mean(domain.classes[index])
            for domain in dataset.domains
            for index in rng.integers(len(domain.classes), size=_MEAN_CLASS_COUNT)
        ]
        model = RandomModel(rng, np.mean(class_means, axis=0))
        task = task._replace(
            gallery={label: model.map_images(images) for label, images in task.gallery.items()},
            references=model.map_embeddings(task.references),
            queries=model.map_images(task.queries),
        )
    has_color = rng.random() > _NO_COLOR_PROBABILITY
    return task._replace(has_color=has_color, has_views=has_color or rng.random() > _NO_VIEWS_PROBABILITY)
