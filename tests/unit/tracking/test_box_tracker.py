"""Association and confirmation, on boxes alone."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fewsight.config.thresholds import TRACKING
from fewsight.imaging.image import DecodedImage
from tests.helpers.box_scene import BOX_SCENES, HEIGHT, MIDDLE_LINE, WIDTH, create_detection, track_detections


def create_box(x, y=200, size=60):
    return (max(x, 0), y, min(x + size, WIDTH), y + size)


def count_objects(frames, **options):
    """Return the number of objects that left, each of which must have appeared."""
    counts = Counter(event.event for event in track_detections(frames, **options)[1])
    assert counts["appeared"] == counts["left"]
    return counts["left"]


@pytest.mark.parametrize("name", BOX_SCENES)
def test_tracker_simulated_belt_counts_each_object_once(name):
    scene = replace(BOX_SCENES[name], count=8)
    _, events = track_detections(scene.generate_frames(100), scene.fps, lines=MIDDLE_LINE)
    counts = Counter(event.direction or event.event for event in events)
    assert counts == dict.fromkeys(("appeared", "forward", "left"), scene.count)


def test_tracker_crossing_boxes_keep_their_ids():
    frames = [[create_box(20 + 12 * index), create_box(374 - 12 * index, y=206)] for index in range(30)]
    assert track_detections(frames)[0] == [[1, 2]] * 30


@pytest.mark.parametrize("step", [35, 45, 55])
@pytest.mark.parametrize("rest_frame_count", [1, 10])
@pytest.mark.parametrize("box_count", [2, 4])
def test_tracker_adjacent_boxes_that_all_move_keep_their_ids(box_count, rest_frame_count, step):
    offsets = [20] * rest_frame_count + [20 + step * index for index in range(1, 7)]
    frames = [[create_box(offset + 60 * index) for index in range(box_count)] for offset in offsets]
    assert track_detections(frames, is_external=True)[0] == [list(range(1, box_count + 1))] * len(frames)


@pytest.mark.parametrize("fps", [2, 25, 120])
@pytest.mark.parametrize("step", [40, 70, 120])
def test_tracker_box_faster_than_its_width_is_one_object(step, fps):
    frames = [[create_box(x, size=30)] for x in range(10, WIDTH - 30, step)]
    track_ids, events = track_detections(frames, fps)
    assert track_ids == [[1]] * len(frames)
    assert [event.event for event in events] == ["appeared", "left"]


def test_tracker_external_box_that_starts_faster_than_its_width_keeps_its_id():
    frames = [[create_box(x)] for x in [20] * 10 + list(range(110, 560, 90))]
    assert track_detections(frames, is_external=True)[0] == [[1]] * len(frames)


@pytest.mark.parametrize(("timeout_fraction", "expected_id"), [(0.9, 1), (1.1, 2)], ids=["within", "after"])
def test_tracker_missed_box_resumes_only_within_timeout(timeout_fraction, expected_id):
    frames, timestamps = [[create_box(50)], [], [create_box(50)]], [0, 0.04, timeout_fraction * TRACKING.lost_timeout_s]
    assert track_detections(frames, timestamps=timestamps)[0][-1] == [expected_id]


@pytest.mark.parametrize(("fps", "missed_indices"), [(25, range(15, 40)), (3, range(10, 12))])
def test_tracker_moving_box_that_is_missed_keeps_its_id(fps, missed_indices):
    frames = [[] if index in missed_indices else [create_box(20 + 10 * index)] for index in range(50)]
    assert count_objects(frames, fps=fps) == 1


def test_tracker_slow_camera_keeps_id_beyond_timeout():
    assert track_detections([[create_box(50)]] * 3, fps=0.1)[0] == [[1]] * 3


def test_tracker_frames_in_bursts_keep_one_id():
    timestamps = [index // 3 * 0.12 + index % 3 * 0.001 for index in range(30)]
    assert track_detections([[create_box(20 + 18 * i)] for i in range(30)], timestamps=timestamps)[0] == [[1]] * 30


@pytest.mark.parametrize(("intensity", "expected_count"), [(128, 1), (0, 2)], ids=["unchanged", "changed"])
def test_tracker_stationary_box_that_is_missed_lasts_while_its_pixels_do(intensity, expected_count):
    image = DecodedImage.from_bgr(np.full((HEIGHT, WIDTH, 3), intensity, np.uint8))
    frames = [[create_box(50)]] * 10 + [[]] * 100 + [[create_box(50)]] * 10
    assert count_objects(frames, image=image) == expected_count


def test_tracker_low_score_box_continues_a_track_but_starts_none():
    low_score_frames = [[create_detection(create_box(50), is_low_score=True)]] * 30
    track_ids, _ = track_detections(low_score_frames + [[create_box(50)]] * 10 + low_score_frames)
    assert track_ids == [[]] * 30 + [[1]] * 40


@pytest.mark.parametrize(
    "frames",
    [
        pytest.param([[create_box(50)]] * 2 + [[]] * 20, id="brief"),
        pytest.param([[create_box(50)], [], [], [], []] * 20, id="flickering"),
        pytest.param([[create_box(50)]] + [[create_detection(create_box(50), is_low_score=True)]] * 30, id="low-score"),
        pytest.param([[create_box(x)] for x in (*range(-50, -10, 3), *range(-10, -50, -3))] + [[]] * 40, id="at-edge"),
        pytest.param([[create_box(-40, y)] for y in range(20, 140, 6)] + [[]] * 40, id="slides-along-edge"),
    ],
)
def test_tracker_false_box_gets_no_events(frames):
    assert count_objects(frames) == 0


@pytest.mark.parametrize(
    ("split_indices", "is_external", "expected_count"),
    [(range(15, 27), True, 1), (range(15, 27), False, 1), (range(8), False, 1), (range(10, 60), False, 2)],
)
def test_tracker_split_box_is_one_object_unless_it_stays_split(split_indices, expected_count, is_external):
    frames = [
        [(x, 200, x + 48, 260), (x + 52, 200, x + 100, 260)] if index in split_indices else [(x, 200, x + 100, 260)]
        for index, x in enumerate(range(20, 500, 8))
    ]
    assert count_objects(frames, is_external=is_external) == expected_count


def test_tracker_box_that_emerges_beside_a_passing_object_is_a_part_of_it():
    frames = [
        [create_box(x), create_box(x - 52, size=50)][: 1 + (index >= 28)] for index, x in enumerate(range(20, 630, 14))
    ]
    assert count_objects(frames + [[]] * 40) == 1


def test_tracker_external_box_near_the_edge_appears_promptly():
    _, (appeared, _) = track_detections([[(2, 2, 300, 300)]] * 10 + [[(2, 2, 301, 301)]], is_external=True)
    assert appeared.box == (2, 2, 300, 300)


def test_tracker_merged_boxes_keep_their_ids_and_cross_lines():
    frames = [
        [(x, 200, x + 140, 260)] if 10 <= index < 70 else [create_box(x), create_box(x + 80)]
        for index, x in enumerate(range(20, 480, 6))
    ]
    track_ids, events = track_detections(frames, lines=MIDDLE_LINE)
    assert track_ids[-1] == track_ids[0] == [1, 2]
    assert [event.track for event in events if event.event == "crossed"] == [2, 1]


def test_tracker_rest_of_a_counted_object_at_the_exit_gets_no_events():
    passing_frames, remainder = [[create_box(x)] for x in range(20, 620, 12)], [create_box(620)]
    assert count_objects(passing_frames + [[]] * 50 + [remainder] * 80) == 1


@pytest.mark.parametrize("y", [0, 200], ids=["along-edge", "across"])
@pytest.mark.parametrize("length", [60, 900])
def test_tracker_object_that_is_never_complete_is_one_object(length, y):
    frames = [[(max(x, 0), y, min(x + length, WIDTH), y + 50)] for x in range(20 - length, WIDTH - 10, 20)]
    assert count_objects(frames + [[]] * 20) == 1


DETECTIONS = st.builds(
    lambda x, y, size, is_low_score: create_detection(create_box(x, y, size), is_low_score=is_low_score),
    st.sampled_from([0, 10, 40, 70, 130, 300, 600]),
    st.sampled_from([0, 200, 230]),
    st.sampled_from([0.01, 30, 60, 200]),
    st.sampled_from([False, False, True]),
)
SEGMENTS = st.tuples(st.lists(DETECTIONS, max_size=4), st.integers(1, 14), st.sampled_from([0.04, 0.3, 0, 1e-9, 1e9]))


@settings(max_examples=60)
@given(st.lists(SEGMENTS, max_size=8), st.booleans())
def test_tracker_any_boxes_give_distinct_ids_and_ordered_events(segments, is_external):
    frames = [detections for detections, frame_count, _ in segments for _ in range(frame_count)]
    timestamps = list(itertools.accumulate(gap_s for _, frame_count, gap_s in segments for _ in range(frame_count)))
    image = DecodedImage.from_bgr(np.full((HEIGHT, WIDTH, 3), 128, np.uint8))
    track_ids, events = track_detections(
        frames, timestamps=timestamps, lines=MIDDLE_LINE, is_external=is_external, image=image
    )
    for detections, ids in zip(frames, track_ids, strict=True):
        assert sum(not detection.is_low_score for detection in detections) <= len(ids) == len(set(ids))
    for track in {event.track for event in events}:
        first, *middle, last = (event.event for event in events if event.track == track)
        assert (first, last) == ("appeared", "left")
        assert set(middle) <= {"crossed"}
