"""Export a PyTorch backbone to one self-describing ONNX file, and verify it against PyTorch."""

import logging
import tempfile
from pathlib import Path

import numpy as np
import torch

from fewsight.config.model import ModelConfig, Preprocessing
from fewsight.core.errors import FewsightError
from fewsight.core.geometry import Size
from fewsight.inference.embedder import Embedder
from fewsight.inference.graph_transforms import wrap_network
from fewsight.inference.head import SimilarityHead
from fewsight.utils.filesystem import check_writable, write_atomically
from fewsight_export.export.backbones import load_backbone
from fewsight_export.export.normalization import create_test_images, normalize_images
from fewsight_export.export.pooling import PooledModule, infer_pooling
from fewsight_export.export.tracing import DEFAULT_OPSET, trace_backbone

MAX_RELATIVE_ERROR = 1e-3  # Relative to the embedding's L2 norm. Rounding alone gives about 1e-6.

log = logging.getLogger("fewsight.export")


def export_backbone(
    name: str,
    output: str | Path,
    *,
    size: Size | None = None,
    preprocessing: Preprocessing | None = None,
    opset: int = DEFAULT_OPSET,
) -> float:
    """Load a backbone by name, and export it with `export_module`.

    Args:
        name: A timm name, a Hugging Face id or directory, or `FILE.py:NAME` for a custom module.
        output: The ONNX file to write.
        size: The input (width, height). Defaults to the backbone's.
        preprocessing: Overrides the backbone's preprocessing. Required for a custom module.
        opset: The ONNX opset version, 18 or later.

    Returns:
        The maximum relative error between ONNX Runtime and PyTorch.

    Raises:
        FewsightError: If the backbone cannot be loaded, or the export fails verification.
    """
    backbone = load_backbone(name, size, preprocessing)
    return export_module(backbone.module, output, backbone.preprocessing, origin=backbone.origin, opset=opset)


def export_module(
    module: torch.nn.Module,
    output: str | Path,
    preprocessing: Preprocessing,
    *,
    origin: str | None = None,
    head: SimilarityHead | None = None,
    opset: int = DEFAULT_OPSET,
) -> float:
    """Export a module as an embedding model. The file is written only if it passes verification.

    Args:
        module: Maps normalized floats of shape (n, 3, height, width) to one tensor: embeddings, a feature map
            (channels first or last; it is averaged), or tokens (the class token is used, or else their mean).
        output: The ONNX file to write.
        preprocessing: The module's input normalization. Its `size` is required.
        origin: The model's name in the metadata. Defaults to the module's class name.
        head: A similarity head to store in the metadata, for `Verifier`.
        opset: The ONNX opset version, 18 or later.

    Returns:
        The maximum relative error between ONNX Runtime and PyTorch.

    Raises:
        FewsightError: If `output` is not writable, the features' layout is ambiguous, or the error
            exceeds `MAX_RELATIVE_ERROR`.
    """
    output = Path(output)
    if preprocessing.size is None:
        raise FewsightError("preprocessing.size is None; specify the input size, such as --input-size 224")
    check_writable(output)
    origin = origin or type(module).__name__
    pooling = infer_pooling(module.eval(), preprocessing.size)
    if pooling.axes:
        log.info("%s does not pool its output, so the embedding is %s", origin, pooling)
        module = PooledModule(module, pooling).eval()
    model = wrap_network(trace_backbone(module, preprocessing.size, opset=opset), preprocessing, origin)
    for key, value in head.to_metadata().items() if head else ():
        model.metadata_props.add(key=key, value=value)
    serialized_model = model.SerializeToString()
    with tempfile.TemporaryDirectory() as temporary_directory:
        temporary_path = Path(temporary_directory, "model.onnx")
        temporary_path.write_bytes(serialized_model)
        error = _compute_export_error(module, preprocessing, Embedder(ModelConfig(temporary_path, device="cpu")))
    if not error <= MAX_RELATIVE_ERROR:
        raise FewsightError(f"the ONNX model differs from PyTorch by {error:.2g}; nothing was written")
    write_atomically(output, serialized_model)
    return error


def _compute_export_error(module: torch.nn.Module, preprocessing: Preprocessing, embedder: Embedder) -> float:
    images = create_test_images(embedder.input_size)
    with torch.inference_mode():
        expected = module(torch.from_numpy(normalize_images(images, preprocessing))).numpy()
    # Batch sizes 1 and 3, because the graph was traced with 2.
    actual = np.concatenate([embedder.embed_batch(images[:1]), embedder.embed_batch(images[1:])])
    return float(np.max(np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)))
