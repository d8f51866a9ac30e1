"""Turn the pipeline's results into messages, counts and previews."""

import functools
import time
from collections.abc import Sequence

from fewsight.core.messages import AnswerMessage, ResultMessage, serialize_object
from fewsight.imaging.frame import Frame
from fewsight.pipeline.batches import EndResult, FrameError, FrameResult, Result
from fewsight.pipeline.pipeline import Pipeline
from fewsight.server.camera_registry import CameraRegistry, CameraState
from fewsight.server.camera_status import create_status, merge_statuses
from fewsight.server.event_service import EventService
from fewsight.server.preview_cache import PreviewCache
from fewsight.server.publisher import MessagePublisher
from fewsight.server.station_aggregator import StationAggregator
from fewsight.server.timers import TimerQueue
from fewsight.server.triggers import TriggerManager
from fewsight.sinks.message import MessageKind
from fewsight.utils.histogram import DurationHistogram

_LATENCY_MEAN_FRAMES = 10


class ResultDispatcher:
    """The consumers of results. `deliver_results` runs on the workers' threads, and does no I/O that can block."""

    def __init__(
        self,
        pipeline: Pipeline,
        cameras: CameraRegistry,
        publisher: MessagePublisher,
        events: EventService,
        timers: TimerQueue,
    ) -> None:
        self._cameras, self._publisher, self._event_writer = cameras, publisher, events.writer
        self.latencies = DurationHistogram()
        self.previews = PreviewCache()
        self.stations = StationAggregator(pipeline, timers, events)
        self.triggers = TriggerManager(timers, self._add_results, functools.partial(publisher.publish, "answer"))

    def deliver_results(self, results: Sequence[Result]) -> None:
        now = time.perf_counter()
        messages: list[tuple[MessageKind, ResultMessage]] = []
        previews, latencies_s = [], []
        for result in results:
            if isinstance(result, EndResult):
                continue
            frame = result.task.frame
            camera = self._cameras.get_camera(frame.camera)
            assert camera  # One with pending frames is never evicted.
            camera.counts.processed += 1
            if isinstance(result, FrameError):
                camera.counts.invalid += 1
                messages.append(("result", create_error_message(frame, result.error)))
                continue
            latencies_s.append(latency_s := now - frame.arrival_time)
            messages.append(("result", message := _create_result_message(result, latency_s)))
            previews.append((frame, result.embedded.cropped.crop_mode, message["objects"]))
            _update_camera(camera, result, latency_s)
        # Before publishing, so that a client that has a result also finds it in the metrics and previews.
        self.latencies.add_durations(latencies_s)
        self.previews.add_frames(previews)
        self._publisher.publish_batch(messages)

        for result in results:
            if isinstance(result, EndResult):
                if result.task.releases_window:
                    self.previews.remove_frame(result.task.stream.camera)
            elif result.task.is_triggered:
                self.triggers.handle_result(result)
            if not isinstance(result, FrameError):
                for record in result.events:
                    self.stations.add_event(result.task.stream.camera, record)

    def close(self) -> None:
        """Publish all pending events, and answer all waiting triggers."""
        self.stations.flush_events()
        self._event_writer.flush()
        self.triggers.expire_all()

    def _add_results(self, answer: AnswerMessage, results: dict[str, FrameResult]) -> None:
        cameras = filter(None, map(self._cameras.get_camera, results))
        status = merge_statuses(answer["camera"], [create_status(camera) for camera in cameras])
        answer["status"], answer["duplicate"] = status["status"], status["duplicate"]
        if result := results.get(answer["camera"]):
            answer["seq"], answer["time"] = result.task.frame.seq, result.task.frame.time
            answer["objects"] = [serialize_object(tracked_object) for tracked_object in result.objects]
        else:
            objects_by_camera = {name: view.objects for name, view in results.items()}
            answer["objects"] = self.stations.fuse_objects(answer["camera"], objects_by_camera)
        if warnings := [view.warning for view in results.values() if view.warning]:
            answer["warning"] = "; ".join(warnings)


def create_error_message(frame: Frame, error: str) -> ResultMessage:
    message: ResultMessage = {"camera": frame.camera, "seq": frame.seq, "error": error}
    if frame.trigger is not None:
        message["trigger"] = frame.trigger
    return message


def _create_result_message(result: FrameResult, latency_s: float) -> ResultMessage:
    frame = result.task.frame
    message: ResultMessage = {
        "camera": frame.camera,
        "seq": frame.seq,
        "time": frame.time,
        "latency_ms": latency_s * 1000,
        "objects": [serialize_object(tracked_object) for tracked_object in result.objects],
    }
    if frame.boxes and (warning := result.warning):
        message["warning"] = warning
    if frame.trigger is not None:
        message["trigger"] = frame.trigger
    return message


def _update_camera(camera: CameraState, result: FrameResult, latency_s: float) -> None:
    cropped, counts = result.embedded.cropped, camera.counts
    if cropped.observations and not cropped.new_crops:
        counts.gated += 1
    camera.health.record_image(cropped.image, result.task.frame.arrival_time)
    camera.mean_latency_ms += (latency_s * 1000 - camera.mean_latency_ms) / min(counts.processed, _LATENCY_MEAN_FRAMES)
    for record in result.events:
        if record.event.event == "appeared":
            counts.unknown_objects += record.event.verdict.unknown
            counts.known_objects += not record.event.verdict.unknown
