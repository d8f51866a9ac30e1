"""The export of a small, randomly initialized detector, compared with its own processor."""

import numpy as np
import pytest
from PIL import Image

from fewsight import DetectorConfig
from fewsight.detection.onnx import OnnxDetector
from fewsight.imaging.image import DecodedImage

torch = pytest.importorskip("torch")

import transformers

from fewsight_export.export.transformers_detector import export_transformers_detector, is_transformers_detector


def test_export_transformers_detector_matches_processor_boxes_scores_and_labels(tmp_path, rng):
    torch.manual_seed(0)
    config = transformers.YolosConfig(
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        image_size=[48, 64],
        num_detection_tokens=4,
        initializer_range=0.3,
        id2label={0: "nut", 1: "bolt"},
    )
    model = transformers.YolosForObjectDetection(config).eval()
    processor = transformers.YolosImageProcessor(size={"shortest_edge": 48, "longest_edge": 96})
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    assert is_transformers_detector(str(tmp_path))
    export_transformers_detector(str(tmp_path), tmp_path / "detector.onnx")

    rgb = rng.integers(0, 256, (48, 64, 3), np.uint8)
    with torch.no_grad():
        outputs = model(processor(Image.fromarray(rgb), return_tensors="pt")["pixel_values"])
    (expected,) = processor.post_process_object_detection(outputs, threshold=0, target_sizes=[(48, 64)])
    order = expected["scores"].argsort(descending=True)
    detector = OnnxDetector(tmp_path / "detector.onnx", DetectorConfig(threshold=1e-6, nms_iou=1))
    detections = detector.detect(DecodedImage.from_bgr(rgb[..., ::-1]), 0)
    expected_boxes = expected["boxes"][order].numpy().clip(0, (64, 48, 64, 48))
    np.testing.assert_allclose([detection.box for detection in detections], expected_boxes, atol=0.01)
    np.testing.assert_allclose([detection.score for detection in detections], expected["scores"][order], atol=1e-4)
    expected_labels = [config.id2label[index] for index in expected["labels"][order].tolist()]
    assert [detection.found_as.label for detection in detections] == expected_labels
