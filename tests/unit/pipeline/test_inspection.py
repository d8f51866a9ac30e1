"""Inspection in the pipeline, with the default model and a generated part."""

import contextlib
import dataclasses

import cv2
import numpy as np
import pytest

import fewsight
from fewsight.config.model import ModelConfig
from fewsight.config.schema import CameraSettings
from fewsight.config.settings import Settings
from fewsight.core.events import NOT_INSPECTED, fuse_anomalies
from fewsight.core.messages import serialize_event, serialize_object
from fewsight.imaging.frame import Frame
from fewsight.imaging.image import DecodedImage
from fewsight.pipeline.batches import EndTask, FrameTask
from fewsight.pipeline.pipeline import Pipeline
from tests.golden.images import draw_image, write_image
from tests.golden.stored_data import EMBEDDER_PATH
from tests.helpers.parts import SCRATCH_BOX, SIZE, render_part, write_parts
from tests.unit.pipeline.test_executor import ExecutorDriver, summarize_result

FLOOR_LEVEL = 60
DISC_START, DISC_END = 36, 252  # On both axes of a part's image.
GOOD, OTHER_GOOD = (render_part(np.random.default_rng(seed)) for seed in (10, 11))
SCRATCHED = render_part(np.random.default_rng(12), is_scratched=True)
CONFIG = '[cameras.gate]\nexpect = ["disc"]\n'


@pytest.fixture(scope="module")
def part_gallery(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inspection")
    write_parts(directory / "gallery" / "disc", 3, np.random.default_rng(0))
    write_image(directory / "gallery" / "_unknown" / "cyan.png", draw_image("cyan"))
    (directory / "config.toml").write_text(CONFIG)
    return directory / "gallery"


@pytest.fixture(scope="module")
def shared_inspector(part_gallery):
    return fewsight.Recognizer(part_gallery, config=part_gallery.parent / "config.toml", inspect=True, miss_cost=0.1)


@pytest.fixture
def inspector(shared_inspector):
    shared_inspector.reset()
    return shared_inspector


@pytest.fixture
def inspected_counts(shared_inspector, monkeypatch):
    """The size of each batch that `inspector` has inspected."""
    stage, counts = shared_inspector._pipeline.inspection, []
    run_batch = stage.run_batch
    monkeypatch.setattr(stage, "run_batch", lambda inputs: counts.append(len(inputs)) or run_batch(inputs))
    return counts


def collect_events(recognizer, frames):
    events = []
    for image, boxes in frames:
        recognizer.recognize(image, boxes=boxes)
        events += recognizer.events
    events += recognizer.finish()
    assert [event.number for event in events] == list(range(1, len(events) + 1))
    return events


@pytest.mark.parametrize("together", [False, True])
def test_recognize_stills_with_inspect_flags_only_scratched_part_at_its_scratch(inspector, together):
    good, scratched, unknown = (
        o for (o,) in inspector.recognize_stills([GOOD, SCRATCHED, draw_image("cyan")], together=together)
    )
    assert (good.anomalous, good.anomaly_box, good.because) == (False, None, None)
    assert (scratched.anomalous, scratched.because) == (True, "anomalous")
    assert good.anomaly_score < 0.5 < scratched.anomaly_score
    assert np.allclose(scratched.anomaly_box, SCRATCH_BOX, atol=25)
    message = serialize_object(unknown)
    assert [message[key] for key in ("because", "anomaly_score", "anomalous", "anomaly_box")] == [
        "unknown",
        *[None] * 3,
    ]


def test_recognize_without_inspect_has_no_anomaly_keys(recognizer):
    (tracked_object,) = recognizer.recognize(GOOD)
    assert tracked_object.anomalous is None
    assert not [key for key in serialize_object(tracked_object) if key.startswith("anomal")]


def test_recognize_new_part_in_each_frame_never_keeps_earlier_result(inspector):
    images = [GOOD, SCRATCHED, OTHER_GOOD, SCRATCHED, GOOD]
    assert [inspector.recognize(image)[0].anomalous for image in images] == [False, True, False, True, False]


def test_recognize_part_swapped_in_fixture_is_inspected_again_and_gets_event(inspector, inspected_counts):
    events = collect_events(inspector, [(GOOD, None)] * 30 + [(SCRATCHED, None)] * 30)
    summaries = [(event.event, event.anomalous, event.because) for event in events]
    assert summaries[0] == ("appeared", False, None)
    assert summaries[-2] in (("changed", True, "anomalous"), ("appeared", True, "anomalous"))
    assert (summaries[-1], sum(inspected_counts)) == (("left", True, "anomalous"), 2)


def test_recognize_conveyor_inspects_complete_crops_a_bounded_number_of_times(inspector, inspected_counts):
    width, pitch = 3 * SIZE, 2 * SIZE
    belt = np.full((SIZE + 20, 2 * width + 2 * pitch, 3), FLOOR_LEVEL, np.uint8)
    for index, part in enumerate((SCRATCHED, GOOD)):
        belt[10:-10, width + index * pitch :][:, :SIZE] = part

    def generate_frames():
        for offset in range(24, width + pitch + SIZE, 24):
            starts = [width + index * pitch - offset for index in range(2)]
            spans = [(max(x + DISC_START, 0), min(x + DISC_END, width)) for x in starts]
            boxes = [(x0, 10 + DISC_START, x1, 10 + DISC_END) for x0, x1 in spans if x0 < x1]
            yield np.ascontiguousarray(belt[:, offset : offset + width]), boxes

    events = collect_events(inspector, generate_frames())
    expected = [("appeared", True), ("appeared", False), ("left", True), ("left", False)]
    assert [(event.event, serialize_event(event)["anomalous"]) for event in events] == expected
    assert 2 <= sum(inspected_counts) <= 4


def test_fuse_anomalies_any_damaged_view_counts_unless_object_is_unknown(inspector):
    good, scratched, unknown = (o for (o,) in inspector.recognize_stills([GOOD, SCRATCHED, draw_image("cyan")]))
    fused = fuse_anomalies(good, [good, unknown, scratched])
    assert (fused.anomaly, fused.because) == (scratched.anomaly, "anomalous")
    assert fuse_anomalies(unknown, [unknown, scratched]).anomaly == NOT_INSPECTED


def test_executor_with_refiner_and_inspection_enabled_at_runtime_equals_serial_results(part_gallery):
    settings = Settings(part_gallery, ModelConfig(device="cpu", refiner=EMBEDDER_PATH), miss_cost=0.1)
    pipeline = Pipeline(settings)
    images = [DecodedImage.from_bgr(image) for image in [GOOD] * 3 + [SCRATCHED] * 3 + [cv2.flip(GOOD, 0)]]

    def create_tasks():
        streams = [pipeline.create_stream(camera) for camera in ("on", "off")]
        frames = [Frame("", image, time=index / 4) for index, image in enumerate(images)]
        tasks = [FrameTask.create(s, frame, is_triggered=frame.time == 1) for frame in frames for s in streams]
        return tasks + [EndTask.create(stream, "stopped") for stream in streams]

    with contextlib.closing(ExecutorDriver(pipeline, 4)) as driver:
        pipeline.update_settings(dataclasses.replace(settings, cameras={"on": CameraSettings(inspect=True)}))
        futures = [driver.executor.submit_task(task) for task in create_tasks()]
    results = [future.result(0) for future in futures]
    assert [result.objects[0].anomalous for result in results[:12]] == [False, None] * 3 + [True, None] * 3

    def summarize_results(results):
        summaries = map(summarize_result, results)
        return [
            ([(o.label, o.anomalous) for o in objects or ()], [(e.event, e.anomalous) for e in events])
            for _, objects, events in summaries
        ]

    assert summarize_results(results) == summarize_results(map(pipeline.process_task, create_tasks()))
