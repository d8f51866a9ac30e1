"""The output layouts of ONNX detectors: how to decode each, and its family's standard preprocessing."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fewsight.config.detector import DetectorConfig, LayoutName
from fewsight.core.geometry import Size
from fewsight.inference.metadata import IMAGENET_MEAN, IMAGENET_STD

# Of a YOLO head's feature maps: the usual ones, those with a P6 or a P2 level, and those of the tiny models.
_STRIDE_SETS = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_MAX_LOG_SIZE = 10  # Keeps `exp` finite.
TOP_K_COLUMN_COUNT = 6  # A box, a score and a class index.


class Candidates(NamedTuple):
    """One image's boxes before the threshold and NMS.

    Attributes:
        boxes: x0, y0, x1, y1 in input pixels, shape (k, 4).
        scores: From 0 to 1, shape (k,).
        classes: Class indices, shape (k,); or class scores, shape (k, class_count), which are reduced only for the
            boxes that are kept.
    """

    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray


@dataclass(frozen=True)
class Layout:
    """`decode` takes one image's float32 outputs in the order of `output_names`, and the input size."""

    output_names: tuple[str, ...]
    decode: Callable[[Sequence[np.ndarray], Size], Candidates]
    defaults: DetectorConfig


def count_grid_cells(input_size: Size) -> dict[int, tuple[int, ...]]:
    """Return the strides of each kind of YOLO head, by its total number of cells."""
    width, height = input_size
    return {sum(-(-width // s) * -(-height // s) for s in strides): strides for strides in reversed(_STRIDE_SETS)}


def _convert_centers_to_corners(boxes: np.ndarray) -> np.ndarray:
    centers, half_sizes = boxes[:, :2], boxes[:, 2:4] / 2
    return np.hstack([centers - half_sizes, centers + half_sizes])


def _convert_normalized_centers(boxes: np.ndarray, input_size: Size) -> np.ndarray:
    return _convert_centers_to_corners(boxes) * (*input_size, *input_size)


def _decode_fewsight(outputs: Sequence[np.ndarray], input_size: Size) -> Candidates:
    """The background's probability is left out, so the sum is that of any class."""
    boxes, probabilities = outputs
    return Candidates(boxes, probabilities.sum(axis=1), probabilities)


def _decode_yolov5(outputs: Sequence[np.ndarray], input_size: Size) -> Candidates:
    """Each row is cx, cy, width, height, objectness, and the class probabilities."""
    (rows,) = outputs
    class_scores = rows[:, 4:5] * rows[:, 5:]
    return Candidates(_convert_centers_to_corners(rows), class_scores.max(axis=1), class_scores)


def _decode_yolov8(outputs: Sequence[np.ndarray], input_size: Size) -> Candidates:
    """Each column is cx, cy, width, height, and the class probabilities."""
    (columns,) = outputs
    return Candidates(_convert_centers_to_corners(columns[:4].T), columns[4:].max(axis=0), columns[4:].T)


def _decode_yolo_end2end(outputs: Sequence[np.ndarray], input_size: Size) -> Candidates:
    """Each row is x0, y0, x1, y1, score, class index."""
    (rows,) = outputs
    return Candidates(rows[:, :4], rows[:, 4], rows[:, 5])


def _decode_yolox(outputs: Sequence[np.ndarray], input_size: Size) -> Candidates:
    """As YOLOv5, but a center is an offset from its cell and a size is a logarithm, both in strides."""
    (rows,) = outputs
    cells, strides = _create_grid(input_size, len(rows))
    boxes = np.hstack([rows[:, :2] + cells, np.exp(np.minimum(rows[:, 2:4], _MAX_LOG_SIZE))]) * strides
    return _decode_yolov5(outputs, input_size)._replace(boxes=_convert_centers_to_corners(boxes))


@functools.cache
def _create_grid(input_size: Size, cell_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's (column, row), shape (cell_count, 2), and its stride, shape (cell_count, 1)."""
    width, height = input_size
    cells = [
        (column, row, stride)
        for stride in count_grid_cells(input_size)[cell_count]
        for row in range(-(-height // stride))
        for column in range(-(-width // stride))
    ]
    grid = np.array(cells, np.float32)
    return grid[:, :2], grid[:, 2:]


def _decode_detr(outputs: Sequence[np.ndarray], input_size: Size) -> Candidates:
    """Softmax over the classes and a last "no object" class. Boxes are cx, cy, width, height from 0 to 1."""
    logits, boxes = outputs
    probabilities = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))[:, :-1]
    return Candidates(_convert_normalized_centers(boxes, input_size), probabilities.max(axis=1), probabilities)


def _decode_detr_sigmoid(outputs: Sequence[np.ndarray], input_size: Size) -> Candidates:
    """As DETR, but with an independent sigmoid for each class."""
    logits, boxes = outputs
    probabilities = np.exp(-np.logaddexp(0, -logits))
    return Candidates(_convert_normalized_centers(boxes, input_size), probabilities.max(axis=1), probabilities)


def _decode_rtdetr(outputs: Sequence[np.ndarray], input_size: Size) -> Candidates:
    """The graph has decoded the boxes, and scaled them by its input `orig_target_sizes`."""
    return Candidates(*outputs)


def _decode_rtdetr_ultralytics(outputs: Sequence[np.ndarray], input_size: Size) -> Candidates:
    """Each row is a DETR box, then a score and a class index or, in older exports, the class probabilities."""
    (rows,) = outputs
    boxes = _convert_normalized_centers(rows, input_size)
    if has_class_index_column(rows):
        return Candidates(boxes, rows[:, 4], rows[:, 5])
    return Candidates(boxes, rows[:, 4:].max(axis=1), rows[:, 4:])


def has_class_index_column(rows: np.ndarray) -> bool:
    """Return whether the rows along the last axis are a box, a score and a class index."""
    return rows.shape[-1] == TOP_K_COLUMN_COUNT and not np.any(rows[..., -1] % 1)


_YOLO = DetectorConfig(
    input_size=(640, 640), resize="letterbox", mean=(0,), std=(1,), channel_order="rgb", threshold=0.25, nms_iou=0.45
)
_YOLOX = replace(_YOLO, resize="pad", std=(1 / 255,), channel_order="bgr", threshold=0.3)
# These families need no NMS within a class, but they report one object under several classes.
_END2END = replace(_YOLO, nms_iou=0.7)
_RTDETR = replace(_END2END, resize="stretch", threshold=0.5)
# DETR's processor scales the shorter side to 800. This is its result for a 4:3 frame.
_DETR = replace(_RTDETR, input_size=(1066, 800), mean=IMAGENET_MEAN, std=IMAGENET_STD, threshold=0.7)

LAYOUTS: dict[LayoutName, Layout] = {
    "fewsight": Layout(
        ("boxes", "probabilities"), _decode_fewsight, DetectorConfig(resize="pad", threshold=0.5, nms_iou=0.5)
    ),
    "yolov5": Layout(("predictions",), _decode_yolov5, _YOLO),
    "yolov8": Layout(("predictions",), _decode_yolov8, _YOLO),
    "yolo-end2end": Layout(("predictions",), _decode_yolo_end2end, _END2END),
    "yolox": Layout(("predictions",), _decode_yolox, _YOLOX),
    "yolox-decoded": Layout(("predictions",), _decode_yolov5, _YOLOX),
    "detr": Layout(("logits", "boxes"), _decode_detr, _DETR),
    "detr-sigmoid": Layout(("logits", "boxes"), _decode_detr_sigmoid, _RTDETR),
    "rtdetr": Layout(("boxes", "scores", "labels"), _decode_rtdetr, _RTDETR),
    "rtdetr-ultralytics": Layout(("predictions",), _decode_rtdetr_ultralytics, replace(_RTDETR, threshold=0.25)),
}
