"""Triggers that arrive without a frame. Each gets exactly one answer, from a later frame or a timeout."""

import functools
import itertools
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field

from fewsight.config.limits import MAX_WAITING_TRIGGERS
from fewsight.core.errors import QueueFullError
from fewsight.core.messages import AnswerMessage
from fewsight.imaging.frame import Frame
from fewsight.pipeline.batches import FrameError, FrameResult
from fewsight.server.timers import TimerQueue


@dataclass(slots=True)
class _Trigger:
    id: str | int
    target: str  # A camera or a station.
    frames: dict[str, Frame | None]  # The frame assigned to it from each camera.
    arrival_time: float = field(default_factory=time.perf_counter)
    results: dict[str, FrameResult] = field(default_factory=dict)
    future: Future[AnswerMessage] = field(default_factory=Future)


class TriggerManager:
    """Thread-safe. `add_results` completes an answer with the result of each of its target's cameras."""

    def __init__(
        self,
        timers: TimerQueue,
        add_results: Callable[[AnswerMessage, dict[str, FrameResult]], None],
        publish_answer: Callable[[AnswerMessage], None],
    ) -> None:
        self._timers, self._add_results, self._publish_answer = timers, add_results, publish_answer
        self._waiting: dict[int, _Trigger] = {}
        self._keys = itertools.count()  # Timers hold only a key, so that an answered trigger is freed at once.
        self._lock = threading.Lock()

    def register_trigger(
        self, trigger_id: str | int, target: str, cameras: Collection[str], timeout_s: float
    ) -> Future[AnswerMessage]:
        trigger, key = _Trigger(trigger_id, target, dict.fromkeys(cameras)), next(self._keys)
        trigger.future.set_running_or_notify_cancel()  # So that a client that disconnects cannot cancel it.
        with self._lock:
            if len(self._waiting) >= MAX_WAITING_TRIGGERS:
                raise QueueFullError(f"{MAX_WAITING_TRIGGERS} triggers are already waiting, which is the limit")
            self._waiting[key] = trigger
        self._timers.call_later(timeout_s, functools.partial(self._complete_trigger, key))
        return trigger.future

    def assign_frame(self, frame: Frame) -> bool:
        """Assign a frame to every trigger that is waiting for one from its camera. Returns whether there was any."""
        if not self._waiting or frame.error:
            return False
        is_assigned = False
        with self._lock:
            for trigger in self._waiting.values():
                if trigger.frames.get(frame.camera, frame) is None and frame.arrival_time > trigger.arrival_time:
                    trigger.frames[frame.camera], is_assigned = frame, True
        return is_assigned

    def handle_result(self, result: FrameResult | FrameError) -> None:
        """After an invalid frame, a trigger waits for the next."""
        frame, completed_keys = result.task.frame, []
        with self._lock:
            for key, trigger in self._waiting.items():
                if trigger.frames.get(frame.camera) is not frame:
                    continue
                if isinstance(result, FrameError):
                    trigger.frames[frame.camera] = None
                else:
                    trigger.results[frame.camera] = result
                if len(trigger.results) == len(trigger.frames):
                    completed_keys.append(key)
        for key in completed_keys:
            self._complete_trigger(key)

    def expire_all(self) -> None:
        for key in list(self._waiting):
            self._complete_trigger(key)

    def _complete_trigger(self, key: int) -> None:
        with self._lock:
            trigger = self._waiting.pop(key, None)
        if trigger is None:
            return
        missing_cameras = [camera for camera in trigger.frames if camera not in trigger.results]
        answer: AnswerMessage = {"camera": trigger.target, "trigger": trigger.id, "timed_out": bool(missing_cameras)}
        if missing_cameras:
            answer["error"] = f"timed out: no usable frame from {', '.join(missing_cameras)}"
        else:
            self._add_results(answer, trigger.results)
            answer["latency_ms"] = (time.perf_counter() - trigger.arrival_time) * 1000
        self._publish_answer(answer)
        trigger.future.set_result(answer)
