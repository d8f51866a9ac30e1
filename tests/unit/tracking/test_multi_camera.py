import itertools

from hypothesis import given
from hypothesis import strategies as st

from fewsight.classification.decision import decide_prediction, fuse_predictions
from fewsight.config.thresholds import TRACKING
from fewsight.core.events import Event
from fewsight.core.prediction import ClassProbabilities
from fewsight.tracking.multi_camera import MultiCameraTracker
from fewsight.tracking.observations import EventRecord

UNKNOWN_THRESHOLD = 0.5
GEAR_EVENTS = [("appeared", "gear"), ("left", "gear")]
PROBABILITIES = st.floats(0, 1)


def run_steps(cameras, steps):
    """Each step is a delay in seconds, `CAMERA+LABEL` for an `appeared` event, or `CAMERA-LABEL` for a `left` event."""
    tracker, now, fused_events = MultiCameraTracker(cameras), 0.0, []
    for step in steps:
        if isinstance(step, str):
            camera, kind, label = step[0], "appeared" if step[1] == "+" else "left", step[2:]
            prediction = decide_prediction(ClassProbabilities({label: 0.9}, 0.1), UNKNOWN_THRESHOLD)
            event = Event(kind, 0, hash(label), now, (0, 0, 9, 9), None, prediction)
            tracker.add_event(camera, EventRecord(event, best=None), now)
        else:
            now += step
        fused_events += [fused.record.event for fused in tracker.collect_events(now, UNKNOWN_THRESHOLD)]
    return [(event.event, event.label) for event in fused_events]


def test_station_line_of_two_cameras_is_crossed_once():
    tracker, fused_events = MultiCameraTracker("ab"), []
    prediction = decide_prediction(ClassProbabilities({"gear": 0.9}, 0.1), UNKNOWN_THRESHOLD)
    for camera, kind in [
        ("a", "appeared"),
        ("a", "crossed"),
        ("b", "appeared"),
        ("b", "crossed"),
        ("a", "left"),
        ("b", "left"),
    ]:
        crossing = {"line": "exit", "direction": "forward"} if kind == "crossed" else {}
        tracker.add_event(
            camera, EventRecord(Event(kind, 0, 7, 0, (0, 0, 9, 9), None, prediction, **crossing), None), 0
        )
        fused_events += [fused.record.event for fused in tracker.collect_events(0, UNKNOWN_THRESHOLD)]
    expected = [("appeared", 1, None), ("crossed", 1, "exit"), ("left", 1, None)]
    assert [(event.event, event.track, event.line) for event in fused_events] == expected


def test_station_offline_camera_only_delays_event():
    assert run_steps("abc", ["a+gear", "b+gear"]) == []
    assert run_steps("abc", ["a+gear", "b+gear", TRACKING.gather_timeout_s, "a-gear", "b-gear"]) == GEAR_EVENTS


def test_station_object_passing_cameras_in_sequence_is_counted_once():
    steps = ["a+gear", "a-gear", 0.1, "b+gear", "b-gear", 0.1, "c+gear", "c-gear", 5]
    assert run_steps("abc", steps) == GEAR_EVENTS


def test_station_single_camera_occlusion_is_ignored():
    steps = ["a+gear", "b+gear", "c+gear", 1, "a-gear", "a+hand", 5, "a-hand", "a+gear", 5]
    assert run_steps("abc", steps) == [("appeared", "gear")]


def test_station_frozen_camera_does_not_suppress_next_object():
    steps = ["a+gear", "b+gear", 1, "a-gear", "a+bolt", TRACKING.displacement_timeout_s]
    assert run_steps("ab", steps) == [*GEAR_EVENTS, ("appeared", "bolt")]


def test_station_late_views_change_prediction():
    assert run_steps("abc", ["a+gear", 1, "b+bolt", "c+bolt"])[-1] == ("changed", "bolt")


@given(st.lists(st.tuples(st.permutations("abc"), st.permutations("abc")), min_size=1, max_size=5))
def test_station_any_camera_order_counts_each_object_once(camera_orders):
    steps = [
        [*(f"{camera}+{index}" for camera in entry_order), 1, *(f"{camera}-{index}" for camera in exit_order)]
        for index, (entry_order, exit_order) in enumerate(camera_orders)
    ]
    expected = [(kind, str(index)) for index in range(len(camera_orders)) for kind in ("appeared", "left")]
    assert run_steps("abc", itertools.chain(*steps)) == expected


@given(st.lists(st.tuples(PROBABILITIES, PROBABILITIES), min_size=1, max_size=4))
def test_fuse_predictions_any_views_give_normalized_score_within_their_range(views):
    predictions = []
    for unknown_score, first_fraction in views:
        labels = {"a": (1 - unknown_score) * first_fraction, "b": (1 - unknown_score) * (1 - first_fraction)}
        predictions.append(decide_prediction(ClassProbabilities(labels, unknown_score), UNKNOWN_THRESHOLD))
    fused = fuse_predictions(predictions, UNKNOWN_THRESHOLD)
    scores = [prediction.unknown_score for prediction in predictions]
    assert min(scores) - 0.002 <= fused.unknown_score <= max(scores) + 0.002
    assert abs(fused.unknown_score + sum(candidate.probability for candidate in fused.candidates) - 1) < 1e-6
