"""The daemon's operations on frames, cameras and settings. Receivers, HTTP routes and MQTT commands call these."""

import functools
import logging
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from fewsight.config.limits import MAX_CAMERAS
from fewsight.config.runtime_config import RuntimeConfig, to_json_data
from fewsight.config.settings import Settings
from fewsight.core.errors import BadFrame
from fewsight.core.geometry import Box
from fewsight.core.messages import AnswerMessage, EventMessage
from fewsight.imaging.frame import Frame
from fewsight.pipeline.batches import FrameError, FrameResult, FrameTask
from fewsight.pipeline.executor import Executor, compute_task_capacity
from fewsight.pipeline.pipeline import Pipeline
from fewsight.pipeline.stream_state import StreamState
from fewsight.server.camera_registry import CameraRegistry, CameraState
from fewsight.server.camera_status import CameraStatusMonitor, create_status
from fewsight.server.delivery import ResultDispatcher, create_error_message
from fewsight.server.event_service import EventService
from fewsight.server.frame_queue import FrameQueue
from fewsight.server.gallery_service import GalleryService
from fewsight.server.gallery_watcher import watch_gallery
from fewsight.server.metrics import MetricsCollector
from fewsight.server.publisher import MessagePublisher
from fewsight.server.timers import TimerQueue
from fewsight.sinks.base import Sink
from fewsight.sinks.message import OutboundMessage
from fewsight.sinks.registry import SinkContext, create_sink
from fewsight.utils.system import count_usable_cores

_MAINTENANCE_INTERVAL_S = 0.5
_UPLOAD_CAMERA_NAME = "upload"

log = logging.getLogger(__name__)


class RecognitionService:
    """Thread-safe. The daemon runs its `run_*` methods on threads.

    Args:
        settings: They must have a state directory.
        publisher: For all outgoing messages.
        endpoints: The frame sources, for the status.
        handle_command: Receives this service and each command that arrives through a sink.

    Attributes:
        gallery: Operations on the gallery and on unknown groups.
        events: The event store, its history and corrections.
        previews: The last frames.
    """

    def __init__(
        self,
        settings: Settings,
        publisher: MessagePublisher,
        endpoints: Sequence[str],
        handle_command: Callable[["RecognitionService", str, bytes], None],
    ) -> None:
        self._publisher, self._endpoints = publisher, endpoints
        self._runtime_config, self._settings_lock = RuntimeConfig(settings), threading.Lock()
        # Cores that seem idle to the executor are not, if the daemon also decodes its own cameras.
        low_latency = all(camera.source is None for camera in settings.cameras.values())
        self._pipeline = pipeline = Pipeline(
            self._runtime_config.settings, low_latency=low_latency, allow_empty_gallery=True
        )
        assert settings.state
        assert pipeline.unknown_clusterer
        self._clusterer = pipeline.unknown_clusterer
        self.events = EventService(pipeline, self._clusterer, publisher)
        configured = {*settings.cameras, *(name for station in settings.stations.values() for name in station.cameras)}
        self._cameras = CameraRegistry(self._create_stream, configured)
        self._timers = TimerQueue()
        self._dispatcher = ResultDispatcher(pipeline, self._cameras, publisher, self.events, self._timers)
        core_count = count_usable_cores()
        self._frame_queue = FrameQueue(max_lossless_count=2 * compute_task_capacity(pipeline, core_count))
        self._executor = Executor(pipeline, core_count, self._frame_queue, self._dispatcher.deliver_results)
        self._status_monitor = CameraStatusMonitor(self._cameras, publisher)
        context = SinkContext(functools.partial(handle_command, self), self.list_statuses)
        self.sinks: Sequence[Sink] = [create_sink(name, sink, context) for name, sink in settings.sinks.items()]
        self.events.attach_sinks(self.sinks)
        self._metrics = MetricsCollector(pipeline, self._cameras, self._dispatcher, self.events, self.sinks)
        self.gallery, self.previews = GalleryService(pipeline), self._dispatcher.previews
        self.worker_count = self._executor.thread_count
        self._timers.call_periodically(_MAINTENANCE_INTERVAL_S, self._run_maintenance)
        embedder = pipeline.embedder
        log.info("model %s on %s, %d cores", embedder.origin, embedder.backend.name, core_count)
        self._warn_of_missing_labels()

    # Threads and shutdown.

    def run_worker(self) -> None:
        self._executor.run_worker()

    def run_timers(self) -> None:
        self._timers.run()

    def run_gallery_watcher(self, stop_event: threading.Event) -> None:
        watch_gallery(self._pipeline.classifiers, stop_event)

    def get_longest_job_s(self) -> float:
        return self._executor.get_longest_job_s()

    def stop_input(self) -> None:
        """The first step of shutdown: unblock the receivers, and stop the timers."""
        self._frame_queue.remove_limits()
        self._timers.close()

    def stop_workers(self) -> None:
        """Once the receivers have returned: the workers process the queued frames, and return."""
        self._executor.close()

    def close(self) -> None:
        """Once the workers have returned: end all tracks, and publish what is pending."""
        end_tasks = self._cameras.create_end_tasks("stopped")
        self._dispatcher.deliver_results([self._pipeline.process_task(task) for task in end_tasks])
        self._dispatcher.close()
        counts = ", ".join(f"{count} {name}" for name, count in self._cameras.compute_total_counts().items())
        log.info("stopped: %s", counts or "no frames were received")

    def _create_stream(self, camera: str) -> StreamState:
        stream = self._pipeline.create_stream(camera)
        self.events.attach_tracker(camera, stream.identity_tracker)
        return stream

    def _run_maintenance(self) -> None:
        self._executor.submit_for_delivery(self._cameras.create_end_tasks("silent"))
        self._status_monitor.publish_changes(self._pipeline.settings)
        self.events.writer.publish_overdue()
        self.previews.evict_expired()

    # Frames and triggers.

    def enqueue_frames(self, frames: Sequence[Frame], senders: Sequence[Hashable], is_lossless: bool) -> None:
        """Blocks while there is no room for a lossless or triggered frame."""
        accepted, assign_frame = [], self._dispatcher.triggers.assign_frame
        for frame, camera in zip(frames, self._cameras.register_frames(frames, senders), strict=True):
            if camera:
                accepted.append((camera, frame, assign_frame(frame) or frame.trigger is not None))
            else:
                error = f"over the limit of {MAX_CAMERAS} cameras at once"
                self._publisher.publish("result", create_error_message(frame, error))
        self._frame_queue.put_frames(
            accepted,
            is_lossless=is_lossless,
            idle_worker_count=self._executor.idle_worker_count,
            notify_workers=self._executor.notify_workers,
        )

    def count_pending_frames(self, camera: str) -> int:
        return self._cameras.count_pending_frames(camera)

    def count_invalid_message(self) -> None:
        self._cameras.count_invalid_message()

    def register_trigger(self, trigger_id: str | int, target: str, deadline_ms: float) -> Future[AnswerMessage]:
        """`target` is a camera or a station."""
        cameras = self._pipeline.settings.get_camera_names(target)
        return self._dispatcher.triggers.register_trigger(trigger_id, target, cameras, deadline_ms / 1000)

    def identify_image(
        self,
        content: bytes,
        boxes: list[Box] | None,
        *,
        find: str | None = None,
        keeps_unknowns: bool = False,
        inspect: bool | None = None,
    ) -> FrameResult:
        """Classify an image file independently of all streams. Raises `BadFrame` if it is invalid.

        With `keeps_unknowns`, its unknown objects join the unknown groups.
        """
        stream = self._pipeline.create_stream("", is_still=True, find=find, inspect=inspect)
        task = FrameTask.create(stream, Frame("", content, boxes=boxes))
        result = self._executor.submit_task(task).result()
        if isinstance(result, FrameError):
            raise BadFrame(result.error)
        assert isinstance(result, FrameResult)
        for tracked_object, embedded in result.list_object_crops() if keeps_unknowns else ():
            if tracked_object.unknown:
                self._clusterer.add_object(_UPLOAD_CAMERA_NAME, tracked_object, embedded)
        return result

    # Messages.

    def publish_answer(self, answer: Mapping[str, Any]) -> None:
        self._publisher.publish("answer", answer)

    def subscribe(
        self, listener: Callable[[OutboundMessage], None], *, include_results: bool
    ) -> AbstractContextManager[None]:
        return self._publisher.subscribe(listener, include_results=include_results)

    @property
    def last_event_id(self) -> int:
        return self.events.log.last_position.event_id

    def read_events_after(self, event_id: int, limit: int) -> list[EventMessage]:
        """Return the daemon's next events, as they were published. It may block on the disk, and raise `OSError`."""
        return [message for _, message in self.events.log.read_events(event_id, limit)]

    # Settings.

    def set_miss_cost(self, miss_cost: float) -> None:
        with self._change_settings() as config:
            config.set_miss_cost(miss_cost)

    def update_camera(self, target: str, values: Mapping[str, Any]) -> None:
        """`target` is a camera, or a station for all of its cameras."""
        with self._change_settings() as config:
            config.update_cameras(config.settings.get_camera_names(target), values)

    def rename_class(self, old_label: str, new_label: str) -> None:
        """Rename it in the gallery, and in the cameras' rules."""
        self.gallery.rename_class(old_label, new_label)
        with self._change_settings() as config:
            config.rename_class(old_label, new_label)

    @contextmanager
    def _change_settings(self) -> Iterator[RuntimeConfig]:
        with self._settings_lock:
            try:
                yield self._runtime_config
            finally:  # A change of several steps may have saved some.
                self._pipeline.update_settings(self._runtime_config.settings)
                for camera in self._cameras.list_cameras().values():
                    self._pipeline.update_stream(camera.stream)
        self._warn_of_missing_labels()

    def _warn_of_missing_labels(self) -> None:
        """Not an error: rejecting a changeover would keep passing the previous product."""
        labels = set(self._pipeline.classifiers.get_gallery().labels)
        for name, camera in self._pipeline.settings.cameras.items():
            if missing := sorted({*(camera.expect or ()), *camera.size_limits} - labels):
                log.warning("the camera %s expects %s, which the gallery does not have", name, ", ".join(missing))

    # Status.

    def list_statuses(self) -> list[dict[str, Any]]:
        return self._status_monitor.list_statuses()

    def render_metrics(self) -> bytes:
        return self._metrics.render_text()

    def describe_progress(self) -> dict[str, Any]:
        """Return the details of `/readyz`."""
        return {
            "provider": self._pipeline.embedder.backend.name,
            "frames": self._cameras.compute_total_counts(),
            "stage_seconds": {name: histogram.total_s for name, histogram in self._pipeline.step_durations.items()},
        }

    def describe_status(self) -> dict[str, Any]:
        """Return the fields of `/api/status`."""
        return {
            "cameras": [self._describe_camera(camera) for _, camera in sorted(self._cameras.list_cameras().items())],
            "sinks": self.sinks,
            "event_store": self.events.describe_store(),
            "sources": self._endpoints,
            "provider": self._pipeline.embedder.backend.name,
            "miss_cost": self._pipeline.settings.miss_cost,
            "classes": len(self._pipeline.classifiers.get_gallery().labels),
            "gallery_version": self._pipeline.classifiers.version,
            "unknown_groups": self.gallery.count_unknown_groups(),
        }

    def _describe_camera(self, camera: CameraState) -> dict[str, Any]:
        name, settings = camera.stream.camera, camera.stream.settings
        return {
            **create_status(camera),
            "station": self._dispatcher.stations.get_station_name(name),
            "rate": self._status_monitor.frame_rates.get(name, 0),
            "lag_ms": camera.mean_latency_ms,
            "received": camera.counts.received,
            "dropped": camera.counts.dropped,
            "bad": camera.counts.invalid,
            "find": "regions" if settings.regions else settings.find or self._pipeline.settings.find,
            "regions": to_json_data(settings.regions),
            "size_limits": settings.size_limits,
            "lines": settings.lines,
            "miss_cost": settings.miss_cost,
            "inspect": camera.stream.inspection_size is not None,
            "anomaly_threshold": settings.anomaly_threshold,
        }
