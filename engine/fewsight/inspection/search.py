"""Exact nearest-neighbor search on one core. NumPy's BLAS would start a spinning thread for each core."""

import functools

import numpy as np

from fewsight.core.typing import Float32Array, Int64Array
from fewsight.inference import runtime

_CHUNK_ROWS = 324  # The products of one chunk stay in the cache.
_MATMUL_MODEL = """<ir_version: 8, opset_import: ["": 13]>
matmul (float[M, K] left, float[K, N] right) => (float[M, N] product) { product = MatMul(left, right) }"""


@functools.cache
def _create_matmul_session() -> runtime.Session:
    import onnx.parser

    return runtime.create_session(onnx.parser.parse_model(_MATMUL_MODEL).SerializeToString())


def multiply_matrices(left: Float32Array, right: Float32Array) -> Float32Array:
    """Return `left @ right`. It releases the GIL."""
    return _create_matmul_session().run(None, {"left": left, "right": right})[0]


def find_nearest(queries: Float32Array, candidates: Float32Array) -> Int64Array:
    """Return the index of the row of `candidates` that has the least Euclidean distance to each row of `queries`."""
    # |q - c|^2 = |q|^2 - 2 (q.c - |c|^2 / 2), so one more column turns the search into a maximum inner product.
    right = np.vstack([candidates.T, np.einsum("ij,ij->i", candidates, candidates) / -2])
    left = np.column_stack([queries, np.ones(len(queries), np.float32)])
    chunks = (left[start : start + _CHUNK_ROWS] for start in range(0, len(left), _CHUNK_ROWS))
    right = np.ascontiguousarray(right)
    return np.concatenate([multiply_matrices(chunk, right).argmax(axis=1) for chunk in chunks])
