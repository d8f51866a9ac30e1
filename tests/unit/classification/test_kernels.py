import subprocess
import sys

import numba
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fewsight.classification.kernels.linalg import exp_lanes, matmul, pad_length, sparse_matmul
from fewsight.classification.kernels.simd import LANES, load, store

compiled_matmul = numba.njit(lambda left, right: matmul(left, right))
compiled_sparse_matmul = numba.njit(
    lambda left, right, threshold, out: sparse_matmul(left, right, threshold, out, LANES)
)


@given(st.integers(0, 20), st.integers(0, 20), st.integers(1, 3))
def test_matmul_matches_numpy(row_count, inner_count, vector_count):
    rng = np.random.default_rng(row_count)
    left, right = (
        rng.random((row_count, inner_count), np.float32),
        rng.random((inner_count, LANES * vector_count), np.float32),
    )
    np.testing.assert_allclose(compiled_matmul(left, right), left @ right, atol=1e-4)


@given(st.integers(0, 9), st.integers(1, 150), st.integers(1, 6), st.floats(0, 1, width=32))
def test_sparse_matmul_matches_thresholded_numpy(row_count, inner_count, vector_count, threshold):
    rng = np.random.default_rng(inner_count)
    left = np.zeros((row_count, pad_length(inner_count)), np.float32)
    left[:, :inner_count] = rng.random((row_count, inner_count))
    right = rng.random((inner_count, LANES * vector_count), np.float32)
    expected = ((left * (left > threshold))[:, :inner_count] @ right).reshape(-1, LANES)
    out = np.ones((len(expected), 2 * LANES), np.float32)
    compiled_sparse_matmul(left, right, np.float32(threshold), out)
    np.testing.assert_allclose(out, np.hstack([np.ones_like(expected), expected]), atol=1e-4)


def test_exp_lanes_matches_clipped_numpy():
    @numba.njit
    def exponentiate_in_place(matrix):
        for row in range(len(matrix)):
            store(matrix, row, 0, exp_lanes(load(matrix, row, 0)))

    values = np.linspace(-30, 30, 100 * LANES, dtype=np.float32).reshape(-1, LANES)
    expected = np.exp(values.clip(-20, 20))
    exponentiate_in_place(values)
    np.testing.assert_allclose(values, expected, rtol=1e-5)


def test_kernel_cache_changed_subroutine_is_recompiled(tmp_path):
    imports = "from fewsight.classification.kernels.jit import Kernel, subroutine\n"
    (tmp_path / "caller.py").write_text(
        f"{imports}from callee import get_value\n@Kernel\ndef run(): return get_value()"
    )
    script = "from caller import run; print(run(), len(run.dispatcher.stats.cache_hits))"
    outputs = []
    for value in (1, 1, 20):
        (tmp_path / "callee.py").write_text(f"{imports}@subroutine\ndef get_value(): return {value}")
        outputs.append(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).strip())
    assert outputs == ["1 0", "1 1", "20 0"]
