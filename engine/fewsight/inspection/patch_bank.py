"""The good patches of one class at one scale, and each patch's distance to them.

As in PatchCore (Roth et al., CVPR 2022), a patch is compared with its nearest neighbor in a coreset. The distance is
then divided by what held-out good images have for that kind of patch and that position, so that an outline or a
printed label, which always varies, does not hide a faint scratch on a plain surface. The divisors have a lower
bound, because small ones would amplify the noise of a plain background.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np

from fewsight.core.typing import Float32Array, Int64Array
from fewsight.inspection.search import find_nearest, multiply_matrices

MAX_PATCH_COUNT = 3072
_MAX_DIMENSION = 64
_SHRINKAGE = 0.05  # Of a covariance toward its mean variance.
_CORESET_ROUNDS = 4
_TAIL_POWER = 4  # Weights distances toward the largest, which decide an image's score.
_SCALE_NEIGHBOR_COUNT = 8
_SCALE_PRIOR_COUNT = 3
_PATCH_SCALE_SIGMA, _POSITION_SCALE_SIGMA = 1.0, 0.7  # In patches.
_MIN_POSITION_SCALE_QUANTILE = 0.75
_BORDER_FRACTION = 0.1
_EPSILON = 1e-6


class LevelSamples(NamedTuple):
    """The features of a class's views. A group is one gallery image, and is held out as a whole.

    Attributes:
        patches: The candidates for the bank, shape (patch_count, channels).
        patch_groups: The group of each, from 0.
        held_out_maps: Shape (group_count, view_count, rows, columns, channels).
    """

    patches: Float32Array
    patch_groups: Int64Array
    held_out_maps: Float32Array


class DistanceMaps(NamedTuple):
    """Any leading axes are shared."""

    distances: Float32Array  # Shape (..., rows, columns). Good patches have about 1 or less.
    border_distances: Float32Array  # The median near the edges, unscaled. It is high on an unfamiliar background.


class PatchBank(NamedTuple):
    mean: Float32Array  # Shape (channels,).
    projection: Float32Array  # Whitens the features; shape (channels, d).
    patches: np.ndarray  # Projected, in float16; shape (patch_count, d).
    residual_whitening: Float32Array  # Whitens the difference between a good patch and its neighbor; shape (d, d).
    patch_scales: Float32Array  # The relative distance of the patches that match each one; shape (patch_count,).
    position_scales: Float32Array  # The usual remainder at each position; shape (rows, columns).

    def compute_distance_map(self, feature_map: Float32Array) -> DistanceMaps:
        """`feature_map` has shape (rows, columns, channels)."""
        queries = multiply_matrices((feature_map - self.mean).reshape(-1, len(self.mean)), self.projection)
        patches = self.patches.astype(np.float32)
        nearest = find_nearest(queries, patches)
        residuals, grid_shape = queries - patches[nearest], self.position_scales.shape
        distances = _compute_norms(multiply_matrices(residuals, self.residual_whitening)).reshape(grid_shape)
        scales = _spread_patch_scales(self.patch_scales[nearest].reshape(grid_shape)) * self.position_scales
        return DistanceMaps(distances / scales, _compute_border_distances(distances))


def fit_patch_bank(samples: LevelSamples, rng: np.random.Generator) -> tuple[PatchBank, DistanceMaps]:
    """Return the bank, and the distance map of each held-out map to a bank without its group."""
    mean, deviation = samples.patches.mean(axis=0), samples.patches.std(axis=0) + _EPSILON
    projection = _compute_whitening((samples.patches - mean) / deviation) / deviation[:, None]
    candidates = multiply_matrices(samples.patches - mean, projection)
    selected = _select_coreset(candidates, samples.patch_groups, rng)
    patches, patch_groups = candidates[selected], samples.patch_groups[selected]

    nearest, residuals = [], []
    for group, maps in enumerate(samples.held_out_maps):
        queries = multiply_matrices((maps - mean).reshape(-1, len(mean)), projection)
        others = np.flatnonzero(patch_groups != group)
        nearest.append(others[find_nearest(queries, patches[others])])
        residuals.append(queries - patches[nearest[-1]])
    residual_whitening = _compute_whitening(all_residuals := np.concatenate(residuals))
    shape = samples.held_out_maps.shape[:-1]
    distances = _compute_norms(multiply_matrices(all_residuals, residual_whitening)).reshape(shape) + _EPSILON

    patch_scales, held_out_scales = _fit_patch_scales(patches, np.reshape(nearest, shape), distances / distances.mean())
    position_scales, held_out_maps = _fit_position_scales(distances / held_out_scales)
    bank = PatchBank(mean, projection, patches.astype(np.float16), residual_whitening, patch_scales, position_scales)
    return bank, DistanceMaps(held_out_maps, _compute_border_distances(distances))


def _compute_whitening(rows: Float32Array) -> Float32Array:
    """Return the map onto the main axes of `rows`, each with about unit variance."""
    variances, axes = np.linalg.eigh(multiply_matrices(np.ascontiguousarray(rows.T), rows) / len(rows))
    variances, axes = variances[-_MAX_DIMENSION:].clip(0), axes[:, -_MAX_DIMENSION:]
    return np.ascontiguousarray(axes / np.sqrt(variances + _SHRINKAGE * variances.mean() + _EPSILON), np.float32)


def _select_coreset(candidates: Float32Array, groups: Int64Array, rng: np.random.Generator) -> Int64Array:
    """Sample in rounds, favoring what is far from the earlier rounds. It approximates greedy k-center selection."""
    if len(candidates) <= MAX_PATCH_COUNT:
        return np.arange(len(candidates))
    # The first round has a patch of each group, so that none is left without neighbors when it is held out.
    priorities = rng.random(len(candidates))
    priorities[np.unique(groups, return_index=True)[1]] = np.inf
    distances = np.full(len(candidates), np.inf)
    rounds: list[Int64Array] = []
    for _ in range(_CORESET_ROUNDS):
        if rounds:
            added = candidates[rounds[-1]]
            distances = np.minimum(distances, _compute_norms(candidates - added[find_nearest(candidates, added)]))
            priorities = distances**_TAIL_POWER / rng.exponential(size=len(candidates))
        rounds.append(np.argsort(-priorities)[: MAX_PATCH_COUNT // _CORESET_ROUNDS])
    return np.concatenate(rounds)


def _fit_patch_scales(
    patches: Float32Array, nearest: Int64Array, distances: Float32Array
) -> tuple[Float32Array, Float32Array]:
    """Return the scale of each patch, and that of each held-out distance as estimated from the other groups."""
    closeness = multiply_matrices(patches, np.ascontiguousarray(patches.T)) - np.square(patches).sum(axis=1) / 2
    neighbors = np.argpartition(closeness, -_SCALE_NEIGHBOR_COUNT, axis=1)[:, -_SCALE_NEIGHBOR_COUNT:]

    def sum_over_neighbors(weights: np.ndarray) -> np.ndarray:
        sums = [np.bincount(n.ravel(), w.ravel(), len(patches)) for n, w in zip(nearest, weights, strict=True)]
        return np.array(sums)[:, neighbors].sum(axis=2)

    sums, counts = sum_over_neighbors(distances), sum_over_neighbors(np.ones_like(distances))
    total_sums = sums.sum(axis=0) + _SCALE_PRIOR_COUNT
    total_counts = counts.sum(axis=0) + _SCALE_PRIOR_COUNT
    held_out_scales = [
        [_spread_patch_scales(scales[indices]) for indices in group_nearest]
        for scales, group_nearest in zip((total_sums - sums) / (total_counts - counts), nearest, strict=True)
    ]
    return (total_sums / total_counts).astype(np.float32), np.array(held_out_scales)


def _fit_position_scales(maps: Float32Array) -> tuple[Float32Array, Float32Array]:
    """Return the scale of each position, and each of `maps` divided by the scales that the other groups give."""

    def estimate_scales(moments: np.ndarray) -> Float32Array:
        moments = (moments + moments[::-1] + moments[:, ::-1] + moments[::-1, ::-1]) / 4  # The part may be rotated.
        if moments.shape[0] == moments.shape[1]:
            moments = (moments + moments.T) / 2
        scales = _smooth(moments ** (1 / _TAIL_POWER), _POSITION_SCALE_SIGMA)
        return np.maximum(scales, np.quantile(scales, _MIN_POSITION_SCALE_QUANTILE))

    moments = (maps.astype(np.float64) ** _TAIL_POWER).mean(axis=1)
    held_out_scales = [estimate_scales(np.delete(moments, group, axis=0).mean(axis=0)) for group in range(len(maps))]
    return estimate_scales(moments.mean(axis=0)), maps / np.array(held_out_scales)[:, None]


def _spread_patch_scales(scales: Float32Array) -> Float32Array:
    return np.maximum(_smooth(scales, _PATCH_SCALE_SIGMA), 1)


def _compute_border_distances(distances: Float32Array) -> Float32Array:
    is_border, margin = np.ones(distances.shape[-2:], bool), math.ceil(_BORDER_FRACTION * distances.shape[-1])
    is_border[margin:-margin, margin:-margin] = False
    return np.median(distances[..., is_border], axis=-1)


def _compute_norms(rows: Float32Array) -> Float32Array:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows))


def _smooth(grid: np.ndarray, sigma: float) -> Float32Array:
    return np.asarray(cv2.GaussianBlur(grid.astype(np.float32), (0, 0), sigma), np.float32)
