"""Form one model's batches from the requests of all streams."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from fewsight.inference.backends import Backend
from fewsight.pipeline.batches import Task
from fewsight.pipeline.stream_state import StreamState

Item = TypeVar("Item")

_BACKLOG_ROUNDS = 2  # A request is a backlog if it would fill all of the backend's concurrent batches this often.


@dataclass(slots=True, eq=False)
class _Request(Generic[Item]):
    item: Item
    stream: StreamState
    inputs: Sequence[Any]
    deadline: float
    outputs: list[Any]
    taken_count: int = 0
    completed_count: int = 0


@dataclass(slots=True)
class ModelBatch(Generic[Item]):
    inputs: list[Any] = field(default_factory=list)
    parts: list[tuple[_Request[Item], int, int]] = field(default_factory=list)  # With a start and an input count.


class Batcher(Generic[Item]):
    """Batches are limited in inputs, and requests take turns, so a frame with many crops delays no other by much.

    Not thread-safe. Triggered requests have batches of their own.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.backlog_size = _BACKLOG_ROUNDS * backend.concurrency * backend.max_batch_size
        self._queues: tuple[deque[_Request[Item]], deque[_Request[Item]]] = (deque(), deque())  # By `is_triggered`.
        self._backlogs: set[_Request[Item]] = set()
        self.running_count = 0
        self.waiting_input_count = 0

    def submit(self, item: Item, task: Task, inputs: Sequence[Any]) -> None:
        """`complete_batch` returns `item` once all of `inputs` have run."""
        deadline = time.monotonic() + self._backend.batch_timeout_s
        request = _Request(item, task.stream, inputs, deadline, [None] * len(inputs))
        self._queues[task.is_triggered].append(request)
        self.waiting_input_count += len(inputs)
        if len(inputs) > self.backlog_size:
            self._backlogs.add(request)

    def get_backlogged_streams(self) -> set[StreamState]:
        return {request.stream for request in self._backlogs}

    def get_deadline(self) -> float | None:
        """Return the `time.monotonic` time at which a partial batch is due, if one could start."""
        queue = self._queues[False]
        return queue[0].deadline if queue and self.running_count < self._backend.concurrency else None

    def has_batch(self, is_triggered: bool, *, is_more_expected: bool) -> bool:
        """A partial batch waits only while more requests are expected, and only until its deadline."""
        queue = self._queues[is_triggered]
        if not queue or self.running_count >= self._backend.concurrency:
            return False
        is_full = self.waiting_input_count >= self._backend.max_batch_size
        return is_triggered or is_full or not is_more_expected or time.monotonic() >= queue[0].deadline

    def take_batch(self, is_triggered: bool) -> ModelBatch[Item]:
        queue, max_size = self._queues[is_triggered], self._backend.max_batch_size
        batch: ModelBatch[Item] = ModelBatch()
        while queue and len(batch.inputs) < max_size:
            request = queue.popleft()
            inputs = request.inputs[request.taken_count : request.taken_count + max_size - len(batch.inputs)]
            batch.inputs += inputs
            batch.parts.append((request, request.taken_count, len(inputs)))
            request.taken_count += len(inputs)
            if remaining_count := len(request.inputs) - request.taken_count:
                queue.append(request)
            if remaining_count <= self.backlog_size:
                self._backlogs.discard(request)
        self.waiting_input_count -= len(batch.inputs)
        self.running_count += 1
        return batch

    def complete_batch(self, batch: ModelBatch[Item], outputs: Sequence[Any]) -> list[tuple[Item, list[Any]]]:
        """Return the items that are now complete, each with the outputs for all of its inputs."""
        self.running_count -= 1
        completed, offset = [], 0
        for request, start, count in batch.parts:
            request.outputs[start : start + count] = outputs[offset : offset + count]
            request.completed_count += count
            offset += count
            if request.completed_count == len(request.inputs):
                completed.append((request.item, request.outputs))
        return completed
