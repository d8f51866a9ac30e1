"""The classifier's probabilities, and the prediction that a threshold makes of them."""

from typing import NamedTuple

from msgspec import Struct

# Also the names of the gallery directories that hold negative examples and the empty scene.
UNKNOWN_LABEL = "_unknown"
EMPTY_LABEL = "_empty"
RESERVED_LABELS = (UNKNOWN_LABEL, EMPTY_LABEL)


class ClassProbabilities(Struct, frozen=True):
    """Probabilities of the top classes, which may include `_empty`, and of no class at all.

    The remainder to 1 belongs to the gallery's other classes.
    """

    labels: dict[str, float]
    unknown: float


class Candidate(NamedTuple):
    label: str
    probability: float


class Prediction(Struct, frozen=True):
    """The decision on one object. Probabilities assume equal priors for known and unknown objects.

    Attributes:
        label: The class, or None for an unknown object.
        unknown: Whether `unknown_score` is above the threshold.
        unknown_score: The probability that the object is of no gallery class.
        nearest: The most probable class, or None if the gallery is empty.
        confidence: The probability of `nearest`.
        candidates: Up to five classes, the most probable first.
        ambiguous: Whether the object is known, and `confidence` is below 0.5 or a second class is at least half
            as probable.
    """

    label: str | None
    unknown: bool
    unknown_score: float
    nearest: str | None
    confidence: float
    candidates: list[Candidate]
    ambiguous: bool


def get_outcome(prediction: Prediction | None) -> str:
    """Return the predicted label, `_unknown`, or `_empty` for no prediction."""
    return EMPTY_LABEL if prediction is None else prediction.label or UNKNOWN_LABEL
