import numpy as np
import pytest
from hypothesis import given, settings, strategies
from hypothesis.extra.numpy import arrays

from fewsight.config.settings import compute_unknown_threshold
from fewsight.evaluation.operating_point import ErrorTarget, UnreachableTargetError

SCORES = arrays(np.float32, strategies.integers(50, 120), elements=strategies.floats(2**-20, 1 - 2**-10, width=32))


def count_errors(target, scores, miss_cost):
    is_rejected = scores.astype(float) > compute_unknown_threshold(miss_cost)
    return (~is_rejected if target.error == "missed" else is_rejected).sum()


@settings(derandomize=True, max_examples=60, deadline=None)
@given(SCORES, strategies.sampled_from(["missed", "false unknown"]), strategies.floats(4, 99))
def test_compute_miss_cost_printed_value_meets_target_tightly(scores, error, percent):
    target = ErrorTarget(error, percent)
    miss_cost = float(f"{target.compute_miss_cost(scores):g}")
    # The limit includes the next object, which may be one more error, and a margin for missed objects.
    max_error_count = (len(scores) + 1) * percent / (200 if error == "missed" else 100) - 1
    assert count_errors(target, scores, miss_cost) <= max_error_count
    assert count_errors(target, scores, miss_cost * (0.98 if error == "missed" else 1.02)) > max_error_count


@pytest.mark.parametrize("score_count", [19, 39])
@pytest.mark.parametrize("error", ["missed", "false unknown"])
def test_compute_miss_cost_small_samples_meet_rate_on_new_objects(rng, error, score_count):
    target = ErrorTarget(error, 5)
    thresholds = [compute_unknown_threshold(target.compute_miss_cost(rng.random(score_count))) for _ in range(1000)]
    # The scores are uniform, so a threshold is also its own error rate.
    assert np.mean(thresholds) == pytest.approx(0.025 if error == "missed" else 0.95, abs=0.004)


@pytest.mark.parametrize(
    ("error", "scores", "message"),
    [
        ("missed", np.full(48, 0.5), "needs at least 49 held-out images, and the gallery gives 48"),
        ("missed", np.empty(0), "the gallery gives 0"),
        ("missed", np.zeros(100), "score of 0 or 1"),
        ("false unknown", np.ones(100), "score of 0 or 1"),
    ],
)
def test_compute_miss_cost_unusable_scores_name_cause(error, scores, message):
    with pytest.raises(UnreachableTargetError, match=message):
        ErrorTarget(error, 2).compute_miss_cost(scores)
