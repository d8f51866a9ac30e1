"""An int8 linear layer that needs no calibration data, and whose result for a token depends only on that token."""

import numpy as np

from fewsight.core.typing import Float32Array
from fewsight.inference.graph_builder import CONTRIB_DOMAIN, GraphBuilder

ROTATION_BLOCK_SIZE = 32
_INT8_MAX = 127
_ZERO_POINT = np.uint8(128)
_MIN_MAGNITUDE = np.float32(1e-6)  # Keeps the scale of an all-zero row above 0.


def create_rotation() -> Float32Array:
    """Return an orthonormal Hadamard matrix of shape (ROTATION_BLOCK_SIZE, ROTATION_BLOCK_SIZE)."""
    matrix = np.ones((1, 1))
    while len(matrix) < ROTATION_BLOCK_SIZE:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return (matrix / np.sqrt(ROTATION_BLOCK_SIZE)).astype(np.float32)


def quantize_weights(weights: Float32Array) -> tuple[np.ndarray, Float32Array]:
    """Return int8 weights of the same shape, (output_count, input_count), and the scale of each row.

    Without VNNI, x86 sums the uint8 x int8 products of each adjacent pair of inputs in a saturating int16. Limiting
    the sum of each pair of weights prevents saturation, and keeps more precision than 7-bit weights do.
    """
    pair_sums = weights[:, ::2] + weights[:, 1::2]
    magnitudes = np.maximum(np.abs(weights).max(axis=1), np.abs(pair_sums).max(axis=1))
    scales = np.maximum(magnitudes, _MIN_MAGNITUDE) / np.float32(_INT8_MAX)
    return np.rint(weights / scales[:, None]).astype(np.int8), scales


def add_int8_linear(
    builder: GraphBuilder, tokens: str, token_count: int, weights: Float32Array, bias: Float32Array
) -> str:
    """Add `tokens @ weights.T + bias`, for `tokens` of shape (token_count, input_count).

    A transformer has outliers in a few tokens and in a few channels. Each token gets its own scale, and a rotation of
    both operands spreads each channel over its block (Ashkboos et al., QuaRot, 2024, arXiv:2404.00456).
    """
    add_node = builder.add_node
    rotation = create_rotation()
    # In float64, so that the int8 values do not depend on the host's BLAS.
    rotated_weights = weights.reshape(-1, ROTATION_BLOCK_SIZE).astype(np.float64) @ rotation
    int8_weights, weight_scales = quantize_weights(rotated_weights.astype(np.float32).reshape(weights.shape))

    blocks = add_node("Reshape", tokens, [-1, ROTATION_BLOCK_SIZE])
    tokens = add_node("Reshape", add_node("MatMul", blocks, rotation), [token_count, -1])
    maxima, minima = (add_node(reduction, tokens, [1]) for reduction in ("ReduceMax", "ReduceMin"))
    magnitudes = add_node("Max", maxima, add_node("Neg", minima), _MIN_MAGNITUDE)
    token_scales = add_node("Mul", magnitudes, np.float32(1 / _INT8_MAX))
    uint8_tokens = add_node(
        "QuantizeLinear", tokens, add_node("Reshape", token_scales, [-1]), np.full(token_count, _ZERO_POINT), axis=0
    )
    # The operator takes only one scale for its first operand, so the tokens' scales are applied to its result.
    operands = uint8_tokens, int8_weights.T, np.float32(1), weight_scales, _ZERO_POINT
    products = add_node("MatMulIntegerToFloat", *operands, domain=CONTRIB_DOMAIN)
    return add_node("Add", add_node("Mul", products, token_scales), bias)
