"""The public API for running the pipeline inside another program."""

import itertools
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np

from fewsight.config.detector import NO_OVERRIDES, DetectorConfig
from fewsight.config.model import ModelConfig, Preprocessing
from fewsight.config.runtime_config import apply_saved_settings
from fewsight.config.settings import Settings, load_config_fields
from fewsight.core.anomaly import DEFAULT_ANOMALY_THRESHOLD
from fewsight.core.errors import BadFrame, FewsightError
from fewsight.core.events import Event, TrackedObject
from fewsight.core.typing import Float32Array, UInt8Array
from fewsight.gallery.editor import GalleryEditor, normalize_upload
from fewsight.imaging.frame import Frame
from fewsight.imaging.image import DecodedImage
from fewsight.imaging.io import read_bytes
from fewsight.inference.backends.cpu import MAX_INTRA_OP_THREADS
from fewsight.pipeline.batches import EndResult, EndTask, FrameError, FrameResult, FrameTask, Result
from fewsight.pipeline.pipeline import Pipeline
from fewsight.pipeline.stream_state import StreamState
from fewsight.pipeline.transductive import classify_together, list_still_queries
from fewsight.pipeline.verifier import ImageSource, embed_fused_images
from fewsight.storage.state_directory import create_state_directory, get_default_state_directory
from fewsight.tracking.clock import NOMINAL_FRAME_INTERVAL_S
from fewsight.tracking.observations import EventRecord
from fewsight.transport.codec import check_boxes, check_timestamp
from fewsight.utils.system import count_usable_cores

Boxes = Sequence[Sequence[float]]
Item = TypeVar("Item")

_STILL_BATCH_SIZE = 32  # Bounds the decoded images in memory.

log = logging.getLogger(__name__)


class Recognizer:
    """Recognizes objects in one stream of frames. Use each instance from one thread.

    Args:
        gallery: A directory with a subdirectory of images for each class.
        model: A preset or an ONNX file. None is the default preset.
        find: The detector: `frame`, `objects`, `motion`, or the path of an ONNX file.
        detector: Settings of that detector's model.
        config: A TOML config file.
        camera: The camera of `config` or `state` whose settings apply.
        state: A state directory, for events, snapshots and unknown objects. Settings that a daemon saved there apply.
        preprocessing: For an ONNX file without fewsight's metadata.
        device: `auto`, `cpu`, `cuda` or `tensorrt`.
        miss_cost: The cost of a missed unknown object, relative to that of a false unknown.
        calibrator: A file from `fewsight train calibrator`.
        gate: Whether an unchanged crop reuses its embedding, and an unchanged frame its detections.
        inspect: Whether to compare each known object with its class's images, and flag damage.
        anomaly_threshold: The anomaly score above which an object is anomalous.
        allow_empty_gallery: Whether to accept a gallery with no class, to be filled by `add_images`.

    Attributes:
        events: The events of the last frame.

    Raises:
        FewsightError: The gallery, the model or a setting is invalid.
    """

    def __init__(
        self,
        gallery: str | Path,
        model: str | Path | None = None,
        *,
        find: str | Path = "frame",
        detector: DetectorConfig | None = None,
        config: str | Path | None = None,
        camera: str | None = None,
        state: str | Path | None = None,
        preprocessing: Preprocessing | None = None,
        device: str = "auto",
        miss_cost: float = 1.0,
        calibrator: str | Path | None = None,
        gate: bool = True,
        inspect: bool = False,
        anomaly_threshold: float = DEFAULT_ANOMALY_THRESHOLD,
        allow_empty_gallery: bool = False,
    ) -> None:
        settings = Settings(
            gallery=Path(gallery),
            model=ModelConfig(model or "default", preprocessing, device),
            find=str(find),
            detector=detector or NO_OVERRIDES,
            state=Path(state) if state else None,
            miss_cost=miss_cost,
            calibrator=calibrator,
            gate=gate,
            inspect=inspect,
            anomaly_threshold=anomaly_threshold,
            **load_config_fields(config),
        )
        settings, self._camera = apply_saved_settings(settings, camera)
        threads = min(count_usable_cores(), MAX_INTRA_OP_THREADS)
        self._pipeline = Pipeline(settings, threads=threads, allow_empty_gallery=allow_empty_gallery)
        self._recorder = self._pipeline.create_event_recorder() if settings.state else None
        if self._recorder:
            weakref.finalize(self, self._recorder.close)
        self._is_hint_logged = False
        self.reset()

    def add_images(self, label: str, images: Sequence[ImageSource]) -> list[Path]:
        """Add images to a new or existing class of the gallery directory. They apply from the next call.

        Args:
            label: The name of the class, or `_unknown` or `_empty`.
            images: BGR arrays or paths.

        Returns:
            The files that were written.

        Raises:
            FewsightError: `label` or an image is invalid. Nothing has then been added.
        """
        jpegs = list(_convert_each(images, _encode_gallery_image))
        if not jpegs:
            raise FewsightError(f"images is empty, so there is nothing to add to {label!r}")
        paths = GalleryEditor(self._pipeline.settings.gallery, None).add(label, jpegs)
        self.reload_gallery()
        return paths

    def remove_class(self, label: str) -> None:
        """Move a class to the trash in `state`, or in the gallery's default state directory.

        Raises:
            FewsightError: The gallery has no such class.
        """
        settings = self._pipeline.settings
        state_directory = (settings.state or get_default_state_directory(settings.gallery)).expanduser()
        create_state_directory(state_directory)
        GalleryEditor(settings.gallery, state_directory).remove(label)
        self._pipeline.classifiers.allow_empty = True  # Otherwise the last class would stay in effect.
        self.reload_gallery()

    def reload_gallery(self) -> None:
        """Apply any change to the gallery directory. Only new images are embedded."""
        self._pipeline.classifiers.reload_if_changed()

    def reset(self) -> None:
        """Start a new stream, with no tracks and an empty query window."""
        self._stream = self._pipeline.create_stream(self._camera)
        self._timestamp = -NOMINAL_FRAME_INTERVAL_S
        self.events: list[Event] = []

    def recognize(
        self, bgr: UInt8Array, time: float | None = None, *, boxes: Boxes | None = None
    ) -> list[TrackedObject]:
        """Process the stream's next frame, and store its events in `events`.

        Args:
            bgr: A uint8 image of shape (height, width, 3). Gray and BGRA images work too.
            time: The frame's timestamp in seconds. By default frames are 1/25 s apart.
            boxes: Your own detections, as (x0, y0, x1, y1) in pixels. One with no area inside the frame is skipped.

        Returns:
            The objects in the frame.

        Raises:
            BadFrame: The image, `time` or `boxes` is invalid.
        """
        self.events = []  # A caller that catches BadFrame must not get the previous frame's events again.
        self._timestamp = self._timestamp + NOMINAL_FRAME_INTERVAL_S if time is None else check_timestamp(time)
        result = self._process_image(self._stream, bgr, boxes)
        self.events = self._record_events(result.events)
        return result.objects

    def recognize_still(self, bgr: UInt8Array, *, boxes: Boxes | None = None) -> list[TrackedObject]:
        """Classify one image independently of the stream. The arguments and errors are those of `recognize`."""
        return self._process_image(self._create_still_stream(), bgr, boxes).objects

    def recognize_stills(self, images: Iterable[ImageSource], *, together: bool = False) -> list[list[TrackedObject]]:
        """Return what `recognize_still` would for each image, with batched model calls.

        Args:
            images: BGR arrays or paths. An iterator is read one batch at a time.
            together: Whether to classify them as one set, as `scan --together` does, instead of independently.

        Raises:
            BadFrame: An image is invalid. The message has its index.
        """
        results = self._process_stills(images)
        if not together:
            return [result.objects for result in results]
        queries_by_image = [list_still_queries(self._pipeline, result) for result in results]
        pairs_by_image = classify_together(self._pipeline, self._camera, queries_by_image)
        return [[tracked for tracked, _ in pairs] for pairs in pairs_by_image]

    def finish(self) -> list[Event]:
        """End the tracks of the objects in view, and return their `left` events."""
        result = self._pipeline.process_task(EndTask.create(self._stream, "stopped"))
        assert isinstance(result, EndResult)
        return self._record_events(result.events)

    def embed(self, images: Sequence[UInt8Array]) -> Float32Array:
        """Return the model's raw embeddings of whole BGR images: float32, shape (len(images), embedding_dim).

        With `large`, a row is the default model's embedding followed by SigLIP 2's, scaled as the classifier does.
        """
        return embed_fused_images(self._pipeline.embedder, [DecodedImage.from_bgr(image) for image in images])

    def _create_still_stream(self) -> StreamState:
        return self._pipeline.create_stream(self._camera, is_still=True)

    def _record_events(self, records: Sequence[EventRecord]) -> list[Event]:
        if self._recorder is None:
            return [record.event for record in records]
        return self._recorder.record_events(self._camera, records)

    def _process_image(self, stream: StreamState, bgr: UInt8Array, boxes: Boxes | None) -> FrameResult:
        checked_boxes = None if boxes is None else check_boxes([np.asarray(box).tolist() for box in boxes])
        frame = Frame("", DecodedImage.from_bgr(bgr), time=self._timestamp, boxes=checked_boxes)
        return self._check_result(self._pipeline.process_task(FrameTask.create(stream, frame)))

    def _process_stills(self, images: Iterable[ImageSource]) -> Iterator[FrameResult]:
        frames, index = _convert_each(images, _create_still_frame), 0
        while batch := list(itertools.islice(frames, _STILL_BATCH_SIZE)):
            tasks = [FrameTask.create(self._create_still_stream(), frame) for frame in batch]
            for result in self._pipeline.process_tasks(tasks):
                yield self._check_result(result, f"images[{index}]: ")
                index += 1

    def _check_result(self, result: Result, error_prefix: str = "") -> FrameResult:
        if isinstance(result, FrameError):
            raise BadFrame(error_prefix + result.error)
        assert isinstance(result, FrameResult)
        if warning := result.warning:
            is_hint = warning == result.task.stream.hint
            if not (is_hint and self._is_hint_logged):
                log.warning("%s", warning)
            self._is_hint_logged |= is_hint
        return result


def _convert_each(images: Iterable[ImageSource], convert: Callable[[ImageSource], Item]) -> Iterator[Item]:
    # Iterating one image or one path would silently give its rows or its characters.
    if isinstance(images, str | Path) or (isinstance(images, np.ndarray) and images.ndim < 4):
        raise BadFrame("images must be a list of arrays or paths; for a single one, pass [image]")
    for index, image in enumerate(images):
        try:
            yield convert(image)
        except BadFrame as error:
            raise BadFrame(f"images[{index}]: {error}") from error


def _create_still_frame(image: ImageSource) -> Frame:
    return Frame("", read_bytes(image) if isinstance(image, str | Path) else DecodedImage.from_bgr(image))


def _encode_gallery_image(image: ImageSource) -> bytes:
    if isinstance(image, str | Path):
        return normalize_upload(read_bytes(image))
    return normalize_upload(cv2.imencode(".png", DecodedImage.from_bgr(image).to_bgr())[1].tobytes())
