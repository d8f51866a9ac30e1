"""Stand-ins for other libraries' ONNX detectors, with their shapes, names and metadata.

Each reports one object, and only if its input was preprocessed as its family expects.
"""

from dataclasses import dataclass, field, replace

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

from fewsight.inference.metadata import IMAGENET_MEAN, IMAGENET_STD

FRAME_RGB = np.array([200, 100, 50])
FRAME = np.full((64, 128, 3), FRAME_RGB[::-1], np.uint8)
OBJECT_BOX = (32, 16, 96, 48)
SCORE, CLASS_INDEX = 0.9, 1
CELL_COUNT = 8 * 8 + 4 * 4 + 2 * 2  # Of a 64x64 input.
NAMES = {"names": "{0: 'nut', 1: \"Bäcker's bolt\", 2: 'gear'}", "stride": "32"}

# The object's box in a 64x64 input, by resize mode: cx, cy, width, height.
_LETTERBOXED, _PADDED, _NORMALIZED = (32, 32, 32, 16), (32, 16, 32, 16), (0.5, 0.5, 0.5, 0.5)
_IMAGENET_PIXEL = (FRAME_RGB / 255 - IMAGENET_MEAN) / IMAGENET_STD
_SCORE_LOGIT = np.log(SCORE / (1 - SCORE))


@dataclass(frozen=True)
class FakeExport:
    """`outputs` maps each name to one image's output without and with the object."""

    outputs: dict
    expected_pixel: np.ndarray = field(default_factory=lambda: FRAME_RGB / 255)
    metadata: dict = field(default_factory=dict)
    input_type: str = "float[1,3,64,64]"
    extra_input: str | None = None  # A declaration. All of its values must be above 0.
    has_frozen_batch: bool = False
    class_index: int = CLASS_INDEX

    def save(self, path):
        is_half = self.input_type.startswith("float16")
        declarations = ", ".join(filter(None, [f"{self.input_type} images", self.extra_input]))
        nodes = [
            "pixels = Cast<to=1>(images)",
            "pixel = Slice(pixels, starts, ends, axes)",
            "difference = Sub(pixel, expected)",
            "errors = Abs(difference)",
            "error = ReduceMax<axes=[1,2,3], keepdims=0>(errors)",
            "is_close = Less(error, tolerance)",
            "is_expected = Identity(is_close)",
        ]
        if self.extra_input:
            nodes[-1:] = [
                f"extra = Cast<to=1>({self.extra_input.split()[-1]})",
                "extra_rows = Flatten(extra)",
                "extra_min = ReduceMin<axes=[1], keepdims=0>(extra_rows)",
                "is_positive = Greater(extra_min, tolerance)",
                "is_expected = And(is_close, is_positive)",
            ]
        constants = {
            "starts": np.array([20, 20]),
            "ends": np.array([21, 21]),
            "axes": np.array([2, 3]),
            "expected": np.float32(self.expected_pixel).reshape(1, 3, 1, 1),
            "tolerance": np.float32(0.01),
        }
        results = []
        for name, (empty, occupied) in self.outputs.items():
            constants[f"{name}_empty"], constants[f"{name}_occupied"] = np.float32([empty]), np.float32([occupied])
            constants[f"{name}_shape"] = np.array([1 if self.has_frozen_batch else -1, *[1] * np.ndim(empty)])
            nodes += [
                f"{name}_gate = Reshape(is_expected, {name}_shape)",
                f"{name}_float = Where({name}_gate, {name}_occupied, {name}_empty)",
                f"{name} = Cast<to={10 if is_half else 1}>({name}_float)",
            ]
            results.append(f"{'float16' if is_half else 'float'}[{','.join('?' * (np.ndim(empty) + 1))}] {name}")
        header = f'<ir_version: 8, opset_import: ["": 13]> graph ({declarations}) => ({", ".join(results)})'
        model = onnx.parser.parse_model(f"{header} {{ {' '.join(nodes)} }}")
        model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items())
        onnx.helper.set_model_props(model, self.metadata)
        onnx.save(model, path)
        return path


def create_rows(row_count, background_row, object_row, index=3):
    empty = np.tile(np.float32(background_row), (row_count, 1))
    occupied = empty.copy()
    occupied[index] = object_row
    return empty, occupied


def _create_yolov8(extra_channels=(), column_count=CELL_COUNT):
    rows = create_rows(
        column_count, [20] * 4 + [0] * 3 + [*extra_channels], [*_LETTERBOXED, 0, SCORE, 0, *extra_channels]
    )
    return {"output0": tuple(array.T for array in rows)}


def _create_yolov5_rows(row_count, box):
    return create_rows(row_count, [20] * 4 + [0, 0.5, 0.5, 0.5], [*box, 0.95, 0, SCORE / 0.95, 0])


def _create_detr(logits, logit_name="logits", box_name="pred_boxes"):
    return {logit_name: create_rows(10, *logits), box_name: create_rows(10, [0.2] * 4, _NORMALIZED)}


_SOFTMAX_LOGITS = ([0, 0, 0, 9], [-20, _SCORE_LOGIT, -20, 0])
_SIGMOID_LOGITS = ([-6] * 3, [-6, _SCORE_LOGIT, -6])
# The cell in column 1 and row 1 of the map at stride 16.
_YOLOX_ROWS = create_rows(CELL_COUNT, [0.5] * 4 + [0] * 4, [1, 0, np.log(2), 0, 1, 0, SCORE, 0], index=8 * 8 + 4 + 1)
_END2END_ROWS = create_rows(30, [0] * 6, [16, 24, 48, 40, SCORE, CLASS_INDEX])

YOLOV8 = FakeExport(_create_yolov8(), metadata=NAMES | {"task": "detect", "imgsz": "[64, 64]"})
DETR = FakeExport(_create_detr(_SOFTMAX_LOGITS), _IMAGENET_PIXEL)
DETR_SIGMOID = FakeExport(_create_detr(_SIGMOID_LOGITS))

# By name: the expected layout, and the export.
EXPORTS = {
    "yolov5": ("yolov5", FakeExport({"output0": _create_yolov5_rows(3 * CELL_COUNT, _LETTERBOXED)}, metadata=NAMES)),
    "yolov5, one class": (
        "yolov5",
        FakeExport(
            {"output0": create_rows(3 * CELL_COUNT, [20] * 4 + [0, 1], [*_LETTERBOXED, SCORE, 1])}, class_index=0
        ),
    ),
    "yolov6": ("yolov5", FakeExport({"outputs": _create_yolov5_rows(CELL_COUNT, _LETTERBOXED)})),
    "yolov8": ("yolov8", YOLOV8),
    "yolov8, no metadata": ("yolov8", replace(YOLOV8, metadata={})),
    "yolov8, other strides": ("yolov8", FakeExport(_create_yolov8(column_count=50))),
    "yolov8, fp16": ("yolov8", replace(YOLOV8, input_type="float16[1,3,64,64]")),
    "yolov8, dynamic": ("yolov8", replace(YOLOV8, input_type="float[batch,3,height,width]")),
    "yolov8, batch of 4": ("yolov8", replace(YOLOV8, input_type="float[4,3,64,64]")),
    "yolov8, pose": ("yolov8", FakeExport(_create_yolov8([30, 30, 1]), metadata=NAMES | {"task": "pose"})),
    "yolov8, masks": ("yolov8", FakeExport(_create_yolov8([5, -5]) | {"output1": [np.ones((2, 16, 16))] * 2})),
    "end-to-end": ("yolo-end2end", FakeExport({"output0": _END2END_ROWS}, metadata=NAMES | {"end2end": "True"})),
    "end-to-end, no metadata": ("yolo-end2end", FakeExport({"output0": _END2END_ROWS})),
    "yolox": ("yolox", FakeExport({"output": _YOLOX_ROWS}, FRAME_RGB[::-1])),
    "yolox, decoded": (
        "yolox-decoded",
        FakeExport({"output": _create_yolov5_rows(CELL_COUNT, _PADDED)}, FRAME_RGB[::-1]),
    ),
    "detr": ("detr", DETR),
    "detr, pixel mask": ("detr", replace(DETR, input_type="float[n,3,64,64]", extra_input="int64[n,8,8] pixel_mask")),
    "detr, sigmoid": ("detr-sigmoid", DETR_SIGMOID),
    "rf-detr, four logits": (
        "detr-sigmoid",
        FakeExport(_create_detr([[*row, -9] for row in _SIGMOID_LOGITS], "labels", "dets"), _IMAGENET_PIXEL),
    ),
    "rt-detr": (
        "rtdetr",
        FakeExport(
            {
                "labels": ([0, 0], [0, CLASS_INDEX]),
                "boxes": create_rows(2, [0, 0, 9, 9], [16, 16, 48, 48], index=1),
                "scores": ([0, 0], [0, SCORE]),
            },
            extra_input="int64[1,2] orig_target_sizes",
        ),
    ),
    "rt-detr of ultralytics": (
        "rtdetr-ultralytics",
        FakeExport(
            {"output0": create_rows(30, [0.2] * 4 + [0, 2], [*_NORMALIZED, SCORE, CLASS_INDEX])},
            metadata=NAMES | {"head": "RTDETRDecoder"},
        ),
    ),
    "rt-detr of ultralytics, class scores": (
        "rtdetr-ultralytics",
        FakeExport({"output0": create_rows(30, [0.2] * 4 + [0] * 3, [*_NORMALIZED, 0, SCORE, 0])}, metadata=NAMES),
    ),
}
