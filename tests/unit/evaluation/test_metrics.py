import numpy as np
import pytest

from fewsight.evaluation.metrics import UNKNOWN_TRUE_LABEL, PredictionSet


def test_compute_metrics_matches_counts():
    predictions = PredictionSet(
        true_labels=np.array(["a", "a", "b", "b", UNKNOWN_TRUE_LABEL, UNKNOWN_TRUE_LABEL]),
        nearest_labels=np.array(["a", "a", "b", "a", "a", "b"]),
        unknown_scores=np.array([0.1, 0.6, 0.2, 0.3, 0.9, 0.4]),
        is_rejected=np.array([False, True, False, False, True, False]),
        is_in_candidates=np.array([True, True, True, True, False, False]),
    )
    expected = {
        "accuracy": 75,
        "auroc": 87.5,
        "balanced_accuracy": 50,
        "top5_recall": 100,
        "wrong_names": 25,
        "false_alarms": 25,
        "missed_strangers": 50,
        "precision_at_90_recall": 200 / 3,
    }
    metrics = predictions.compute_metrics()
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)
