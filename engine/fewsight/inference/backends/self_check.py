"""Compare a backend's outputs with the CPU's at start-up. fp16 can overflow, and GPU kernels can be faulty."""

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.geometry import Size
from fewsight.core.typing import UInt8Array
from fewsight.imaging.reference_images import create_reference_images
from fewsight.inference.backends.base import ModelOutputs

_IMAGE_COUNT = 4
_MAX_RELATIVE_ERROR = 0.045  # For embeddings, this implies a cosine similarity of at least 0.999.
_MIN_MATCHED_FRACTION = 0.8  # Rounding can break ties in a detector's top-k selection or NMS either way.
_MAX_COMPARED_ROWS = 128


def create_check_images(input_size: Size) -> UInt8Array:
    return create_reference_images(input_size)[-_IMAGE_COUNT:]


def verify_outputs(actual: ModelOutputs, expected: ModelOutputs) -> None:
    """Raise FewsightError unless the floating-point outputs for one image match.

    Rows (vectors along the last axis) match in any order, because a detector sorts its rows by score.
    """
    for name, expected_output in expected.items():
        if expected_output.dtype.kind != "f" or not expected_output.size:
            continue
        if not np.isfinite(actual[name]).all():
            raise FewsightError(f"output {name!r} contains NaN or infinity")
        relative_error = _compute_relative_error(actual[name], expected_output)
        if not relative_error <= _MAX_RELATIVE_ERROR:
            raise FewsightError(
                f"output {name!r} differs from the CPU's by {relative_error:.1%}; limit {_MAX_RELATIVE_ERROR:.1%}"
            )


def _compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the distance, relative to the mean row norm, within which most expected rows have an actual row."""
    if expected.ndim == 1:  # One value per detection, so its length varies.
        actual, expected = actual[:, None], expected[:, None]
    actual_rows, expected_rows = (array.reshape(-1, expected.shape[-1]).astype(float) for array in (actual, expected))
    expected_rows = expected_rows[:: -(-len(expected_rows) // _MAX_COMPARED_ROWS)]
    if not len(actual_rows):
        return np.inf
    distances = [np.linalg.norm(actual_rows - row, axis=1).min() for row in expected_rows]
    mean_norm = max(np.linalg.norm(expected_rows, axis=1).mean(), np.finfo(np.float32).tiny)
    return float(np.quantile(distances, _MIN_MATCHED_FRACTION) / mean_norm)
