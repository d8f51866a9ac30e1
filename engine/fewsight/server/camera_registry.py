"""The cameras that the daemon knows, with their streams, health and counters."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field

from fewsight.config.limits import MAX_CAMERAS
from fewsight.core.events import EndReason
from fewsight.imaging.frame import Frame
from fewsight.pipeline.batches import EndTask
from fewsight.pipeline.stream_state import StreamState
from fewsight.server.camera_health import CameraHealth

MAX_SILENT_WINDOWS = 16  # Bounds the memory of cameras that come and go under new names.
# Released names of the reasons for dropping a frame.
STALE, OVER_BUDGET, TOO_MANY_CAMERAS, NO_CAMERA_NAME = "stale", "over budget", "too many cameras", "no camera name"


@dataclass(slots=True)
class FrameCounts:
    """One camera's counters. Each has one writer at a time: the registry, the frame queue or the track step."""

    received: int = 0
    stale: int = 0
    over_budget: int = 0
    processed: int = 0
    gated: int = 0
    invalid: int = 0
    known_objects: int = 0
    unknown_objects: int = 0

    @property
    def dropped(self) -> int:
        return self.stale + self.over_budget

    @property
    def pending(self) -> int:
        finished_count = self.processed + self.dropped  # First, so that a concurrent update can only raise the result.
        return self.received - finished_count

    def serialize(self) -> dict[str, int]:
        return {
            "received": self.received,
            "answered": self.processed,
            "gated": self.gated,
            "bad": self.invalid,
            STALE: self.stale,
            OVER_BUDGET: self.over_budget,
        }


@dataclass(slots=True, eq=False)
class CameraState:
    stream: StreamState
    health: CameraHealth = field(default_factory=CameraHealth)
    counts: FrameCounts = field(default_factory=FrameCounts)
    mean_latency_ms: float = 0.0
    may_have_tracks: bool = False

    def is_silent(self, now: float) -> bool:
        return not self.counts.pending and self.health.is_silent(now)


class CameraRegistry:
    """Thread-safe. The `configured` cameras exist from the start, and are never evicted."""

    def __init__(self, create_stream: Callable[[str], StreamState], configured: Collection[str] = ()) -> None:
        self._create_stream, self._configured = create_stream, configured
        self._lock = threading.Lock()
        self._cameras = {name: CameraState(create_stream(name)) for name in configured}
        self._silent_with_window: list[CameraState] = []
        self._other_counts: Counter[str] = Counter()  # Of evicted cameras, and of frames that have no camera.

    def get_camera(self, name: str) -> CameraState | None:
        return self._cameras.get(name)

    def count_pending_frames(self, name: str) -> int:
        """Return how many of a camera's frames have been received, and have no result yet."""
        camera = self._cameras.get(name)
        return camera.counts.pending if camera else 0

    def list_cameras(self) -> dict[str, CameraState]:
        with self._lock:
            return dict(self._cameras)

    def register_frames(self, frames: Sequence[Frame], senders: Sequence[Hashable]) -> list[CameraState | None]:
        """Count the frames as received, and return the camera of each, or None if there are too many cameras."""
        cameras = []
        with self._lock:
            for frame, sender in zip(frames, senders, strict=True):
                if camera := self._cameras.get(frame.camera) or self._add_camera(frame.camera):
                    camera.counts.received += 1
                    camera.may_have_tracks = True
                    camera.health.record_arrival(sender, frame.seq, frame.arrival_time)
                    camera.health.is_frozen_at_sender = frame.is_frozen
                else:
                    self._other_counts.update(("received", TOO_MANY_CAMERAS))
                cameras.append(camera)
        return cameras

    def count_invalid_message(self) -> None:
        with self._lock:
            self._other_counts.update(("received", NO_CAMERA_NAME))

    def get_unattributed_drops(self) -> dict[str, int]:
        return {reason: self._other_counts[reason] for reason in (TOO_MANY_CAMERAS, NO_CAMERA_NAME)}

    def compute_total_counts(self) -> dict[str, int]:
        """Return the totals that are not zero, under their released names."""
        with self._lock:
            totals = self._other_counts.copy()
            for camera in self._cameras.values():
                totals.update(camera.counts.serialize())
        return dict(+totals)

    def create_end_tasks(self, reason: EndReason) -> list[EndTask]:
        """Return the tasks that end the tracks of silent cameras, or of all for another reason. Run them at once."""
        now = time.perf_counter()
        with self._lock:
            ended = [
                c for c in self._cameras.values() if c.may_have_tracks and (reason != "silent" or c.is_silent(now))
            ]
            silent = [camera for camera in self._silent_with_window if not camera.may_have_tracks] + ended
            released, self._silent_with_window = silent[:-MAX_SILENT_WINDOWS], silent[-MAX_SILENT_WINDOWS:]
            for camera in ended:
                camera.may_have_tracks = False
            tasks = [EndTask.create(camera.stream, reason) for camera in ended]
            return tasks + [EndTask.create(camera.stream, reason, releases_window=True) for camera in released]

    def _add_camera(self, name: str) -> CameraState | None:
        if len(self._cameras) >= MAX_CAMERAS:
            idle = [n for n, camera in self._cameras.items() if not (camera.may_have_tracks or n in self._configured)]
            if not idle:
                return None
            evicted = self._cameras.pop(min(idle, key=lambda n: self._cameras[n].health.last_arrival_time))
            self._other_counts.update(evicted.counts.serialize())
        camera = self._cameras[name] = CameraState(self._create_stream(name))
        return camera
