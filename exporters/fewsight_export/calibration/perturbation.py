"""Derive further images, classes and models from the embedded ones, without running a model."""

import numpy as np

from fewsight.core.typing import Float32Array, l2_normalize
from fewsight_export.calibration.augmentation import Condition
from fewsight_export.calibration.datasets import Images, TrainingClass

_JITTER_SOURCE_CLASS_COUNT = 8
_MAX_THUMBNAIL_SHIFT, _THUMBNAIL_GAIN_STD, _THUMBNAIL_TINT_STD = 6, 0.1, 0.03  # At a strength of 1.
_MANUFACTURED_JITTER_RANGE, _MANUFACTURED_IMAGE_COUNT = (0.35, 0.9), 16
_MEAN_REMOVAL_RANGE, _COLUMN_COUNTS, _COLUMN_LOG_GAIN_STD = (-1.5, 1), (128, 256, 384, 512), 0.3
_FAMILY_SIZE_RANGE = (2, 7)
_RECOLORED_LEVEL_DIFF, _MIN_RECOLORED_FRACTION = 14, 0.06


def jitter_images(rng: np.random.Generator, pool: list[TrainingClass], images: Images, strength: float) -> Images:
    """Add zero-mean noise: `strength` times the displacement that degradation gives other images of `pool`."""
    displacements = []
    for index in rng.integers(len(pool), size=_JITTER_SOURCE_CLASS_COUNT):
        clean = pool[index][Condition.CLEAN].embeddings
        if Condition.DEGRADED in pool[index]:
            degraded = pool[index][Condition.DEGRADED].embeddings
            displacements.append(degraded - clean[: len(degraded)])
        else:
            displacements.append(np.diff(clean, axis=0))
    sources, image_count = np.concatenate(displacements), len(images.embeddings)
    first, second = sources[rng.integers(len(sources), size=(2, image_count))]
    noise = np.float32(strength / 2**0.5) * (first - second)

    size, max_shift = images.thumbnails.shape[1], round(strength * _MAX_THUMBNAIL_SHIFT)
    rows, columns = (np.arange(size) + rng.integers(-max_shift, max_shift + 1, (2, image_count, 1))).clip(0, size - 1)
    shifted = [
        image.take(y, axis=0).take(x, axis=1) for image, y, x in zip(images.thumbnails, rows, columns, strict=True)
    ]
    log_gains = rng.normal(0, _THUMBNAIL_GAIN_STD, (image_count, 1)) + rng.normal(
        0, _THUMBNAIL_TINT_STD, (image_count, 3)
    )
    thumbnails = np.stack(shifted) * np.exp(strength * log_gains, dtype=np.float32)[:, None, None]
    return Images(images.embeddings + noise, images.views + noise[:, None], thumbnails.clip(0, 255).astype(np.uint8))


def create_manufactured_classes(
    rng: np.random.Generator, pool: list[TrainingClass], class_count: int
) -> list[TrainingClass]:
    """Return classes of nearly identical parts, each made from one image."""
    strength, classes = rng.uniform(*_MANUFACTURED_JITTER_RANGE), []
    for index in rng.permutation(len(pool))[:class_count]:
        clean = pool[index][Condition.CLEAN]
        copies = clean.take([rng.integers(len(clean.embeddings))] * _MANUFACTURED_IMAGE_COUNT)
        classes.append({Condition.CLEAN: jitter_images(rng, pool, copies, strength)})
    return classes


def merge_class_pairs(rng: np.random.Generator, pool: list[TrainingClass], pair_count: int) -> list[TrainingClass]:
    """Make `pair_count` bimodal classes, such as the front and back of a box."""
    shuffled = [pool[index] for index in rng.permutation(len(pool))]
    merged = [
        {Condition.CLEAN: Images.concatenate([first[Condition.CLEAN], second[Condition.CLEAN]])}
        for first, second in zip(shuffled[:pair_count], shuffled[-pair_count:], strict=True)
    ]
    return merged + shuffled[pair_count:-pair_count]


def compute_class_mean(training_class: TrainingClass) -> Float32Array:
    return training_class[Condition.CLEAN].embeddings.mean(axis=0)


def select_families(
    rng: np.random.Generator, pool: list[TrainingClass], class_count: int
) -> tuple[list[TrainingClass], list[Float32Array]]:
    """Return `class_count` classes or more, in families of look-alikes, and the mean of each one's family."""
    means, family_size = np.stack(list(map(compute_class_mean, pool))), rng.integers(*_FAMILY_SIZE_RANGE)
    directions, remaining = l2_normalize(means - means.mean(axis=0)), rng.permutation(len(pool))
    classes: list[TrainingClass] = []
    family_means = []
    while len(classes) < class_count and len(remaining):
        nearest = np.argsort(-directions[remaining] @ directions[remaining[0]])[:family_size]
        classes += [pool[index] for index in remaining[nearest]]
        family_means += [means[remaining[nearest]].mean(axis=0)] * len(nearest)
        remaining = np.delete(remaining, nearest)
    return classes, family_means


def pull_images(images: Images, center: Float32Array, factor: float) -> Images:
    """Scale the distance of `images` from `center` by `factor`."""
    offset = center * np.float32((1 - factor) / np.linalg.norm(center) ** 0.5)
    return Images(images.embeddings * factor + offset, images.views * factor + offset, images.thumbnails)


def list_recolored_images(training_class: TrainingClass) -> list[int]:
    """Return the rows of `Condition.RECOLORED` that differ visibly. A gray object has no hue to shift."""
    if Condition.RECOLORED not in training_class:
        return []
    recolored = training_class[Condition.RECOLORED].thumbnails.astype(np.int16)
    differences = np.abs(recolored - training_class[Condition.CLEAN].thumbnails[: len(recolored)]).max(axis=3)
    return np.flatnonzero((differences > _RECOLORED_LEVEL_DIFF).mean(axis=(1, 2)) > _MIN_RECOLORED_FRACTION).tolist()


class RandomModel:
    """A random affine map of embeddings. Models differ in dimension, and in how much all of their outputs share."""

    def __init__(self, rng: np.random.Generator, mean: Float32Array) -> None:
        self._columns = np.sort(rng.permutation(len(mean))[: rng.choice(_COLUMN_COUNTS)])
        self._offset = np.float32(rng.uniform(*_MEAN_REMOVAL_RANGE)) * mean[self._columns]
        self._gains = np.exp(rng.normal(0, _COLUMN_LOG_GAIN_STD, len(self._columns)), dtype=np.float32)

    def map_embeddings(self, embeddings: Float32Array) -> Float32Array:
        return (l2_normalize(embeddings).take(self._columns, axis=-1) - self._offset) * self._gains

    def map_images(self, images: Images) -> Images:
        return Images(self.map_embeddings(images.embeddings), self.map_embeddings(images.views), images.thumbnails)
