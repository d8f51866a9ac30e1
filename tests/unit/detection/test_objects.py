"""The built-in detector, on images that its scene generator did not draw."""

import json

import cv2
import numpy as np
import pytest

from fewsight.config.schema import CameraSettings
from fewsight.detection.methods.objects import MODEL_PATH
from fewsight.detection.registry import DetectorFactory
from fewsight.imaging.image import DecodedImage
from fewsight.imaging.io import read_image
from tests.helpers.conveyor_scene import generate_background, load_sprite
from tests.helpers.detection_scores import match_boxes, score_detector

MAX_MODEL_BYTES = 8_000_000


@pytest.fixture(scope="module", params=[False, True], ids=["stream", "still"])
def detector(request):
    return DetectorFactory(device="cpu", threads=1).create_detector(CameraSettings(), "objects", is_still=request.param)


def detect_boxes(detector, bgr):
    return [d.box for d in detector.detect(DecodedImage.from_bgr(bgr), 0) if not d.is_low_score]


def assert_boxes_match(boxes, expected_boxes):
    assert sorted(match_boxes(boxes, expected_boxes)) == list(range(len(expected_boxes)))


def draw_parts(size, centers, radius):
    image = np.full((size[1], size[0], 3), 70, np.uint8)
    for x, y in centers:
        cv2.circle(image, (x, y), radius, (60, 150, 220), cv2.FILLED, cv2.LINE_AA)
    return image, [(x - radius, y - radius, x + radius, y + radius) for x, y in centers]


def test_model_file_size_is_within_limit():
    assert MODEL_PATH.stat().st_size <= MAX_MODEL_BYTES


def test_model_outputs_have_static_shapes_and_batch_axis(detector):
    signature = detector.backend.signature
    assert (signature.has_static_outputs, signature.fixed_batch_size) == (True, None)


@pytest.mark.parametrize(
    ("size", "centers", "radius"),
    [
        pytest.param((640, 480), [(120 + 80 * index, 240) for index in range(6)], 35, id="10 px apart"),
        pytest.param((220, 480), [(70, 100), (150, 380)], 30, id="portrait"),
        pytest.param((1280, 300), [(200, 100), (1100, 180)], 60, id="panorama"),
        pytest.param((640, 480), [(320, 240)], 180, id="close-up"),
    ],
)
def test_detect_drawn_parts_gives_one_box_each(detector, size, centers, radius):
    image, expected_boxes = draw_parts(size, centers, radius)
    assert_boxes_match(detect_boxes(detector, image), expected_boxes)


def test_detect_empty_scenes_gives_no_boxes(detector, rng):
    belt = generate_background(rng)
    seamed_belt = cv2.line(belt.copy(), (300, 0), (310, 480), (30, 30, 30), 4)
    glare = cv2.blur(cv2.circle(np.zeros_like(belt), (400, 200), 50, (200, 200, 200), cv2.FILLED), (81, 81))
    scenes = [belt, seamed_belt, cv2.add(belt, glare), np.zeros_like(belt), np.full_like(belt, 255)]
    assert [detect_boxes(detector, scene) for scene in scenes] == [[]] * len(scenes)


def test_detect_photographed_objects_on_belt_gives_one_box_each(detector, data, rng):
    image, expected_boxes = generate_background(rng), []
    for index, label in enumerate(["apple1", "car1", "cow1", "cup1", "dog1", "pear1"]):
        bgr, alpha, _, (x0, y0, x1, y1) = load_sprite(sorted((data / "eth" / label).iterdir())[7])
        left, top = 40 + 190 * (index % 3), 50 + 200 * (index // 3)
        patch = image[top : top + len(bgr), left : left + len(bgr)]
        patch[:] = patch * (1 - alpha) + bgr * alpha
        expected_boxes.append((left + x0, top + y0, left + x1, top + y1))
    assert_boxes_match(detect_boxes(detector, image), expected_boxes)


def test_detect_checkout_photos_reaches_80_recall_and_precision(detector, data):
    coco = json.loads((data / "checkout/annotations.json").read_text())
    samples = []
    for image in coco["images"][::5]:
        rectangles = [item["bbox"] for item in coco["annotations"] if item["image_id"] == image["id"]]
        boxes = [(x, y, x + width, y + height) for x, y, width, height in rectangles]
        samples.append((read_image(data / "checkout/images" / image["file_name"]), boxes))
    assert min(score_detector(detector, samples)) >= 80
