"""Stages that run a further model on a few crops after tracking, and the queue in which frames wait for one."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from fewsight.inference.backends import Backend
from fewsight.pipeline.batcher import Batcher, ModelBatch
from fewsight.pipeline.batches import FrameResult, Result
from fewsight.pipeline.stream_state import StreamState

_MAX_STREAM_FRAMES = 64  # One call on a CPU holds up to a second of its stream, which must not drop frames meanwhile.
_MAX_TOTAL_BYTES = 128 * 2**20


class DeferredFrame(Protocol):
    """A result, with the model inputs that it waits for."""

    @property
    def result(self) -> Result: ...

    @property
    def inputs(self) -> Sequence[Any]: ...


class DeferredStage(Protocol):
    """`select_inputs` and `apply_outputs` each take a stream's results in order, but the second may lag.

    So they must share no mutable state, and the selection cannot depend on the model's outputs or on load.

    Attributes:
        name: That of its step, in metrics.
        backend: Sets the size and the concurrency of its batches.
        has_own_workers: Whether a batch takes so long that it must not occupy a worker of the other steps.
    """

    name: str
    has_own_workers: bool

    @property
    def backend(self) -> Backend: ...

    def select_inputs(self, result: Result) -> DeferredFrame: ...

    def run_batch(self, inputs: Sequence[Any], *, is_idle: bool = False) -> Sequence[Any]: ...

    def apply_outputs(self, frame: Any, outputs: Sequence[Any]) -> Result: ...


@dataclass(slots=True, eq=False)
class QueuedFrame:
    frame: DeferredFrame
    outputs: Sequence[Any] | None  # None until the model has run.


@dataclass(slots=True)
class _StreamQueue:
    entries: deque[QueuedFrame] = field(default_factory=deque)
    input_count: int = 0


class DeferredQueue:
    """Its frames use none of the executor's capacity, so a slow model delays only their streams. Not thread-safe.

    Attributes:
        ready: The frames whose outputs can be applied, at most one of each stream. By `is_triggered`.
    """

    def __init__(self, stage: DeferredStage) -> None:
        self.stage = stage
        self.batcher: Batcher[QueuedFrame] = Batcher(stage.backend)
        self.ready: tuple[list[QueuedFrame], list[QueuedFrame]] = ([], [])
        self._streams: dict[StreamState, _StreamQueue] = {}
        self._nbytes = 0

    @property
    def is_empty(self) -> bool:
        return not self._streams

    def get_backlogged_streams(self) -> set[StreamState]:
        """Return the streams that must get no further frames, so that memory and latency stay bounded."""
        if self._nbytes > _MAX_TOTAL_BYTES:
            return set(self._streams)
        return {
            stream
            for stream, queue in self._streams.items()
            if len(queue.entries) >= _MAX_STREAM_FRAMES or queue.input_count > self.batcher.backlog_size
        }

    def put_frames(self, frames: Iterable[DeferredFrame]) -> list[DeferredFrame]:
        """Take each stream's frames in order. Returns those that have no inputs and no frame to wait behind."""
        passed = []
        for frame in frames:
            task = frame.result.task
            if not frame.inputs and task.stream not in self._streams:
                passed.append(frame)
                continue
            queue = self._streams.setdefault(task.stream, _StreamQueue())
            queue.entries.append(entry := QueuedFrame(frame, None if frame.inputs else ()))
            queue.input_count += len(frame.inputs)
            self._nbytes += _count_bytes(frame.result)
            if frame.inputs:
                self.batcher.submit(entry, task, frame.inputs)
        return passed

    def complete_batch(self, batch: ModelBatch[QueuedFrame], outputs: Sequence[Any]) -> None:
        for entry, entry_outputs in self.batcher.complete_batch(batch, outputs):
            entry.outputs, task = entry_outputs, entry.frame.result.task
            if self._streams[task.stream].entries[0] is entry:
                self.ready[task.is_triggered].append(entry)

    def take_frames(self, is_triggered: bool) -> list[QueuedFrame]:
        """Call `release_frames` once their results have been passed on."""
        entries = self.ready[is_triggered].copy()
        self.ready[is_triggered].clear()
        return entries

    def release_frames(self, entries: Iterable[QueuedFrame]) -> None:
        for entry in entries:
            result = entry.frame.result
            queue = self._streams[result.task.stream]
            queue.entries.popleft()
            queue.input_count -= len(entry.frame.inputs)
            self._nbytes -= _count_bytes(result)
            if not queue.entries:
                del self._streams[result.task.stream]
            elif (successor := queue.entries[0]).outputs is not None:
                self.ready[successor.frame.result.task.is_triggered].append(successor)


def _count_bytes(result: Result) -> int:
    return result.embedded.cropped.image.nbytes if isinstance(result, FrameResult) else 0
