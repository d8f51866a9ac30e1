"""The learned similarity function of a trained model."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fewsight.core.typing import Float32Array

_METADATA_KEY = "fewsight.head"


@dataclass(frozen=True)
class SimilarityHead:
    """logit(same class) = sum_j weights_j |a_j - b_j| ** power + bias. With power 1, it is Koch et al.'s head."""

    weights: Float32Array
    bias: float
    power: int

    def compute_logits(self, first_embeddings: Float32Array, second_embeddings: Float32Array) -> Float32Array:
        """The embeddings have shape (..., embedding_dim), and are broadcast."""
        return np.abs(first_embeddings - second_embeddings) ** self.power @ self.weights + np.float32(self.bias)

    def to_metadata(self) -> dict[str, str]:
        return {_METADATA_KEY: json.dumps({"weights": self.weights.tolist(), "bias": self.bias, "power": self.power})}

    @classmethod
    def from_metadata(cls, properties: Mapping[str, str]) -> "SimilarityHead | None":
        """Parse ONNX metadata properties. Returns None for a model without a head."""
        if _METADATA_KEY not in properties:
            return None
        fields = json.loads(properties[_METADATA_KEY])
        return cls(np.array(fields["weights"], np.float32), fields["bias"], fields["power"])
