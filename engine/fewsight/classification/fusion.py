"""Combine the embeddings of a small model and of its refiner into one vector."""

import numpy as np

from fewsight.core.typing import Float32Array, l2_normalize

_SMALL_MODEL_WEIGHT = np.float32(0.35)  # The refiner's is 1.


def scale_fused_embeddings(embeddings: Float32Array, refiner_offset: int) -> Float32Array:
    """Give both parts of `embeddings`, of shape (..., d), their fixed lengths. Applying it twice changes nothing.

    The columns before `refiner_offset` are the small model's, and the others are the refiner's.
    """
    small, refined = embeddings[..., :refiner_offset], embeddings[..., refiner_offset:]
    return np.concatenate([_SMALL_MODEL_WEIGHT * l2_normalize(small), l2_normalize(refined)], axis=-1)
