"""`find = "motion"`: background subtraction, for a fixed camera."""

from collections.abc import Sequence

import cv2
import numpy as np

from fewsight.config.limits import MAX_BOXES
from fewsight.config.schema import CameraSettings
from fewsight.core.detections import Detection
from fewsight.core.geometry import Polygon, Size, expand_to_square
from fewsight.detection.base import Detector
from fewsight.detection.contours import compute_bounding_box, find_object_contours, rasterize_polygons
from fewsight.detection.methods.frame import FullFrameDetector
from fewsight.detection.subtraction.background import DARK_LEVEL, BackgroundModel
from fewsight.detection.subtraction.blobs import Blob, BlobKind
from fewsight.detection.subtraction.filters import CELL_SIZE, dilate_mask
from fewsight.detection.subtraction.foreground import compute_difference, sample_noise, segment_foreground
from fewsight.imaging.image import DecodedImage

_WORKING_PIXELS = 160 * 120
_MIN_AREA_FRACTION = 0.002
_SCENE_CHANGE_FRACTION = 0.6
_UPDATE_INTERVAL_S = 0.2
_MAX_CONTINUOUS_GAP_S = 0.15  # Within it, a large object cannot get fully into view.
_BLACKOUT_GAIN = 0.5
_MIN_FADE_IN_LEVELS = 6
_WEAK_SCORE = 0.25
_CROP_MARGIN = 1.5  # In working pixels. An outline that is blended with the background stays below the threshold.
_OBJECT_MARGIN_KERNEL, _STALE_MARGIN_KERNEL, _EDGE_KERNEL = (np.ones((side, side), np.uint8) for side in (7, 5, 3))


class MotionDetector(Detector):
    """The background is updated only outside objects, so that one that stops is never absorbed."""

    crop_mode = "square"

    def __init__(self, ignored_polygons: Sequence[Polygon] = ()) -> None:
        self._ignored_polygons = ignored_polygons
        self._scene: _Scene | None = None

    def get_decode_size(self, input_size: Size) -> tuple[Size, None]:
        return (2 * input_size[0], 2 * input_size[1]), None  # An object seldom spans over half of the frame.

    def detect(self, image: DecodedImage, timestamp: float) -> list[Detection]:
        scale = (_WORKING_PIXELS / (image.width * image.height)) ** 0.5
        width, height = (CELL_SIZE * max(1, round(side * scale / CELL_SIZE)) for side in (image.width, image.height))
        size = (width, height)
        frame, ignored_mask = image.crop(size), rasterize_polygons(self._ignored_polygons, image.full_box, size)
        blobs = self._scene.find_objects(frame, ignored_mask, timestamp) if self._scene else None
        if blobs is None:
            self._scene = _Scene(frame, timestamp)
            return []
        detections, margin = [], _CROP_MARGIN / scale
        for blob, kind in blobs:
            x0, y0, x1, y1 = box = compute_bounding_box(blob.contour, size, image)
            crop_box = expand_to_square((x0 - margin, y0 - margin, x1 + margin, y1 + margin))
            is_weak = kind is BlobKind.WEAK
            score = _WEAK_SCORE if is_weak else 1.0
            detections.append(Detection(box, crop_box, is_segmented=True, score=score, is_low_score=is_weak))
        return detections


class _Scene:
    """A background, and the objects that have recently hidden it."""

    def __init__(self, frame: np.ndarray, timestamp: float) -> None:
        self._background, self._last_update_time = BackgroundModel(frame), timestamp
        self._object_mask = np.zeros(frame.shape[:2], np.uint8)  # The objects since the last but one update.
        self._new_object_mask = self._object_mask.copy()  # Those since the last update.
        self._previous_mask: np.ndarray | None = self._object_mask.copy()  # The changed pixels of the last frame.
        self._previous_time = timestamp

    def find_objects(
        self, frame: np.ndarray, ignored_mask: np.ndarray, timestamp: float
    ) -> list[tuple[Blob, BlobKind]] | None:
        """Return the objects by descending area, or None if the background is no longer valid."""
        background, previous_mask = self._background, self._previous_mask
        if abs(timestamp - self._previous_time) > _MAX_CONTINUOUS_GAP_S:
            previous_mask = None
        self._previous_mask, self._previous_time = np.zeros(frame.shape[:2], np.uint8), timestamp
        if frame.shape != background.pixels.shape:
            return None
        gains = background.estimate_gains(frame, self._object_mask)
        if gains.max() < _BLACKOUT_GAIN and frame.max() < DARK_LEVEL:
            return []  # The background is kept for when the light returns.
        if background.level < DARK_LEVEL and (gains.min() - 1) * (background.level + 1) > _MIN_FADE_IN_LEVELS:
            return None  # Scaling a dark background would amplify its noise.

        difference = compute_difference(frame, cv2.transform(background.pixels, np.diag(gains)))
        elapsed_s = abs(timestamp - self._last_update_time)
        if elapsed_s < _UPDATE_INTERVAL_S and difference.contrast.max() <= difference.min_contrast:
            return []
        foreground = segment_foreground(difference, background.estimate_noise(difference.edges, self._object_mask))
        mask, self._previous_mask = foreground.mask & ~ignored_mask, foreground.changed_mask
        if cv2.countNonZero(mask) > _SCENE_CHANGE_FRACTION * mask.size:
            return None

        objects: list[tuple[Blob, BlobKind]] = []
        object_mask, stale_mask = np.zeros(mask.shape, np.uint8), np.zeros(mask.shape, np.uint8)
        for contour in find_object_contours(mask, _MIN_AREA_FRACTION)[:MAX_BOXES]:
            blob = Blob(contour, difference, foreground)
            kind = blob.classify(background.edges, self._object_mask, previous_mask)
            if kind is BlobKind.STALE:
                stale_mask[blob.window] |= blob.hull_mask
            elif kind is not BlobKind.UNDECIDED:
                object_mask[blob.window] |= blob.hull_mask
                objects.append((blob, kind))
        object_mask = dilate_mask(object_mask, _OBJECT_MARGIN_KERNEL)
        self._object_mask |= object_mask
        self._new_object_mask |= object_mask

        if elapsed_s >= _UPDATE_INTERVAL_S or cv2.countNonZero(stale_mask):
            self._last_update_time = timestamp
            background.update(
                frame,
                elapsed_s,
                object_mask=self._object_mask,
                foreground_mask=dilate_mask(mask | foreground.evidence_mask, _EDGE_KERNEL),
                stale_mask=dilate_mask(stale_mask, _STALE_MARGIN_KERNEL),
                noise_sample=sample_noise(difference, foreground),
            )
            # An object that is briefly missed stays out of the background for one more update.
            self._object_mask, self._new_object_mask = self._new_object_mask, np.zeros_like(mask)
        return objects


def create_detector(camera: CameraSettings, *, is_still: bool) -> Detector:
    return FullFrameDetector() if is_still else MotionDetector(camera.ignore)
