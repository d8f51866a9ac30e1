import cv2
import numpy as np
import pytest

import fewsight
from fewsight.detection.methods.motion import MotionDetector
from fewsight.gallery.augmentation import segment_object
from fewsight.imaging.decoding import decode_file
from fewsight.imaging.image import DecodedImage
from fewsight.imaging.io import read_image, write_image
from fewsight.imaging.video import VideoReader
from tests.helpers.conveyor_scene import (
    ConveyorScene,
    collect_events,
    generate_background,
    load_sprite,
    render_frame,
    score_events,
)
from tests.unit.detection import belt_scene
from tests.unit.detection.belt_scene import X, Y, create_spot, render_belt
from tests.unit.detection.helpers import scan_events

TRAVEL = list(range(0, 300, belt_scene.SPEED))
RECOVERY_FRAMES = 2 * belt_scene.FPS
CHANGE_INDEX = 3
BOX_TOLERANCE = 5


@pytest.fixture
def background(rng):
    return generate_background(rng)


@pytest.fixture
def cup(data):
    return load_sprite(data / "eth/cup2/cup2-090-045.jpg")


def detect_boxes(jpegs, ignored_polygons=()):
    detector = MotionDetector(ignored_polygons)
    all_detections = [detector.detect(decode_file(jpeg), index / 25) for index, jpeg in enumerate(jpegs)]
    return [[detection.box for detection in detections] for detections in all_detections]


def assert_parts_detected(frames_with_boxes, first_index=0):
    """From `first_index` on, each part that is fully in view has one box, and no other box could start a track."""
    detector, checked_count = MotionDetector(), 0
    for index, (frame, part_boxes) in enumerate(frames_with_boxes):
        detections = detector.detect(DecodedImage.from_bgr(frame), index / belt_scene.FPS)
        if index < first_index:
            continue
        for box in part_boxes:
            if box[0] >= 0 and box[2] <= belt_scene.WIDTH:
                matches = [d for d in detections if d.box == pytest.approx(box, abs=BOX_TOLERANCE)]
                assert len(matches) == 1, f"frame {index}: expected {box}, got {[d.box for d in detections]}"
                checked_count += 1
        for detection in detections:
            is_on_part = any(x0 < detection.box[2] and detection.box[0] < x1 for x0, _, x1, _ in part_boxes)
            assert is_on_part or detection.is_low_score, f"frame {index}: false box {detection.box}"
    assert checked_count > 20


def create_step(gain, start=CHANGE_INDEX):
    return lambda index: gain if index >= start else 1


@pytest.mark.parametrize(
    "get_gain",
    [
        pytest.param(lambda index: 0.02 if CHANGE_INDEX <= index < CHANGE_INDEX + 10 else 1, id="blackout"),
        pytest.param(lambda index: 8 if CHANGE_INDEX <= index < CHANGE_INDEX + 10 else 1, id="whiteout"),
        pytest.param(lambda index: 0.01 if index < 10 else 1, id="dark start"),
        pytest.param(lambda index: min(index / 12, 1), id="fade-in"),
        pytest.param(create_step(0.2), id="dimmed"),
        pytest.param(create_step(0.4 + 1.2 * X / belt_scene.WIDTH), id="gradient"),
        pytest.param(create_step(np.where(Y > 30, 0.4, 1)), id="hard shadow"),
        pytest.param(create_step(np.where(np.hypot(X - 80, Y - 60) < 40, 1.5, 1)), id="hard spot"),
        pytest.param(create_step(1 + create_spot(100, 60, 40)[..., None] * (0, 0.3, 0.8)), id="warm lamp"),
    ],
)
def test_motion_detector_after_light_change_recovers_within_two_seconds(get_gain):
    first_index = CHANGE_INDEX + RECOVERY_FRAMES
    assert_parts_detected(render_belt([0] * first_index + TRAVEL, get_gain=get_gain), first_index)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"texture_std": 15}, id="moving texture"),
        pytest.param({"seam": (2, 20)}, id="dark seams"),
        pytest.param({"seam": (5, 200)}, id="wide bright seams"),
        pytest.param({"get_glare": lambda index: 100 * create_spot(4 * index, 15, 8)}, id="moving glare"),
        pytest.param({"get_glare": lambda index: 70 * (1 + np.sin(index)) * create_spot(80, 15, 6)}, id="flicker"),
    ],
)
def test_motion_detector_belt_artifacts_give_only_parts(options):
    assert_parts_detected(render_belt([0] * 3 + TRAVEL, **options))


def test_motion_detector_light_change_while_belt_is_stopped_keeps_parts():
    offsets = [0] * 3 + TRAVEL[:18] + [TRAVEL[18]] * 40 + TRAVEL[18:]
    assert_parts_detected(render_belt(offsets, get_gain=create_step(0.6 + 0.6 * X / belt_scene.WIDTH, start=30)))


def test_motion_detector_long_stop_under_varying_light_keeps_box():
    """The saturated rail biases the estimated gains, which must not accumulate under the object."""
    detector, scene = MotionDetector(), np.full((120, 160, 3), 120, np.float32)
    scene[:20] = 250
    for index in range(500):
        if index == 3:
            scene[24:64, 60:100] = (60, 90, 160)
        gain = 1 + 0.15 * np.sin(index / 2) + 0.2 * np.sin(index / 5) * (X[..., None] / 80 - 1)
        detections = detector.detect(DecodedImage.from_bgr((scene * gain).clip(0, 255).astype(np.uint8)), index / 4)
    assert [detection.box for detection in detections] == [pytest.approx((60, 24, 100, 64), abs=BOX_TOLERANCE)]


def test_motion_detector_part_in_first_frame_is_found_and_leaves_no_ghost():
    assert_parts_detected(render_belt(TRAVEL[6:]), first_index=7)


@pytest.mark.parametrize(
    ("size", "color"),
    [
        pytest.param((70, 3), (30, 30, 30), id="long and thin"),
        pytest.param((75, 70), (70, 70, 70), id="large, plain and gray"),
        pytest.param((9, 9), (30, 30, 200), id="small"),
    ],
)
def test_motion_detector_entering_rectangle_gives_its_box(size, color):
    detector, (width, height) = MotionDetector(), size
    for index, right in enumerate(range(0, 124, 4)):
        frame = np.full((120, 160, 3), 110, np.uint8)
        frame[25 : 25 + height, max(right - width, 0) : right] = color
        detections = detector.detect(DecodedImage.from_bgr(frame), index / 25)
    assert [(d.box, d.is_low_score) for d in detections] == [((120 - width, 25, 120, 25 + height), False)]


@pytest.mark.parametrize("shape", [(1, 1), (2, 900), (700, 3), (48, 64)])
def test_motion_detector_noise_at_extreme_frame_sizes_gives_boxes_inside_frame(rng, shape):
    detector = MotionDetector()
    for index in range(4):
        image = DecodedImage.from_bgr(rng.integers(0, 256, shape, np.uint8))
        assert all(image.clip(d.box) == d.box for d in detector.detect(image, index / 4))


def test_motion_detector_exposure_changes_and_soft_shadows_give_no_boxes(background):
    gain = 1 - 0.35 * cv2.GaussianBlur(cv2.circle(np.zeros((170, 170), np.float32), (85, 85), 60, 1, -1), (0, 0), 6)
    shadow = (np.zeros((170, 170, 3)), np.zeros((170, 170, 1)), gain[..., None])
    jpegs = [render_frame(background, [], exposure) for exposure in (1, 1, 1.4, 0.6, 1)]
    jpegs += [render_frame(background, [(shadow, x, 100)]) for x in range(0, 400, 40)]
    assert detect_boxes(jpegs) == [[]] * len(jpegs)


def test_motion_detector_keeps_stationary_object_and_ignores_removed_one(background, cup):
    jpegs = [render_frame(background, [(cup, 20, 20)])] * 3 + [render_frame(background, [(cup, 400, 250)], 1.2)] * 750
    boxes_by_frame = detect_boxes(jpegs)
    assert [len(boxes) for boxes in boxes_by_frame] == [0] * 3 + [1] * 750
    x0, y0, x1, y1 = boxes_by_frame[-1][0]
    assert 400 <= x0 < x1 <= 585
    assert 250 <= y0 < y1 <= 435


def test_motion_detector_ignored_polygon_gives_no_box(background, cup):
    jpegs = [render_frame(background, []), render_frame(background, [(cup, 20, 20), (cup, 400, 250)])]
    assert len(detect_boxes(jpegs)[-1]) == 2
    ((x0, *_),) = detect_boxes(jpegs, [[(0, 0), (300, 0), (300, 300), (0, 300)]])[-1]
    assert x0 > 300


@pytest.mark.parametrize("visible_count", [1, 3])
def test_motion_detector_generated_conveyor_gives_one_event_pair_per_object(data, tmp_path, visible_count):
    scene = ConveyorScene.generate(0, split="fit", count=10, in_view=visible_count)
    recognizer = fewsight.Recognizer(scene.write_gallery(tmp_path), find="motion")
    events = collect_events(recognizer, (decode_file(jpeg).to_bgr() for jpeg in scene.render_frames()))
    score = score_events(scene, events)
    assert (score.appeared_count, score.left_count) == (10, 10)
    assert score.correct_count >= 7


def test_motion_detector_real_conveyor_with_full_frame_gallery_labels_each_object(data, tmp_path, cli):
    video_path = data / "videos/produce-belt.gif"
    frames = [image.to_bgr() for _, image in VideoReader(str(video_path))]
    for label, index in (("apple", 9), ("apple", 12), ("orange", 90), ("orange", 96)):
        write_image(tmp_path / f"{label}/{index}.png", frames[index])
    events = scan_events(cli, "--gallery", tmp_path, "--find", "motion", video_path)
    for kind in ("appeared", "left"):
        assert [event["label"] for event in events if event["event"] == kind] == ["apple", None, None, "orange"]
    assert len(events) == 8


def test_segment_object_finds_object_only_on_plain_background(data):
    assert segment_object(read_image(data / "eth/car7/car7-090-135.jpg")) is not None
    assert segment_object(read_image(data / "grocery/Lime/22.jpg")) is None
