"""Wrap a bare network in the model file format: uint8 images in, one embedding per image out, and metadata."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from fewsight.config.model import Preprocessing
from fewsight.core.errors import FewsightError
from fewsight.core.geometry import Size
from fewsight.inference import runtime
from fewsight.inference.metadata import INPUT_NAME, OUTPUT_NAME, ModelMetadata
from fewsight.inference.output_layout import OutputPooling, infer_output_pooling

_RENAMED_PREFIX = "network/"  # For the network's values whose names collide with the wrapper's.
_CHANNEL_COUNTS = (1, 3)
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # BT.601
_MAX_PIXEL_VALUE = 255


def wrap_network(network: onnx.ModelProto, preprocessing: Preprocessing, origin: str) -> onnx.ModelProto:
    """Add preprocessing, pooling and metadata to a network that has one image input.

    Raises:
        FewsightError: The input or the output is unsupported, or its layout is ambiguous.
    """
    model = ir.from_proto(network)
    graph = model.graph
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    if len(inputs) != 1 or inputs[0].shape is None or len(inputs[0].shape) != 4:
        actual = ", ".join(f"{value.name} {value.shape}" for value in inputs)
        raise FewsightError(f"a model must have one input, a batch of images; this one has: {actual}")
    for value in [*inputs, *graph.initializers.values(), *(output for node in graph for output in node.outputs)]:
        if value.name in (INPUT_NAME, OUTPUT_NAME):
            value.name = _RENAMED_PREFIX + value.name
    input_size = prepend_preprocessing(graph, inputs[0], preprocessing)
    features = _select_output(graph, preprocessing.output)
    if features.shape is not None and len(features.shape) == 2:
        pooling = OutputPooling("flatten")
    else:
        pooling = infer_output_pooling(_measure_feature_shape(model, input_size), input_size)
    _append_pooling(graph, features, pooling)
    model.metadata_props.update(ModelMetadata(*input_size, origin).to_metadata())
    NameFixPass()(model)
    return ir.to_proto(model)


def _resolve_input_size(width: int | None, height: int | None, configured_size: Size | None) -> Size:
    if width and height:
        if configured_size not in (None, (width, height)):
            raise FewsightError(f"the model only takes {width}x{height} images; omit --input-size")
        return width, height
    if configured_size is None:
        raise FewsightError("the model does not fix its input size; specify one, such as --input-size 224")
    return configured_size


def prepend_preprocessing(graph: ir.Graph, network_input: ir.Value, preprocessing: Preprocessing) -> Size:
    """Replace the graph's input with uint8 RGB images, and return their (width, height)."""
    assert network_input.shape is not None
    assert network_input.dtype is not None
    batch_size, *dimensions = (length if isinstance(length, int) else None for length in network_input.shape)
    is_channels_last = dimensions[2] in _CHANNEL_COUNTS and dimensions[0] not in _CHANNEL_COUNTS
    channel_count, declared_height, declared_width = (
        (dimensions[2], *dimensions[:2]) if is_channels_last else dimensions
    )
    if channel_count not in (None, *_CHANNEL_COUNTS):
        raise FewsightError(f"the model's input has shape {network_input.shape}; it must have 1 or 3 channels")
    width, height = _resolve_input_size(declared_width, declared_height, preprocessing.size)

    shape = ir.Shape([batch_size or "batch", height, width, 3])
    images = ir.Value(name=INPUT_NAME, type=ir.TensorType(ir.DataType.UINT8), shape=shape)
    tape = ir.tape.Tape()

    def create_constant(values: np.ndarray) -> ir.Value:
        return tape.op("Constant", [], {"value": ir.tensor(values)})

    def create_channel_constant(values: np.ndarray) -> ir.Value:
        return create_constant(values.astype(np.float32).reshape(1, -1, 1, 1))

    pixels = tape.op("Transpose", [images], {"perm": [0, 3, 1, 2]})
    pixels = tape.op("Cast", [pixels], {"to": int(ir.DataType.FLOAT)})
    if channel_count == 1:
        pixels = tape.op("Conv", [pixels, create_channel_constant(np.array(_LUMA_WEIGHTS))])
    elif preprocessing.channel_order == "bgr":
        pixels = tape.op("Gather", [pixels, create_constant(np.array([2, 1, 0], np.int64))], {"axis": 1})
    if network_input.dtype != ir.DataType.UINT8:  # A network with a uint8 input normalizes it itself.
        mean, std = (np.array(values[:channel_count]) for values in (preprocessing.mean, preprocessing.std))
        pixels = tape.op("Sub", [pixels, create_channel_constant(_MAX_PIXEL_VALUE * mean)])
        pixels = tape.op("Mul", [pixels, create_channel_constant(1 / (_MAX_PIXEL_VALUE * std))])
    if is_channels_last:
        pixels = tape.op("Transpose", [pixels], {"perm": [0, 2, 3, 1]})
    if network_input.dtype != ir.DataType.FLOAT:
        pixels = tape.op("Cast", [pixels], {"to": int(network_input.dtype)})

    network_input.replace_all_uses_with(pixels)
    graph.insert_before(graph[0], tape.nodes)
    graph.inputs.clear()
    graph.inputs.append(images)
    return width, height


def _select_output(graph: ir.Graph, output_name: str | None) -> ir.Value:
    """Remove all of the graph's outputs but one, and return it."""
    outputs = {str(value.name).removeprefix(_RENAMED_PREFIX): value for value in graph.outputs}
    if output_name is None and len(outputs) == 1:
        (output_name,) = outputs
    if output_name not in outputs:
        raise FewsightError(f"select the model's embedding with --output-name: {', '.join(outputs)}")
    graph.outputs.clear()
    graph.outputs.append(outputs[output_name])
    return outputs[output_name]


def _measure_feature_shape(model: ir.Model, input_size: Size) -> tuple[int, ...]:
    """Return the output's shape after the batch axis. It runs the model, because declared shapes are often symbolic."""
    NameFixPass()(model)
    session = runtime.create_session(ir.to_proto(model).SerializeToString())
    batch_dimension = session.get_inputs()[0].shape[0]
    batch_size = batch_dimension if isinstance(batch_dimension, int) else 1
    width, height = input_size
    try:
        (features,) = session.run(None, {INPUT_NAME: np.zeros((batch_size, height, width, 3), np.uint8)})
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise FewsightError(f"the model fails on {width}x{height} images: {error}") from error
    if np.shape(features)[:1] != (batch_size,):
        raise FewsightError(
            f"the model's output has shape {np.shape(features)} for a batch of {batch_size}; "
            "export it with the batch as the first axis"
        )
    return features.shape[1:]


def _append_pooling(graph: ir.Graph, features: ir.Value, pooling: OutputPooling) -> None:
    """Replace the graph's output with float32 embeddings of shape (n, d)."""
    tape = ir.tape.Tape()
    if pooling.method == "class_token":
        first_index = tape.op("Constant", [], {"value": ir.tensor(np.array(0, np.int64))})
        features = tape.op("Gather", [features, first_index], {"axis": 1})
    elif pooling.method == "average":
        features = tape.op("Cast", [features], {"to": int(ir.DataType.FLOAT)})
        if pooling.channel_axis != 1:
            permutation = [0, pooling.channel_axis, *range(1, pooling.channel_axis)]
            features = tape.op("Transpose", [features], {"perm": permutation})
        features = tape.op("GlobalAveragePool", [features])
    embeddings = tape.op("Cast", [tape.op("Flatten", [features])], {"to": int(ir.DataType.FLOAT)})
    embeddings.name, embeddings.type = OUTPUT_NAME, ir.TensorType(ir.DataType.FLOAT)
    assert graph.inputs[0].shape is not None
    embeddings.shape = ir.Shape([graph.inputs[0].shape[0], "embedding_dim"])
    graph.extend(tape.nodes)
    graph.outputs.clear()
    graph.outputs.append(embeddings)
