"""The calibrator's networks in PyTorch. `fewsight.classification` describes them, and runs them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fewsight.classification.calibrator import MessageSource, StillWeights, StreamWeights
from fewsight.classification.still_features import STILL_FEATURE_COUNT, TOP_K
from fewsight.classification.stream_features import (
    CLASS_FEATURE_COUNT,
    ENTRY_FEATURE_COUNT,
    LOGIT_SCALE,
    PAIR_FEATURE_COUNT,
    PairFeature,
)
from fewsight.classification.stream_network import CLASS_POOL_COUNT, STATE_DIM
from fewsight.core.typing import Float32Array

ROUND_COUNT = 3
_HEAD_INPUT_DIM = 2 * STATE_DIM + PAIR_FEATURE_COUNT + ENTRY_FEATURE_COUNT + CLASS_FEATURE_COUNT
_HEAD_DIM = 48
_STILL_STATE_DIM, _STILL_HEAD_DIM = 64, 32
_MASKED_LOGIT = -1e4


class FeatureBatch(NamedTuple):
    """The `StreamFeatures` of b windows, each with n entries and s classes, without padding."""

    pair_features: Tensor  # (b, n, s, PAIR_FEATURE_COUNT)
    entry_features: Tensor  # (b, n, ENTRY_FEATURE_COUNT)
    class_features: Tensor  # (b, s, CLASS_FEATURE_COUNT)
    similarities: Tensor  # (b, n, n), as are the next three.
    centered_similarities: Tensor
    sharp_affinities: Tensor
    broad_affinities: Tensor
    has_other_classes: Tensor  # (b,), 0 or 1.


def _create_weights(*shape: int, gain: float) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * gain / shape[-2] ** 0.5)


def _join_logits(class_logits: Tensor, other_logits: Tensor, has_other_classes: Tensor) -> Tensor:
    """Return shape (..., s + 2): the top-k classes, any other class, and unknown."""
    other_logit = other_logits.logsumexp(dim=-1, keepdim=True).masked_fill(~has_other_classes, _MASKED_LOGIT)
    return torch.cat([class_logits, other_logit, torch.zeros_like(other_logit)], dim=-1)


class _ExportableNetwork(nn.Module):
    """Its parameters have the names and shapes of the fields of the engine's weights."""

    def load_weights(self, weights: StillWeights | StreamWeights) -> None:
        self.load_state_dict({name: torch.from_numpy(array) for name, array in weights._asdict().items()})

    def _export_arrays(self) -> dict[str, Float32Array]:
        return {name: weight.detach().numpy().copy() for name, weight in self.named_parameters()}


class StillNetwork(_ExportableNetwork):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = _create_weights(STILL_FEATURE_COUNT, _STILL_STATE_DIM, gain=0.7)
        self.encoder_bias = nn.Parameter(torch.zeros(_STILL_STATE_DIM))
        self.head = _create_weights(_STILL_STATE_DIM, _STILL_HEAD_DIM, gain=1)
        self.max_pooled_head = _create_weights(_STILL_STATE_DIM, _STILL_HEAD_DIM, gain=0.3)
        self.head_bias = nn.Parameter(torch.zeros(_STILL_HEAD_DIM))
        self.output = _create_weights(_STILL_HEAD_DIM, 2, gain=0.5)

    def forward(self, features: Tensor, class_counts: Tensor) -> Tensor:
        """Return logits of shape (n, TOP_K + 2) for the fields of `StillSamples`."""
        is_padding = (torch.arange(TOP_K) >= class_counts[:, None])[..., None]
        states = (features @ self.encoder + self.encoder_bias).relu() * ~is_padding
        hidden = states @ self.head + (states.amax(dim=1, keepdim=True) @ self.max_pooled_head + self.head_bias)
        class_logits, other_logits = (hidden.relu() @ self.output).masked_fill(is_padding, _MASKED_LOGIT).unbind(dim=2)
        return _join_logits(class_logits, other_logits, class_counts[:, None] > TOP_K)

    def export_weights(self) -> StillWeights:
        return StillWeights(**self._export_arrays())


class StreamNetwork(_ExportableNetwork):
    def __init__(self) -> None:
        super().__init__()
        self.pair_encoder = _create_weights(PAIR_FEATURE_COUNT, STATE_DIM, gain=2)
        self.entry_encoder = _create_weights(ENTRY_FEATURE_COUNT, STATE_DIM, gain=1)
        self.class_encoder = _create_weights(CLASS_FEATURE_COUNT, STATE_DIM, gain=0.5)
        self.encoder_bias = nn.Parameter(torch.zeros(STATE_DIM))
        self.membership = nn.Parameter(torch.randn(ROUND_COUNT, STATE_DIM) / 8)
        self.message_update = _create_weights(ROUND_COUNT, len(MessageSource), STATE_DIM, STATE_DIM, gain=0.3)
        self.member_similarity_update = _create_weights(ROUND_COUNT, 2, STATE_DIM, gain=1.5)
        self.max_pooled_update = _create_weights(ROUND_COUNT, STATE_DIM, STATE_DIM, gain=0.3)
        self.class_pooled_update = _create_weights(ROUND_COUNT, CLASS_POOL_COUNT * STATE_DIM, STATE_DIM, gain=0.4)
        self.update_bias = nn.Parameter(torch.zeros(ROUND_COUNT, STATE_DIM))
        self.head = _create_weights(_HEAD_INPUT_DIM, _HEAD_DIM, gain=0.7)
        self.head_bias = nn.Parameter(torch.zeros(_HEAD_DIM))
        self.output = _create_weights(_HEAD_DIM, 2, gain=0.5)
        self.still_gain = nn.Parameter(torch.ones(1))

    def forward(self, features: FeatureBatch) -> Tensor:
        """Return each entry's logits, shape (b, n, s + 2)."""
        pair_features = features.pair_features
        entry_features, class_features = features.entry_features[:, :, None], features.class_features[:, None]
        class_terms = class_features @ self.class_encoder + self.encoder_bias
        states = (pair_features @ self.pair_encoder + entry_features @ self.entry_encoder + class_terms).relu()
        for round_index in range(ROUND_COUNT):
            states = states + self._run_message_passing(round_index, states, features).relu()

        inputs = (states, states.amax(dim=2, keepdim=True), pair_features, entry_features, class_features)
        weights = self.head.split([part.shape[-1] for part in inputs])
        hidden = sum((part @ weight for part, weight in zip(inputs, weights, strict=True)), self.head_bias)
        class_logits, other_logits = (hidden.relu() @ self.output).unbind(dim=3)
        still_logits = pair_features[..., PairFeature.STILL_LOGIT] / float(LOGIT_SCALE)
        has_other_classes = features.has_other_classes[:, None, None] > 0
        return _join_logits(class_logits + self.still_gain * still_logits, other_logits, has_other_classes)

    def _run_message_passing(self, round_index: int, states: Tensor, features: FeatureBatch) -> Tensor:
        memberships = 0.5 + 0.5 * nn.functional.softsign(states @ self.membership[round_index])
        class_masses = memberships.sum(dim=1, keepdim=True) + 1
        similarity_sums = [
            features.similarities @ memberships + features.pair_features[..., PairFeature.SIMILARITY],
            features.centered_similarities @ memberships + features.pair_features[..., PairFeature.CENTERED_SIMILARITY],
        ]
        member_similarities = torch.stack(similarity_sums, dim=3) / (class_masses - memberships)[..., None]
        max_pooled = states.amax(dim=2, keepdim=True)
        member_means = (states * memberships[..., None]).sum(dim=1, keepdim=True) / class_masses[..., None]
        means = (
            member_means,
            states.mean(dim=1, keepdim=True),
            member_means.mean(dim=2, keepdim=True),
            max_pooled.mean(dim=1, keepdim=True),
        )
        class_pooled = torch.cat(torch.broadcast_tensors(*means), dim=3)
        sharp_messages = (features.sharp_affinities @ states.flatten(2)).view_as(states)
        broad_messages = (features.broad_affinities @ states.flatten(2)).view_as(states)
        message_weights = self.message_update[round_index]
        return (
            states @ message_weights[MessageSource.SELF]
            + sharp_messages @ message_weights[MessageSource.SHARP_NEIGHBORS]
            + broad_messages @ message_weights[MessageSource.BROAD_NEIGHBORS]
            + member_similarities @ self.member_similarity_update[round_index]
            + max_pooled @ self.max_pooled_update[round_index]
            + (class_pooled @ self.class_pooled_update[round_index] + self.update_bias[round_index])
        )

    def export_weights(self) -> StreamWeights:
        return StreamWeights(**self._export_arrays())
