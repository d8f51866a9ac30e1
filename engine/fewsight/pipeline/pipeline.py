"""The models and settings that the stages need, and the stages grouped into steps."""

import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from fewsight.classification.calibrator import CalibratorWeights
from fewsight.config.schema import CameraSettings
from fewsight.config.settings import Settings
from fewsight.core.detections import CropMode
from fewsight.core.errors import FewsightError
from fewsight.core.typing import Float32Array, UInt8Array
from fewsight.detection.base import Detector
from fewsight.detection.registry import DetectorFactory, check_detector_names
from fewsight.gallery.loader import Gallery
from fewsight.inference.embedder import Embedder
from fewsight.pipeline import stages
from fewsight.pipeline.batches import (
    ClassifiedFrame,
    CroppedFrame,
    DecodedFrame,
    DetectedFrame,
    EmbeddedFrame,
    EndTask,
    FrameError,
    FrameTask,
    PassThrough,
    Result,
    Task,
)
from fewsight.pipeline.cascade.stages import RefinementStage
from fewsight.pipeline.classifier_registry import ClassifierRegistry, ClassModels
from fewsight.pipeline.deferred import DeferredStage
from fewsight.pipeline.inspection.stage import InspectionStage
from fewsight.pipeline.stream_state import StreamState
from fewsight.storage.event_recorder import EventRecorder
from fewsight.storage.unknown_clustering import UnknownClusterer
from fewsight.tracking.matching import compile_kernels
from fewsight.utils.histogram import DurationHistogram

# The released names of the steps, in metrics and `/readyz`.
DECODE_STEP, CROP_STEP, EMBED_STEP, TRACK_STEP = "decode", "find and cut", "embed", "judge and track"

MOTION_STILL_HINT = (
    "`motion` needs a video, so a still image is classified as a whole; to find the objects in it, use --find objects"
)


class Pipeline:
    """`process_task` runs the steps on the caller's thread. `Executor` runs them in batches on several threads.

    Args:
        settings: The gallery, the model and the cameras.
        threads: CPU threads for each model call. Use 1 with an `Executor`.
        low_latency: Whether a model call on an otherwise idle CPU may use several cores.
        allow_empty_gallery: If so, every object is unknown until the gallery has a class.
        galleries: Embeddings to use instead of the gallery directory, which is then never read.
        class_models: With `galleries` and inspection: those of each crop mode.

    Attributes:
        deferred_stages: Those after the track step, in order. Inspection may be added while frames are processed.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        threads: int = 1,
        low_latency: bool = False,
        allow_empty_gallery: bool = False,
        galleries: Mapping[CropMode, Gallery] | None = None,
        class_models: Mapping[CropMode, ClassModels] | None = None,
    ) -> None:
        check_detector_names(settings)
        self.settings, self._threads, self._low_latency = settings, threads, low_latency
        calibrator = CalibratorWeights.load(settings.calibrator)
        self.embedder = Embedder(settings.model, threads=threads, low_latency=low_latency)
        detector_device = "cuda" if self.embedder.backend.is_accelerated else "cpu"
        self._detector_factory = DetectorFactory(device=detector_device, threads=threads)
        self.classifiers = ClassifierRegistry(settings.gallery, self.embedder, calibrator, allow_empty_gallery)
        if galleries:
            self.classifiers.set_galleries(galleries)
        else:
            self.classifiers.load_gallery(self._list_crop_modes(settings))
        compile_kernels()
        self.unknown_clusterer = settings.state and UnknownClusterer(settings.state, self.embedder, self.classifiers)
        self.step_durations = {name: DurationHistogram() for name in (DECODE_STEP, CROP_STEP, EMBED_STEP, TRACK_STEP)}
        self.deferred_stages: tuple[DeferredStage, ...] = ()
        if refiner := self.embedder.refiner:
            self._add_stage(RefinementStage(refiner, self.classifiers, lambda: self.settings.unknown_threshold))
        self.inspection: InspectionStage | None = None
        self._load_inspection(settings, class_models)

    def create_stream(
        self, camera: str, *, is_still: bool = False, find: str | None = None, inspect: bool | None = None
    ) -> StreamState:
        """`find` replaces the camera's detector or regions, and `inspect` its setting."""
        if inspect and not self.inspection:
            raise FewsightError("inspection is not loaded; start with --inspect, or set inspect = true for a camera")
        settings = self.settings.get_camera(camera)
        if find:
            settings = settings.replace_detection(find, {})
        stream = StreamState(camera, settings, self._create_detector(settings, is_still), is_still=is_still)
        stream.uses_frame_gate = self.settings.gate and not is_still
        if is_still and not settings.regions and (settings.find or self.settings.find) == "motion":
            stream.hint = MOTION_STILL_HINT
        self._configure_inspection(stream, self.settings.is_inspected(settings) if inspect is None else inspect)
        return stream

    def update_settings(self, settings: Settings) -> None:
        """Change camera settings or the miss cost. Then call `update_stream` for each running stream."""
        for crop_mode in self._list_crop_modes(settings):
            self.classifiers.get_classifier(crop_mode)  # Loaded now, so that no frame waits for it.
        self._load_inspection(settings)
        self.settings = settings

    def update_stream(self, stream: StreamState) -> None:
        old, new = stream.settings, self.settings.get_camera(stream.camera)
        if (old.find, old.regions, old.ignore, old.detector) != (new.find, new.regions, new.ignore, new.detector):
            stream.detector = self._create_detector(new)
        stream.settings = new
        self._configure_inspection(stream, self.settings.is_inspected(new))

    def create_event_recorder(self) -> EventRecorder:
        """Return a writer of the state directory's event store, for a program other than the daemon."""
        assert self.unknown_clusterer, "the settings have no state directory"
        return EventRecorder(self.settings, self.classifiers, self.unknown_clusterer)

    def process_task(self, task: Task) -> Result:
        """Run one task through all steps. Call it in the order of its stream's tasks."""
        return self.process_tasks([task])[0]

    def process_tasks(self, tasks: Sequence[Task]) -> list[Result]:
        """Like `process_task`, in batches. Each task must be of another stream. The results are in their order."""
        items = self.run_crop_step([stages.gate_frame(item) for item in self.run_decode_step(tasks)])
        frames = [item for item in items if isinstance(item, CroppedFrame)]
        embeddings = _run_groups(self.embedder.embed, [[crop.pixels for crop in frame.new_crops] for frame in frames])
        embedded = [EmbeddedFrame(frame.task, frame, rows) for frame, rows in zip(frames, embeddings, strict=True)]
        results = self.run_track_step([*embedded, *[item for item in items if not isinstance(item, CroppedFrame)]])
        for stage in self.deferred_stages:
            deferred = [stage.select_inputs(result) for result in results]
            outputs = _run_groups(functools.partial(_run_serially, stage), [frame.inputs for frame in deferred])
            results = list(map(stage.apply_outputs, deferred, outputs))
        results_by_task = {result.task: result for result in results}
        return [results_by_task[task] for task in tasks]

    def run_decode_step(self, tasks: Sequence[Task]) -> list[DecodedFrame | PassThrough]:
        """In any order."""
        start_time = time.perf_counter()
        decoded = stages.decode_frames([t for t in tasks if isinstance(t, FrameTask)], self.embedder.max_input_size)
        self.record_duration(DECODE_STEP, start_time)
        return [*decoded, *[task for task in tasks if isinstance(task, EndTask)]]

    def run_crop_step(
        self, items: Sequence[DecodedFrame | DetectedFrame | PassThrough]
    ) -> list[CroppedFrame | PassThrough]:
        """Detect, associate, crop and gate. At most one item of each stream, in order."""
        start_time, detected = time.perf_counter(), []
        passed: list[PassThrough] = []
        for item in items:
            if isinstance(item, DecodedFrame):
                item = stages.detect_objects(item)
            if isinstance(item, DetectedFrame):
                item.task.stream.last_detections = item.detections
                detected.append(item)
            else:
                passed.append(item)
                if isinstance(item, EndTask):
                    item.stream.box_tracker.reset()
                else:
                    item.task.stream.last_detections = item.error
        cropped = stages.crop_objects(detected, self.embedder.input_size, use_gate=self.settings.gate)
        self.record_duration(CROP_STEP, start_time)
        return [*cropped, *passed]

    def run_embed_step(self, crops: Sequence[UInt8Array], *, is_idle: bool = False) -> list[Float32Array]:
        """One model call, in any order."""
        start_time = time.perf_counter()
        embeddings = list(self.embedder.embed_batch(crops, is_idle=is_idle))
        self.record_duration(EMBED_STEP, start_time)
        return embeddings

    def run_track_step(self, items: Sequence[EmbeddedFrame | PassThrough]) -> list[Result]:
        """Classify and track. At most one item of each stream, in order."""
        start_time = time.perf_counter()
        embedded = [item for item in items if isinstance(item, EmbeddedFrame)]
        classified = stages.classify_objects(embedded, self.classifiers.get_classifier, self.settings.unknown_threshold)
        results: list[Result] = [*stages.track_objects([f for f in classified if isinstance(f, ClassifiedFrame)])]
        if len(results) < len(items):
            results += [item for item in (*items, *classified) if isinstance(item, FrameError)]
            results += [stages.end_tracks(item) for item in items if isinstance(item, EndTask)]
        if metadata_by_label := self.classifiers.metadata.by_label:
            results = [stages.attach_class_metadata(result, metadata_by_label) for result in results]
        self.record_duration(TRACK_STEP, start_time)
        return results

    def run_deferred_step(self, stage: DeferredStage, inputs: Sequence[Any], *, is_idle: bool = False) -> Sequence[Any]:
        """One model call, in any order."""
        start_time = time.perf_counter()
        outputs = stage.run_batch(inputs, is_idle=is_idle)
        self.record_duration(stage.name, start_time)
        return outputs

    def record_duration(self, step: str, start_time: float) -> None:
        self.step_durations[step].add_durations((time.perf_counter() - start_time,))

    def _add_stage(self, stage: DeferredStage) -> None:
        """Both attributes are replaced, not modified, because other threads iterate over them."""
        self.step_durations = {**self.step_durations, stage.name: DurationHistogram()}
        self.deferred_stages = (*self.deferred_stages, stage)

    def _load_inspection(self, settings: Settings, class_models: Mapping[CropMode, ClassModels] | None = None) -> None:
        """Load the inspector, if `settings` are the first to need it."""
        if self.inspection or not any(map(settings.is_inspected, (CameraSettings(), *settings.cameras.values()))):
            return
        from fewsight.inspection.inspector import Inspector  # So that a start without inspection is no slower.

        inspector = Inspector(self.embedder, threads=self._threads, low_latency=self._low_latency)
        self.classifiers.enable_inspection(inspector, class_models)
        self.inspection = InspectionStage(
            inspector, lambda mode, label: self.classifiers.get_class_models(mode).get(label)
        )
        self._add_stage(self.inspection)

    def _configure_inspection(self, stream: StreamState, is_inspected: bool) -> None:
        size = None
        if is_inspected and self.inspection:
            sizes = zip(self.inspection.inspector.input_size, self.embedder.max_input_size, strict=True)
            width, height = map(max, sizes)
            size = width, height
        stream.inspection_size = size
        stream.anomaly_threshold = stream.settings.anomaly_threshold or self.settings.anomaly_threshold

    def _create_detector(self, camera: CameraSettings, is_still: bool = False) -> Detector:
        settings = self.settings
        return self._detector_factory.create_detector(camera, settings.find, settings.detector, is_still=is_still)

    def _list_crop_modes(self, settings: Settings) -> list[CropMode]:
        """The default detector's comes first. Creating the detectors also loads and checks their models."""
        cameras = (CameraSettings(), *settings.cameras.values())
        return list(dict.fromkeys(self._create_detector(camera).crop_mode for camera in cameras))


def _run_groups(run: Callable[[list[Any]], Iterable[Any]], groups: Sequence[Sequence[Any]]) -> list[list[Any]]:
    """Return the outputs for each group's inputs, from one call of `run`."""
    outputs = iter(run([item for group in groups for item in group]))
    return [list(itertools.islice(outputs, len(group))) for group in groups]


def _run_serially(stage: DeferredStage, inputs: Sequence[Any]) -> Iterator[Any]:
    size = stage.backend.max_batch_size
    for start in range(0, len(inputs), size):
        yield from stage.run_batch(inputs[start : start + size])
