"""Counts on generated and real conveyors, through the whole pipeline. The color model keeps them fast."""

import itertools

import cv2
import numpy as np
import pytest

from fewsight.imaging.video import VideoReader
from tests.golden.images import draw_image
from tests.helpers.color_model import create_color_recognizer
from tests.helpers.conveyor_scene import FPS, ConveyorScene, collect_timed_events, load_sprite, render_frame

OBJECT_COUNT = 4


@pytest.fixture(scope="module")
def scene(data):
    return ConveyorScene.generate(0, count=OBJECT_COUNT, in_view=3)


def count_objects(recognizer, inputs):
    recognizer.reset()
    return sum(event["event"] == "left" for event in collect_timed_events(recognizer, inputs))


def decode_jpeg(jpeg):
    return cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)


@pytest.mark.parametrize("stride", [3, 7])
def test_conveyor_external_boxes_at_low_frame_rate_give_each_object_once(scene, recognizer, stride):
    frames = enumerate(scene.render_annotated_frames(stride))
    inputs = [(decode_jpeg(jpeg), index * stride / FPS, boxes) for index, (jpeg, boxes) in frames]
    assert count_objects(recognizer, inputs) == OBJECT_COUNT


@pytest.mark.parametrize("stop_x", [-100, 220, 530], ids=["entering", "inside", "leaving"])
def test_conveyor_that_stops_gives_its_object_once(scene, color_gallery, stop_x):
    sprite, fps = load_sprite(scene.objects[0][1]), 10
    xs = [*range(-250, stop_x, 30), *[stop_x] * 4 * fps, *range(stop_x, 900, 30)]
    jpegs = [render_frame(scene.background, [(sprite, x, 100)] if -170 < x < 640 else []) for x in xs]
    inputs = [(decode_jpeg(jpeg), index / fps, None) for index, jpeg in enumerate(jpegs)]
    assert count_objects(create_color_recognizer(color_gallery, find="motion"), inputs) == 1


@pytest.mark.parametrize(
    ("name", "duration_s", "expected_count"), [("mixed-items.avi", 23.5, 7), ("produce-belt.gif", 9, 4)]
)
@pytest.mark.parametrize("find", ["motion", "objects"])
def test_conveyor_real_clip_gives_its_true_count(data, color_gallery, find, name, duration_s, expected_count):
    frames = itertools.islice(VideoReader(data / "videos" / name), 0, None, 3)
    inputs = ((image.to_bgr(), time_s, None) for time_s, image in frames if time_s < duration_s)
    assert count_objects(create_color_recognizer(color_gallery, find=find), inputs) == expected_count


def test_conveyor_object_whose_label_changes_in_transit_keeps_its_track(color_gallery):
    recognizer, labels = create_color_recognizer(color_gallery), []
    for index, color in enumerate(["red"] * 5 + ["cyan"] + ["red"] * 3):
        image, x = np.zeros((200, 800, 3), np.uint8), 20 + 70 * index
        image[50:150, x : x + 100] = draw_image(color, size=(100, 100))
        (tracked_object,) = recognizer.recognize(image, index / 3, boxes=[(x, 50, x + 100, 150)])
        labels.append((tracked_object.track, tracked_object.label))
    assert labels == [(1, "red")] * 5 + [(1, None)] + [(1, "red")] * 3
