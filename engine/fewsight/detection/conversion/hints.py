"""What an export says about itself: Ultralytics' metadata, and the files that Hugging Face saves beside a model."""

import ast
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fewsight.config.detector import NO_OVERRIDES, DetectorConfig
from fewsight.core.errors import FewsightError
from fewsight.core.geometry import Size

_TASKS_WITH_BOXES = ("detect", "segment", "pose")
_ASSUMED_ASPECT_RATIO = 4 / 3  # Between the square and the 16:9 of other cameras.
_MAX_CLASS_INDEX = 2**16

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportHints:
    """A field of a config is None where the export does not state it.

    Attributes:
        ultralytics: From the ONNX metadata.
        transformers: From `config.json` and `preprocessor_config.json`. It applies only to a DETR layout.
        is_end2end: Whether the graph selects the top boxes itself.
        is_rtdetr: Whether it is Ultralytics' RT-DETR.
    """

    ultralytics: DetectorConfig = NO_OVERRIDES
    transformers: DetectorConfig = NO_OVERRIDES
    is_end2end: bool = False
    is_rtdetr: bool = False


def read_export_hints(path: Path, properties: Mapping[str, str]) -> ExportHints:
    """Read the ONNX metadata `properties` of the file at `path`, and the files beside it."""
    if (task := properties.get("task", "detect")) not in _TASKS_WITH_BOXES and "stride" in properties:
        raise FewsightError(f"{path} is a YOLO model for the task {task!r}; use one for {', '.join(_TASKS_WITH_BOXES)}")
    image_size, arguments = _parse_literal(properties.get("imgsz")), _parse_literal(properties.get("args"))
    ultralytics = DetectorConfig(
        input_size=(image_size[1], image_size[0]) if isinstance(image_size, list) and len(image_size) == 2 else None,
        labels=convert_class_names(_parse_literal(properties.get("names"))),
    )
    # The hub keeps exports in a subdirectory `onnx` of the model.
    directory = path.parent.parent if path.parent.name == "onnx" else path.parent
    model, processor = (
        _read_json(path.with_name(name)) or _read_json(directory / name)
        for name in ("config.json", "preprocessor_config.json")
    )
    has_nms = isinstance(arguments, dict) and bool(arguments.get("nms"))
    return ExportHints(
        ultralytics,
        _convert_transformers_configs(model, processor),
        is_end2end=has_nms or properties.get("end2end") == "True",
        is_rtdetr=properties.get("head") == "RTDETRDecoder",
    )


def convert_class_names(names: object) -> tuple[str, ...] | None:
    """Return a list of names, or a mapping from indices to names, as a tuple. A missing name is its index."""
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not isinstance(names, dict) or not names or not all(str(key).isdecimal() for key in names):
        return None
    by_index = {int(key): str(name) for key, name in names.items() if int(key) < _MAX_CLASS_INDEX}
    return tuple(by_index.get(index, str(index)) for index in range(max(by_index, default=-1) + 1)) or None


def get_processor_size(size: object) -> Size | None:
    """Return the input size for a Transformers processor's `size`. For a shorter side, it is that of a 4:3 frame."""
    fields: Mapping[str, Any] = size if isinstance(size, Mapping) else {"shortest_edge": size}
    width, height = (fields.get(side) or fields.get(f"max_{side}") for side in ("width", "height"))
    if width and height:
        return width, height
    if height := fields.get("shortest_edge"):
        width = int(height * _ASSUMED_ASPECT_RATIO)
        return min(width, fields.get("longest_edge") or width), height
    return None


def _convert_transformers_configs(model: Mapping[str, Any], processor: Mapping[str, Any]) -> DetectorConfig:
    labels = convert_class_names(model.get("id2label"))
    if "image_mean" not in processor:
        return DetectorConfig(labels=labels)
    try:
        is_normalized = processor.get("do_normalize", True)
        mean, std = (processor["image_mean"], processor["image_std"]) if is_normalized else ((0,), (1,))
        if not processor.get("do_rescale", True):
            mean, std = (tuple(value / 255 for value in values) for values in (mean, std))
        return DetectorConfig(input_size=get_processor_size(processor.get("size")), mean=mean, std=std, labels=labels)
    except (KeyError, TypeError, ValueError) as error:
        log.warning("preprocessor_config.json is ignored, because it is invalid: %s", error)
        return DetectorConfig(labels=labels)


def _parse_literal(text: str | None) -> Any:
    """Ultralytics stores each value as its Python `str`."""
    try:
        return ast.literal_eval(text or "None")
    except (ValueError, SyntaxError, TypeError, RecursionError):
        return None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else {}
    except (OSError, ValueError) as error:
        log.warning("%s is ignored, because it cannot be read: %s", path, error)
        return {}
    return content if isinstance(content, dict) else {}
