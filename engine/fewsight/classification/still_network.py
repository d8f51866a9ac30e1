"""The calibrator's first network, which scores one query against the gallery, without any context.

Each top-k class passes through two hidden layers. The second also sees the maximum of the first
over the classes. `fewsight_export.calibration.model` is the same network in PyTorch, for training.
"""

import numpy as np

from fewsight.classification.calibrator import StillWeights
from fewsight.classification.kernels.jit import subroutine
from fewsight.classification.kernels.linalg import ZERO, allocate_zeros, matmul
from fewsight.core.typing import Float32Array

_OWN_CLASS_LOGIT, _OTHER_CLASS_LOGIT = 0, 1


@subroutine
def run_still_network(weights: StillWeights, features: Float32Array, has_other_classes: bool) -> Float32Array:
    """Return the logits of `compute_logits` for the `features` of a `GalleryComparison`."""
    states, encoder_bias = matmul(features, weights.encoder), weights.encoder_bias
    max_pooled = allocate_zeros(1, len(encoder_bias))
    for rank in range(len(states)):
        for unit in range(len(encoder_bias)):
            states[rank, unit] = max(states[rank, unit] + encoder_bias[unit], ZERO)
            max_pooled[0, unit] = max(max_pooled[0, unit], states[rank, unit])
    bias = matmul(max_pooled, weights.max_pooled_head)[0]
    for unit in range(len(bias)):
        bias[unit] += weights.head_bias[unit]
    return compute_logits(matmul(states, weights.head), bias, weights.output, has_other_classes)


@subroutine
def compute_logits(
    hidden: Float32Array, bias: Float32Array, output: Float32Array, has_other_classes: bool
) -> Float32Array:
    """Apply a network's last ReLU and its output layer to the `hidden` units of s classes.

    Returns 2 s + 1 logits: the top-k classes, the other classes as each of those sees them, and 0 for unknown.
    """
    class_count = len(hidden)
    logits = np.empty(2 * class_count + 1, np.float32)
    for rank in range(class_count):
        own_logit = other_logit = ZERO
        for unit in range(len(bias)):
            activation = max(hidden[rank, unit] + bias[unit], ZERO)
            own_logit += activation * output[unit, _OWN_CLASS_LOGIT]
            other_logit += activation * output[unit, _OTHER_CLASS_LOGIT]
        logits[rank], logits[class_count + rank] = own_logit, other_logit if has_other_classes else -np.inf
    logits[-1] = 0
    return logits
