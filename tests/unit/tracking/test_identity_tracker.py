"""Tracks and events. The color model isolates the logic; only the tests of moving boxes need the real model."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fewsight.demo.synthetic_images import render_object
from tests.golden.images import draw_image, write_gallery
from tests.helpers.color_model import create_color_recognizer

# Red and green are in the gallery, and the others are unknown.
COLOR_IMAGES = {color: draw_image(color, size=(320, 240)) for color in ("red", "green", "cyan", "magenta")}
OBJECT_IMAGES = {name: render_object(name, np.random.default_rng(3)) for name in ("gear", "bolt", "star")}


@pytest.fixture(scope="module")
def color_recognizer(color_gallery):
    return create_color_recognizer(color_gallery)


def run_frames(recognizer, colors, frame_rate=25):
    """Start a new stream with one frame for each of `colors`. Return each frame's only object, and all events."""
    recognizer.reset()
    objects, events = [], []
    for index, color in enumerate(colors):
        (tracked_object,) = recognizer.recognize(np.roll(COLOR_IMAGES[color], index % 3, axis=1), index / frame_rate)
        objects.append(tracked_object)
        events += recognizer.events
    return objects, events + recognizer.finish()


def summarize_events(events):
    return [(event.event, event.label) for event in events]


def enroll_during_stream(gallery_directory, unknown_frame_count):
    """Return a recognizer that has classified cyan as unknown, and has then loaded a class for it."""
    recognizer = create_color_recognizer(write_gallery(gallery_directory))
    assert all(recognizer.recognize(COLOR_IMAGES["cyan"])[0].unknown for _ in range(unknown_frame_count))
    write_gallery(gallery_directory, ["cyan"], image_count=2)
    recognizer.reload_gallery()
    return recognizer


def render_moving_object(name, x):
    frame = np.full((300, 1000, 3), 205, np.uint8)
    frame[30:270, x : x + 320] = OBJECT_IMAGES[name][:, : 1000 - x]
    return frame, [[x, 30, x + 320, 270]]


def test_tracker_replaced_object_starts_new_track_with_one_event_pair(color_recognizer):
    objects, events = run_frames(color_recognizer, ["red"] * 12 + ["cyan"] * 12 + ["magenta"] * 12)
    expected_objects = [(1, "red")] * 12 + [(2, None)] * 12 + [(3, None)] * 12
    assert [(tracked_object.track, tracked_object.label) for tracked_object in objects] == expected_objects
    assert summarize_events(events) == [(kind, label) for label in ("red", None, None) for kind in ("appeared", "left")]
    assert [event.reason for event in events[1::2]] == ["replaced", "replaced", "stopped"]
    assert (events[2].time, events[3].duration) == pytest.approx((12 / 25, 11 / 25))


def test_tracker_brief_occlusion_changes_results_but_not_events(color_recognizer):
    objects, events = run_frames(color_recognizer, ["red"] * 12 + ["cyan"] * 2 + ["red"] * 12)
    assert [tracked_object.label for tracked_object in objects[11:15]] == ["red", None, None, "red"]
    assert objects[-1].track == objects[0].track
    assert summarize_events(events) == [("appeared", "red"), ("left", "red")]


def test_tracker_slow_camera_confirms_object_in_one_frame(color_recognizer):
    _, events = run_frames(color_recognizer, ["red", "green", "cyan"], frame_rate=0.1)
    assert summarize_events(events[::2]) == [("appeared", "red"), ("appeared", "green"), ("appeared", None)]


def test_tracker_after_gallery_change_reclassifies_gated_frame(tmp_path):
    recognizer, events = enroll_during_stream(tmp_path, unknown_frame_count=3), []
    for _ in range(20):
        (tracked_object,) = recognizer.recognize(COLOR_IMAGES["cyan"])
        assert (tracked_object.label, tracked_object.track) == ("cyan", 1)
        events += recognizer.events
    assert [(event.event, event.previous, event.label) for event in events] == [("changed", None, "cyan")]


def test_tracker_object_removed_right_after_enrollment_leaves_with_new_label(tmp_path):
    recognizer = enroll_during_stream(tmp_path, unknown_frame_count=25)
    recognizer.recognize(COLOR_IMAGES["cyan"])
    assert summarize_events(recognizer.finish()) == [("left", "cyan")]


def test_tracker_moving_box_with_blur_and_truncation_keeps_track_and_label(recognizer):
    events = []
    for x in range(20, 960, 20):
        frame, boxes = render_moving_object("gear", x)
        blur_width = int(np.clip(x / 5 - 80, 1, 45))
        (tracked_object,) = recognizer.recognize(cv2.blur(frame, (blur_width, 1)), boxes=boxes)
        events += recognizer.events
        assert (tracked_object.track, tracked_object.label) == (1, "gear")
    for _ in range(20):
        recognizer.recognize(frame, boxes=[])
        events += recognizer.events
    assert summarize_events(events) == [("appeared", "gear"), ("left", "gear")]
    assert events[1].reason == "gone"


def test_tracker_moving_box_with_other_content_never_gets_previous_label(recognizer):
    for index, name in enumerate(["gear"] * 20 + ["star", "bolt", "gear"]):
        frame, boxes = render_moving_object(name, 20 + 20 * index)
        assert recognizer.recognize(frame, boxes=boxes)[0].label == (None if name == "star" else name)


SEGMENTS = st.tuples(
    st.sampled_from(list(COLOR_IMAGES)),
    st.integers(1, 8),
    st.sampled_from([0.04, 0.04, 0.3, 0, -50, 1e9]),
    st.sampled_from([None, None, [], [[9, 9, 300, 230]], [[0, 0, 90, 90], [60, 9, 300, 230]]]),
)


@settings(max_examples=60)
@given(st.lists(SEGMENTS, max_size=8))
def test_tracker_any_timestamps_give_each_track_one_appeared_and_one_left(color_recognizer, segments):
    color_recognizer.reset()
    timestamp, events = 0, []
    for color, frame_count, interval_s, boxes in segments:
        for _ in range(frame_count):
            timestamp += interval_s
            objects = color_recognizer.recognize(COLOR_IMAGES[color], timestamp, boxes=boxes)
            assert len(objects) == (1 if boxes is None else len(boxes))
            events += color_recognizer.events
    events += color_recognizer.finish()
    assert [event.number for event in events] == list(range(1, len(events) + 1))
    for track in {event.track for event in events}:
        first, *middle, last = (event for event in events if event.track == track)
        assert (first.event, last.event) == ("appeared", "left")
        assert {event.event for event in middle} <= {"changed"}
        assert last.duration >= 0
