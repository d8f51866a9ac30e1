"""Derive a model of patch features from an embedding model, by cutting its graph at its feature maps."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from fewsight.core.errors import FewsightError
from fewsight.core.geometry import Size
from fewsight.inference import runtime
from fewsight.inference.metadata import INPUT_NAME, ModelMetadata
from fewsight.inference.output_layout import MAX_PREFIX_TOKENS, PATCH_SIZES

_MODEL_KIND = "patches"
_INPUT_SIZE = (288, 288)  # For networks that accept any size. Larger ones cost more than they gain.
_MIN_GRID_SIZE = 6
_MIN_CHANNEL_COUNT = 8
_MIN_STRIDE, _FINE_STRIDE, _COARSE_STRIDE = 4, 8, 16  # Deeper maps describe the class rather than the surface.
_TRANSFORMER_DEPTHS = (1 / 3, 2 / 3)
_ACTIVATIONS = ("Relu", "Clip", "HardSwish")


class _FeatureMap(NamedTuple):
    """`prefix_token_count` is None for the layout (n, channels, rows, columns), and else it is (n, ..., channels)."""

    value: ir.Value
    rows: int
    columns: int
    channel_count: int
    prefix_token_count: int | None


def build_patch_model(path: Path, metadata: ModelMetadata, output_names: Sequence[str]) -> onnx.ModelProto:
    """Return a model with a fine and a coarse output, each of shape (n, rows, columns, channels).

    Raises:
        FewsightError: The embedding model at `path` has no feature map.
    """
    model = ir.load(path, format="protobuf")
    NameFixPass()(model)
    input_size = (metadata.width, metadata.height)
    feature_maps = _locate_feature_maps(model, _find_cut_values(model.graph), input_size)
    if not feature_maps:
        raise FewsightError(
            f"inspection needs a model with a feature map of at least {_MIN_GRID_SIZE}x{_MIN_GRID_SIZE} patches, and "
            f"{metadata.origin} has none. Use a preset, or export a convolutional network or a vision transformer"
        )
    levels = _select_levels(feature_maps, input_size)
    if all(feature_map.prefix_token_count is None for level in levels for feature_map in level):
        values = list(dict.fromkeys(feature_map.value for level in levels for feature_map in level))
        if resized := _locate_resized_feature_maps(model, values, input_size):
            input_size, by_value = _INPUT_SIZE, {feature_map.value: feature_map for feature_map in resized}
            levels = [[by_value[feature_map.value] for feature_map in level] for level in levels]
    outputs = [_append_level(model.graph, level, name) for level, name in zip(levels, output_names, strict=True)]
    _cut_graph(model, outputs, input_size)
    model.metadata_props.clear()
    model.metadata_props.update(ModelMetadata(*input_size, metadata.origin, _MODEL_KIND).to_metadata())
    return ir.to_proto(model)


def _find_cut_values(graph: ir.Graph) -> list[ir.Value]:
    """Return the values through which all paths from the pixels pass, such as the outputs of residual blocks."""
    pending_uses = {graph.inputs[0]: len(graph.inputs[0].uses())}
    cut_values = []
    for node in graph:
        if not (inputs := [value for value in node.inputs if value in pending_uses]):
            continue
        for value in inputs:
            pending_uses[value] -= 1
        if node.op_type != "Shape":  # A shape does not depend on the pixels.
            pending_uses.update((value, len(value.uses())) for value in node.outputs)
        pending_uses = {value: count for value, count in pending_uses.items() if count}
        if list(pending_uses) == [node.outputs[0]]:
            cut_values.append(node.outputs[0])
    return cut_values


def _cut_graph(model: ir.Model, outputs: Sequence[ir.Value], input_size: Size) -> None:
    graph, (width, height) = model.graph, input_size
    graph.outputs.clear()
    graph.outputs.extend(outputs)
    RemoveUnusedNodesPass()(model)
    assert graph.inputs[0].shape is not None
    graph.inputs[0].shape = ir.Shape([graph.inputs[0].shape[0], height, width, 3])
    for value in (value for node in graph for value in node.outputs if value not in outputs):
        value.shape = None
    NameFixPass()(model)


def _locate_feature_maps(model: ir.Model, values: Sequence[ir.Value], input_size: Size) -> list[_FeatureMap]:
    """Return those of `values` that are feature maps. It runs the model, because exports may declare no shapes."""
    if not values:
        return []
    for value in values:
        value.shape = None
    _cut_graph(model, values, input_size)
    session = runtime.create_session(ir.to_proto(model).SerializeToString(), optimize=False)
    batch_dimension, *image_shape = session.get_inputs()[0].shape
    images = np.zeros((batch_dimension if isinstance(batch_dimension, int) else 1, *image_shape), np.uint8)
    outputs = zip(values, session.run(None, {INPUT_NAME: images}), strict=True)
    candidates = [_match_layout(value, output.shape[1:], input_size) for value, output in outputs]
    return [feature_map for feature_map in candidates if feature_map]


def _locate_resized_feature_maps(model: ir.Model, values: Sequence[ir.Value], input_size: Size) -> list[_FeatureMap]:
    """Return no maps if the network only works at its own size, or if that is already large enough."""
    if math.prod(input_size) >= math.prod(_INPUT_SIZE):
        return []
    try:
        feature_maps = _locate_feature_maps(model, values, _INPUT_SIZE)
    except Exception:  # ONNX Runtime's errors share no base class.
        return []
    return feature_maps if len(feature_maps) == len(values) else []


def _match_layout(value: ir.Value, shape: Sequence[int], input_size: Size) -> _FeatureMap | None:
    width, height = input_size
    for stride in PATCH_SIZES:
        for rows, columns in {(height // stride, width // stride), (-(-height // stride), -(-width // stride))}:
            if min(rows, columns) < _MIN_GRID_SIZE:
                continue
            if tuple(shape[1:]) == (rows, columns) and shape[0] >= _MIN_CHANNEL_COUNT:
                return _FeatureMap(value, rows, columns, shape[0], None)
            prefix_token_count = math.prod(shape[:-1]) - rows * columns
            if 0 <= prefix_token_count <= MAX_PREFIX_TOKENS and shape[-1] >= _MIN_CHANNEL_COUNT:
                return _FeatureMap(value, rows, columns, shape[-1], prefix_token_count)
    return None


def _select_levels(feature_maps: Sequence[_FeatureMap], input_size: Size) -> list[list[_FeatureMap]]:
    """Return the maps of the fine level and those of the coarse level. Each is the output of a stage."""
    blocks = [feature_map for feature_map in feature_maps if _is_residual_sum(feature_map.value)] or feature_maps
    stages = list({(block.rows, block.channel_count): block for block in blocks}.values())
    strides = [round(input_size[1] / stage.rows) for stage in stages]
    fine = [stage for stage, stride in zip(stages, strides, strict=True) if _MIN_STRIDE <= stride <= _FINE_STRIDE]
    coarse = [stage for stage, stride in zip(stages, strides, strict=True) if _FINE_STRIDE < stride <= _COARSE_STRIDE]
    if fine and coarse:
        return [fine, coarse]
    return [[blocks[int(depth * len(blocks))]] for depth in _TRANSFORMER_DEPTHS]


def _is_residual_sum(value: ir.Value) -> bool:
    node = value.producer()
    if node and node.op_type in _ACTIVATIONS and node.inputs[0]:
        node = node.inputs[0].producer()
    return bool(node and node.op_type == "Add" and all(addend and addend.producer() for addend in node.inputs))


def _append_level(graph: ir.Graph, feature_maps: Sequence[_FeatureMap], name: str) -> ir.Value:
    """Average the maps down to the grid of the last one, and concatenate their channels."""
    tape, rows, columns = ir.tape.Tape(), feature_maps[-1].rows, feature_maps[-1].columns

    def create_constant(*values: int) -> ir.Value:
        return tape.op("Constant", [], {"value": ir.tensor(np.array(values, np.int64))})

    parts = []
    for value, map_rows, map_columns, channel_count, prefix_token_count in feature_maps:
        value = tape.op("Cast", [value], {"to": int(ir.DataType.FLOAT)})
        if prefix_token_count:
            token_range = create_constant(prefix_token_count), create_constant(np.iinfo(np.int64).max)
            value = tape.op("Slice", [value, *token_range, create_constant(1)])
        if prefix_token_count is not None:
            value = tape.op("Reshape", [value, create_constant(0, map_rows, map_columns, channel_count)])
            value = tape.op("Transpose", [value], {"perm": [0, 3, 1, 2]})
        if (factor := round(map_rows / rows)) > 1:
            window = {"kernel_shape": [factor, factor], "strides": [factor, factor]}
            value = tape.op("AveragePool", [value], window | {"ceil_mode": int(map_rows < factor * rows)})
        parts.append(value)
    output = tape.op("Transpose", [tape.op("Concat", parts, {"axis": 1})], {"perm": [0, 2, 3, 1]})
    assert graph.inputs[0].shape is not None
    channel_count = sum(feature_map.channel_count for feature_map in feature_maps)
    output.name, output.type = name, ir.TensorType(ir.DataType.FLOAT)
    output.shape = ir.Shape([graph.inputs[0].shape[0], rows, columns, channel_count])
    graph.extend(tape.nodes)
    return output
