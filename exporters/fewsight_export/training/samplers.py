"""Sample augmented training batches."""

import math
from typing import NamedTuple

import numpy as np
import torch

from fewsight.core.typing import Int64Array, UInt8Array
from fewsight.datasets.image_dataset import ClassGroups
from fewsight.evaluation.samplers import VerificationPairs, sample_verification_pairs
from fewsight_export.training.augmentation import DIHEDRAL_COUNT, apply_dihedral, augment_drawings, augment_photos
from fewsight_export.training.config import TrainingConfig

_IMAGES_PER_CLASS = 4
_CLASSES_PER_GROUP = 12
_COMPACT_GROUPS_PER_BATCH = 3  # The compact encoder is cheap enough for a larger batch.
_PAIRS_PER_BATCH = 128
_NON_MATCHING_LABEL = -1


class Batch(NamedTuple):
    """`pixels` is from 0 to 1, shape (n, 1 or 3, height, width). `labels`, shape (n,), is local to the batch."""

    pixels: torch.Tensor
    labels: torch.Tensor


class BatchSampler:
    """Samples P classes with K images each or, if `config.pair_count` is set, pairs from a fixed set."""

    def __init__(
        self, images: UInt8Array, groups: ClassGroups, config: TrainingConfig, device: torch.device, seed: int
    ) -> None:
        self._images, self._groups, self._config, self._device = images, groups, config, device
        self._pairs = (
            sample_verification_pairs(np.random.default_rng(seed), groups, config.pair_count)
            if config.pair_count
            else None
        )
        self._classes_per_batch = _CLASSES_PER_GROUP * (_COMPACT_GROUPS_PER_BATCH if config.encoder == "compact" else 1)

    def load_pixels(self, image_indices: Int64Array) -> torch.Tensor:
        """Return unaugmented NCHW pixels from 0 to 1 on the device. Drawings have one channel."""
        pixels = torch.from_numpy(self._images[image_indices]).to(self._device)
        if self._config.is_drawings:
            return (pixels.float() @ torch.full((3,), 1 / (3 * 255), device=self._device))[:, None]
        return pixels.permute(0, 3, 1, 2) / 255

    def sample_batch(self, rng: np.random.Generator) -> Batch:
        pixels, labels = self._sample_pairs(self._pairs, rng) if self._pairs else self._sample_classes(rng)
        if self._config.augmentation_strength:
            augment = augment_drawings if self._config.is_drawings else augment_photos
            pixels = augment(pixels, self._config.augmentation_strength)
        return Batch(pixels, labels.to(self._device))

    def _sample_pairs(self, pairs: VerificationPairs, rng: np.random.Generator) -> Batch:
        """Return all left images, then all right images. The two images of a matching pair share a label."""
        pair_indices = rng.integers(len(pairs.left), size=_PAIRS_PER_BATCH)
        image_indices = np.concatenate([pairs.left[pair_indices], pairs.right[pair_indices]])
        left_labels = np.arange(_PAIRS_PER_BATCH)
        right_labels = np.where(pairs.is_same[pair_indices], left_labels, _NON_MATCHING_LABEL)
        return Batch(self.load_pixels(image_indices), torch.from_numpy(np.concatenate([left_labels, right_labels])))

    def _sample_classes(self, rng: np.random.Generator) -> Batch:
        """Take several classes from each of a few groups, because classes of one group are hard negatives."""
        dihedral_count = DIHEDRAL_COUNT if self._config.uses_dihedral_classes else 1
        classes_per_group = max(_CLASSES_PER_GROUP, math.ceil(self._classes_per_batch / len(self._groups)))
        pixels_by_group: list[torch.Tensor] = []
        labels: list[int] = []
        class_count = 0
        for group_index in rng.permutation(len(self._groups)):
            group = self._groups[group_index]
            class_indices = rng.permutation(len(group))[:classes_per_group]
            indices_by_class = [rng.permutation(group[index])[:_IMAGES_PER_CLASS] for index in class_indices]
            # One transform per group: two transforms of a symmetric character would be false negatives.
            pixels = self.load_pixels(np.concatenate(indices_by_class))
            pixels_by_group.append(apply_dihedral(pixels, int(rng.integers(dihedral_count))))
            labels += [label for label, indices in enumerate(indices_by_class, class_count) for _ in indices]
            class_count += len(indices_by_class)
            if class_count >= self._classes_per_batch:
                break
        return Batch(torch.cat(pixels_by_group), torch.tensor(labels))
