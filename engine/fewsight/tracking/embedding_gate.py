"""Decide whether a tracklet's crop needs a new embedding."""

import cv2

from fewsight.config.thresholds import TRACKING
from fewsight.core.detections import Detection
from fewsight.imaging.image import DecodedImage
from fewsight.imaging.thumbnails import crop_with_thumbnails, is_unchanged
from fewsight.tracking.continuity import ContinuityMonitor
from fewsight.tracking.observations import GateInput, ObjectCrop

_MIN_SHARPNESS = 0.01
_GREEN_CHANNEL = 1


class EmbeddingGate:
    """The change gate of one tracklet."""

    __slots__ = ("_complete_crop_count", "_continuity", "_crop")

    def __init__(self) -> None:
        self._crop: ObjectCrop | None = None  # The last one that was embedded.
        self._complete_crop_count = 0
        self._continuity = ContinuityMonitor()

    def select_crop(self, current: GateInput, *, is_enabled: bool) -> tuple[ObjectCrop, bool, bool]:
        """Return the last embedded crop or a new one, whether it is new, and whether the pixels are continuous."""
        is_continuous = self._continuity.check_frame(current)
        crop = self._crop
        if crop is not None and is_enabled and self._is_reusable(crop, current, is_continuous):
            return crop, False, is_continuous
        crop = self._crop = ObjectCrop(
            pixels=current.pixels,
            thumbnail=current.thumbnail,
            detection=current.detection,
            crop_mode=current.crop_mode,
            stream_time=current.stream_time,
            quality=_compute_quality(current),
            is_truncated=current.is_truncated,
        )
        self._complete_crop_count += not current.is_truncated
        return crop, True, is_continuous

    def is_unchanged_in(self, image: DecodedImage, detection: Detection) -> bool:
        """Return whether `image` has the pixels that `detection`, the tracklet's last one, had."""
        previous, (x0, y0, _, _) = self._continuity.thumbnail, detection.box
        if previous is None or self._crop is None or x0 >= image.width or y0 >= image.height:
            return False
        height, width = self._crop.pixels.shape[:2]
        _, (thumbnail,) = crop_with_thumbnails([image], [detection.crop_box], (width, height))
        return is_unchanged(previous, thumbnail)

    def _is_reusable(self, crop: ObjectCrop, current: GateInput, is_continuous: bool) -> bool:
        if current.is_triggered:
            return False
        age_s = current.stream_time - crop.stream_time
        if not current.is_moving:
            # Compared with the embedded crop, not the previous frame, so that a slow drift accumulates.
            if age_s < TRACKING.max_embedding_age_s and is_unchanged(crop.thumbnail, current.thumbnail):
                return True
            if current.link != "position":  # There, a jittering box would otherwise be embedded in every frame.
                return False
        if not is_continuous:
            return False
        if current.is_truncated != crop.is_truncated:  # Embed once it is fully in view, but not again as it leaves.
            return current.is_truncated and age_s < 2 * TRACKING.max_embedding_age_s
        is_initial = 0 < self._complete_crop_count < TRACKING.initial_crop_count
        return age_s < (TRACKING.initial_embedding_interval_s if is_initial else TRACKING.moving_embedding_interval_s)


def _compute_quality(current: GateInput) -> float:
    """Return the variance of the Laplacian. Only its ratio between crops of one object is meaningful."""
    if current.detection.is_static:
        return 1.0
    _, deviation = cv2.meanStdDev(cv2.Laplacian(cv2.extractChannel(current.pixels, _GREEN_CHANNEL), cv2.CV_16S))
    sharpness = _MIN_SHARPNESS + float(deviation[0, 0]) ** 2
    return sharpness * TRACKING.truncated_crop_weight if current.is_truncated else sharpness
