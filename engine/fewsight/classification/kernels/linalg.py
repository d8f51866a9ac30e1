"""Linear algebra for kernels, on small C-contiguous float32 arrays.

A *padded* matrix has a multiple of `LANES` columns, so that its rows load as whole SIMD vectors.
"""

import numpy as np

from fewsight.classification.kernels.jit import subroutine
from fewsight.classification.kernels.simd import (
    LANES,
    Vector,
    broadcast,
    count_trailing_zeros,
    load,
    load_scalar,
    mask_above,
    maximum,
    minimum,
    store,
    sum_lanes,
)
from fewsight.core.typing import Float32Array, Int64Array

ZERO, ONE = np.float32(0), np.float32(1)
TILE_SIZE = 6  # The SIMD accumulators of a matrix product: 12 of AVX2's 16 registers.

_MIN_NORM = np.float32(1e-12)
_FLOAT_BYTES = 4
_MASK_BITS = 3 * LANES  # Fits in an int64 without its sign bit.
_MAX_EXPONENT, _EXP_SQUARINGS, _EXP_DEGREE = 20, 5, 8


@subroutine
def pad_length(length: int) -> int:
    """Round `length` up to a multiple of `LANES`."""
    return (length + LANES - 1) & -LANES


@subroutine
def allocate_matrix(row_count: int, column_count: int) -> Float32Array:
    """Return an uninitialized matrix that starts on a cache line, so that no vector load spans two."""
    size = row_count * column_count
    memory = np.empty(size + LANES, np.float32)
    start = -(np.int64(memory.ctypes.data) // _FLOAT_BYTES) % LANES
    return memory[start : start + size].reshape(row_count, column_count)


@subroutine
def allocate_zeros(row_count: int, column_count: int) -> Float32Array:
    matrix = allocate_matrix(row_count, column_count)
    for row in range(row_count):
        for column in range(column_count):
            matrix[row, column] = 0
    return matrix


@subroutine
def dot(first: Float32Array, second: Float32Array) -> np.float32:
    total = ZERO
    for index in range(len(first)):
        total += first[index] * second[index]
    return total


@subroutine
def dot_rows(matrix: Float32Array, vector: Float32Array, out: Float32Array) -> None:
    """Set `out[: len(matrix)] = matrix @ vector`. Four rows share each load of `vector`."""
    last = len(matrix) - 1
    for row0 in range(0, len(matrix), 4):
        row1, row2, row3 = min(row0 + 1, last), min(row0 + 2, last), min(row0 + 3, last)
        sum0 = sum1 = sum2 = sum3 = ZERO
        for column in range(len(vector)):
            value = vector[column]
            sum0 += matrix[row0, column] * value
            sum1 += matrix[row1, column] * value
            sum2 += matrix[row2, column] * value
            sum3 += matrix[row3, column] * value
        out[row0], out[row1], out[row2], out[row3] = sum0, sum1, sum2, sum3


@subroutine
def add_weighted_rows(matrix: Float32Array, weights: Float32Array, out: Float32Array) -> None:
    """Add `weights @ matrix` to `out`. Four rows share each store."""
    grouped_count = len(matrix) - len(matrix) % 4
    for row in range(0, grouped_count, 4):
        weight0, weight1, weight2, weight3 = weights[row], weights[row + 1], weights[row + 2], weights[row + 3]
        for column in range(len(out)):
            out[column] += (
                weight0 * matrix[row, column]
                + weight1 * matrix[row + 1, column]
                + weight2 * matrix[row + 2, column]
                + weight3 * matrix[row + 3, column]
            )
    for row in range(grouped_count, len(matrix)):
        weight = weights[row]
        for column in range(len(out)):
            out[column] += weight * matrix[row, column]


@subroutine
def dot_padded_rows(first: Float32Array, second: Float32Array, row: int) -> np.float32:
    """Return `first[row] @ second[row]` for two padded matrices."""
    total = broadcast(0)
    for column in range(0, first.shape[1], LANES):
        total += load(first, row, column) * load(second, row, column)
    return sum_lanes(total)


@subroutine
def dot_all_pairs(left: Float32Array, right: Float32Array, out: Float32Array) -> None:
    """Set `out[: len(left), : len(right)] = left @ right.T` for two padded matrices, in tiles of 3 by 2."""
    for right0 in range(0, len(right), 2):
        right1 = min(right0 + 1, len(right) - 1)
        for left0 in range(0, len(left), 3):
            left1, left2 = min(left0 + 1, len(left) - 1), min(left0 + 2, len(left) - 1)
            sum00 = sum10 = sum20 = sum01 = sum11 = sum21 = broadcast(0)
            for column in range(0, left.shape[1], LANES):
                x0, x1, x2 = load(left, left0, column), load(left, left1, column), load(left, left2, column)
                y0, y1 = load(right, right0, column), load(right, right1, column)
                sum00, sum10, sum20 = sum00 + x0 * y0, sum10 + x1 * y0, sum20 + x2 * y0
                sum01, sum11, sum21 = sum01 + x0 * y1, sum11 + x1 * y1, sum21 + x2 * y1
            out[left0, right0], out[left0, right1] = sum_lanes(sum00), sum_lanes(sum01)
            out[left1, right0], out[left1, right1] = sum_lanes(sum10), sum_lanes(sum11)
            out[left2, right0], out[left2, right1] = sum_lanes(sum20), sum_lanes(sum21)


@subroutine
def add_matmul(left: Float32Array, right: Float32Array, out: Float32Array) -> None:
    """Add `left[: len(out), : len(right)] @ right[:, : out.shape[1]]` to the padded matrix `out`."""
    last = len(out) - 1
    for row0 in range(0, len(out), TILE_SIZE):
        # The last tile repeats its last row.
        row1, row2, row3 = min(row0 + 1, last), min(row0 + 2, last), min(row0 + 3, last)
        row4, row5 = min(row0 + 4, last), min(row0 + 5, last)
        for column in range(0, out.shape[1], LANES):
            sum0, sum1, sum2 = load(out, row0, column), load(out, row1, column), load(out, row2, column)
            sum3, sum4, sum5 = load(out, row3, column), load(out, row4, column), load(out, row5, column)
            for inner in range(len(right)):
                values = load(right, inner, column)
                sum0 += load_scalar(left, row0, inner) * values
                sum1 += load_scalar(left, row1, inner) * values
                sum2 += load_scalar(left, row2, inner) * values
                sum3 += load_scalar(left, row3, inner) * values
                sum4 += load_scalar(left, row4, inner) * values
                sum5 += load_scalar(left, row5, inner) * values
            store(out, row0, column, sum0)
            store(out, row1, column, sum1)
            store(out, row2, column, sum2)
            store(out, row3, column, sum3)
            store(out, row4, column, sum4)
            store(out, row5, column, sum5)


@subroutine
def matmul(left: Float32Array, right: Float32Array) -> Float32Array:
    """Return `left[:, : len(right)] @ right`, where `right` is padded."""
    out = allocate_zeros(len(left), right.shape[1])
    add_matmul(left, right, out)
    return out


@subroutine
def sparse_matmul(
    left: Float32Array, right: Float32Array, threshold: np.float32, out: Float32Array, out_column: int
) -> None:
    """Compute `left @ right`, skipping the elements of `left` that do not exceed `threshold`.

    `left` is padded with zeros, and the rows of `right` have 1 to `TILE_SIZE` vectors. Each vector of
    the product goes to its own row of `out`, at `out_column`.
    """
    vector_count = right.shape[1] // LANES
    for row in range(len(left)):
        sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = broadcast(0)
        for start in range(0, len(right), _MASK_BITS):
            mask = 0
            for inner in range(start, min(start + _MASK_BITS, len(right)), LANES):
                mask |= mask_above(load(left, row, inner), threshold) << (inner - start)
            while mask:
                inner = start + count_trailing_zeros(mask)
                mask &= mask - 1
                factor = load_scalar(left, row, inner)
                sum0 += factor * load(right, inner, 0)
                if vector_count > 1:
                    sum1 += factor * load(right, inner, LANES)
                if vector_count > 2:
                    sum2 += factor * load(right, inner, 2 * LANES)
                if vector_count > 3:
                    sum3 += factor * load(right, inner, 3 * LANES)
                if vector_count > 4:
                    sum4 += factor * load(right, inner, 4 * LANES)
                if vector_count > 5:
                    sum5 += factor * load(right, inner, 5 * LANES)
        # In reverse, so that the last vector in use overwrites the unused ones.
        first, last = row * vector_count, (row + 1) * vector_count - 1
        store(out, last, out_column, sum5)
        store(out, min(first + 4, last), out_column, sum4)
        store(out, min(first + 3, last), out_column, sum3)
        store(out, min(first + 2, last), out_column, sum2)
        store(out, min(first + 1, last), out_column, sum1)
        store(out, first, out_column, sum0)


@subroutine
def normalize_in_place(vector: Float32Array) -> np.float32:
    """Scale `vector` to unit length, and return its previous norm. A zero vector stays zero."""
    norm = np.sqrt(dot(vector, vector))
    scale = ONE / max(norm, _MIN_NORM)
    for index in range(len(vector)):
        vector[index] *= scale
    return norm


@subroutine
def softmax_in_place(values: Float32Array) -> None:
    max_value, total = values[0], ZERO
    for index in range(len(values)):
        max_value = max(max_value, values[index])
    for index in range(len(values)):
        values[index] = np.exp(values[index] - max_value)
        total += values[index]
    for index in range(len(values)):
        values[index] /= total


@subroutine
def exp_lanes(values: Vector) -> Vector:
    """Return the exponential of `values`, clipped to ±20, with a relative error below 1e-5."""
    reduced = minimum(maximum(values, -_MAX_EXPONENT), _MAX_EXPONENT) * (1 / (1 << _EXP_SQUARINGS))
    result = broadcast(1)
    for order in range(_EXP_DEGREE, 0, -1):  # Taylor series, by Horner's rule.
        result = 1 + result * (reduced * (1 / order))
    for _ in range(_EXP_SQUARINGS):
        result *= result
    return result


@subroutine
def find_top_k(values: Float32Array, count: int) -> Int64Array:
    """Return the indices of up to `count` largest `values`, in descending order of value."""
    indices = np.empty(count + 1, np.int64)
    for index in range(len(values)):
        rank = min(index, count)
        while rank > 0 and values[index] > values[indices[rank - 1]]:
            indices[rank] = indices[rank - 1]
            rank -= 1
        indices[rank] = index
    return indices[: min(len(values), count)]
