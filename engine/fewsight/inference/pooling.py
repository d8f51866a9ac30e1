"""Saliency pooling: a weighted average that favors the object over the background."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from fewsight.core.typing import Float32Array

_CENTER_PRIOR_SIGMA = 0.6  # Relative to the grid size. A corner keeps about 60% of the center's weight.


def compute_center_prior(grid_size: int) -> Float32Array:
    """Return Gaussian weights of shape (grid_size, grid_size)."""
    offsets = (np.arange(grid_size) + 0.5) / grid_size - 0.5
    profile = np.exp(-(offsets**2) / (2 * _CENTER_PRIOR_SIGMA**2))
    return np.outer(profile, profile).astype(np.float32)


def apply_saliency_pooling(network: onnx.ModelProto, grid_size: int) -> onnx.ModelProto:
    """Replace the last global average with one weighted by `center_prior * mean(activation ** 2) ** 0.25`."""
    model = ir.from_proto(network)
    average_node = [node for node in model.graph if node.op_type == "ReduceMean"][-1]
    features = average_node.inputs[0]

    tape = ir.tape.Tape()
    center_prior = tape.op("Constant", [], {"value": ir.tensor(compute_center_prior(grid_size))})
    channel_axis = tape.op("Constant", [], {"value_ints": [1]})
    energy = tape.op("ReduceMean", [tape.op("Mul", [features, features]), channel_axis])
    weights = tape.op("Mul", [tape.op("Sqrt", [tape.op("Sqrt", [energy])]), center_prior])
    weighted_mean = tape.op("GlobalAveragePool", [tape.op("Mul", [features, weights])])
    pooled = tape.op("Div", [weighted_mean, tape.op("GlobalAveragePool", [weights])])

    model.graph.insert_after(average_node, tape.nodes)
    average_node.outputs[0].replace_all_uses_with(pooled)
    model.graph.remove(average_node, safe=True)
    NameFixPass()(model)
    return ir.to_proto(model)
