"""The result of inspecting one crop."""

from typing import TYPE_CHECKING

from msgspec import Struct

from fewsight.core.errors import FewsightError
from fewsight.core.geometry import Box

if TYPE_CHECKING:  # NumPy would slow `--help`.
    from fewsight.core.typing import UInt8Array

DEFAULT_ANOMALY_THRESHOLD = 0.5
MIN_CALIBRATION_IMAGES = 3  # With fewer, the spread of the good parts' scores is unknown.


class Inspection(Struct, frozen=True, eq=False):
    """How much a crop differs from the gallery images of one class.

    Attributes:
        score: From 0 to 1. It is `DEFAULT_ANOMALY_THRESHOLD` at the limit that the gallery sets for good parts.
        is_calibrated: Whether the class has `MIN_CALIBRATION_IMAGES`. If not, `score` only ranks crops.
        heat_map: The score of each patch, from 0 to 255, shape (rows, columns). It covers the whole crop.
        relative_box: The area around the worst patch, in fractions of the crop.
    """

    score: float
    is_calibrated: bool
    heat_map: "UInt8Array"
    relative_box: Box

    def is_anomalous(self, threshold: float = DEFAULT_ANOMALY_THRESHOLD) -> bool | None:
        """Return None if the class has too few images to decide."""
        return self.score > threshold if self.is_calibrated else None


def check_anomaly_threshold(threshold: float) -> None:
    if not 0 < threshold < 1:
        raise FewsightError(f"the anomaly threshold is {threshold}; it must be between 0 and 1, and higher flags less")
