"""A reorder buffer for the steps that must receive each stream's tasks in order."""

from collections import deque
from collections.abc import Iterable
from typing import Generic, Protocol, TypeVar

from fewsight.pipeline.batches import Task
from fewsight.pipeline.stream_state import StreamState


class _HasTask(Protocol):
    @property
    def task(self) -> Task: ...


Item = TypeVar("Item", bound=_HasTask)


class ReorderBuffer(Generic[Item]):
    """An item is ready once its stream's previous one is released. So no two of a stream are ever out together.

    Not thread-safe. `ready` has a queue for each value of `is_triggered`.
    """

    def __init__(self) -> None:
        self.ready: tuple[deque[Item], deque[Item]] = (deque(), deque())
        self._held: dict[tuple[StreamState, int], Item] = {}

    def put(self, item: Item) -> None:
        task = item.task
        if task.index == task.stream.next_indices.get(self, 0):
            self.ready[task.is_triggered].append(item)
        else:
            self._held[task.stream, task.index] = item

    def pass_in_order(self, items: Iterable[Item]) -> list[Item]:
        """Put, take and release at once, for a step that its caller runs under its lock."""
        passed = []
        for item in items:
            task = item.task
            stream, index = task.stream, task.index
            if index != stream.next_indices.get(self, 0):
                self._held[stream, index] = item
                continue
            passed.append(item)
            while self._held and (successor := self._held.pop((stream, index + 1), None)):
                passed.append(successor)
                index += 1
            stream.next_indices[self] = index + 1
        return passed

    def take(self, is_triggered: bool, max_count: int) -> list[Item]:
        queue = self.ready[is_triggered]
        return [queue.popleft() for _ in range(min(max_count, len(queue)))]

    def release(self, items: Iterable[Item]) -> None:
        for item in items:
            task = item.task
            task.stream.next_indices[self] = task.index + 1
            if self._held and (successor := self._held.pop((task.stream, task.index + 1), None)):
                self.ready[successor.task.is_triggered].append(successor)
