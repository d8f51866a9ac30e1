"""Array types, and the normalization that embeddings share."""

import numpy as np
from numpy.typing import NDArray

UInt8Array = NDArray[np.uint8]
Float32Array = NDArray[np.float32]
Int64Array = NDArray[np.int64]


def l2_normalize(vectors: Float32Array) -> Float32Array:
    """Scale each vector along the last axis to unit length. A zero vector stays zero."""
    norms = np.sqrt(np.einsum("...i,...i->...", vectors, vectors))[..., None]
    return vectors / np.maximum(norms, np.float32(1e-12))
