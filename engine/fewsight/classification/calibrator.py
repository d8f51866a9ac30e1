"""The calibrator's weights, and their file format. `still_network` and `stream_network` run them."""

import io
import zipfile
from collections.abc import Mapping
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.typing import Float32Array
from fewsight.utils.filesystem import write_atomically

FORMAT_VERSION = 2  # Increment it whenever the features or the networks change.
DEFAULT_CALIBRATOR_PATH = Path(__file__).with_name("calibrator.npz")

# The key of each field of `StreamWeights` in a calibrator file. Those of `StillWeights` are prefixed instead.
_STREAM_KEYS = {
    "pair_encoder": "from_pair",
    "entry_encoder": "from_entry",
    "class_encoder": "from_class",
    "encoder_bias": "start_bias",
    "membership": "membership",
    "message_update": "from_states",
    "member_similarity_update": "from_members",
    "max_pooled_update": "from_strongest",
    "class_pooled_update": "from_pools",
    "update_bias": "bias",
    "head": "head",
    "head_bias": "head_bias",
    "output": "logits",
    "still_gain": "still_gain",
}
_STILL_KEY_PREFIX = "still_"
# Version 1 lacks three pair features and three entry features. They go before these rows of each matrix.
_VERSION_1_MISSING_ROWS = {"from_pair": [5] * 3, "from_entry": [11] * 3, "head": [37] * 3 + [48] * 3}


class MessageSource(IntEnum):
    """The second axis of `StreamWeights.message_update`."""

    SELF = 0
    SHARP_NEIGHBORS = 1
    BROAD_NEIGHBORS = 2


class StillWeights(NamedTuple):
    """Matrices are (inputs, outputs)."""

    encoder: Float32Array
    encoder_bias: Float32Array
    head: Float32Array
    max_pooled_head: Float32Array
    head_bias: Float32Array
    output: Float32Array  # Two logits against "unknown": this class, and a known class outside the top k.


class StreamWeights(NamedTuple):
    """Matrices are (inputs, outputs). `membership` and the update weights have the round as their first axis."""

    pair_encoder: Float32Array
    entry_encoder: Float32Array
    class_encoder: Float32Array
    encoder_bias: Float32Array
    membership: Float32Array
    message_update: Float32Array
    member_similarity_update: Float32Array  # From the uncentered similarity, then the centered one.
    max_pooled_update: Float32Array
    class_pooled_update: Float32Array
    update_bias: Float32Array
    head: Float32Array
    head_bias: Float32Array
    output: Float32Array  # As in `StillWeights`.
    still_gain: Float32Array  # Shape (1,): the factor with which the still network's logits are added to these.


class CalibratorWeights(NamedTuple):
    still: StillWeights
    stream: StreamWeights

    @property
    def has_still_network(self) -> bool:
        """False for a version 1 file, which was also trained without rotations and color."""
        return bool(self.still.output.any())

    @classmethod
    def load(cls, path: str | Path | None = None) -> "CalibratorWeights":
        """Read the calibrator file at `path`, or the one that ships with the package."""
        expected = cls.load().to_arrays() if path else {}
        try:
            with np.load(path or DEFAULT_CALIBRATOR_PATH) as file:
                if not 1 <= (version := int(file["version"])) <= FORMAT_VERSION:
                    raise FewsightError(f"{path} has format version {version}; upgrade fewsight to use it")
                weights = cls._from_arrays(_upgrade_version_1(file, expected) if version == 1 else file)
        except (OSError, ValueError, LookupError, EOFError, TypeError, zipfile.BadZipFile) as error:
            raise FewsightError(f"cannot read a calibrator from {path}: {error}") from error
        for key, array in weights.to_arrays().items():
            if path and array.shape != expected[key].shape:  # The kernels do not check bounds.
                raise FewsightError(
                    f"the calibrator in {path} has weights of the wrong shape: "
                    f"{key} is {array.shape}, and must be {expected[key].shape}"
                )
        return weights

    def save(self, path: Path) -> None:
        content = io.BytesIO()
        np.savez_compressed(content, version=FORMAT_VERSION, **self.to_arrays())  # type: ignore[arg-type]
        write_atomically(path, content.getvalue())

    def to_arrays(self) -> dict[str, Float32Array]:
        """Return the weights under their keys in a file."""
        arrays = {_STILL_KEY_PREFIX + field: array for field, array in self.still._asdict().items()}
        return arrays | {key: getattr(self.stream, field) for field, key in _STREAM_KEYS.items()}

    def copy(self) -> "CalibratorWeights":
        """Return the weights in writable, C-contiguous float32 arrays, as the kernels need them."""
        return self._from_arrays(self.to_arrays())

    @classmethod
    def _from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "CalibratorWeights":
        def copy_array(key: str) -> Float32Array:
            return np.array(arrays[key], np.float32, order="C")

        return cls(
            StillWeights(*(copy_array(_STILL_KEY_PREFIX + field) for field in StillWeights._fields)),
            StreamWeights(**{field: copy_array(key) for field, key in _STREAM_KEYS.items()}),
        )


def _upgrade_version_1(arrays: Mapping[str, np.ndarray], current: Mapping[str, Float32Array]) -> dict[str, np.ndarray]:
    """Give zero weights to all that version 1 lacks, so that its scores stay the same."""
    zeros = {key: np.zeros_like(array) for key, array in current.items() if key.startswith(_STILL_KEY_PREFIX)}
    padded = {key: np.insert(arrays[key], rows, 0, axis=0) for key, rows in _VERSION_1_MISSING_ROWS.items()}
    return {**arrays, **zeros, **padded}
