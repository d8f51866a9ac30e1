"""A wrong part that follows good ones never inherits their prediction."""

import shutil

import cv2
import numpy as np
import pytest

from fewsight.config.schema import CameraSettings, Region
from fewsight.config.settings import Settings
from fewsight.imaging.frame import Frame
from fewsight.imaging.image import DecodedImage
from fewsight.pipeline.batches import EndTask, FrameTask
from fewsight.pipeline.pipeline import Pipeline

LOOK_ALIKES = [("apple1", "apple4"), ("tomato1", "tomato2"), ("cow1", "cow2")]
GOOD_PART_COUNT, SIZE, LEFT, TOP = 7, 200, 100, 140
OFFSETS = {"fixed": lambda index: 0, "alternating": lambda index: 40 * (index % 2), "sliding": lambda index: 20 * index}


@pytest.fixture(scope="module")
def pipeline(data, tmp_path_factory):
    gallery = tmp_path_factory.mktemp("look-alikes")
    for label in np.ravel(LOOK_ALIKES):
        (gallery / label).mkdir()
        for index, path in enumerate(sorted((data / "eth" / label).iterdir())[:3]):
            shutil.copy(path, gallery / label / f"{index}.jpg")
    cameras = {
        "motion": CameraSettings(find="motion"),
        "region": CameraSettings(regions={"slot": Region((LEFT, TOP, LEFT + SIZE, TOP + SIZE))}),
    }
    return Pipeline(Settings(gallery, cameras=cameras))


def inspect_parts(pipeline, camera, labels, layout, interval_s, *, is_triggered):
    """Show one part in each frame, after an empty one. Returns the last frame's result, and all events."""
    stream, events = pipeline.create_stream(camera), []
    for index, label in enumerate([None, *labels]):
        pixels, left = np.full((480, 640, 3), 110, np.uint8), LEFT + OFFSETS[layout](index)
        if label:
            part = cv2.imread(pipeline.settings.gallery / label / "1.jpg")
            pixels[TOP : TOP + SIZE, left : left + SIZE] = cv2.resize(part, (SIZE, SIZE))
        boxes = [(left, TOP, left + SIZE, TOP + SIZE)] * bool(label) if camera == "boxes" else None
        frame = Frame(camera, DecodedImage.from_bgr(pixels), time=index * interval_s, boxes=boxes)
        result = pipeline.process_task(FrameTask.create(stream, frame, is_triggered=is_triggered))
        events += result.events
    return result, [record.event for record in events + pipeline.process_task(EndTask.create(stream, "stopped")).events]


@pytest.mark.parametrize("is_triggered", [True, False], ids=["triggered", "untriggered"])
@pytest.mark.parametrize("interval_s", [0.04, 0.5])
@pytest.mark.parametrize(
    ("camera", "layout"),
    [("boxes", "fixed"), ("boxes", "alternating"), ("boxes", "sliding"), ("motion", "sliding"), ("region", "fixed")],
)
def test_swap_for_look_alike_does_not_keep_the_label(pipeline, camera, layout, interval_s, is_triggered):
    for good_label, wrong_label in LOOK_ALIKES:
        labels = [good_label] * GOOD_PART_COUNT + [wrong_label]
        result, _ = inspect_parts(pipeline, camera, labels, layout, interval_s, is_triggered=is_triggered)
        assert [tracked_object.nearest for tracked_object in result.objects] == [wrong_label]


def test_swap_in_moving_box_gives_each_part_its_own_events(pipeline):
    labels = ["apple1"] * GOOD_PART_COUNT + ["apple4"]
    _, events = inspect_parts(pipeline, "boxes", labels, "alternating", 0.5, is_triggered=True)
    assert [(event.track, event.label) for event in events if event.event == "left"] == [(1, "apple1"), (2, "apple4")]
