"""The mutable state of one stream. Only the ordered stages touch it, one frame at a time."""

import functools
import itertools

from fewsight.classification.classifier import OpenSetClassifier
from fewsight.config.schema import CameraSettings
from fewsight.config.settings import compute_unknown_threshold
from fewsight.core.anomaly import DEFAULT_ANOMALY_THRESHOLD
from fewsight.core.detections import Detection
from fewsight.core.geometry import Size
from fewsight.detection.base import Detector
from fewsight.detection.change_gate import FrameChangeGate, FrameSignature
from fewsight.pipeline.cascade.state import CascadeState
from fewsight.pipeline.inspection.state import InspectionState
from fewsight.pipeline.query_context import QueryContext
from fewsight.tracking.box_tracker import BoxTracker
from fewsight.tracking.clock import StreamClock
from fewsight.tracking.identity_tracker import IdentityTracker
from fewsight.tracking.observations import EmbeddedCrop


class StreamState:
    def __init__(self, camera: str, settings: CameraSettings, detector: Detector, *, is_still: bool = False) -> None:
        self.camera, self.settings, self.detector = camera, settings, detector
        self.is_still = is_still
        self.hint: str | None = None  # Advice on the choice of `detector`.
        self.inspection_size: Size | None = None  # With inspection: the largest input size of the models.
        self.anomaly_threshold = DEFAULT_ANOMALY_THRESHOLD
        self.task_indices = itertools.count()
        self.next_indices: dict[object, int] = {}  # Of the task that each reorder buffer waits for.
        # For the frame gate.
        self.uses_frame_gate = False
        self.frame_gate = FrameChangeGate()
        self.last_signature: FrameSignature | None = None
        self.gated_detector: Detector | None = None  # That of the gate's reference frame.
        # For the crop stage.
        self.last_detections: list[Detection] | str = []  # Or the previous frame's error.
        self.clock = StreamClock()
        self.box_tracker = BoxTracker()
        # For the classify and track stages.
        self.identity_tracker = IdentityTracker()
        self.embedded_crops: dict[int, EmbeddedCrop] = {}  # By tracklet id.
        self.query_context: QueryContext | None = None

    @functools.cached_property
    def cascade(self) -> CascadeState:
        return CascadeState(is_still=self.is_still)

    @functools.cached_property
    def inspection(self) -> InspectionState:
        return InspectionState()

    def get_unknown_threshold(self, default_threshold: float) -> float:
        return compute_unknown_threshold(self.settings.miss_cost) if self.settings.miss_cost else default_threshold

    def get_query_context(self, classifier: OpenSetClassifier) -> QueryContext:
        """Return the context for `classifier`. After a change of classifier, the tracks lose their evidence."""
        if self.query_context is None or self.query_context.classifier is not classifier:
            self.query_context = QueryContext(classifier, self.query_context, is_still=self.is_still)
            self.identity_tracker.reset_evidence(classifier.normalize_similarity)
        return self.query_context

    def release_window(self) -> None:
        """Free the window of a stream that has no tracks. Its track and event numbers continue."""
        self.query_context = None
        self.identity_tracker.reset_evidence()
