"""Resolve an ONNX file and the user's overrides to a self-describing detector with a fixed input size."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fewsight.config.detector import DetectorConfig, decode_detector_config, merge_detector_configs
from fewsight.core.errors import FewsightError
from fewsight.core.geometry import Size
from fewsight.detection.conversion.hints import read_export_hints
from fewsight.detection.layouts import LAYOUTS
from fewsight.inference import runtime
from fewsight.inference.metadata import DETECTOR_KIND, ModelMetadata
from fewsight.inference.model_store import compute_file_digest, get_or_build_model

if TYPE_CHECKING:
    import onnx

CLASSES_KEY = "fewsight.classes"  # The class names of a trained Faster R-CNN, whose graph includes NMS.

_BUILD_VERSION = 2  # Increment it when the same inputs would build a different graph.
_REMEDY = "use a YOLO or DETR export, or a file from `fewsight export` or `fewsight train`"
_GRAPH_FIELDS = ("layout", "input_size", "channel_order", "mean", "std")

log = logging.getLogger(__name__)


class DetectorFile(NamedTuple):
    """`config` has a layout, an input size, a resize mode and both thresholds."""

    path: Path
    config: DetectorConfig


def resolve_detector_file(path: Path, overrides: DetectorConfig) -> DetectorFile:
    """Return the file to run. Another library's export is converted once, and cached."""
    if not path.is_file():
        raise FewsightError(f"no detector at {path}; {_REMEDY}")
    session = runtime.create_session(path, optimize=False)
    properties = session.get_modelmeta().custom_metadata_map
    metadata = ModelMetadata.from_metadata(properties)
    if metadata is None:
        return _convert_export(path, properties, overrides)
    if metadata.kind != DETECTOR_KIND:
        raise FewsightError(f"{path} is not a detector, but an embedding model for --model; {_REMEDY}")
    config = _read_config(properties, metadata)
    for name in _GRAPH_FIELDS:
        if name != "input_size" and getattr(overrides, name) not in (None, getattr(config, name)):
            raise FewsightError(f"{path} includes its preprocessing and layout; omit the detector's {name}")
    input_size = overrides.input_size or (metadata.width, metadata.height)
    declared_size = tuple(session.get_inputs()[0].shape[2:0:-1])
    if not all(isinstance(side, int) for side in declared_size):
        build_inputs = f"{_BUILD_VERSION} {compute_file_digest(path)} {input_size}"
        path = get_or_build_model("detector", build_inputs, lambda: _fix_input_size(path, input_size)).path
    elif declared_size != input_size:
        raise FewsightError(f"{path} only takes {metadata.width}x{metadata.height} images; omit the input size")
    return DetectorFile(path, merge_detector_configs(config, overrides))


def _convert_export(path: Path, properties: Mapping[str, str], overrides: DetectorConfig) -> DetectorFile:
    hints = read_export_hints(path, properties)
    # Only these change the graph, so a new threshold needs no new conversion.
    graph_config = DetectorConfig(**{name: getattr(overrides, name) for name in _GRAPH_FIELDS})

    def build_model() -> "onnx.ModelProto":
        # Imported here because a start from the cache needs neither.
        import onnx

        from fewsight.detection.conversion.wrapper import wrap_detector

        return wrap_detector(onnx.load(path, format="protobuf"), graph_config, hints, path.name)

    # Weights may be in an external file: NAME.onnx.data from PyTorch, or NAME.onnx_data from Optimum.
    digests = [
        compute_file_digest(file) for suffix in ("", ".data", "_data") if (file := Path(f"{path}{suffix}")).is_file()
    ]
    model_path = get_or_build_model("detector", f"{_BUILD_VERSION} {digests} {graph_config} {hints}", build_model).path
    config = merge_detector_configs(decode_detector_config(runtime.read_model_metadata(model_path)), overrides)
    settings = ", ".join(f"{name} {getattr(config, name)}" for name in (*_GRAPH_FIELDS, "resize", "threshold"))
    log.info("%s runs with %s", path.name, settings)
    return DetectorFile(model_path, config)


def _read_config(properties: Mapping[str, str], metadata: ModelMetadata) -> DetectorConfig:
    stored = decode_detector_config(properties)
    if CLASSES_KEY in properties:
        try:
            stored = replace(stored, labels=json.loads(properties[CLASSES_KEY]), nms_iou=1)
        except ValueError as error:
            raise FewsightError(f"the detector's metadata is damaged ({error}); export it again") from error
    stored = replace(stored, layout=stored.layout or "fewsight", input_size=(metadata.width, metadata.height))
    return merge_detector_configs(LAYOUTS[stored.layout or "fewsight"].defaults, stored)


def _fix_input_size(path: Path, input_size: Size) -> "onnx.ModelProto":
    """Backends need a fixed size, which also lets ONNX Runtime fold the graph's shape computations."""
    import onnx

    model = onnx.load(path, format="protobuf")
    batch, height, width, _ = model.graph.input[0].type.tensor_type.shape.dim
    width.dim_value, height.dim_value = input_size
    # CUDA graphs need declared output shapes. Only constant folding finds them, and it needs a fixed batch size.
    session = runtime.create_session(model.SerializeToString(), dimension_overrides={batch.dim_param: 1})
    for output, folded_output in zip(model.graph.output, session.get_outputs(), strict=True):
        for dimension, size in zip(output.type.tensor_type.shape.dim[1:], folded_output.shape[1:], strict=False):
            if isinstance(size, int):
                dimension.dim_value = size
    return model
