"""Frames that wait for the executor. Triggered ones go first, cameras take turns, and every queue is bounded."""

import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from msgspec import Struct

from fewsight.config.limits import MAX_WAITING_BYTES, MAX_WAITING_TRIGGERS
from fewsight.imaging.frame import Frame
from fewsight.pipeline.batches import FrameTask
from fewsight.pipeline.stream_state import StreamState
from fewsight.server.camera_registry import CameraState


class _Entry(Struct, frozen=True):
    frame: Frame
    nbytes: int
    is_triggered: bool
    is_droppable: bool


@dataclass(slots=True, eq=False)
class _CameraQueue:
    stream: StreamState
    entries: deque[_Entry] = field(default_factory=deque)
    triggered_count: int = 0


class FrameQueue:
    """The daemon's `TaskSource`. A newer live frame replaces a waiting one. Others block their sender instead.

    Args:
        max_lossless_count: How many lossless frames may wait.
    """

    def __init__(self, max_lossless_count: int) -> None:
        self._max_lossless_count = max_lossless_count
        self._has_room = threading.Condition(threading.Lock())
        self._queues: dict[StreamState, _CameraQueue] = {}  # Only those with entries.
        # Round-robin order. A camera is in the second if any of its frames is triggered.
        self._rotations: tuple[deque[_CameraQueue], deque[_CameraQueue]] = (deque(), deque())
        self.waiting_count = self._lossless_count = self._lossless_bytes = self._live_bytes = 0
        self._blocked_sender_count = 0
        self._is_unbounded = False

    def put_frames(
        self,
        frames: Iterable[tuple[CameraState, Frame, bool]],
        *,
        is_lossless: bool,
        idle_worker_count: int = 0,
        notify_workers: Callable[[], None] = lambda: None,
    ) -> None:
        """Queue frames, each with its camera and whether it is triggered. It may block for room.

        `notify_workers` is called without the queue's lock, before blocking and at the end.
        """
        pending = deque(frames)
        while pending:
            with self._has_room:
                while pending and self._try_put(*pending[0], is_lossless, idle_worker_count):
                    pending.popleft()
            notify_workers()
            if pending:
                self._wait_for_room(is_triggered=pending[0][2])

    def remove_limits(self) -> None:
        """Stop blocking senders, at shutdown, in case the workers have failed."""
        with self._has_room:
            self._is_unbounded = True
            self._has_room.notify_all()

    def has_tasks(self, is_triggered: bool, excluded_streams: Collection[StreamState]) -> bool:
        if not excluded_streams:
            return bool(self._rotations[is_triggered])
        with self._has_room:
            return any(queue.stream not in excluded_streams for queue in self._rotations[is_triggered])

    def take_tasks(
        self, is_triggered: bool, excluded_streams: Collection[StreamState], max_count: int
    ) -> list[FrameTask]:
        tasks: list[FrameTask] = []
        skipped = []
        with self._has_room:
            rotation = self._rotations[is_triggered]
            while rotation and len(tasks) < max_count:
                queue = rotation.popleft()
                if queue.stream in excluded_streams:
                    skipped.append(queue)
                    continue
                entry = queue.entries.popleft()
                self._account_entry(queue, entry, -1)
                tasks.append(FrameTask.create(queue.stream, entry.frame, is_triggered=entry.is_triggered))
                if queue.entries:
                    self._rotations[queue.triggered_count > 0].append(queue)
                else:
                    del self._queues[queue.stream]
            rotation.extendleft(reversed(skipped))
            # Senders are woken in bursts, for fewer context switches.
            if self._blocked_sender_count and (is_triggered or self._lossless_count <= self._max_lossless_count // 2):
                self._has_room.notify_all()
        return tasks

    def _has_room_for(self, is_triggered: bool) -> bool:
        max_count = MAX_WAITING_TRIGGERS if is_triggered else self._max_lossless_count
        return self._is_unbounded or (self._lossless_count < max_count and self._lossless_bytes < MAX_WAITING_BYTES)

    def _wait_for_room(self, *, is_triggered: bool) -> None:
        with self._has_room:
            self._blocked_sender_count += 1
            self._has_room.wait_for(lambda: self._has_room_for(is_triggered))
            self._blocked_sender_count -= 1

    def _try_put(
        self, camera: CameraState, frame: Frame, is_triggered: bool, is_lossless: bool, idle_worker_count: int
    ) -> bool:
        """Return False if the frame must wait for room."""
        entry = _Entry(frame, frame.nbytes, is_triggered, is_droppable=not (is_lossless or is_triggered))
        if not entry.is_droppable and not self._has_room_for(is_triggered):
            return False
        queue = self._queues.get(camera.stream)
        if queue is None:
            if entry.is_droppable and self._live_bytes + entry.nbytes > MAX_WAITING_BYTES:
                camera.counts.over_budget += 1
                return True
            queue = self._queues[camera.stream] = _CameraQueue(camera.stream)
            self._rotations[is_triggered].append(queue)
        elif is_triggered and not queue.triggered_count:
            self._rotations[False].remove(queue)
            self._rotations[True].append(queue)
        # Frames that idle workers are about to take are no overload.
        while queue.entries and queue.entries[-1].is_droppable:
            if not is_triggered and self.waiting_count < idle_worker_count:
                break
            self._account_entry(queue, queue.entries.pop(), -1)
            camera.counts.stale += 1
        queue.entries.append(entry)
        self._account_entry(queue, entry, 1)
        return True

    def _account_entry(self, queue: _CameraQueue, entry: _Entry, sign: int) -> None:
        self.waiting_count += sign
        if entry.is_droppable:
            self._live_bytes += sign * entry.nbytes
        else:
            queue.triggered_count += sign * entry.is_triggered
            self._lossless_count += sign
            self._lossless_bytes += sign * entry.nbytes
