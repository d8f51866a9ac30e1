"""Convert a limit on one error rate to the miss cost that meets it."""

import math
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import Literal

import numpy as np

from fewsight.core.errors import FewsightError

_SIGNIFICANT_DIGITS = 3
# The images of a class are not independent, and a fold has fewer classes to be confused with than the gallery. So new
# unknown objects are missed up to twice as often as held-out ones (benchmarks/gallery_audit.py).
_MISSED_RATE_MARGIN = 2
_SCORE_MARGIN = 1e-6  # Above the rounding error of a float32 score, so that no score equals the threshold.


class UnreachableTargetError(FewsightError):
    """No miss cost can be derived from the scores."""


@dataclass(frozen=True)
class ErrorTarget:
    """At most `percent` of unknown objects get a label (`missed`), or of known objects are classified as unknown."""

    error: Literal["missed", "false unknown"]
    percent: float

    def describe(self) -> str:
        outcome = "unknown objects get a label" if self.error == "missed" else "known objects are classified as unknown"
        return f"at most {self.percent:g}% of {outcome}"

    def compute_miss_cost(self, unknown_scores: np.ndarray) -> float:
        """Return the miss cost that is expected to meet the target on new objects, and is no stricter.

        Args:
            unknown_scores: Of held-out unknown objects for `missed`, and of held-out known objects otherwise.

        Raises:
            UnreachableTargetError: There are too few scores, or too many of them are 0 or 1.
        """
        # The conformal rank: +1 counts the next object, so that the rate also holds on average for small samples.
        rank = (len(unknown_scores) + 1) * self.percent / 100
        if rank < 1:
            raise UnreachableTargetError(
                f"a rate of {self.percent:g}% needs at least {math.ceil(100 / self.percent) - 1} held-out images, "
                f"and the gallery gives {len(unknown_scores)}; add images and classes, or raise the rate"
            )
        ascending_scores = np.sort(unknown_scores)
        if self.error == "missed":
            rank /= _MISSED_RATE_MARGIN
            # Below the lowest score, the missed rate is taken to be proportional to the threshold.
            score = float(ascending_scores[max(int(rank), 1) - 1]) * min(rank, 1)
            threshold, rounding = score * (1 - _SCORE_MARGIN), ROUND_CEILING
        else:
            threshold, rounding = float(ascending_scores[-int(rank)]) * (1 + _SCORE_MARGIN), ROUND_FLOOR
        if not 0 < threshold < 1:
            raise UnreachableTargetError("too many held-out images have an unknown score of 0 or 1; raise the rate")
        return float(Context(_SIGNIFICANT_DIGITS, rounding).create_decimal_from_float(1 / threshold - 1))
