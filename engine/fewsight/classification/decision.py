"""Decision rules: from class probabilities to a prediction."""

import functools
import operator
import statistics
from collections.abc import Iterable, Sequence

from fewsight.core.prediction import EMPTY_LABEL, Candidate, ClassProbabilities, Prediction

MAX_CANDIDATES = 5
_MIN_FUSED_PROBABILITY = 1e-3  # So that no single prediction can veto a class.
_AMBIGUITY_RATIO = 0.5  # Of the runner-up's probability to the winner's.
_MIN_UNAMBIGUOUS_CONFIDENCE = 0.5  # Below it, the label is more likely wrong than right.

_get_probability = operator.itemgetter(1)
_create_candidate = functools.partial(tuple.__new__, Candidate)  # Avoids the Python frame of `Candidate.__new__`.


def decide_prediction(probabilities: ClassProbabilities, threshold: float) -> Prediction | None:
    """Return the prediction, which is unknown above `threshold`, or None if the scene is empty."""
    labels, unknown_score = probabilities.labels, probabilities.unknown
    ranked = sorted(labels.items(), key=_get_probability, reverse=True)
    is_unknown = unknown_score > threshold or not ranked
    if EMPTY_LABEL in labels:
        if not is_unknown and ranked[0][0] == EMPTY_LABEL:
            return None
        ranked.remove((EMPTY_LABEL, labels[EMPTY_LABEL]))
    nearest, confidence = ranked[0] if ranked else (None, 0.0)
    candidates = list(map(_create_candidate, ranked[:MAX_CANDIDATES]))
    has_close_runner_up = len(ranked) > 1 and ranked[1][1] >= _AMBIGUITY_RATIO * confidence
    is_ambiguous = not is_unknown and (has_close_runner_up or confidence < _MIN_UNAMBIGUOUS_CONFIDENCE)
    label = None if is_unknown else nearest
    return Prediction(label, is_unknown, unknown_score, nearest, confidence, candidates, is_ambiguous)


def fuse_predictions(predictions: Sequence[Prediction], threshold: float) -> Prediction:
    """Combine predictions of one object. Similar views are not independent, so this takes a geometric mean."""
    distributions = [dict(prediction.candidates) for prediction in predictions]
    scores = {
        label: _pool_probabilities(other.get(label, 0) for other in distributions)
        for distribution in distributions
        for label in distribution
    }
    unknown_score = _pool_probabilities(prediction.unknown_score for prediction in predictions)
    known_score = _pool_probabilities(1 - prediction.unknown_score for prediction in predictions)
    unknown_score /= unknown_score + known_score
    total = sum(scores.values())
    labels = {label: score * (1 - unknown_score) / total for label, score in scores.items()}
    fused = decide_prediction(ClassProbabilities(labels, unknown_score), threshold)
    assert fused  # `_empty` is never a candidate.
    return fused


def _pool_probabilities(probabilities: Iterable[float]) -> float:
    return statistics.geometric_mean(max(probability, _MIN_FUSED_PROBABILITY) for probability in probabilities)
