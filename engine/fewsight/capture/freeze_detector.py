"""Detect a frozen image, also behind a video encoder that keeps running.

Such an encoder changes the pixels as much as sensor noise does: it quantizes each keyframe, and refines it in the
following frames. But it refines towards the same image each time, so the stream departs from an image and returns to
it. Noise is new in every frame, so a live stream is never much closer to an old image than to a more recent one.
"""

import itertools
import math
import zlib
from collections import deque
from typing import NamedTuple

import cv2
import numpy as np

from fewsight.core.typing import UInt8Array
from fewsight.imaging.image import DecodedImage

FROZEN_TIMEOUT_S = 10.0  # A video codec repeats a static scene exactly, between keyframes seconds apart.

_SAMPLE_INTERVALS_S = (0.55, 1.2, 0.85, 1.45, 0.7, 1.05, 1.3)  # Irregular, to meet all phases of a keyframe interval.
_THUMBNAIL_SIZE = (16, 16)
_SAMPLED_ROWS, _SAMPLED_COLUMNS = 64, 128
_HISTORY_S = 6.5  # Longer than usual keyframe intervals, and shorter than most clips that are played in a loop.
_MAX_THUMBNAIL_CHANGE = 2  # Of 255. More is a change in the scene.
# Distances are mean absolute differences, of 255. A return is at most this fraction of the departure.
_MAX_RETURN_RATIO = 0.8
_MAX_RETURN_DISTANCE = 0.6  # Noise with a standard deviation of half a level exceeds it.
# A smaller departure has too few changed pixels for a reliable ratio, so the return must be exact.
_MIN_MEASURED_DEPARTURE = 0.02
_MAX_EXACT_RETURN_DEPARTURE = 0.3  # A loop of a few noisy frames also returns exactly, but from further away.
_MAX_BRIGHTNESS_SHARE = 0.25  # Of a departure. Quantization errors average to zero, and flicker does not.
_MIN_RETURN_COUNT, _RETURN_WINDOW_S = 3, 20.0


class _Sample(NamedTuple):
    time: float
    checksum: int
    pixels: UInt8Array
    brightness: float
    distances: list[float]  # To each earlier sample of the history, oldest first.


class FreezeDetector:
    """Samples one stream. Times are in seconds, on any monotonic clock.

    Attributes:
        next_sample_time: Pass `add_image` the first image from this time on.
        thumbnail: The last sample, downscaled.
    """

    def __init__(self) -> None:
        self.is_frozen = False
        self.next_sample_time = -math.inf
        self.thumbnail = self._still_thumbnail = np.zeros((*_THUMBNAIL_SIZE, 3), np.uint8)
        self._sample_intervals_s = itertools.cycle(_SAMPLE_INTERVALS_S)
        self._history: deque[_Sample] = deque()
        self._still_since = self._identical_since = math.inf
        self._return_times: deque[float] = deque(maxlen=_MIN_RETURN_COUNT)
        self._is_behind_encoder = False

    def add_image(self, image: DecodedImage, now: float) -> None:
        self.next_sample_time = now + next(self._sample_intervals_s)
        self.thumbnail, pixels = image.crop(_THUMBNAIL_SIZE), image.pixels
        rows = np.ascontiguousarray(pixels[:: max(1, len(pixels) // _SAMPLED_ROWS)])
        checksum = zlib.crc32(rows.data)
        # An odd stride visits all positions within the codec's blocks.
        sampled = np.ascontiguousarray(rows.reshape(-1)[:: rows.size // (_SAMPLED_ROWS * _SAMPLED_COLUMNS) | 1])
        history = self._history
        if not history or checksum != history[-1].checksum:
            self._identical_since = now
        if (
            not history
            or cv2.norm(self.thumbnail, self._still_thumbnail, cv2.NORM_INF) > _MAX_THUMBNAIL_CHANGE
            or sampled.shape != history[-1].pixels.shape
        ):
            self._still_thumbnail, self._still_since, self._is_behind_encoder = self.thumbnail, now, False
            history.clear()
            self._return_times.clear()
        while history and now - history[0].time > _HISTORY_S:
            history.popleft()
        distances = [cv2.norm(sampled, other.pixels, cv2.NORM_L1) / sampled.size for other in history]
        sample = _Sample(now, checksum, sampled, cv2.mean(sampled)[0], distances)
        # The limits hold for a video decoder's own luma plane. Downscaling would make noise as small.
        if self._is_return(sample, is_video_luma=image.format == "yuv"):
            self._return_times.append(now)
        history.append(sample)

        recent_count = sum(now - return_time <= _RETURN_WINDOW_S for return_time in self._return_times)
        self._is_behind_encoder = recent_count >= (1 if self._is_behind_encoder else _MIN_RETURN_COUNT)
        frozen_since = min(self._identical_since, self._still_since if self._is_behind_encoder else now)
        self.is_frozen = now - frozen_since >= FROZEN_TIMEOUT_S

    def _is_return(self, sample: _Sample, *, is_video_luma: bool) -> bool:
        """Return whether `sample` is much closer to an earlier one than both are to one between them."""
        history = list(self._history)
        for middle_index, middle in enumerate(history):
            for first_index, first in enumerate(history[:middle_index]):
                distance = sample.distances[first_index]
                departure = min(middle.distances[first_index - middle_index], sample.distances[middle_index])
                if sample.checksum == first.checksum:
                    is_return = middle.checksum != sample.checksum and (
                        departure <= _MAX_EXACT_RETURN_DEPARTURE or is_video_luma
                    )
                else:
                    is_return = (
                        is_video_luma
                        and departure >= _MIN_MEASURED_DEPARTURE
                        and distance <= min(_MAX_RETURN_DISTANCE, _MAX_RETURN_RATIO * departure)
                        and abs(middle.brightness - sample.brightness) <= _MAX_BRIGHTNESS_SHARE * departure
                    )
                if is_return:
                    return True
        return False
