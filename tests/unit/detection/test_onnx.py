import numpy as np
import onnx
import onnx.parser
import pytest

from fewsight import BadFrame, DetectorConfig, FewsightError
from fewsight.config.detector import METADATA_KEY
from fewsight.detection.model_file import CLASSES_KEY
from fewsight.detection.onnx import OnnxDetector
from fewsight.imaging.image import DecodedImage
from fewsight.inference.metadata import DETECTOR_KIND, ModelMetadata
from tests.helpers.color_model import create_color_recognizer

# Its probabilities are NaN for a bright image.
MODEL_TEXT = """
<ir_version: 8, opset_import: ["": 13]>
graph (uint8[1,8,8,3] images) => (float[1,4] boxes, float[1,3] probabilities) {
    pixels = Cast<to=1>(images)
    brightest = ReduceMax<axes=[1,2], keepdims=0>(pixels)
    limit = Constant<value=float {200}>()
    margin = Sub(limit, brightest)
    probabilities = Sqrt(margin)
    boxes = Constant<value=float[1,4] {0, 0, 4, 4}>()
}
"""


def test_onnx_detector_nan_output_raises_instead_of_returning_no_objects(tmp_path):
    model = onnx.parser.parse_model(MODEL_TEXT)
    metadata = ModelMetadata(8, 8, "test", DETECTOR_KIND).to_metadata() | {CLASSES_KEY: '["r", "g", "b"]'}
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, tmp_path / "detector.onnx")
    detector = OnnxDetector(tmp_path / "detector.onnx")
    assert len(detector.detect(DecodedImage.from_bgr(np.zeros((8, 8), np.uint8)), 0)) == 1
    with pytest.raises(BadFrame, match="NaN"):
        detector.detect(DecodedImage.from_bgr(np.full((8, 8), 255, np.uint8)), 0)


def save_constant_detector(path, rows, metadata=None, input_type="uint8[n,64,64,3]"):
    """Save a detector whose boxes and scores are `rows` of (x0, y0, x1, y1, score), with a batch axis."""
    boxes, scores = (", ".join(map(str, np.float32(rows)[:, columns].flat)) for columns in (np.s_[:4], 4))
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 13]>
        graph ({input_type} images) => (float[n,{len(rows)},4] boxes, float[n,{len(rows)},1] probabilities) {{
            pixels = Cast<to=1>(images)
            means = ReduceMean<axes=[1,2,3], keepdims=0>(pixels)
            axes = Constant<value=int64[2] {{1, 2}}>()
            columns = Unsqueeze(means, axes)
            zeros = Sub(columns, columns)
            all_boxes = Constant<value=float[{len(rows)},4] {{{boxes}}}>()
            all_scores = Constant<value=float[{len(rows)},1] {{{scores}}}>()
            boxes = Add(zeros, all_boxes)
            probabilities = Add(zeros, all_scores)
        }}
    """)
    onnx.helper.set_model_props(model, ModelMetadata(64, 64, "test", DETECTOR_KIND).to_metadata() | (metadata or {}))
    onnx.save(model, path)
    return path


def test_onnx_detector_applies_thresholds_nms_and_clipping(tmp_path):
    rows = [
        (2, 2, 22, 22, 0.6),  # Suppressed by the next.
        (0, 0, 20, 20, 0.75),
        (50, 10, 70, 40, 0.25),  # Low score, and clipped.
        (30, 0, 40, 10, 0.05),
        (10, 40, 30, 60, 0.9),  # In the padding.
        (40, 20, 30, 10, 0.9),  # Inverted.
    ]
    detector = OnnxDetector(save_constant_detector(tmp_path / "detector.onnx", rows))
    detections = detector.detect(DecodedImage.from_bgr(np.zeros((64, 128), np.uint8)), 0)
    assert [(d.box, d.score, d.is_low_score, d.found_as) for d in detections] == [
        ((0, 0, 40, 40), 0.75, False, None),
        ((100, 20, 128, 64), 0.25, True, None),
    ]


def test_onnx_detector_dynamic_size_takes_override(tmp_path):
    path = save_constant_detector(tmp_path / "detector.onnx", [(0, 0, 8, 8, 1)], input_type="uint8[n,h,w,3]")
    image = DecodedImage.from_bgr(np.zeros((64, 64), np.uint8))
    detectors = [OnnxDetector(path), OnnxDetector(path, DetectorConfig(input_size=(32, 16)))]
    assert [detector.detect(image, 0)[0].box for detector in detectors] == [(0, 0, 8, 8), (0, 0, 32, 32)]


@pytest.mark.parametrize(
    ("metadata", "fields", "message"),
    [
        ({}, {"mean": (0.5,)}, "includes its preprocessing"),
        ({}, {"input_size": (32, 32)}, "only takes 64x64"),
        ({METADATA_KEY: '{"version": 2}'}, {}, "version 2; upgrade"),
        ({METADATA_KEY: "{"}, {}, "metadata is damaged"),
        ({CLASSES_KEY: "["}, {}, "metadata is damaged"),
        ({}, {"threshold": 50}, "threshold must be above 0 and at most 1, got 50"),
        ({}, {"classes": "person"}, "classes must be a non-empty list"),
    ],
)
def test_onnx_detector_invalid_settings_raise_with_cause(tmp_path, metadata, fields, message):
    path = save_constant_detector(tmp_path / "detector.onnx", [(0, 0, 8, 8, 1)], metadata)
    with pytest.raises(FewsightError, match=message):
        OnnxDetector(path, DetectorConfig(**fields))


@pytest.mark.parametrize(
    ("camera_table", "fields", "expected_lefts"),
    [
        pytest.param("", {}, [0], id="a low score starts nothing"),
        pytest.param("", {"threshold": 0.2}, [0, 40], id="default threshold"),
        pytest.param("detector = { threshold = 0.2 }", {"threshold": 0.9}, [0, 40], id="camera threshold"),
        pytest.param("ignore = [[[0, 0], [30, 0], [0, 30]]]", {"threshold": 0.2}, [40], id="ignore"),
    ],
)
def test_recognizer_detector_settings_select_boxes(tmp_path, color_gallery, camera_table, fields, expected_lefts):
    path = save_constant_detector(tmp_path / "detector.onnx", [(0, 0, 20, 20, 0.8), (40, 0, 60, 20, 0.3)])
    (config_path := tmp_path / "config.toml").write_text(f"[cameras.belt]\n{camera_table}")
    recognizer = create_color_recognizer(
        color_gallery, find=path, detector=DetectorConfig(**fields), config=config_path, camera="belt"
    )
    objects = recognizer.recognize(np.zeros((64, 64, 3), np.uint8))
    assert sorted(tracked_object.box[0] for tracked_object in objects) == expected_lefts


def test_recognizer_detector_settings_without_model_raise(color_gallery):
    with pytest.raises(FewsightError, match="'motion', which runs no model, so the detector's threshold"):
        create_color_recognizer(color_gallery, find="motion", detector=DetectorConfig(threshold=0.3))
