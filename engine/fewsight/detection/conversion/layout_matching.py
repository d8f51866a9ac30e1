"""Recognize a detector's layout from its outputs for one probe image. ONNX does not record what they mean."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fewsight.config.detector import NO_OVERRIDES, DetectorConfig, LayoutName
from fewsight.core.geometry import Size
from fewsight.detection.conversion.hints import ExportHints
from fewsight.detection.layouts import LAYOUTS, TOP_K_COLUMN_COUNT, count_grid_cells, has_class_index_column
from fewsight.inference.metadata import IMAGENET_MEAN, IMAGENET_STD

Outputs = Mapping[str, np.ndarray]

_DETR_BOX_NAMES, _RF_DETR_BOX_NAME = ("pred_boxes", "dets"), "dets"
_YOLOX_OUTPUT_NAME = "output"
_ANCHORS_PER_CELL = 3  # In YOLOv3 to v7.
_BOX_COLUMN_COUNT = 4
_MAX_NORMALIZED_VALUE = 1.5  # Boxes overshoot the edge.
_MAX_RAW_SIZE = 10  # A size above it is in pixels, because as YOLOX's logarithm it would be absurd.


class LayoutMatch(NamedTuple):
    """How to read a graph.

    Attributes:
        layout: Its layout.
        output_names: Its outputs, in the order of the layout's.
        defaults: What the export states, which overrides the layout's defaults.
        kept_channels: An axis of the one output and the number of entries to keep along it, if mask coefficients or
            keypoints follow them.
    """

    layout: LayoutName
    output_names: tuple[str, ...]
    defaults: DetectorConfig = NO_OVERRIDES
    kept_channels: tuple[int, int] | None = None


def match_layout(
    outputs: Outputs, input_size: Size, hints: ExportHints, layout: LayoutName | None
) -> LayoutMatch | None:
    """Return None if `outputs` fit no layout, or do not fit the requested `layout`."""
    for name in ("fewsight", "rtdetr"):
        if layout in (None, name) and set(LAYOUTS[name].output_names) <= set(outputs):
            boxes = outputs["boxes"]
            is_valid = boxes.ndim == 3 and boxes.shape[2] == _BOX_COLUMN_COUNT
            return LayoutMatch(name, LAYOUTS[name].output_names) if is_valid else None
    if layout in (None, "detr", "detr-sigmoid") and (match := _match_detr(outputs, hints.transformers, layout)):
        return match
    if layout and len(LAYOUTS[layout].output_names) > 1:
        return None
    return _match_yolo(outputs, input_size, hints, layout)


def _match_detr(outputs: Outputs, defaults: DetectorConfig, layout: LayoutName | None) -> LayoutMatch | None:
    candidates = {name: output for name, output in outputs.items() if output.ndim == 3}
    box_names = [
        name
        for name, output in candidates.items()
        if output.shape[2] == _BOX_COLUMN_COUNT and (name in _DETR_BOX_NAMES or _is_normalized(output))
    ]
    if not box_names:
        return None
    box_name = min(box_names, key=lambda name: name not in _DETR_BOX_NAMES)
    query_count = candidates.pop(box_name).shape[1]
    logit_names = [name for name, output in candidates.items() if output.shape[1] == query_count]
    if not logit_names:
        return None
    logit_name = min(logit_names, key=lambda name: not name.endswith("logits"))  # Not `last_hidden_state`.
    logits = outputs[logit_name][0]

    extra_logit_count = logits.shape[1] - len(defaults.labels or ())
    if defaults.labels and extra_logit_count not in (0, 1):  # The files belong to another model.
        defaults = NO_OVERRIDES
    if box_name == _RF_DETR_BOX_NAME:
        defaults = replace(defaults, mean=defaults.mean or IMAGENET_MEAN, std=defaults.std or IMAGENET_STD)
        layout = layout or "detr-sigmoid"
    # Most queries find nothing. Then a softmax has a high "no object" logit, and every logit of a sigmoid is negative.
    is_softmax = extra_logit_count == 1 if defaults.labels else np.median(logits.max(axis=1)) >= 0
    return LayoutMatch(layout or ("detr" if is_softmax else "detr-sigmoid"), (logit_name, box_name), defaults)


def _match_yolo(
    outputs: Outputs, input_size: Size, hints: ExportHints, layout: LayoutName | None
) -> LayoutMatch | None:
    """The first output of rank 3 has the boxes. Others are mask prototypes or raw feature maps."""
    name = next((name for name, output in outputs.items() if output.ndim == 3), None)
    if name is None:
        return None
    predictions, labels = outputs[name][0], hints.ultralytics.labels
    coefficient_count = next((output.shape[1] for output in outputs.values() if output.ndim == 4), 0)
    layout = layout or _infer_yolo_layout(name, predictions, input_size, hints, coefficient_count)
    if layout is None or (layout == "yolox" and len(predictions) not in count_grid_cells(input_size)):
        return None
    axis, channel_count = (1, len(predictions)) if layout == "yolov8" else (2, predictions.shape[1])
    first_class_column = _BOX_COLUMN_COUNT + (layout not in ("yolov8", "rtdetr-ultralytics"))
    if layout == "yolo-end2end":
        kept_count = TOP_K_COLUMN_COUNT
    elif labels and layout != "rtdetr-ultralytics":
        kept_count = first_class_column + len(labels)
    else:
        kept_count = channel_count - coefficient_count
    if not first_class_column < kept_count <= channel_count:
        return None
    return LayoutMatch(layout, (name,), hints.ultralytics, (axis, kept_count) if kept_count < channel_count else None)


def _infer_yolo_layout(
    name: str, predictions: np.ndarray, input_size: Size, hints: ExportHints, coefficient_count: int
) -> LayoutName | None:
    """Decide by the number of boxes, which the input size determines, and else by the ranges of the values."""
    row_count, column_count = predictions.shape
    cell_counts, class_count = count_grid_cells(input_size), len(hints.ultralytics.labels or ())

    def has_scores(rows: np.ndarray) -> bool:
        scores = rows[:, _BOX_COLUMN_COUNT:]
        scores = scores[:, :class_count] if class_count else scores[:, : scores.shape[1] - coefficient_count]
        return _is_probability(scores)

    def has_pixel_boxes(rows: np.ndarray) -> bool:
        return bool(rows[:, :_BOX_COLUMN_COUNT].max(initial=0) > _MAX_NORMALIZED_VALUE)

    if hints.is_rtdetr:
        return "rtdetr-ultralytics"
    if column_count in cell_counts and has_scores(predictions.T):
        return "yolov8"
    if row_count / _ANCHORS_PER_CELL in cell_counts and has_scores(predictions):
        return "yolov5"
    is_top_k = has_class_index_column(predictions[:, :TOP_K_COLUMN_COUNT] if hints.is_end2end else predictions)
    is_top_k = is_top_k and (not row_count or _is_probability(predictions[:, _BOX_COLUMN_COUNT]))
    if row_count in cell_counts and has_scores(predictions) and not (hints.is_end2end and is_top_k):
        if predictions[:, 2:_BOX_COLUMN_COUNT].max() <= _MAX_RAW_SIZE:
            return "yolox"
        return "yolox-decoded" if name == _YOLOX_OUTPUT_NAME and not class_count else "yolov5"  # As YOLOv6 exports.
    if (is_top_k or has_scores(predictions)) and _is_normalized(predictions[:, :_BOX_COLUMN_COUNT]):
        return "rtdetr-ultralytics" if class_count else None  # An export from before the metadata named the head.
    if is_top_k:
        return "yolo-end2end"
    if has_scores(predictions.T) and has_pixel_boxes(predictions.T):
        return "yolov8"
    return "yolov5" if has_scores(predictions) and has_pixel_boxes(predictions) else None


def _is_probability(values: np.ndarray) -> bool:
    return bool(values.size and values.min() >= 0 and values.max() <= 1)


def _is_normalized(boxes: np.ndarray) -> bool:
    return bool(boxes.size and boxes.min() >= 0 and 0 < boxes.max() <= _MAX_NORMALIZED_VALUE)
