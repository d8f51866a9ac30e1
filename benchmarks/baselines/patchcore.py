"""PatchCore (Roth et al., CVPR 2022) on the feature maps that fewsight's inspection uses."""

import numpy as np
from scipy.ndimage import uniform_filter, zoom

CORESET_FRACTION = 0.1
NEIGHBORHOOD_SIZE = 3
REWEIGHTING_NEIGHBOR_COUNT = 9


def create_patches(feature_maps):
    """Average each map over a neighborhood, enlarge the coarse one, and concatenate them."""
    fine, coarse = (uniform_filter(level, (NEIGHBORHOOD_SIZE, NEIGHBORHOOD_SIZE, 1)) for level in feature_maps)
    enlarged = zoom(coarse, (*np.divide(fine.shape[:2], coarse.shape[:2]), 1), order=0)
    return np.concatenate([fine, enlarged], axis=2).reshape(-1, fine.shape[2] + coarse.shape[2])


def compute_squared_distances(queries, patches):
    return np.maximum(np.square(queries).sum(1)[:, None] - 2 * queries @ patches.T + np.square(patches).sum(1), 0)


def select_coreset(patches):
    """Greedy k-center selection."""
    norms, distances, selected = np.square(patches).sum(1), np.full(len(patches), np.inf), [0]
    while len(selected) < CORESET_FRACTION * len(patches):
        distances = np.minimum(distances, norms - 2 * (patches @ patches[selected[-1]]) + norms[selected[-1]])
        selected.append(distances.argmax())
    return patches[selected]


def compute_score(queries, bank):
    """Return the worst patch's distance, reweighted by how rare its nearest neighbor is."""
    distances = compute_squared_distances(queries, bank)
    worst = np.sqrt(distances[distances.min(axis=1).argmax()])
    neighbors = compute_squared_distances(bank[None, worst.argmin()], bank)[0].argsort()[:REWEIGHTING_NEIGHBOR_COUNT]
    weights = np.exp(worst[neighbors] - worst[neighbors].max())
    return (1 - weights[0] / weights.sum()) * worst.min()
