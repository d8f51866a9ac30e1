"""Run image and video files through the pipeline on all cores, and yield their results in order."""

import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from fewsight.core.errors import BadFrame, FewsightError
from fewsight.core.events import Event, TrackedObject
from fewsight.core.messages import serialize_event, serialize_object
from fewsight.imaging.file_discovery import is_image_file, is_video_file, walk_files
from fewsight.imaging.frame import Frame
from fewsight.imaging.io import read_bytes
from fewsight.imaging.video import VideoReader
from fewsight.pipeline.batches import EndResult, EndTask, FrameError, FrameResult, FrameTask, Result, Task
from fewsight.pipeline.executor import Executor
from fewsight.pipeline.pipeline import Pipeline
from fewsight.pipeline.scan_recorder import ScanRecorder
from fewsight.pipeline.transductive import classify_together, list_still_queries
from fewsight.utils.system import count_usable_cores

ScanMessage = dict[str, Any]  # One line of `scan --json`.

_MAX_BYTES_IN_FLIGHT = 256 * 2**20

log = logging.getLogger(__name__)


class ScanResult(Struct, frozen=True):
    """The result of a still, or of one frame of a video, or an error of either."""

    path: str
    objects: Sequence[TrackedObject] = ()
    events: Sequence[Event] = ()
    error: str | None = None
    video_frame: Frame | None = None
    frame_rate: float = 0

    def serialize(self) -> ScanMessage:
        message: ScanMessage = {"path": self.path}
        if self.video_frame:
            message |= {"frame": self.video_frame.seq, "time": self.video_frame.time}
        if self.error:
            message["error"] = self.error
        else:
            message["objects"] = [serialize_object(tracked_object) for tracked_object in self.objects]
        if self.events:
            message["events"] = [serialize_event(event) for event in self.events]
        return message


class _FileTask(NamedTuple):
    path: str
    task: Task
    frame_rate: float = 0


def list_media_files(paths: Iterable[str]) -> list[str]:
    """Replace each directory by the images and videos under it."""
    files = []
    for path in paths:
        if not os.path.isdir(path):
            files.append(path)
            continue
        try:
            for file in walk_files(path):
                if is_image_file(file) or is_video_file(file):
                    files.append(file)
                else:
                    log.warning("skipped %s: not an image or video", file)
        except OSError as error:
            raise FewsightError(f"cannot list {error.filename}: {error.strerror}") from error
    if not files:
        raise FewsightError("found no images or videos there")
    return files


def scan_files(
    pipeline: Pipeline,
    files: Iterable[str],
    camera: str,
    core_count: int | None = None,
    *,
    recorder: ScanRecorder | None = None,
) -> Iterator[ScanResult]:
    """Use the settings of `camera`. A video's last frame also has the events that end its tracks."""
    previous = None
    for file_task, result in _process_files(pipeline, files, camera, core_count):
        events = _record_result(recorder, file_task, result)
        if isinstance(result, EndResult):
            previous = previous and replace(previous, events=[*previous.events, *events])
            continue
        if previous:
            yield previous
        frame = result.task.frame
        previous = ScanResult(
            path=file_task.path,
            objects=result.objects if isinstance(result, FrameResult) else (),
            events=events,
            error=result.error if isinstance(result, FrameError) else None,
            video_frame=frame if frame.seq is not None else None,
            frame_rate=file_task.frame_rate,
        )
    if previous:
        yield previous


def scan_stills_together(
    pipeline: Pipeline, files: Iterable[str], camera: str, *, recorder: ScanRecorder | None = None
) -> Iterator[ScanResult]:
    """Classify stills transductively: each object has others of the set in its query window."""
    results, queries_by_image = [], []
    for file_task, result in _process_files(pipeline, files, camera):
        results.append(ScanResult(file_task.path, error=result.error if isinstance(result, FrameError) else None))
        queries_by_image.append(list_still_queries(pipeline, result) if isinstance(result, FrameResult) else [])
    for scan_result, objects in zip(results, classify_together(pipeline, camera, queries_by_image), strict=True):
        if recorder:
            recorder.record_still(scan_result.path, objects)
        yield replace(scan_result, objects=[tracked for tracked, _ in objects])


def _record_result(recorder: ScanRecorder | None, file_task: _FileTask, result: Result) -> list[Event]:
    """Return the events of a video's result, completed by `recorder` if there is one."""
    if result.task.stream.is_still:
        if recorder and isinstance(result, FrameResult):
            recorder.record_still(file_task.path, result.list_object_crops())
        return []
    records = [] if isinstance(result, FrameError) else result.events
    if recorder is None:
        return [record.event for record in records]
    if isinstance(result.task, FrameTask) and (frame := result.task.frame).seq is not None:
        if frame.seq == 0:
            recorder.start_video(file_task.path)
        recorder.advance_video(frame.time + 1 / file_task.frame_rate)
    return recorder.record_events(records)


def _process_files(
    pipeline: Pipeline, files: Iterable[str], camera: str, core_count: int | None = None
) -> Iterator[tuple[_FileTask, Result]]:
    executor = Executor(pipeline, core_count or count_usable_cores())
    in_flight: deque[tuple[_FileTask, Future[Result], int]] = deque()
    bytes_in_flight = 0
    with ThreadPoolExecutor(executor.thread_count, "worker") as pool:
        try:
            for _ in range(executor.thread_count):
                pool.submit(executor.run_worker)
            for file_task in (task for path in files for task in _read_file(pipeline, path, camera)):
                nbytes = file_task.task.frame.nbytes if isinstance(file_task.task, FrameTask) else 0
                in_flight.append((file_task, executor.submit_task(file_task.task), nbytes))
                bytes_in_flight += nbytes
                while len(in_flight) > 2 * executor.capacity or bytes_in_flight > _MAX_BYTES_IN_FLIGHT:
                    oldest, future, nbytes = in_flight.popleft()
                    bytes_in_flight -= nbytes
                    yield oldest, future.result()
            for file_task, future, _ in in_flight:
                yield file_task, future.result()
        finally:
            executor.close()


def _read_file(pipeline: Pipeline, path: str, camera: str) -> Iterator[_FileTask]:
    is_still = not is_video_file(path)
    stream, error = pipeline.create_stream(camera, is_still=is_still), None
    try:
        if is_still:
            yield _FileTask(path, FrameTask.create(stream, Frame(path, read_bytes(path))))
        else:
            video = VideoReader(path)
            for index, (seconds, image) in enumerate(video):
                yield _FileTask(path, FrameTask.create(stream, Frame(path, image, index, seconds)), video.frame_rate)
            error = video.damage
    except BadFrame as read_error:
        error = str(read_error)
    if not is_still:
        yield _FileTask(path, EndTask.create(stream, "stopped"))
    if error:
        yield _FileTask(path, FrameTask.create(stream, Frame(path, error=error)))
