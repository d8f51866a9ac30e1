"""The cascade, with the color model as the refiner. Refined labels are in upper case, which shows their source."""

import contextlib
import dataclasses
import itertools
import threading

import cv2
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fewsight.config.model import ModelConfig
from fewsight.config.schema import CameraSettings, Region
from fewsight.config.settings import Settings
from fewsight.demo.synthetic_images import render_object
from fewsight.gallery.loader import Gallery
from fewsight.imaging.frame import Frame
from fewsight.imaging.image import DecodedImage
from fewsight.imaging.video import VideoReader
from fewsight.pipeline.batches import EndTask, FrameTask
from fewsight.pipeline.pipeline import Pipeline
from fewsight.pipeline.replay import replay_embeddings
from tests.golden.images import KNOWN_LABELS, draw_image, draw_scene, write_gallery
from tests.golden.stored_data import EMBEDDER_PATH
from tests.unit.pipeline.helpers import TIMEOUT_S, FakeBackend
from tests.unit.pipeline.test_executor import (
    FRAME_FIELDS,
    JPEGS,
    ColorBoxDetector,
    ExecutorDriver,
    create_tasks,
    get_frame_ids,
    summarize_result,
)

FRAME_INTERVAL_S = 1 / 25
BOX = (40, 30, 100, 90)
CAMERAS = {
    "regions": CameraSettings(regions={"slot": Region(BOX)}),
    "shelf": CameraSettings(regions={"left": Region((60, 90, 170, 330))}),
    "belt": CameraSettings(lines={"exit": ((200, 0), (200, 120))}, expect=["RED"]),
}


def create_cascade(gallery, model=EMBEDDER_PATH):
    pipeline = Pipeline(Settings(gallery, ModelConfig(model, device="cpu", refiner=EMBEDDER_PATH), cameras=CAMERAS))
    pipeline.embedder.refiner.backend = FakeBackend(pipeline.embedder.refiner.backend, max_batch_size=1)
    return pipeline


@pytest.fixture(scope="module", autouse=True)
def _rename_refined_labels():
    fuse = Gallery.fuse

    def fuse_and_rename(gallery):
        fused = fuse(gallery)
        return dataclasses.replace(
            fused,
            **{
                name: {label if label == "_empty" else label.upper(): rows for label, rows in values.items()}
                for name, values in vars(fused).items()
                if isinstance(values, dict)
            },
        )

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Gallery, "fuse", fuse_and_rename)
        yield


@pytest.fixture(scope="module")
def pipeline(color_gallery):
    pipeline = create_cascade(color_gallery)
    pipeline.classifiers.get_classifier("box")
    return pipeline


class StreamDriver:
    def __init__(self, pipeline, camera="", interval_s=FRAME_INTERVAL_S, detector=None):
        self._pipeline, self._stream, self.events = pipeline, pipeline.create_stream(camera), []
        self._stream.detector = detector or self._stream.detector
        self._times = itertools.count(0, interval_s)
        self._batch_sizes = pipeline.embedder.refiner.backend.batch_sizes
        self._batch_sizes.clear()

    @property
    def call_count(self):
        return len(self._batch_sizes)

    def send(self, image, boxes=None, *, is_triggered=False):
        """Return the labels of the frame's objects."""
        frame = Frame("", DecodedImage.from_bgr(image), time=next(self._times), boxes=boxes)
        result = self._pipeline.process_task(FrameTask.create(self._stream, frame, is_triggered=is_triggered))
        self.events += [record.event for record in result.events]
        return [tracked.label for tracked in result.objects]

    def finish(self):
        """Return the kind and the label of each event."""
        result = self._pipeline.process_task(EndTask.create(self._stream, "stopped"))
        self.events += [record.event for record in result.events]
        assert [event.number for event in self.events] == list(range(1, len(self.events) + 1))
        return [(event.event, event.label) for event in self.events]


@pytest.mark.parametrize("interval_s", [0, 0.001, FRAME_INTERVAL_S, 5])
@pytest.mark.parametrize("source", ["frame", "regions", "fixed_box", "jumping_box", "full_box"])
def test_cascade_different_object_in_each_frame_refines_every_frame(pipeline, source, interval_s):
    driver, labels = StreamDriver(pipeline, source, interval_s), ("red", "cyan", "green", "magenta", "blue", "yellow")
    for index, label in enumerate(labels):
        offset = 17 * (index % 4) - 40 if source == "jumping_box" else 0
        box = (0, 0, 160, 120) if source in ("frame", "full_box") else (BOX[0] + offset, 30, BOX[2] + offset, 90)
        expected_label = label.upper() if label in KNOWN_LABELS else None
        assert driver.send(draw_scene([(label, box)]), [box] if source.endswith("box") else None) == [expected_label]
    assert driver.call_count == len(labels)


def test_cascade_model_detector_with_new_scene_in_each_frame_refines_every_frame(pipeline):
    driver = StreamDriver(pipeline, detector=ColorBoxDetector(max_batch_size=1))
    labels = ("red", "cyan", "green", "magenta", "blue", "yellow")
    expected = [[label.upper() if label in KNOWN_LABELS else None] for label in labels]
    assert ([driver.send(draw_image(label)) for label in labels], driver.call_count) == (expected, len(labels))


def test_cascade_video_of_one_rotating_object_runs_refiner_a_few_times(gallery):
    driver, image = StreamDriver(create_cascade(gallery, "default")), render_object("bolt", np.random.default_rng(3))
    height, width = image.shape[:2]
    for angle in range(0, 360, 4):
        matrix = cv2.getRotationMatrix2D((width / 2, height / 2), angle, 1)
        driver.send(cv2.warpAffine(image, matrix, (width, height), borderMode=cv2.BORDER_REFLECT))
    assert 1 <= driver.call_count <= 4
    assert {label for _, label in driver.finish()} <= {"BOLT", None}


def test_cascade_hands_over_regions_run_refiner_a_few_times(gallery, data):
    driver = StreamDriver(create_cascade(gallery, "default"), "shelf", interval_s=1 / 30)
    for _, image in itertools.islice(VideoReader(data / "videos" / "bottles.mp4"), 160, 240):
        driver.send(image.to_bgr())
    assert 2 <= driver.call_count <= 8


def test_cascade_unchanged_object_runs_refiner_once(pipeline):
    driver = StreamDriver(pipeline, "regions")
    assert [driver.send(draw_scene([("green", BOX)])) for _ in range(100)] == [["GREEN"]] * 100
    assert (driver.finish(), driver.call_count) == ([("appeared", "GREEN"), ("left", "GREEN")], 1)


def test_cascade_gradual_replacement_gets_new_verdict(pipeline):
    driver = StreamDriver(pipeline)
    for column_count in [0] * 10 + list(range(0, 160, 4)) + [160] * 30:
        image = draw_image("red")
        image[:, :column_count] = draw_image("blue")[:, :column_count]
        labels = driver.send(image)
    events = driver.finish()
    assert (labels, events[0], events[-1]) == (["BLUE"], ("appeared", "RED"), ("left", "BLUE"))
    assert driver.call_count <= 6


def test_cascade_conveyor_refines_each_object_once_and_all_events(pipeline):
    driver, width, size, pitch = StreamDriver(pipeline, "belt"), 400, 60, 130
    driver.send(draw_scene([], (width, 120)), [])
    for offset in range(10, width + 3 * pitch, 10):
        spans = [(label, offset - index * pitch) for index, label in enumerate(KNOWN_LABELS)]
        boxes = [(label, (max(x - size, 0), 30, min(x, width), 90)) for label, x in spans if 0 < x < width + size]
        driver.send(draw_scene(boxes, (width, 120)), [box for _, box in boxes])
    expected = {(kind, label.upper()) for kind in ("appeared", "crossed", "left") for label in KNOWN_LABELS}
    events = driver.finish()
    assert (set(events), len(events), driver.call_count) == (expected, 9, 3)
    assert {event.label for event in driver.events if not event.unexpected} == {"RED"}


def test_cascade_triggered_frame_always_runs_refiner(pipeline):
    driver = StreamDriver(pipeline)
    assert [driver.send(draw_image("red"), is_triggered=True) for _ in range(3)] == [["RED"]] * 3
    assert driver.call_count == 3


def test_cascade_empty_scene_does_not_run_refiner(tmp_path):
    gallery = write_gallery(tmp_path, (*KNOWN_LABELS, "cyan"))
    (gallery / "cyan").rename(gallery / "_empty")
    driver = StreamDriver(create_cascade(gallery))
    assert [driver.send(draw_image("cyan")) for _ in range(20)] == [[]] * 20
    assert (driver.finish(), driver.call_count) == ([], 0)


def test_cascade_gallery_change_relabels_without_refiner_call(tmp_path):
    pipeline = create_cascade(write_gallery(tmp_path))
    driver = StreamDriver(pipeline)
    for _ in range(10):
        driver.send(draw_image("red"))
    (tmp_path / "red").rename(tmp_path / "ruby")
    pipeline.classifiers.reload_if_changed()
    call_count = driver.call_count
    assert [driver.send(draw_image("red")) for _ in range(20)] == [["RUBY"]] * 20
    assert driver.finish() == [("appeared", "RED"), ("changed", "RUBY"), ("left", "RUBY")]
    assert (driver.events[1].previous, driver.call_count) == ("RED", call_count)


def test_cascade_non_finite_refiner_output_gives_unknown_and_keeps_events(pipeline, monkeypatch):
    refiner = pipeline.embedder.refiner
    monkeypatch.setattr(
        refiner, "embed_batch", lambda *_, **__: np.full((1, refiner.embedding_dim), np.nan, np.float32)
    )
    driver = StreamDriver(pipeline)
    assert [driver.send(draw_image("red")) for _ in range(10)] == [[None]] * 10
    assert driver.finish() == [("appeared", None), ("left", None)]


def test_replay_embeddings_with_refiner_gives_refined_labels(pipeline):
    images = [DecodedImage.from_bgr(draw_image(label)) for label in KNOWN_LABELS for _ in range(2)]
    embeddings, registry = pipeline.embedder.embed_images(images), pipeline.classifiers
    refiner = (registry.get_fused_classifier("full_image"), embeddings)
    predictions = replay_embeddings(registry.get_classifier("full_image"), embeddings, 0.5, refiner=refiner)
    assert [prediction.label for prediction in predictions] == ["RED", "RED", "GREEN", "GREEN", "BLUE", "BLUE"]


def test_executor_blocked_refiner_delays_only_its_stream_and_bounds_its_frames(pipeline, monkeypatch):
    backend, may_refine = pipeline.embedder.refiner.backend, threading.Event()
    with contextlib.closing(ExecutorDriver(pipeline, 1)) as driver:
        driver.put_frames([Frame("steady", JPEGS["red"], 0, time=0)])
        driver.take_results(1)
        monkeypatch.setattr(backend, "before_batch", lambda: may_refine.wait(2 * TIMEOUT_S))
        seqs = range(1, 201)
        driver.put_frames([Frame("busy", JPEGS[KNOWN_LABELS[seq % 3]], seq, time=seq / 25) for seq in seqs])
        driver.put_frames([Frame("steady", JPEGS["red"], seq, time=seq / 25) for seq in seqs])
        steady_ids, waiting_count = get_frame_ids(driver.take_results(len(seqs))), driver.frame_queue.waiting_count
        may_refine.set()
        assert get_frame_ids(driver.take_results(len(seqs))) == [("busy", seq) for seq in seqs]
    assert steady_ids == [("steady", seq) for seq in seqs]
    assert waiting_count >= len(seqs) - 2 * driver.executor.capacity


@pytest.mark.usefixtures("racing_threads")
@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(
    runs=st.lists(st.tuples(FRAME_FIELDS, st.integers(1, 8)), min_size=1, max_size=10),
    core_count=st.integers(1, 6),
    max_batch_size=st.integers(1, 4),
    concurrency=st.integers(1, 3),
    seed=st.integers(0, 1000),
)
def test_executor_with_refiner_any_schedule_equals_serial_results(
    pipeline, runs, core_count, max_batch_size, concurrency, seed
):
    all_fields = [fields for fields, count in runs for _ in range(count)]
    frames = [Frame(**fields, time=index / 10) for index, fields in enumerate(all_fields)]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(
            pipeline.embedder, "backend", FakeBackend(pipeline.embedder.backend, max_batch_size=4, batch_timeout_s=0)
        )
        expected_results = [pipeline.process_task(task) for task in create_tasks(pipeline, frames)]
        monkeypatch.setattr(pipeline.embedder.refiner.backend, "max_batch_size", max_batch_size)
        monkeypatch.setattr(pipeline.embedder.refiner.backend, "concurrency", concurrency)
        with contextlib.closing(ExecutorDriver(pipeline, core_count)) as driver:
            tasks = create_tasks(pipeline, frames)
            for index in np.random.default_rng(seed).permutation(len(frames)):
                driver.executor.submit_for_delivery([tasks[index]])
    assert driver.worker_errors == []
    actual_results = driver.take_results(len(frames))
    for camera in "abc":
        actual, expected = (
            [summarize_result(result) for result in results if result.task.stream.camera == camera]
            for results in (actual_results, expected_results)
        )
        assert actual == expected
