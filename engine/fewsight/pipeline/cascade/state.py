"""The cascade's mutable state for one stream."""

from fewsight.pipeline.cascade.fused_scores import KeyCropScorer
from fewsight.pipeline.cascade.key_crops import KeyCropSelector
from fewsight.pipeline.cascade.verdicts import VerdictTracker


class CascadeState:
    """`selector` belongs to the track step, and the others to the verdict step, which may lag behind it."""

    def __init__(self, *, is_still: bool) -> None:
        self.selector = KeyCropSelector()
        self.scorer = KeyCropScorer(is_still=is_still)
        self.verdicts = VerdictTracker()
