import pytest

from fewsight.classification.decision import decide_prediction
from fewsight.core.prediction import ClassProbabilities


def test_decide_prediction_close_runner_up_is_ambiguous():
    prediction = decide_prediction(ClassProbabilities({"a": 0.35, "b": 0.5, "_empty": 0.05}, unknown=0.1), 0.5)
    assert (prediction.label, prediction.confidence, prediction.ambiguous) == ("b", 0.5, True)
    assert [(candidate.label, candidate.probability) for candidate in prediction.candidates] == [
        ("b", 0.5),
        ("a", 0.35),
    ]
    assert not decide_prediction(ClassProbabilities({"a": 0.1, "b": 0.8}, unknown=0.1), 0.5).ambiguous


def test_decide_prediction_empty_scene_returns_none():
    assert decide_prediction(ClassProbabilities({"a": 0.1, "_empty": 0.8}, unknown=0.1), 0.5) is None


@pytest.mark.parametrize(
    ("labels", "expected_nearest"), [({"_empty": 0.3, "a": 0.1}, "a"), ({"_empty": 0.4}, None), ({}, None)]
)
def test_decide_prediction_above_threshold_is_unknown(labels, expected_nearest):
    prediction = decide_prediction(ClassProbabilities(labels, unknown=0.6), 0.5)
    assert (prediction.label, prediction.unknown, prediction.nearest) == (None, True, expected_nearest)


@pytest.mark.parametrize(
    ("labels", "unknown_score"),
    [({"a": 0.2, "b": 0.09, "c": 0.08}, 0.45), ({"a": 0.2}, 0.8)],
    ids=["many_classes", "low_miss_cost"],
)
def test_decide_prediction_low_confidence_is_ambiguous(labels, unknown_score):
    prediction = decide_prediction(ClassProbabilities(labels, unknown_score), 0.9)
    assert (prediction.label, prediction.ambiguous) == ("a", True)
