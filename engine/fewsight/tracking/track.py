"""The state and the accumulated evidence of one object."""

import math
from dataclasses import dataclass, field

from fewsight.classification.query_window import NO_SLOT
from fewsight.config.thresholds import TRACKING
from fewsight.core.detections import Detection
from fewsight.core.geometry import Box
from fewsight.core.prediction import ClassProbabilities, Prediction
from fewsight.tracking.clock import FrameTiming
from fewsight.tracking.line_counter import LineCounter
from fewsight.tracking.observations import Eligibility, EmbeddedCrop, Observation


@dataclass(slots=True, eq=False)
class Track:
    id: int
    first_detection: Detection
    box: Box
    latest: EmbeddedCrop
    best: EmbeddedCrop
    first_timing: FrameTiming
    last_timing: FrameTiming
    outcome_start_time: float  # The stream time since which `prediction` has had its outcome.
    prediction: Prediction | None = None  # None while the scene is empty.
    last_emitted: Prediction | None = None  # The latest prediction with the outcome of the last event.
    window_slot: int = NO_SLOT
    line_counter: LineCounter | None = None
    # Until `is_confirmed`, for a dynamic box.
    is_confirmed: bool = False
    eligibility: Eligibility = "eligible"
    observation_count: int = 0
    hit_score: float = 0  # Its confident detections, less a part of its misses.
    last_frame_index: int = 0
    is_stale: bool = False  # Whether the gallery or the threshold has changed since `prediction`.
    _evidence: list[tuple[float, float, ClassProbabilities]] = field(default_factory=list)  # Time, quality, value.

    @property
    def duration_s(self) -> float:
        return self.last_timing.stream_time - self.first_timing.stream_time

    def add_evidence(
        self, embedded: EmbeddedCrop, probabilities: ClassProbabilities, decay_s: float
    ) -> ClassProbabilities:
        """Add a crop's probabilities, and return the mean over the recent crops, weighted by quality and age."""
        self.latest, now = embedded, embedded.crop.stream_time
        self._evidence.append((now, embedded.crop.quality, probabilities))
        if len(self._evidence) == 1:
            return probabilities
        del self._evidence[: -TRACKING.evidence_length]
        weights = [quality * math.exp((time - now) / decay_s) for time, quality, _ in self._evidence]
        total_weight, unknown = sum(weights), 0.0
        labels: dict[str, float] = {}
        for weight, (_, _, earlier) in zip(weights, self._evidence, strict=True):
            fraction = weight / total_weight
            unknown += earlier.unknown * fraction
            for label, probability in earlier.labels.items():
                labels[label] = labels.get(label, 0.0) + probability * fraction
        return ClassProbabilities(labels, min(unknown, 1.0))

    def get_line_counter(self) -> LineCounter:
        self.line_counter = self.line_counter or LineCounter()
        return self.line_counter

    def count_detection(self, observation: Observation, frame_index: int) -> None:
        miss_count, self.last_frame_index = frame_index - self.last_frame_index - 1, frame_index
        self.hit_score = max(self.hit_score - TRACKING.miss_weight * miss_count, 0) + (
            not observation.detection.is_low_score
        )
        self.observation_count, self.eligibility = self.observation_count + 1, observation.eligibility

    def clear_evidence(self) -> None:
        self._evidence.clear()
