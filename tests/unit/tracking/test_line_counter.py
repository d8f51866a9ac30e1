"""Counting lines, on boxes alone."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers.box_scene import HEIGHT, LABEL, MIDDLE_LINE, WIDTH, track_detections

SIZE = 60
MIDDLE = WIDTH // 2


def follow_centers(xs, lines=MIDDLE_LINE, y=240, fps=25, empty_frame_count=30):
    """Return the events of one object whose center has the coordinates `xs`, between empty frames."""
    frames = [[(max(x - SIZE / 2, 0), y - SIZE / 2, min(x + SIZE / 2, WIDTH), y + SIZE / 2)] for x in xs]
    return track_detections([[], *frames] + [[]] * empty_frame_count, fps, lines=lines)[1]


def list_directions(events):
    return [event.direction for event in events if event.event == "crossed"]


def jitter_on_line(frame_count):
    return list(MIDDLE + np.random.default_rng(0).uniform(-8, 8, frame_count))


def test_line_crossing_has_its_line_label_and_time_between_appeared_and_left():
    appeared, crossed, left = follow_centers(range(105, 500, 10))
    assert (appeared.event, crossed.event, left.event) == ("appeared", "crossed", "left")
    assert (crossed.line, crossed.direction, crossed.label, crossed.track) == ("middle", "forward", LABEL, left.track)
    assert crossed.time == pytest.approx(23 / 25)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        pytest.param(((MIDDLE, 0), (MIDDLE, HEIGHT)), ["forward"], id="downward"),
        pytest.param(((MIDDLE, HEIGHT), (MIDDLE, 0)), ["backward"], id="upward"),
        pytest.param(((200, 100), (400, 400)), ["forward"], id="diagonal"),
        pytest.param(((MIDDLE, 0), (MIDDLE, 200)), [], id="beside"),
        pytest.param(((0, 240), (WIDTH, 240)), [], id="along"),
    ],
)
def test_line_direction_follows_the_order_of_its_points(line, expected):
    assert list_directions(follow_centers(range(100, 500, 10), {"line": line})) == expected


@pytest.mark.parametrize(
    ("xs", "expected"),
    [
        pytest.param([*range(200, 320, 10), *jitter_on_line(80), *range(320, 420, 10)], ["forward"], id="stops"),
        pytest.param([*range(200, 320, 10), *jitter_on_line(80), *range(320, 200, -10)], [], id="returns"),
        pytest.param([*range(200, 320, 10), *jitter_on_line(80)], [], id="is-removed"),
        pytest.param(jitter_on_line(80), [], id="never-moves"),
        pytest.param([*range(200, 400, 10), *range(400, 200, -10)], ["forward", "backward"], id="there-and-back"),
        pytest.param(range(310, 500, 20), ["forward"], id="before-confirmation"),
        pytest.param(range(200, 330, 5), ["forward"], id="ends-just-beyond"),
        pytest.param(range(40, WIDTH, 150), ["forward"], id="fast"),
        pytest.param([310, 340], [], id="unconfirmed"),
    ],
)
def test_line_gives_one_event_for_each_true_crossing(xs, expected):
    assert list_directions(follow_centers(xs)) == expected


def test_line_near_the_edge_counts_an_object_that_is_never_seen_beyond_it():
    lines = {"entry": ((30, 0), (30, HEIGHT)), "exit": ((610, 0), (610, HEIGHT))}
    events = follow_centers(range(80, 600, 120), lines)
    assert [(event.line, event.direction) for event in events[1:-1]] == [("entry", "forward"), ("exit", "forward")]


@settings(max_examples=25)
@given(st.lists(st.integers(100, 540), min_size=1, max_size=5))
def test_line_any_path_gives_alternating_directions_with_the_net_crossing(waypoints):
    points = [100, *waypoints, 540]
    xs = np.concatenate([np.linspace(a, b, abs(b - a) // 15 + 2) for a, b in itertools.pairwise(points)])
    directions = list_directions(follow_centers(xs))
    assert directions == ["forward", "backward"] * (len(directions) // 2) + ["forward"]
