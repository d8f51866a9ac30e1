"""What the console shows: each camera's last frame. Nothing is encoded until it is requested."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable

from cachetools import LRUCache, TTLCache
from msgspec import Struct

from fewsight.config.limits import MAX_CAMERAS
from fewsight.core.detections import CropMode
from fewsight.core.messages import ObjectMessage
from fewsight.imaging.frame import Frame

_MAX_FRAME_BYTES = 32 * 2**20  # For the latest frames, and again for the served ones.
_MAX_SERVED_FRAMES, _SERVED_TTL_S = 64, 30.0


class FramePreview(Struct, frozen=True):
    id: int
    frame: Frame
    crop_mode: CropMode
    objects: list[ObjectMessage]


def _create_size_function(max_count: int) -> Callable[[FramePreview], int]:
    """A minimum size also bounds the count, and a maximum lets any one frame fit."""
    min_bytes = _MAX_FRAME_BYTES // max_count
    return lambda preview: min(max(preview.frame.nbytes, min_bytes), _MAX_FRAME_BYTES)


class PreviewCache:
    """Thread-safe."""

    def __init__(self) -> None:
        self._ids = itertools.count(int(time.time() * 1000))  # A page that outlives a restart gets no wrong image.
        self._latest: LRUCache[str, FramePreview] = LRUCache(_MAX_FRAME_BYTES, _create_size_function(MAX_CAMERAS))
        self._served: TTLCache[int, FramePreview] = TTLCache(
            _MAX_FRAME_BYTES, _SERVED_TTL_S, getsizeof=_create_size_function(_MAX_SERVED_FRAMES)
        )
        self._lock = threading.Lock()

    def add_frames(self, frames: Iterable[tuple[Frame, CropMode, list[ObjectMessage]]]) -> None:
        with self._lock:
            for frame, crop_mode, objects in frames:
                self._latest[frame.camera] = FramePreview(next(self._ids), frame, crop_mode, objects)

    def remove_frame(self, camera: str) -> None:
        with self._lock:
            self._latest.pop(camera, None)

    def serve_latest_frame(self, camera: str) -> FramePreview | None:
        """Return a camera's last frame, and keep it for `get_served_frame`, however many follow it."""
        with self._lock:
            if preview := self._latest.get(camera):
                self._served[preview.id] = preview
            return preview

    def get_served_frame(self, preview_id: int) -> FramePreview | None:
        with self._lock:
            return self._served.get(preview_id)

    def evict_expired(self) -> None:
        with self._lock:
            self._served.expire()
