"""What good parts of one class look like: a patch bank for each scale, and a limit from held-out gallery images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import cv2
import numpy as np
import safetensors.numpy

from fewsight.core.anomaly import MIN_CALIBRATION_IMAGES, Inspection
from fewsight.core.geometry import Box
from fewsight.core.typing import Float32Array
from fewsight.inspection.patch_bank import LevelSamples, PatchBank, fit_patch_bank

_WORST_PATCH_FRACTION = 0.003  # An image's distance is the mean of these.
_MAX_FALSE_ALARM_RATE = 0.1
_PRIOR_DEVIATION, _PRIOR_IMAGE_COUNT = 0.08, 2  # A few images estimate the deviation poorly.
_SCORE_EXPONENT = 6  # The score is 0.25 and 0.75 at a distance 20% below and above the limit.
_BOX_LEVEL = 0.5  # Of the way from the median distance to the largest.


@dataclass(frozen=True)
class ClassModel:
    """The limit is the largest distance that counts as a good part.

    Another background adds to the distances along an object's outline. So the limit is interpolated by the distance of
    the crop's border, from that for the gallery's own background to that for generated ones.
    """

    banks: Sequence[PatchBank]
    border_distances: np.ndarray  # Ascending, one for each of `limits`.
    limits: np.ndarray
    image_count: int

    @classmethod
    def fit(cls, levels: Sequence[LevelSamples], is_composite: np.ndarray, rng: np.random.Generator) -> "ClassModel":
        """`is_composite` has shape (image_count, view_count), for the held-out views."""
        banks, held_out = zip(*(fit_patch_bank(samples, rng) for samples in levels), strict=True)
        maps_by_view = zip(*(np.concatenate(level.distances) for level in held_out), strict=True)
        distances = np.array([_summarize_map(_merge_maps(maps)) for maps in maps_by_view])
        borders = np.sum([level.border_distances for level in held_out], axis=0).ravel()
        image_count, is_composite = len(is_composite), is_composite.ravel()
        subsets = [subset for subset in (~is_composite, is_composite) if subset.any()]
        points = [(borders[subset].mean(), _compute_limit(distances[subset], image_count)) for subset in subsets]
        border_distances, limits = np.maximum.accumulate(points).T.copy()
        return cls(banks, border_distances, limits, image_count)

    def inspect(self, feature_maps: Sequence[Float32Array]) -> Inspection:
        """Compare one crop's feature maps, one for each bank, with the good parts."""
        levels = [bank.compute_distance_map(features) for bank, features in zip(self.banks, feature_maps, strict=True)]
        limit = np.interp(sum(level.border_distances for level in levels), self.border_distances, self.limits)
        ratios = _merge_maps([level.distances for level in levels]) / limit
        return Inspection(
            score=float(_compute_scores(np.array(_summarize_map(ratios)))),
            is_calibrated=self.image_count >= MIN_CALIBRATION_IMAGES,
            heat_map=np.rint(255 * _compute_scores(ratios)).astype(np.uint8),
            relative_box=_locate_peak(ratios),
        )

    def serialize(self) -> bytes:
        arrays = {f"{index}.{name}": a for index, bank in enumerate(self.banks) for name, a in bank._asdict().items()}
        arrays |= {"border_distances": self.border_distances, "limits": self.limits}
        return safetensors.numpy.save(arrays | {"counts": np.array([len(self.banks), self.image_count])})

    @classmethod
    def deserialize(cls, content: bytes) -> "ClassModel":
        arrays = safetensors.numpy.load(content)
        bank_count, image_count = arrays["counts"].tolist()
        banks = [PatchBank(*(arrays[f"{index}.{name}"] for name in PatchBank._fields)) for index in range(bank_count)]
        return cls(banks, arrays["border_distances"], arrays["limits"], image_count)


def _compute_limit(held_out_distances: np.ndarray, image_count: int) -> float:
    """Return an upper quantile of a log-normal fit. More images support a quantile further out in the tail."""
    log_distances = np.log(held_out_distances)
    variance = np.average([log_distances.var(), _PRIOR_DEVIATION**2], weights=[image_count, _PRIOR_IMAGE_COUNT])
    false_alarm_rate = min(1 / (image_count + 2), _MAX_FALSE_ALARM_RATE)
    return math.exp(NormalDist(log_distances.mean(), math.sqrt(variance)).inv_cdf(1 - false_alarm_rate))


def _compute_scores(ratios: np.ndarray) -> np.ndarray:
    """Map a distance's ratio to the limit into 0 to 1, with 0.5 at the limit."""
    odds = ratios.astype(np.float64) ** _SCORE_EXPONENT
    return odds / (1 + odds)


def _merge_maps(maps: Sequence[Float32Array]) -> Float32Array:
    """Return the mean of the levels, on the grid of the first."""
    return np.mean([cv2.resize(distances, maps[0].shape[::-1]) for distances in maps], axis=0)


def _summarize_map(distances: Float32Array) -> float:
    worst_count = math.ceil(_WORST_PATCH_FRACTION * distances.size)
    return float(np.partition(distances, -worst_count, axis=None)[-worst_count:].mean())


def _locate_peak(distances: Float32Array) -> Box:
    """Return the bounding box of the connected area around the largest distance, in fractions of the map."""
    peak_index, median = int(distances.argmax()), np.median(distances)
    is_high = distances >= median + _BOX_LEVEL * (distances.flat[peak_index] - median)
    _, components, statistics, _ = cv2.connectedComponentsWithStats(is_high.astype(np.uint8))
    x, y, width, height, _ = statistics[int(components.flat[peak_index])].tolist()
    rows, columns = distances.shape
    return x / columns, y / rows, (x + width) / columns, (y + height) / rows
