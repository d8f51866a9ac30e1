"""Metric learning objectives. Each defines the embedding's final activation, the loss and the similarity head.

Attribute names of modules are checkpoint keys.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fewsight.inference.head import SimilarityHead

_MINING_INVERSE_TEMPERATURE = 16
_MIN_SQUARED_DISTANCE = 1e-6  # The square root has no gradient at 0.
_MASKED_LOGIT = -1e4
_LOGIT_SCALE = 30  # Logits per unit of mean distance, so that the head can share the encoder's learning rate.
_INITIAL_BIAS = 0.35


class TripletObjective(nn.Module):
    """Triplet loss over all anchor-positive pairs of a batch, with soft hard-negative mining."""

    def __init__(self, margin: float) -> None:
        super().__init__()
        self.margin = margin

    def compute_embeddings(self, features: Tensor) -> Tensor:
        return functional.normalize(features)

    def compute_loss(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Return a smooth max(0, d(a, p) - min_n d(a, n) + margin). It converges faster than the batch-all loss."""
        distances = (2 - 2 * embeddings @ embeddings.T).clamp(min=_MIN_SQUARED_DISTANCE).sqrt()
        is_same = labels[:, None] == labels
        anchors, positives = is_same.clone().fill_diagonal_(False).nonzero().T
        negative_logits = (-_MINING_INVERSE_TEMPERATURE * distances).masked_fill(is_same, _MASKED_LOGIT)
        hardest_negatives = -negative_logits.logsumexp(1)
        scaled_positives = _MINING_INVERSE_TEMPERATURE * (distances[anchors, positives] + self.margin)
        return functional.softplus(scaled_positives - hardest_negatives[anchors]).mean()

    def create_head(self, embedding_dim: int) -> SimilarityHead:
        """Return the negative squared Euclidean distance as a head."""
        return SimilarityHead(np.full(embedding_dim, -1, np.float32), 0, power=2)


class SiameseObjective(nn.Module):
    """Koch's verification loss: binary cross-entropy of p(same) = sigmoid(sum_j alpha_j |h1_j - h2_j| + b).

    If `is_paired`, the first half of a batch is compared with the second half. Otherwise all pairs are used.
    """

    def __init__(self, embedding_dim: int, is_paired: bool) -> None:
        super().__init__()
        self.is_paired = is_paired
        self.alphas = nn.Parameter(-torch.ones(embedding_dim))
        self.bias = nn.Parameter(torch.tensor(_INITIAL_BIAS))

    def compute_embeddings(self, features: Tensor) -> Tensor:
        """Apply the paper's sigmoid, rescaled to (-1, 1) so that cosine similarity is meaningful too."""
        return (features / 2).tanh()

    def compute_loss(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        if self.is_paired:
            left, right = torch.arange(len(labels), device=labels.device).view(2, -1)
        else:
            left, right = torch.triu_indices(len(labels), len(labels), 1, device=labels.device)
        differences = (embeddings.index_select(0, left) - embeddings.index_select(0, right)).abs()
        logits = _LOGIT_SCALE * (differences @ self.alphas / len(self.alphas) + self.bias)
        is_same = labels[left] == labels[right]
        return functional.binary_cross_entropy_with_logits(logits, is_same.float(), reduction="sum") / is_same.sum()

    def create_head(self, embedding_dim: int) -> SimilarityHead:
        """Return the weighted L1 head. The weights are tiled if `embedding_dim` spans concatenated embeddings."""
        alphas = np.resize(self.alphas.detach().cpu().numpy(), embedding_dim)
        return SimilarityHead(
            alphas * np.float32(_LOGIT_SCALE / embedding_dim), _LOGIT_SCALE * self.bias.item(), power=1
        )


Objective = TripletObjective | SiameseObjective
