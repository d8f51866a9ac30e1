"""Run the pipeline's steps in batches, on a pool of worker threads.

decode -> reorder -> gate -> [detector batcher] -> reorder -> crop -> embedding batcher -> reorder -> track
       -> [a deferred stage's batcher -> apply]... -> deliver

No worker waits for another. Each takes whatever is ready at one step, so batches grow with the load, and a lone frame
stays on one thread. Triggered frames go first, and have a spare worker. The refiner's calls are long, so they have
workers of their own too.
"""

import functools
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Protocol

from fewsight.core.detections import CropMode
from fewsight.core.errors import FewsightError
from fewsight.detection.base import ModelDetector
from fewsight.pipeline import stages
from fewsight.pipeline.batcher import Batcher, ModelBatch
from fewsight.pipeline.batches import (
    CroppedFrame,
    DecodedFrame,
    DetectedFrame,
    EmbeddedFrame,
    FrameTask,
    PassThrough,
    Result,
    Task,
)
from fewsight.pipeline.deferred import DeferredQueue, DeferredStage, QueuedFrame
from fewsight.pipeline.ordering import ReorderBuffer
from fewsight.pipeline.pipeline import CROP_STEP, Pipeline
from fewsight.pipeline.stream_state import StreamState

_MAX_STEP_BATCH_SIZE = 32
_MIN_ORDERED_BATCH_SIZE = 4
_ORDERED_STEP_PARALLELISM = 4  # For camera frames, each ordered step takes under a quarter of the CPU time.
_MAX_WAITING_CROPS = 1024  # About 110 MB with the default model.

_Job = Callable[[], None]
_JobFactory = Callable[[bool], _Job]  # Takes a batch from a step's queue, for a value of `is_triggered`.


class TaskSource(Protocol):
    """Frames that wait outside the executor until it has room, so that newer ones can still replace them."""

    waiting_count: int

    def has_tasks(self, is_triggered: bool, excluded_streams: Collection[StreamState]) -> bool: ...

    def take_tasks(
        self, is_triggered: bool, excluded_streams: Collection[StreamState], max_count: int
    ) -> Sequence[FrameTask]: ...


def compute_task_capacity(pipeline: Pipeline, core_count: int) -> int:
    """Return how many tasks in flight keep all cores and the model busy."""
    backend = pipeline.embedder.backend
    if backend.is_accelerated:  # One more batch forms while the others run.
        return (backend.concurrency + 1) * backend.max_batch_size + core_count
    return core_count * max(2, backend.max_batch_size)


class Executor:
    """The owner calls `run_worker` on `thread_count` threads.

    Args:
        pipeline: The steps.
        core_count: How many CPU cores to use.
        source: Where to take frames from. Call `notify_workers` after adding some.
        deliver: Receives the results of the source's tasks, in order for each stream, on a worker's thread.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        core_count: int,
        source: TaskSource | None = None,
        deliver: Callable[[list[Result]], None] = lambda results: None,
    ) -> None:
        self._pipeline, self._source, self._deliver = pipeline, source, deliver
        backend = pipeline.embedder.backend
        self._max_job_count = core_count + backend.concurrency * backend.is_accelerated  # Those only wait for a GPU.
        own_worker_count = sum(stage.backend.concurrency for stage in pipeline.deferred_stages if stage.has_own_workers)
        self.thread_count = self._max_job_count + 1 + own_worker_count
        self.capacity = compute_task_capacity(pipeline, core_count)

        # All of the following is guarded by `_condition`.
        self._condition = threading.Condition(threading.Lock())
        self._submitted: deque[Task] = deque()
        self._futures: dict[Task, Future[Result]] = {}
        self._gate_buffer: ReorderBuffer[DecodedFrame | PassThrough] = ReorderBuffer()
        self._detector_batchers: dict[ModelDetector, Batcher[DecodedFrame]] = {}
        self._crop_buffer: ReorderBuffer[DecodedFrame | DetectedFrame | PassThrough] = ReorderBuffer()
        self._awaiting_gallery: dict[CropMode, list[CroppedFrame]] = {}
        self._embedding_batcher: Batcher[CroppedFrame] = Batcher(backend)
        self._track_buffer: ReorderBuffer[EmbeddedFrame | PassThrough] = ReorderBuffer()
        self._deferred_queues = {stage: DeferredQueue(stage) for stage in pipeline.deferred_stages}
        self._own_worker_queues = [queue for queue in self._deferred_queues.values() if queue.stage.has_own_workers]
        self._task_counts: Counter[StreamState] = Counter()  # Up to the track step.
        self._task_count = self._triggered_count = 0
        self._undecoded_count = self._uncropped_count = 0
        self._job_start_times: dict[int, float] = {}  # By thread id.
        self._prefers_model = self._has_timed_waiter = self._is_closed = False
        self._error: BaseException | None = None

    @property
    def idle_worker_count(self) -> int:
        job_count = len(self._job_start_times)
        for queue in self._own_worker_queues:
            job_count -= queue.batcher.running_count
        return max(0, self._max_job_count - job_count)

    def submit_task(self, task: Task) -> Future[Result]:
        """Return a future for a result that `deliver` does not get. The caller bounds its tasks in flight."""
        future: Future[Result] = Future()
        with self._condition:  # One critical section, so that the workers cannot return before the task is queued.
            if self._error or self._is_closed:
                raise FewsightError("the pipeline has stopped") from self._error
            self._futures[task] = future
            self._enqueue_tasks([task])
        return future

    def submit_for_delivery(self, tasks: Sequence[Task]) -> None:
        with self._condition:
            self._enqueue_tasks(tasks)

    def notify_workers(self) -> None:
        with self._condition:
            self._notify_if_needed()

    def close(self) -> None:
        """Let the workers finish all tasks, the source's included, and then return."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()

    def get_longest_job_s(self) -> float:
        with self._condition:
            now = time.monotonic()
            return now - min(self._job_start_times.values(), default=now)

    def run_worker(self) -> None:
        """If a job raises, so do this call and all futures, and the other workers return."""
        try:
            while job := self._wait_for_job():
                job()
                del job  # It holds the batch.
        except BaseException as error:
            self._fail_tasks(error)
            raise

    def _fail_tasks(self, error: BaseException) -> None:
        with self._condition:
            self._error, futures, self._futures = error, self._futures, {}
            self._job_start_times.pop(threading.get_ident(), None)
            self._condition.notify_all()
        for future in futures.values():
            future.set_exception(error)

    def _enqueue_tasks(self, tasks: Sequence[Task]) -> None:
        self._count_tasks(tasks)
        self._submitted += tasks
        self._notify_if_needed()

    def _wait_for_job(self) -> _Job | None:
        thread_id = threading.get_ident()
        with self._condition:
            self._job_start_times.pop(thread_id, None)
            while not self._error:
                if ready := self._find_ready_step():
                    create_job, is_triggered = ready
                    job = create_job(is_triggered)
                    self._job_start_times[thread_id] = time.monotonic()
                    self._notify_if_needed()
                    return job
                if self._is_closed and not self._has_tasks():
                    self._condition.notify_all()
                    break
                if (deadline := self._get_unwatched_deadline()) is None:
                    self._condition.wait()
                else:
                    self._has_timed_waiter = True
                    self._condition.wait(deadline - time.monotonic())
                    self._has_timed_waiter = False
        return None

    def _has_tasks(self) -> bool:
        is_deferred = not all(queue.is_empty for queue in self._deferred_queues.values())
        return bool(self._task_count or is_deferred or (self._source and self._source.waiting_count))

    def _notify_if_needed(self) -> None:
        """Wake one worker, which in turn wakes another if work remains."""
        if self._find_ready_step() or self._get_unwatched_deadline() is not None:
            self._condition.notify()

    def _get_unwatched_deadline(self) -> float | None:
        if self._has_timed_waiter or not self.idle_worker_count:
            return None
        deadlines = [batcher.get_deadline() for batcher in self._detector_batchers.values()]
        return min(filter(None, [self._embedding_batcher.get_deadline(), *deadlines]), default=None)

    def _find_ready_step(self) -> tuple[_JobFactory, bool] | None:
        has_triggered = self._triggered_count or (self._source and self._source.has_tasks(True, ()))
        if has_triggered and (create_job := self._find_step(True)):
            return create_job, True
        for queue in self._own_worker_queues:
            if queue.batcher.has_batch(False, is_more_expected=False):
                return functools.partial(self._create_deferred_job, queue), False
        if self.idle_worker_count and (create_job := self._find_step(False)):
            return create_job, False
        return None

    def _find_step(self, is_triggered: bool) -> _JobFactory | None:
        """Later steps go first. Decoding and the models alternate, so that neither starves the other."""
        for queue in self._deferred_queues.values():
            if queue.ready[is_triggered]:
                return functools.partial(self._create_apply_job, queue)
        if self._track_buffer.ready[is_triggered]:
            return self._create_track_job
        if self._crop_buffer.ready[is_triggered] and (is_triggered or self._has_room_for_crops()):
            return self._create_crop_job
        can_decode = bool(self._submitted and not is_triggered) or self._count_admissible(is_triggered) > 0
        if self._prefers_model or not can_decode:
            is_more_expected = can_decode or self._uncropped_count > 0
            if self._embedding_batcher.has_batch(is_triggered, is_more_expected=is_more_expected):
                return self._create_embed_job
            for detector, batcher in self._detector_batchers.items():
                if batcher.has_batch(is_triggered, is_more_expected=can_decode or self._undecoded_count > 0):
                    return functools.partial(self._create_detect_job, detector)
            for queue in self._deferred_queues.values():  # Their inputs are rare, so a partial batch never waits.
                if queue.batcher.has_batch(is_triggered, is_more_expected=False):
                    return functools.partial(self._create_deferred_job, queue)
        return self._create_decode_job if can_decode else None

    def _has_room_for_crops(self) -> bool:
        return self._embedding_batcher.waiting_input_count < _MAX_WAITING_CROPS

    def _get_blocked_streams(self) -> set[StreamState]:
        """Return the streams with a long wait ahead. They get no further frames, and use none of `capacity`."""
        streams = self._embedding_batcher.get_backlogged_streams()
        for frames in self._awaiting_gallery.values():
            streams.update(frame.task.stream for frame in frames)
        for queue in self._deferred_queues.values():
            streams |= queue.get_backlogged_streams()
        return streams

    def _count_admissible(self, is_triggered: bool) -> int:
        """Return how many tasks may be taken from the source now."""
        if not (self._source and self._source.waiting_count):
            return 0
        blocked_streams = self._get_blocked_streams()
        if not self._source.has_tasks(is_triggered, blocked_streams):
            return 0
        if is_triggered:
            return self.capacity - self._triggered_count
        if not self._has_room_for_crops():
            return 0
        return self.capacity - self._task_count + sum([self._task_counts[stream] for stream in blocked_streams])

    def _compute_decode_batch_size(self, waiting_count: int) -> int:
        """Leave an equal part to each worker, because a worker processes its batch serially."""
        return min(_MAX_STEP_BATCH_SIZE, math.ceil(waiting_count / self._max_job_count))

    def _compute_ordered_batch_size(self) -> int:
        """A batch excludes its streams from other workers, so one with all streams would serialize the step."""
        stream_count = math.ceil(len(self._task_counts) / min(self._max_job_count, _ORDERED_STEP_PARALLELISM))
        return min(max(stream_count, _MIN_ORDERED_BATCH_SIZE), _MAX_STEP_BATCH_SIZE)

    def _count_tasks(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            self._task_counts[task.stream] += 1
            self._triggered_count += task.is_triggered
        self._task_count += len(tasks)
        self._undecoded_count += len(tasks)
        self._uncropped_count += len(tasks)

    def _create_decode_job(self, is_triggered: bool) -> _Job:
        tasks: Sequence[Task]
        if self._submitted and not is_triggered:
            tasks = [self._submitted.popleft() for _ in range(self._compute_decode_batch_size(len(self._submitted)))]
        else:
            assert self._source
            max_count = min(
                self._count_admissible(is_triggered), self._compute_decode_batch_size(self._source.waiting_count)
            )
            tasks = self._source.take_tasks(is_triggered, self._get_blocked_streams(), max_count)
            self._count_tasks(tasks)
        self._prefers_model = True
        return functools.partial(self._decode, tasks)

    def _decode(self, tasks: Sequence[Task]) -> None:
        items = self._pipeline.run_decode_step(tasks)
        model_frames = []
        with self._condition:
            for item in map(stages.gate_frame, self._gate_buffer.pass_in_order(items)):
                if (
                    isinstance(item, DecodedFrame)
                    and isinstance(item.detector, ModelDetector)
                    and not item.is_unchanged
                ):
                    model_frames.append((item, item.detector))
                else:
                    self._undecoded_count -= 1
                    self._crop_buffer.put(item)
        if model_frames:
            self._submit_to_detectors(model_frames)

    def _submit_to_detectors(self, frames: Sequence[tuple[DecodedFrame, ModelDetector]]) -> None:
        inputs = [detector.preprocess(frame.image) for frame, detector in frames]
        with self._condition:
            self._undecoded_count -= len(frames)
            for (frame, detector), pixels in zip(frames, inputs, strict=True):
                if detector not in self._detector_batchers:
                    self._detector_batchers[detector] = Batcher(detector.backend)
                self._detector_batchers[detector].submit(frame, frame.task, [pixels])

    def _create_detect_job(self, detector: ModelDetector, is_triggered: bool) -> _Job:
        self._prefers_model = False
        return functools.partial(self._detect, detector, self._detector_batchers[detector].take_batch(is_triggered))

    def _detect(self, detector: ModelDetector, batch: ModelBatch[DecodedFrame]) -> None:
        start_time = time.perf_counter()
        outputs = detector.run_batch(batch.inputs)
        with self._condition:
            completed = self._detector_batchers[detector].complete_batch(batch, outputs)
        detected = [stages.detect_objects(frame, frame_outputs) for frame, (frame_outputs,) in completed]
        self._pipeline.record_duration(CROP_STEP, start_time)
        with self._condition:
            for item in detected:
                self._crop_buffer.put(item)

    def _create_crop_job(self, is_triggered: bool) -> _Job:
        return functools.partial(self._crop, self._crop_buffer.take(is_triggered, self._compute_ordered_batch_size()))

    def _crop(self, items: Sequence[DecodedFrame | DetectedFrame | PassThrough]) -> None:
        cropped = self._pipeline.run_crop_step(items)
        with self._condition:
            self._crop_buffer.release(items)
            self._uncropped_count -= len(items)
            for item in cropped:
                if not isinstance(item, CroppedFrame):
                    self._track_buffer.put(item)
                elif self._pipeline.classifiers.is_loaded(item.crop_mode):
                    self._submit_crops(item)
                else:
                    self._await_gallery(item)

    def _await_gallery(self, frame: CroppedFrame) -> None:
        """Hold a frame while another thread embeds the gallery for its crop mode, which can take many seconds."""
        if frame.crop_mode not in self._awaiting_gallery:
            threading.Thread(target=self._load_gallery, args=(frame.crop_mode,), name="gallery", daemon=True).start()
        self._awaiting_gallery.setdefault(frame.crop_mode, []).append(frame)

    def _load_gallery(self, crop_mode: CropMode) -> None:
        try:
            with suppress(FewsightError):  # The classify stage raises it again, as each frame's error.
                self._pipeline.classifiers.get_classifier(crop_mode)
        except BaseException as error:  # Otherwise the workers would wait forever for the held frames.
            self._fail_tasks(error)
            raise
        with self._condition:
            for frame in self._awaiting_gallery.pop(crop_mode):
                self._submit_crops(frame)
            self._notify_if_needed()

    def _submit_crops(self, frame: CroppedFrame) -> None:
        if frame.new_crops:
            self._embedding_batcher.submit(frame, frame.task, [crop.pixels for crop in frame.new_crops])
        else:
            self._track_buffer.put(EmbeddedFrame(frame.task, frame, ()))

    def _create_embed_job(self, is_triggered: bool) -> _Job:
        self._prefers_model = False
        batch = self._embedding_batcher.take_batch(is_triggered)
        has_other_work = self._job_start_times or self._embedding_batcher.waiting_input_count or self._uncropped_count
        is_idle = not (has_other_work or (self._source and self._source.waiting_count))
        return functools.partial(self._embed, batch, is_idle)

    def _embed(self, batch: ModelBatch[CroppedFrame], is_idle: bool) -> None:
        embeddings = self._pipeline.run_embed_step(batch.inputs, is_idle=is_idle)
        with self._condition:
            for frame, frame_embeddings in self._embedding_batcher.complete_batch(batch, embeddings):
                self._track_buffer.put(EmbeddedFrame(frame.task, frame, frame_embeddings))

    def _create_track_job(self, is_triggered: bool) -> _Job:
        return functools.partial(self._track, self._track_buffer.take(is_triggered, self._compute_ordered_batch_size()))

    def _track(self, items: Sequence[EmbeddedFrame | PassThrough]) -> None:
        triggered_count = self._forward_results(self._pipeline.run_track_step(items), self._pipeline.deferred_stages)
        with self._condition:
            self._track_buffer.release(items)
            self._task_count -= len(items)
            self._triggered_count -= triggered_count
            for item in items:
                stream = item.task.stream
                self._task_counts[stream] -= 1
                if not self._task_counts[stream]:
                    self._task_counts.pop(stream)

    def _create_deferred_job(self, queue: DeferredQueue, is_triggered: bool) -> _Job:
        batch = queue.batcher.take_batch(is_triggered)
        is_idle = not (self._job_start_times or self._task_count or queue.batcher.waiting_input_count)
        self._prefers_model = False
        return functools.partial(self._run_deferred, queue, batch, is_idle)

    def _run_deferred(self, queue: DeferredQueue, batch: ModelBatch[QueuedFrame], is_idle: bool) -> None:
        outputs = self._pipeline.run_deferred_step(queue.stage, batch.inputs, is_idle=is_idle)
        with self._condition:
            queue.complete_batch(batch, outputs)

    def _create_apply_job(self, queue: DeferredQueue, is_triggered: bool) -> _Job:
        return functools.partial(self._apply_outputs, queue, queue.take_frames(is_triggered))

    def _apply_outputs(self, queue: DeferredQueue, entries: Sequence[QueuedFrame]) -> None:
        results = [queue.stage.apply_outputs(entry.frame, entry.outputs or ()) for entry in entries]
        all_stages = self._pipeline.deferred_stages
        triggered_count = self._forward_results(results, all_stages[all_stages.index(queue.stage) + 1 :])
        with self._condition:
            queue.release_frames(entries)
            self._triggered_count -= triggered_count

    def _forward_results(self, results: list[Result], deferred_stages: Sequence[DeferredStage]) -> int:
        """Deliver the results that wait for none of the stages. Returns how many of them were triggered."""
        for stage in deferred_stages:
            frames = [stage.select_inputs(result) for result in results]
            with self._condition:
                if stage not in self._deferred_queues:
                    self._deferred_queues[stage] = DeferredQueue(stage)
                frames = self._deferred_queues[stage].put_frames(frames)
            results = [stage.apply_outputs(frame, ()) for frame in frames]
        if results:
            self._deliver(self._resolve_futures(results) if self._futures else results)
        return sum([result.task.is_triggered for result in results]) if self._triggered_count else 0

    def _resolve_futures(self, results: Iterable[Result]) -> list[Result]:
        """Return the results that have no future."""
        with self._condition:
            futures = [(self._futures.pop(result.task, None), result) for result in results]
        for future, result in futures:
            if future:
                future.set_result(result)
        return [result for future, result in futures if not future]
