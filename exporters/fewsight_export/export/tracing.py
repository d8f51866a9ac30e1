"""Trace a PyTorch module to an ONNX graph, without fewsight's preprocessing or metadata."""

import logging
import warnings
from typing import Any

import onnx
import torch

from fewsight.core.errors import FewsightError
from fewsight.core.geometry import Size

DEFAULT_OPSET = 18  # Also the oldest one that the exporter implements.
_EXAMPLE_BATCH_SIZE = 2  # The exporter may treat a batch size of 1 as a constant.


def trace_backbone(
    module: torch.nn.Module, size: Size, *, opset: int = DEFAULT_OPSET, as_template: bool = False, **options: Any
) -> onnx.ModelProto:
    """Trace `module`, which takes floats of shape (n, 3, height, width), with a dynamic batch size.

    A template also has a dynamic image size, and is not optimized, so that its initializers keep their names.
    `options` are passed to `torch.onnx.export`.
    """
    width, height = size
    example_input = torch.zeros(_EXAMPLE_BATCH_SIZE, 3, height, width)
    dynamic_axes = dict.fromkeys((0, 2, 3) if as_template else (0,), torch.export.Dim.DYNAMIC)
    return trace_module(
        module, example_input, opset=opset, dynamic_shapes=(dynamic_axes,), optimize=not as_template, **options
    )


def trace_module(
    module: torch.nn.Module, example_input: torch.Tensor, *, opset: int = DEFAULT_OPSET, **options: Any
) -> onnx.ModelProto:
    """Trace `module` on `example_input`. `options` are passed to `torch.onnx.export`."""
    if opset < DEFAULT_OPSET:
        raise FewsightError(f"--opset must be at least {DEFAULT_OPSET}, the oldest that PyTorch exports, got {opset}")
    for logger_name in ("torch.onnx", "onnxscript.version_converter"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        program = torch.onnx.export(module, (example_input,), opset_version=opset, verbose=False, **options)
    if program.model.opset_imports[""] != opset:  # The exporter only logs a failed conversion.
        raise FewsightError(f"PyTorch cannot export this model for opset {opset}; use --opset {DEFAULT_OPSET}")
    # The exporter's metadata contains stack traces with local file paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
        for value in [*node.inputs, *node.outputs]:
            if value is not None:
                value.metadata_props.clear()
    program.model.graph.metadata_props.clear()
    return program.model_proto
