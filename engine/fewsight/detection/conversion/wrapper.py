"""Wrap a detector's graph in the model file format: uint8 images in, a layout's outputs out, and metadata."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from fewsight.config.detector import (
    DetectorConfig,
    create_preprocessing,
    encode_detector_config,
    merge_detector_configs,
)
from fewsight.core.errors import FewsightError
from fewsight.core.geometry import Size
from fewsight.core.typing import UInt8Array
from fewsight.detection.conversion.hints import ExportHints
from fewsight.detection.conversion.layout_matching import LayoutMatch, match_layout
from fewsight.detection.layouts import LAYOUTS
from fewsight.imaging.reference_images import create_reference_images
from fewsight.inference import runtime
from fewsight.inference.graph_transforms import prepend_preprocessing
from fewsight.inference.metadata import DETECTOR_KIND, INPUT_NAME, ModelMetadata

_PROBE_SIZE = (640, 640)
_RENAMED_PREFIX = "network/"  # For the network's values whose names collide with the wrapper's.
_RESERVED_NAMES = {INPUT_NAME, *(name for layout in LAYOUTS.values() for name in layout.output_names)}
_MASK_INPUT_NAME, _SIZE_INPUT_NAME = "pixel_mask", "orig_target_sizes"
_CHANNEL_COUNTS = (1, 3)
_BATCH_TOLERANCE = 0.01  # Between the outputs for two copies of one image.


def wrap_detector(
    network: onnx.ModelProto, overrides: DetectorConfig, hints: ExportHints, origin: str
) -> onnx.ModelProto:
    """Add preprocessing and metadata to `network`. It is run, because declared shapes are often symbolic.

    Raises:
        FewsightError: An input is unsupported, or the outputs fit no layout.
    """
    declared_size = _read_declared_size(network, origin)
    if declared_size and overrides.input_size not in (None, declared_size):
        raise FewsightError(f"{origin} only takes {declared_size[0]}x{declared_size[1]} images; omit the input size")
    overrides = replace(overrides, input_size=declared_size or overrides.input_size)
    probe_size = overrides.input_size or hints.ultralytics.input_size or _PROBE_SIZE
    probe_model = _wrap_inputs(network, replace(overrides, input_size=probe_size))
    outputs = {name.removeprefix(_RENAMED_PREFIX): output for name, output in _Probe(probe_model, origin).run().items()}
    match = match_layout(outputs, probe_size, hints, overrides.layout)
    if match is None:
        raise FewsightError(_describe_mismatch(origin, outputs, probe_size, overrides))

    config = merge_detector_configs(
        LAYOUTS[match.layout].defaults, match.defaults, replace(overrides, layout=match.layout)
    )
    input_size = config.input_size or probe_size
    model = _wrap_inputs(network, replace(config, input_size=input_size))
    _select_outputs(model, match)
    _declare_shapes(model, _Probe(model, origin))
    model.metadata_props.update(ModelMetadata(*input_size, origin, DETECTOR_KIND).to_metadata())
    model.metadata_props.update(encode_detector_config(config))
    return ir.to_proto(model)


def _describe_mismatch(origin: str, outputs: Mapping[str, np.ndarray], size: Size, overrides: DetectorConfig) -> str:
    shapes = ", ".join(f"{name} {list(output.shape)}" for name, output in outputs.items())
    problem = f"does not have the layout {overrides.layout}" if overrides.layout else "has an unknown output layout"
    return (
        f"{origin} is not a detector that fewsight can read: it {problem}. For {size[0]}x{size[1]} images its outputs "
        f"are {shapes}. Expected are [n, boxes, 5 + classes] (yolov5, yolox), [n, 4 + classes, boxes] (yolov8), "
        "[n, boxes, 6] (yolo-end2end), or logits [n, queries, classes] with boxes [n, queries, 4] (detr). "
        "If it has one of these, name it with --find-layout"
    )


def _read_declared_size(network: onnx.ModelProto, origin: str) -> Size | None:
    """Validate the inputs, and return the image's (width, height) if the graph fixes it."""
    constant_names = {initializer.name for initializer in network.graph.initializer}
    shapes = {
        value.name: [dimension.dim_value for dimension in value.type.tensor_type.shape.dim]  # 0 if it is dynamic.
        for value in network.graph.input
        if value.name not in constant_names
    }
    match [shape for name, shape in shapes.items() if name not in (_MASK_INPUT_NAME, _SIZE_INPUT_NAME)]:
        case [[_, first, second, third]]:
            is_channels_last = third in _CHANNEL_COUNTS and first not in _CHANNEL_COUNTS
            height, width = (first, second) if is_channels_last else (second, third)
            return (width, height) if min(width, height) > 0 else None
    actual = ", ".join(f"{name} {[length or '?' for length in shape]}" for name, shape in shapes.items())
    raise FewsightError(
        f"{origin} is not a detector that fewsight can read: its inputs are {actual}. Expected is one batch of images, "
        f"and at most {_MASK_INPUT_NAME} and {_SIZE_INPUT_NAME} besides"
    )


def _wrap_inputs(network: onnx.ModelProto, config: DetectorConfig) -> ir.Model:
    """Return a copy of `network` whose one input is uint8 RGB images of `config.input_size`."""
    model = ir.from_proto(network)
    graph = model.graph
    inputs = {value.name: value for value in graph.inputs if not value.is_initializer()}
    for value in [*inputs.values(), *graph.initializers.values(), *(value for node in graph for value in node.outputs)]:
        if value.name in _RESERVED_NAMES:
            value.name = _RENAMED_PREFIX + value.name
    pixel_mask, target_sizes = (inputs.pop(name, None) for name in (_MASK_INPUT_NAME, _SIZE_INPUT_NAME))
    (network_input,) = inputs.values()
    width, height = prepend_preprocessing(graph, network_input, create_preprocessing(config))
    if pixel_mask is not None:  # All pixels are valid. The mask may have another fixed size than the image.
        declared = pixel_mask.shape[1:] if pixel_mask.shape else (None, None)
        shape = [old if isinstance(old, int) else new for old, new in zip(declared, (height, width), strict=True)]
        _replace_with_constant(graph, pixel_mask, np.ones(shape))
    if target_sizes is not None:
        _replace_with_constant(graph, target_sizes, np.array([width, height]))
    NameFixPass()(model)
    return model


def _replace_with_constant(graph: ir.Graph, value: ir.Value, row: np.ndarray) -> None:
    """Replace the uses of `value` with `row`, repeated for each image of the batch."""
    assert value.dtype is not None
    tape = ir.tape.Tape()
    batch_size = tape.op("Gather", [tape.op("Shape", [graph.inputs[0]]), _create_constant(tape, np.array([0]))])
    repeats = tape.op("Concat", [batch_size, _create_constant(tape, np.ones(row.ndim, np.int64))], {"axis": 0})
    value.replace_all_uses_with(
        tape.op("Tile", [_create_constant(tape, row[None].astype(value.dtype.numpy())), repeats])
    )
    graph.insert_before(graph[0], tape.nodes)


def _create_constant(tape: ir.tape.Tape, values: np.ndarray) -> ir.Value:
    return tape.op("Constant", [], {"value": ir.tensor(values)})


def _select_outputs(model: ir.Model, match: LayoutMatch) -> None:
    """Replace the graph's outputs with the layout's, in float32."""
    graph, tape = model.graph, ir.tape.Tape()
    values = {str(value.name).removeprefix(_RENAMED_PREFIX): value for value in graph.outputs}
    graph.outputs.clear()
    for source_name, name in zip(match.output_names, LAYOUTS[match.layout].output_names, strict=True):
        value = values[source_name]
        if match.kept_channels:
            axis, count = match.kept_channels
            value = tape.op("Gather", [value, _create_constant(tape, np.arange(count))], {"axis": axis})
        value = tape.op("Cast", [value], {"to": int(ir.DataType.FLOAT)})
        value.name, value.type = name, ir.TensorType(ir.DataType.FLOAT)
        graph.outputs.append(value)
    graph.extend(tape.nodes)
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)


class _Probe:
    """Runs a wrapped model on a textured image."""

    def __init__(self, model: ir.Model, origin: str) -> None:
        self._session, self._origin = runtime.create_session(ir.to_proto(model).SerializeToString()), origin
        batch_size, height, width, _ = self._session.get_inputs()[0].shape
        self.fixed_batch_size = batch_size if isinstance(batch_size, int) else None
        self._image: UInt8Array = create_reference_images((width, height))[-1]

    def run(self, batch_size: int = 1) -> dict[str, np.ndarray]:
        """`batch_size` applies only if the graph does not fix it."""
        images = np.stack([self._image] * (self.fixed_batch_size or batch_size))
        try:
            outputs = self._session.run(None, {INPUT_NAME: images})
        except Exception as error:  # ONNX Runtime's errors share no base class.
            height, width, _ = self._image.shape
            raise FewsightError(
                f"{self._origin} fails on {width}x{height} images; if it needs another size, give --find-input-size: "
                f"{error}"
            ) from error
        names = [value.name for value in self._session.get_outputs()]
        return {name: output for name, output in zip(names, outputs, strict=True) if isinstance(output, np.ndarray)}


def _declare_shapes(model: ir.Model, probe: _Probe) -> None:
    """Declare the outputs' shapes, which CUDA graphs need. Fix the batch size at 1 if the graph cannot take more."""
    outputs, input_shape = probe.run(), model.graph.inputs[0].shape
    assert input_shape is not None
    batch_size = input_shape[0] if probe.fixed_batch_size or _supports_batches(probe, outputs) else 1
    model.graph.inputs[0].shape = ir.Shape([batch_size, *input_shape[1:]])
    has_variable_count = any(node.op_type in ("NonMaxSuppression", "NonZero") for node in model.graph.all_nodes())
    for value in model.graph.outputs:
        lengths = outputs[str(value.name)].shape[1:]
        value.shape = ir.Shape([batch_size, *([None] * len(lengths) if has_variable_count else lengths)])


def _supports_batches(probe: _Probe, outputs: Mapping[str, np.ndarray]) -> bool:
    """A trace can freeze the batch size in a reshape or in a loop over the images, under a dynamic declaration."""
    try:
        batch_outputs = probe.run(2)
    except FewsightError:
        return False
    return all(
        output.shape == (2, *outputs[name].shape[1:]) and np.allclose(output[0], output[1], atol=_BATCH_TOLERANCE)
        for name, output in batch_outputs.items()
    )
