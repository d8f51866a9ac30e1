"""The executor's scheduling, with the real frame queue, the color model and a fake accelerator."""

import contextlib
import queue
import threading
import time
from concurrent.futures import Future

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fewsight import BadFrame, FewsightError
from fewsight.config.limits import MAX_BOXES
from fewsight.core.detections import Detection
from fewsight.detection.base import ModelDetector
from fewsight.imaging.frame import Frame
from fewsight.pipeline import classifier_registry, stages
from fewsight.pipeline.batches import EndTask, FrameError, FrameTask
from fewsight.pipeline.executor import Executor
from fewsight.pipeline.pipeline import Pipeline
from fewsight.server.camera_registry import CameraRegistry
from fewsight.server.frame_queue import FrameQueue
from tests.golden.images import KNOWN_LABELS, draw_image, encode_image
from tests.helpers.color_model import create_color_settings
from tests.helpers.peers import wait_until
from tests.unit.pipeline.helpers import TIMEOUT_S, FakeBackend

JPEGS = {color: encode_image(draw_image(color), ".jpg") for color in (*KNOWN_LABELS, "cyan")}
BOX = (10, 10, 150, 110)


class ExecutorDriver:
    """An executor with its workers and frame queue, connected as in the daemon."""

    def __init__(self, pipeline, core_count):
        self.registry, self.frame_queue = CameraRegistry(pipeline.create_stream), FrameQueue(1000)
        self._results = queue.SimpleQueue()
        self.executor = Executor(pipeline, core_count, self.frame_queue, self._store_results)
        self.worker_errors = []
        # Daemon threads, so that a deadlock fails the test instead of blocking the interpreter's exit.
        self._threads = [
            threading.Thread(target=self._run_worker, daemon=True) for _ in range(self.executor.thread_count)
        ]
        for thread in self._threads:
            thread.start()

    def put_frames(self, frames):
        cameras = self.registry.register_frames(frames, [None] * len(frames))
        entries = [(camera, frame, frame.trigger is not None) for camera, frame in zip(cameras, frames, strict=True)]
        self.frame_queue.put_frames(entries, is_lossless=True, notify_workers=self.executor.notify_workers)

    def take_results(self, count):
        return [self._results.get(timeout=TIMEOUT_S) for _ in range(count)]

    def close(self):
        self.executor.close()
        for thread in self._threads:
            thread.join(TIMEOUT_S)
            assert not thread.is_alive(), "a worker did not return after close"

    def _store_results(self, results):
        for result in results:
            self._results.put(result)

    def _run_worker(self):
        try:
            self.executor.run_worker()
        except Exception as error:
            self.worker_errors.append(error)


class ColorBoxDetector(ModelDetector):
    """Its "model" returns a box whose left edge is the index of the image's brightest channel."""

    crop_mode = "box"

    def __init__(self, max_batch_size):
        self.backend = FakeBackend(self, max_batch_size=max_batch_size)

    def run(self, images):
        return {"channel": np.array([image.sum(axis=(0, 1)).argmax() for image in images])}

    def get_decode_size(self, input_size):
        return input_size, None

    def preprocess(self, image):
        return image.crop((8, 8))

    def run_batch(self, inputs, *, is_idle=False):
        return [{"channel": channel} for channel in self.backend.run(inputs)["channel"]]

    def postprocess(self, image, outputs):
        box = (int(outputs["channel"]), *BOX[1:])
        return [Detection(box, box)]


@pytest.fixture(scope="module")
def pipeline(color_gallery):
    pipeline = Pipeline(create_color_settings(color_gallery))
    pipeline.classifiers.get_classifier("box")
    return pipeline


@contextlib.contextmanager
def start_executor(pipeline, core_count=2, **backend_options):
    """Yield a running `ExecutorDriver` and its `FakeBackend`."""
    backend = FakeBackend(pipeline.embedder.backend, **backend_options)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(pipeline.embedder, "backend", backend)
        with contextlib.closing(ExecutorDriver(pipeline, core_count)) as driver:
            yield driver, backend


def create_task(pipeline, **frame_fields):
    return FrameTask.create(pipeline.create_stream("camera"), Frame("camera", JPEGS["red"], **frame_fields))


def get_frame_ids(results):
    return [(result.task.frame.camera, result.task.frame.seq) for result in results]


def test_executor_bursts_of_16_frames_on_16_workers_fill_batches(pipeline):
    """The batch timeout never expires here, so the result depends on the scheduling and not on the host's load."""
    burst_count = 20
    with start_executor(pipeline, 16, max_batch_size=16, concurrency=2) as (driver, backend):
        for burst_index in range(burst_count):
            color = KNOWN_LABELS[burst_index % len(KNOWN_LABELS)]  # Each frame passes the change gate.
            driver.put_frames([Frame(str(index), JPEGS[color], time=burst_index) for index in range(16)])
            assert [result.objects[0].label for result in driver.take_results(16)] == [color] * 16
    assert sum(backend.batch_sizes) == 16 * burst_count
    assert np.mean(backend.batch_sizes) >= 12


@pytest.mark.parametrize("core_count", [1, 16])
def test_executor_lone_frame_does_not_wait_for_batch_timeout(pipeline, core_count):
    with start_executor(pipeline, core_count, max_batch_size=16) as (driver, backend):
        for color in KNOWN_LABELS:
            driver.put_frames([Frame("camera", JPEGS[color])])
            assert driver.take_results(1)[0].objects[0].label == color
    assert backend.batch_sizes == [1] * len(KNOWN_LABELS)


def test_executor_partial_batch_runs_at_timeout_while_another_frame_is_decoded(pipeline, monkeypatch):
    decode_frames, decode_started, may_decode = stages.decode_frames, threading.Event(), threading.Event()

    def decode_after_signal(tasks, input_size):
        if any(task.frame.camera == "slow" for task in tasks):
            decode_started.set()
            may_decode.wait(2 * TIMEOUT_S)
        return decode_frames(tasks, input_size)

    monkeypatch.setattr(stages, "decode_frames", decode_after_signal)
    with start_executor(pipeline, max_batch_size=16, batch_timeout_s=0.02) as (driver, _):
        driver.put_frames([Frame("slow", JPEGS["red"], seq=0)])
        assert decode_started.wait(TIMEOUT_S)
        driver.put_frames([Frame("fast", JPEGS["red"], seq=0)])
        assert get_frame_ids(driver.take_results(1)) == [("fast", 0)]
        may_decode.set()
        assert get_frame_ids(driver.take_results(1)) == [("slow", 0)]


@pytest.mark.parametrize(("trigger", "batch_count"), [(7, 2), (None, 3)], ids=["triggered", "untriggered"])
def test_executor_frame_overtakes_other_cameras_frame_with_many_boxes(pipeline, trigger, batch_count):
    """`batch_count` includes the batch that is running when the frame arrives, and the frame's own."""
    batch_permits = threading.Semaphore(0)
    with start_executor(pipeline, max_batch_size=4) as (driver, backend):
        backend.before_batch = lambda: batch_permits.acquire(timeout=2 * TIMEOUT_S)
        driver.put_frames([Frame("shelf", JPEGS["red"], seq=0, boxes=[BOX] * MAX_BOXES)])
        wait_until(lambda: backend.batch_sizes)
        idle_worker_count = driver.executor.idle_worker_count
        driver.put_frames([Frame("gate", JPEGS["green"], seq=0, trigger=trigger)])
        box_tracker = driver.registry.get_camera("gate").stream.box_tracker
        # The frame has been cropped, and now waits for the model.
        wait_until(lambda: box_tracker.active_ids and driver.executor.idle_worker_count == idle_worker_count)
        batch_permits.release(batch_count)
        assert get_frame_ids(driver.take_results(1)) == [("gate", 0)]
        batch_permits.release(MAX_BOXES)
        assert len(driver.take_results(1)[0].objects) == MAX_BOXES


def test_executor_while_gallery_is_embedded_for_new_crop_mode_processes_other_cameras(color_gallery, monkeypatch):
    pipeline, embed_gallery = Pipeline(create_color_settings(color_gallery)), classifier_registry.embed_gallery
    load_started, may_load = threading.Event(), threading.Event()

    def embed_gallery_after_signal(*arguments):
        load_started.set()
        may_load.wait(2 * TIMEOUT_S)
        return embed_gallery(*arguments)

    monkeypatch.setattr(classifier_registry, "embed_gallery", embed_gallery_after_signal)
    with start_executor(pipeline, 1, max_batch_size=2) as (driver, _):
        seqs = range(3 * driver.executor.capacity)
        driver.put_frames([Frame("boxes", JPEGS["red"], seq, boxes=[BOX]) for seq in seqs])
        assert load_started.wait(TIMEOUT_S)
        driver.put_frames([Frame("other", JPEGS["green"], seq) for seq in seqs])
        assert get_frame_ids(driver.take_results(len(seqs))) == [("other", seq) for seq in seqs]
        may_load.set()
        results = driver.take_results(len(seqs))
    assert get_frame_ids(results) == [("boxes", seq) for seq in seqs]
    assert {result.objects[0].label for result in results} == {"red"}


def test_executor_model_detector_is_batched_across_streams(pipeline, monkeypatch):
    detector, create_stream = ColorBoxDetector(max_batch_size=6), pipeline.create_stream

    def create_stream_with_detector(camera):
        stream = create_stream(camera)
        stream.detector = detector
        return stream

    monkeypatch.setattr(pipeline, "create_stream", create_stream_with_detector)
    with start_executor(pipeline, 4, max_batch_size=16) as (driver, _):
        driver.put_frames([Frame(f"{color}-{index}", JPEGS[color]) for color in KNOWN_LABELS for index in range(2)])
        results = driver.take_results(6)
    assert detector.backend.batch_sizes == [6]
    for result in results:
        color, (tracked_object,) = result.task.frame.camera.partition("-")[0], result.objects
        assert (tracked_object.label, tracked_object.box[0]) == (color, KNOWN_LABELS.index(color))


@pytest.mark.parametrize("core_count", [1, 4])
def test_executor_model_detector_runs_only_on_changed_and_triggered_frames(pipeline, core_count):
    detector, stream = ColorBoxDetector(max_batch_size=3), pipeline.create_stream("camera")
    detector.backend.batch_timeout_s, stream.detector = 0, detector
    colors, triggered_index = ["red"] * 10 + ["green"] * 10 + ["red"] * 10, 29
    tasks = [
        FrameTask.create(stream, Frame("camera", JPEGS[color], time=index / 25), is_triggered=index == triggered_index)
        for index, color in enumerate(colors)
    ]
    with start_executor(pipeline, core_count, max_batch_size=4, batch_timeout_s=0) as (driver, _):
        driver.executor.submit_for_delivery(tasks[::-1])
        results = driver.take_results(len(tasks))
    assert sum(detector.backend.batch_sizes) == 4
    assert [result.objects[0].box[0] for result in results] == [KNOWN_LABELS.index(color) for color in colors]


def test_pipeline_detector_error_repeats_on_unchanged_frames(pipeline, monkeypatch):
    def raise_error(*_):
        raise BadFrame("the detector returned NaN or infinity")

    stream = pipeline.create_stream("camera")
    stream.detector = ColorBoxDetector(max_batch_size=1)
    monkeypatch.setattr(stream.detector, "postprocess", raise_error)
    results = [pipeline.process_task(FrameTask.create(stream, Frame("", JPEGS["red"], time=t))) for t in (0, 0.1)]
    assert [result.error for result in results] == ["the detector returned NaN or infinity"] * 2


def test_executor_failing_job_fails_all_futures_and_later_submissions(pipeline):
    error, may_fail = RuntimeError("the device was lost"), threading.Event()

    def raise_after_signal():
        may_fail.wait(TIMEOUT_S)
        raise error

    with start_executor(pipeline, max_batch_size=1) as (driver, backend):
        backend.before_batch = raise_after_signal
        futures = [driver.executor.submit_task(create_task(pipeline)) for _ in range(10)]
        may_fail.set()
        assert [future.exception(TIMEOUT_S) for future in futures] == [error] * 10
        with pytest.raises(FewsightError, match="the pipeline has stopped"):
            driver.executor.submit_task(create_task(pipeline))
    assert set(driver.worker_errors) == {error}


@pytest.mark.parametrize(
    "error", [FewsightError("no image can be read"), MemoryError()], ids=["expected", "unexpected"]
)
def test_executor_failing_gallery_load_completes_waiting_future(color_gallery, monkeypatch, error):
    def raise_error(*_):
        raise error

    pipeline = Pipeline(create_color_settings(color_gallery))
    monkeypatch.setattr(classifier_registry, "embed_gallery", raise_error)
    thread_failures = queue.SimpleQueue()
    monkeypatch.setattr(threading, "excepthook", thread_failures.put)
    with start_executor(pipeline, max_batch_size=2) as (driver, _):
        future = driver.executor.submit_task(create_task(pipeline, boxes=[BOX]))
        if isinstance(error, FewsightError):
            assert future.result(TIMEOUT_S).error == str(error)
        else:
            assert future.exception(TIMEOUT_S) is error
            assert thread_failures.get(timeout=TIMEOUT_S).exc_value is error  # The daemon stops on this.


@pytest.mark.usefixtures("racing_threads")
def test_executor_submission_concurrent_with_close_is_completed_or_rejected(pipeline):
    def submit_until_closed(executor, futures):
        with contextlib.suppress(FewsightError):
            while True:
                futures.append(executor.submit_task(EndTask.create(pipeline.create_stream("camera"), "stopped")))
                futures[-1].result(TIMEOUT_S)

    for _ in range(50):
        futures = []
        with start_executor(pipeline, 1, max_batch_size=1) as (driver, _):
            submitter = threading.Thread(target=submit_until_closed, args=(driver.executor, futures), daemon=True)
            submitter.start()
        submitter.join(TIMEOUT_S)
        assert all(map(Future.done, futures))


def summarize_result(result):
    if isinstance(result, FrameError):
        return result.task.index, result.error
    return result.task.index, getattr(result, "objects", None), [record.event for record in result.events]


def create_tasks(pipeline, frames):
    """Return a task for each frame, in new streams. A frame without a payload stands for the end of its tracks."""
    streams = {frame.camera: pipeline.create_stream(frame.camera) for frame in frames}
    return [
        FrameTask.create(streams[frame.camera], frame, is_triggered=frame.trigger is not None)
        if frame.payload
        else EndTask.create(streams[frame.camera], "silent")
        for frame in frames
    ]


FRAME_FIELDS = st.fixed_dictionaries(
    {
        "camera": st.sampled_from("abc"),
        "payload": st.sampled_from([*JPEGS.values(), b"not an image", b""]),
        "boxes": st.sampled_from([None, None, [], [BOX], [(x, 5, x + 25, 60) for x in range(5, 130, 25)]]),
        "trigger": st.sampled_from([None, None, None, 1]),
    }
)


@pytest.mark.usefixtures("racing_threads")
@pytest.mark.parametrize("uses_frame_queue", [True, False], ids=["frame_queue", "submitted_in_any_order"])
@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(
    runs=st.lists(st.tuples(FRAME_FIELDS, st.integers(1, 4)), min_size=1, max_size=12),
    core_count=st.integers(1, 8),
    max_batch_size=st.integers(1, 8),
    concurrency=st.integers(1, 3),
    batch_timeout_s=st.sampled_from([0, 0.002]),
    seed=st.integers(0, 1000),
)
def test_executor_any_schedule_gives_ordered_results_equal_to_serial_ones(
    pipeline, uses_frame_queue, runs, core_count, max_batch_size, concurrency, batch_timeout_s, seed
):
    all_fields = [fields for fields, count in runs for _ in range(count) if fields["payload"] or not uses_frame_queue]
    frames = [Frame(**fields, time=index / 20) for index, fields in enumerate(all_fields)]
    rng = np.random.default_rng(seed)
    options = {"max_batch_size": max_batch_size, "concurrency": concurrency, "batch_timeout_s": batch_timeout_s}
    with start_executor(pipeline, core_count, **options) as (driver, backend):
        expected_results = [pipeline.process_task(task) for task in create_tasks(pipeline, frames)]
        backend.before_batch = lambda: time.sleep(rng.choice([0, 0, 0.001]))
        tasks = create_tasks(pipeline, frames)
        for index in range(len(frames)) if uses_frame_queue else rng.permutation(len(frames)):
            if uses_frame_queue:
                driver.put_frames([frames[index]])
            else:
                driver.executor.submit_for_delivery([tasks[index]])
    assert driver.worker_errors == []
    actual_results = driver.take_results(len(frames))
    for camera in "abc":
        actual, expected = (
            [summarize_result(result) for result in results if result.task.stream.camera == camera]
            for results in (actual_results, expected_results)
        )
        assert actual == expected
