"""Tell a cut, after which a tracklet holds another object, from a continuous change of one object."""

import math

from fewsight.tracking.observations import EmbeddedCrop, Observation

# Cosines of the embedder's raw outputs, so that they do not depend on the gallery. With the default model, look-alike
# objects stay below 0.8, and consecutive frames of an object that turns by 3 degrees above 0.85.
UNRELATED_COSINE = 0.6
SAME_POSE_COSINE = 0.95
_CUT_COSINE = 0.8
_OCCLUSION_COSINE = 0.4  # Consecutive frames of a passing hand are mostly above it.

_SUSPECT_CROP_COUNT = 3  # After a clear cut, so many crops must be in the same pose to continue the object.
_STEADY_S = 1.0  # Without a cut.
_OCCLUSION_S = 1.0


class CutDetector:
    """The state of one tracklet, from its first crop on.

    Attributes:
        is_latest_selected: Set by the owner if the latest crop was a cut and became a key crop.
    """

    def __init__(self, embedded: EmbeddedCrop, *, is_partial: bool) -> None:
        self._latest, self._is_partial = embedded, is_partial
        self._cut_time, self._occlusion_end_time = embedded.crop.stream_time, -math.inf
        self._suspect_count, self.is_latest_selected = 1, False

    def detect_cut(
        self, observation: Observation, embedded: EmbeddedCrop, *, is_partial: bool, is_sender_box: bool
    ) -> bool:
        """Call it for each new crop. `is_partial` means that the object is entering or leaving the frame."""
        cosine, now = self._latest.compute_cosine(embedded), embedded.crop.stream_time
        # The crops of an object at the edge are dissimilar too, but directly after a cut, another is more likely.
        is_at_edge = (is_partial or self._is_partial) and not self.is_latest_selected
        is_cut = not is_at_edge and cosine < self._get_threshold(observation, is_sender_box)
        self._latest, self._is_partial, self.is_latest_selected = embedded, is_partial, False
        self._suspect_count = _SUSPECT_CROP_COUNT if is_cut and cosine < _CUT_COSINE else self._suspect_count - 1
        if not is_cut:
            return False
        was_steady, self._cut_time = now - self._cut_time >= _STEADY_S, now
        if was_steady:
            self._occlusion_end_time = now + _OCCLUSION_S
            return True
        # A burst that interrupts a steady scene is a hand, not a slide show.
        return not (now < self._occlusion_end_time and observation.is_continuous and cosine >= _OCCLUSION_COSINE)

    def _get_threshold(self, observation: Observation, is_sender_box: bool) -> float:
        if observation.is_moving and observation.is_continuous:
            return -math.inf
        if observation.link == "trajectory":  # A sender's boxes of different objects can form one by chance.
            return UNRELATED_COSINE if is_sender_box else -math.inf
        # A look-alike needs further evidence: a jump in the pixels, or a stream that has just shown another object.
        is_suspect = self._suspect_count > 0 or not (observation.is_continuous or observation.is_moving)
        return SAME_POSE_COSINE if is_suspect else _CUT_COSINE
