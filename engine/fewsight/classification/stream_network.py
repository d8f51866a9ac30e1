"""The calibrator's second network: a small graph network that corrects the first with the query's context.

Each pair of an entry and a top-k class has a state of `STATE_DIM` numbers. In each round, a pair
receives messages from the same class at similar entries, from the other classes at its own entry,
and from averages over the window, which characterize the stream. A head maps the query's states to
logits. `fewsight_export.calibration.model` is the same network in PyTorch, for training.
"""

import numpy as np

from fewsight.classification.calibrator import MessageSource, StreamWeights
from fewsight.classification.kernels.jit import subroutine
from fewsight.classification.kernels.linalg import (
    ONE,
    add_matmul,
    allocate_matrix,
    allocate_zeros,
    matmul,
    pad_length,
    sparse_matmul,
)
from fewsight.classification.kernels.simd import LANES, broadcast, load, load_scalar, maximum, store, sum_lanes
from fewsight.classification.still_network import compute_logits
from fewsight.classification.stream_features import LOGIT_SCALE, PairFeature, StreamFeatures
from fewsight.core.typing import Float32Array

STATE_DIM = LANES  # A state is one SIMD vector.
CLASS_POOL_COUNT = 4

_MESSAGE_DIM = len(MessageSource) * STATE_DIM
_MIN_AFFINITY = np.float32(2**-24)  # A smaller one is below the rounding error of a row that sums to 1.


@subroutine
def run_stream_network(weights: StreamWeights, features: StreamFeatures) -> Float32Array:
    """Return the query's logits, in the layout of `compute_logits`."""
    states = allocate_zeros(len(features.pair_features), STATE_DIM)
    _add_activations(
        states,
        matmul(features.pair_features, weights.pair_encoder),
        matmul(features.entry_features, weights.entry_encoder),
        matmul(features.class_features, weights.class_encoder),
        weights.encoder_bias,
    )
    round_count = len(weights.update_bias)
    for round_index in range(round_count):
        # Only the query's states are read after the last round.
        updated_count = len(features.entry_features) if round_index < round_count - 1 else 1
        _run_message_passing(weights, round_index, features, states, updated_count)
    return _run_head(weights, features, states[: len(features.class_features)])


@subroutine
def _add_activations(
    states: Float32Array,
    pair_terms: Float32Array,
    entry_terms: Float32Array,
    class_terms: Float32Array,
    bias: Float32Array,
) -> None:
    """Add the ReLU of the sum of the terms and `bias` to the states of the first `len(entry_terms)` entries."""
    class_count, bias_vector = len(class_terms), load(bias.reshape(1, STATE_DIM), 0, 0)
    for entry in range(len(entry_terms)):
        entry_term = load(entry_terms, entry, 0) + bias_vector
        for rank in range(class_count):
            pair = entry * class_count + rank
            activation = maximum(load(pair_terms, pair, 0) + entry_term + load(class_terms, rank, 0), 0)
            store(states, pair, 0, load(states, pair, 0) + activation)


@subroutine
def _run_message_passing(
    weights: StreamWeights, round_index: int, features: StreamFeatures, states: Float32Array, updated_count: int
) -> None:
    """Run one round, which updates the states of the first `updated_count` entries."""
    entry_count, class_count = len(features.entry_features), len(features.class_features)
    pair_count = updated_count * class_count
    memberships, class_masses = _compute_memberships(states, weights.membership, round_index, class_count)

    messages = allocate_matrix(pair_count, _MESSAGE_DIM)
    for pair in range(pair_count):
        store(messages, pair, MessageSource.SELF.value * STATE_DIM, load(states, pair, 0))
    entry_states = states.reshape(entry_count, class_count * STATE_DIM)
    for source, affinities in (
        (MessageSource.SHARP_NEIGHBORS, features.sharp_affinities),
        (MessageSource.BROAD_NEIGHBORS, features.broad_affinities),
    ):
        sparse_matmul(affinities[:updated_count], entry_states, _MIN_AFFINITY, messages, source.value * STATE_DIM)
    member_weights = weights.member_similarity_update[round_index]
    pair_terms = _compute_member_terms(features, memberships, class_masses, member_weights, updated_count)
    add_matmul(messages, weights.message_update[round_index].reshape(_MESSAGE_DIM, STATE_DIM), pair_terms)

    max_pooled = _max_pool_classes(states, class_count)
    entry_terms = matmul(max_pooled[:updated_count], weights.max_pooled_update[round_index])
    class_pooled = _pool_entries(states, max_pooled, memberships, class_masses)
    class_terms = matmul(class_pooled, weights.class_pooled_update[round_index])
    _add_activations(states, pair_terms, entry_terms, class_terms, weights.update_bias[round_index])


@subroutine
def _compute_memberships(
    states: Float32Array, membership_weights: Float32Array, round_index: int, class_count: int
) -> tuple[Float32Array, Float32Array]:
    """Assign entries softly to classes, as OSLO does.

    Returns the memberships, shape (s, n), and the mass of each class, in which its prototype counts as 1.
    """
    entry_count, weights = len(states) // class_count, load(membership_weights, round_index, 0)
    memberships, class_masses = allocate_matrix(class_count, entry_count), np.empty(class_count, np.float32)
    for rank in range(class_count):
        for entry in range(entry_count):
            memberships[rank, entry] = sum_lanes(load(states, entry * class_count + rank, 0) * weights)
        mass = ONE
        for entry in range(entry_count):
            logit = memberships[rank, entry]
            membership = np.float32(0.5) * (ONE + logit / (ONE + abs(logit)))  # Softsign, from 0 to 1.
            memberships[rank, entry] = membership
            mass += membership
        class_masses[rank] = mass
    return memberships, class_masses


@subroutine
def _compute_member_terms(
    features: StreamFeatures,
    memberships: Float32Array,
    class_masses: Float32Array,
    weights: Float32Array,
    updated_count: int,
) -> Float32Array:
    """Return each pair's mean similarities to the class's prototype and other members, times `weights`."""
    class_count, pair_features = len(memberships), features.pair_features
    sums = allocate_zeros(class_count, pad_length(updated_count))
    centered_sums = allocate_zeros(class_count, pad_length(updated_count))
    add_matmul(memberships, features.similarities, sums)  # The similarities are symmetric.
    add_matmul(memberships, features.centered_similarities, centered_sums)
    terms = allocate_matrix(updated_count * class_count, STATE_DIM)
    uncentered_weights, centered_weights = load(weights, 0, 0), load(weights, 1, 0)
    for entry in range(updated_count):
        for rank in range(class_count):
            pair, scale = entry * class_count + rank, ONE / (class_masses[rank] - memberships[rank, entry])
            total = sums[rank, entry] + load_scalar(pair_features, pair, PairFeature.SIMILARITY.value)
            centered_total = centered_sums[rank, entry] + load_scalar(
                pair_features, pair, PairFeature.CENTERED_SIMILARITY.value
            )
            store(terms, pair, 0, total * scale * uncentered_weights + centered_total * scale * centered_weights)
    return terms


@subroutine
def _max_pool_classes(states: Float32Array, class_count: int) -> Float32Array:
    """Return the maximum of each entry's non-negative states over the classes."""
    pooled = allocate_matrix(len(states) // class_count, STATE_DIM)
    for entry in range(len(pooled)):
        max_state = broadcast(0)
        for rank in range(class_count):
            max_state = maximum(max_state, load(states, entry * class_count + rank, 0))
        store(pooled, entry, 0, max_state)
    return pooled


@subroutine
def _pool_entries(
    states: Float32Array, max_pooled: Float32Array, memberships: Float32Array, class_masses: Float32Array
) -> Float32Array:
    """Return four means for each class: of its members, all entries, all classes' members, and `max_pooled`."""
    class_count, entry_count = memberships.shape
    pooled = allocate_matrix(class_count, CLASS_POOL_COUNT * STATE_DIM)
    member_mean_sum = max_pooled_sum = broadcast(0)
    for entry in range(entry_count):
        max_pooled_sum += load(max_pooled, entry, 0)
    for rank in range(class_count):
        member_sum = entry_sum = broadcast(0)
        for entry in range(entry_count):
            state = load(states, entry * class_count + rank, 0)
            member_sum += load_scalar(memberships, rank, entry) * state
            entry_sum += state
        member_mean = member_sum / class_masses[rank]
        member_mean_sum += member_mean
        store(pooled, rank, 0, member_mean)
        store(pooled, rank, STATE_DIM, entry_sum / entry_count)
    for rank in range(class_count):
        store(pooled, rank, 2 * STATE_DIM, member_mean_sum / class_count)
        store(pooled, rank, 3 * STATE_DIM, max_pooled_sum / entry_count)
    return pooled


@subroutine
def _run_head(weights: StreamWeights, features: StreamFeatures, query_states: Float32Array) -> Float32Array:
    class_count = len(query_states)
    inputs, max_pooled = allocate_matrix(class_count, len(weights.head)), _max_pool_classes(query_states, class_count)
    for rank in range(class_count):
        column = 0
        for part in (
            query_states[rank],
            max_pooled[0],
            features.pair_features[rank],
            features.entry_features[0],
            features.class_features[rank],
        ):
            for index in range(len(part)):
                inputs[rank, column] = part[index]
                column += 1
    logits = compute_logits(matmul(inputs, weights.head), weights.head_bias, weights.output, features.has_other_classes)
    for rank in range(class_count):
        still_logit = features.pair_features[rank, PairFeature.STILL_LOGIT.value] / LOGIT_SCALE
        logits[rank] += weights.still_gain[0] * still_logit
    return logits
