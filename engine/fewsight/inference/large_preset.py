"""The refiner of the preset `large`: SigLIP 2, built from its published weights on first use."""

from pathlib import Path
from typing import TYPE_CHECKING

from fewsight.inference.model_store import get_or_build_model

if TYPE_CHECKING:
    import onnx

REFINER_BACKBONE = "google/siglip2-base-patch16-224"
_REVISION = "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2"
_WEIGHTS_DIGEST = "fd50e27040d400ab07dec33a7c20ca79"
_BUILD_VERSION = 1  # Increment it when the same weights would build a different graph.


def download_refiner_weights() -> Path:
    """Return a safetensors file with the vision tower, which is a quarter of the repository's file."""
    # Imported here, as in `get_refiner_file`, because a start from the cache needs neither.
    from fewsight.inference.partial_download import TensorSelection, download_tensors
    from fewsight.inference.siglip import TENSOR_PREFIX

    return download_tensors(TensorSelection(REFINER_BACKBONE, _REVISION, TENSOR_PREFIX, _WEIGHTS_DIGEST))


def get_refiner_file(*, is_quantized: bool) -> Path:
    """Return the int8 model for a CPU, or the float32 model that the CUDA backend converts to fp16."""

    def build_model() -> "onnx.ModelProto":
        from fewsight.inference.siglip import build_siglip

        return build_siglip(download_refiner_weights(), REFINER_BACKBONE, is_quantized=is_quantized)

    name = f"siglip2-{'int8' if is_quantized else 'fp32'}"
    return get_or_build_model(name, f"{_BUILD_VERSION} {_WEIGHTS_DIGEST}", build_model).path
