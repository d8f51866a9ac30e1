import json
from dataclasses import replace

import numpy as np
import pytest

from fewsight import DetectorConfig, FewsightError
from fewsight.detection.model_file import resolve_detector_file
from fewsight.detection.onnx import OnnxDetector
from fewsight.imaging.image import DecodedImage
from fewsight.imaging.io import write_image
from tests.helpers.color_model import COLOR_MODEL_OPTIONS
from tests.unit.detection import exports
from tests.unit.detection.exports import DETR_SIGMOID, EXPORTS, FRAME, OBJECT_BOX, SCORE, YOLOV8, FakeExport

IMAGE = DecodedImage.from_bgr(FRAME)


@pytest.fixture
def load_detector(tmp_path):
    return lambda export, **fields: OnnxDetector(export.save(tmp_path / "detector.onnx"), DetectorConfig(**fields))


@pytest.mark.parametrize(("layout", "export"), EXPORTS.values(), ids=EXPORTS)
def test_conversion_standard_export_finds_object_with_defaults(load_detector, layout, export):
    detector = load_detector(export)
    assert detector.config.layout == layout
    (detection,) = detector.detect(IMAGE, 0)
    assert detection.box == pytest.approx(OBJECT_BOX, abs=0.01)
    assert (detection.score, detection.is_low_score) == (pytest.approx(SCORE, abs=1e-3), False)
    assert detection.found_as.label == ("Bäcker's bolt" if export.metadata else str(export.class_index))


def test_conversion_dynamic_batch_gives_each_image_its_own_boxes(load_detector):
    detector = load_detector(replace(YOLOV8, input_type="float[batch,3,64,64]"))
    images = [DecodedImage.from_bgr(FRAME * 0), IMAGE]
    assert detector.backend.max_batch_size >= len(images)
    outputs = detector.run_batch([detector.preprocess(image) for image in images])
    assert [len(detector.postprocess(*pair)) for pair in zip(images, outputs, strict=True)] == [0, 1]


def test_conversion_batch_frozen_inside_graph_runs_single_images(load_detector):
    detector = load_detector(replace(YOLOV8, input_type="float[batch,3,64,64]", has_frozen_batch=True))
    assert (detector.backend.max_batch_size, len(detector.detect(IMAGE, 0))) == (1, 1)


def test_conversion_overrides_replace_family_preprocessing(load_detector):
    export = replace(YOLOV8, expected_pixel=exports.FRAME_RGB[::-1] / 127.5 - 1)
    assert load_detector(export).detect(IMAGE, 0) == []
    (detection,) = load_detector(export, mean=[0.5], std=[0.5], channel_order="bgr", resize="stretch").detect(IMAGE, 0)
    assert detection.box == pytest.approx((32, 24, 96, 40))


def test_conversion_result_is_self_describing_and_accepts_same_overrides(tmp_path):
    overrides = DetectorConfig(layout="yolov8", channel_order="bgr", mean=(0,))
    export = replace(YOLOV8, expected_pixel=exports.FRAME_RGB[::-1] / 255)
    converted_path, _ = resolve_detector_file(export.save(tmp_path / "detector.onnx"), overrides)
    for config in (overrides, DetectorConfig()):
        assert [d.found_as.label for d in OnnxDetector(converted_path, config).detect(IMAGE, 0)] == ["Bäcker's bolt"]


@pytest.mark.parametrize("subdirectory", [".", "onnx"])
def test_conversion_transformers_files_give_labels_size_and_normalization(tmp_path, subdirectory):
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {"2": "c", "0": "a", "1": "b"}}))
    processor = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3, "size": {"shortest_edge": 48, "longest_edge": 99}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    (tmp_path / subdirectory).mkdir(exist_ok=True)
    export = replace(DETR_SIGMOID, expected_pixel=(exports.FRAME_RGB / 255 - 0.5) / 0.25, input_type="float[n,3,h,w]")
    detector = OnnxDetector(export.save(tmp_path / subdirectory / "model.onnx"))
    assert detector.config.input_size == (64, 48)
    assert [detection.found_as.label for detection in detector.detect(IMAGE, 0)] == ["b"]


@pytest.mark.parametrize(("classes", "expected_count"), [(["Bäcker's bolt"], 1), (["1", "gear"], 1), (["nut"], 0)])
def test_conversion_classes_keep_only_named_classes(load_detector, classes, expected_count):
    assert len(load_detector(YOLOV8, classes=classes).detect(IMAGE, 0)) == expected_count


@pytest.mark.parametrize(
    ("export", "fields", "message"),
    [
        (
            FakeExport({"y": [np.ones(10)] * 2, "z": [np.ones((7, 13))] * 2}),
            {},
            r"unknown.*y \[1, 10\], z \[1, 7, 13\]",
        ),
        (FakeExport({"tokens": [np.linspace(-3, 3, 17 * 84).reshape(17, 84)] * 2}), {}, r"tokens \[1, 17, 84\]"),
        (YOLOV8, {"layout": "detr"}, r"not have the layout detr.*output0 \[1, 7, 84\]"),
        (YOLOV8, {"layout": "yolox"}, "not have the layout yolox"),
        (YOLOV8, {"input_size": (32, 32)}, "only takes 64x64"),
        (YOLOV8, {"labels": ["a", "b"]}, "3 classes, but 2 labels"),
        (YOLOV8, {"classes": ["bolt"]}, "no class named 'bolt'; it has nut, "),
        (YOLOV8, {"classes": ["3"]}, "no class 3; its indices are 0 to 2"),
        (replace(YOLOV8, metadata=exports.NAMES | {"task": "obb"}), {}, "task 'obb'"),
        (replace(YOLOV8, extra_input="float[1,2] scale_factor"), {}, r"inputs are .*scale_factor \[1, 2\]"),
    ],
)
def test_conversion_unusable_export_raises_with_cause(load_detector, export, fields, message):
    with pytest.raises(FewsightError, match=message):
        load_detector(export, **fields)


def test_scan_find_options_reach_detector(tmp_path, cli, color_gallery):
    write_image(tmp_path / "frame.png", FRAME)
    path = replace(YOLOV8, expected_pixel=exports.FRAME_RGB[::-1] / 255).save(tmp_path / "yolo.onnx")
    options = ("--find", path, "--find-channel-order", "bgr", "--find-labels", "a,b,c")
    process = cli("scan", "--json", "--gallery", color_gallery, *COLOR_MODEL_OPTIONS, *options, tmp_path / "frame.png")
    (tracked_object,) = json.loads(process.stdout.splitlines()[0])["objects"]
    assert (tracked_object["box"], tracked_object["found_as"]["label"]) == (list(OBJECT_BOX), "b")
