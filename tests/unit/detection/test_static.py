import numpy as np
import pytest

import fewsight
from fewsight.demo.synthetic_images import render_object
from fewsight.detection.static import ExternalBoxDetector
from fewsight.imaging.image import DecodedImage
from fewsight.imaging.io import write_image
from fewsight.imaging.video import VideoReader
from tests.unit.detection.helpers import scan_events

SHELF_REGIONS = {"left": (40, 90, 140, 330), "middle": (265, 90, 365, 330), "right": (485, 90, 585, 330)}
IMAGE = DecodedImage.from_bgr(np.zeros((100, 200, 3), np.uint8))


def test_external_box_detector_clips_boxes_and_skips_those_without_area():
    boxes = [(200, 0, 250, 50), (-10, 20, 50, 150), (30, 10, 30, 50), (0, 0, 0, 0)]
    assert [detection.box for detection in ExternalBoxDetector(boxes).detect(IMAGE, 0)] == [(0, 20, 50, 100)]


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        pytest.param([(200, 0, 250, 50), (30, 10, 30, 50)], "no area inside the 200x100 frame", id="all_outside"),
        pytest.param([(0, 0, 50, 50), (0.1, 0.1, 1.02, 0.9)], "must be in pixels", id="normalized"),
    ],
)
def test_external_box_detector_invalid_boxes_raise(boxes, message):
    with pytest.raises(fewsight.BadFrame, match=message):
        ExternalBoxDetector(boxes).detect(IMAGE, 0)


def test_region_detector_real_shelf_reports_each_removal_and_return(data, tmp_path, cli):
    video_path, gallery, config_path = data / "videos/bottles.mp4", tmp_path / "gallery", tmp_path / "shelf.toml"
    indexed_images = enumerate(image for _, image in VideoReader(str(video_path)))
    frames = {index: image.to_bgr() for index, image in indexed_images if index in (40, 580, 990)}
    for name, (x0, y0, x1, y1) in SHELF_REGIONS.items():
        write_image(gallery / f"bottle/{name}.png", frames[40][y0:y1, x0:x1])
        write_image(gallery / f"_empty/{name}.png", frames[990 if name == "right" else 580][y0:y1, x0:x1])
    tables = [f"[cameras.shelf.regions.{name}]\nbox = {list(box)}\n" for name, box in SHELF_REGIONS.items()]
    config_path.write_text("".join(tables))
    events = scan_events(cli, "--gallery", gallery, "--config", config_path, video_path)
    times_by_region = {"left": [0, 7, 12, 17.5, 28, 40], "middle": [0, 17.5, 23.5, 40], "right": [0, 31.5, 36, 40]}
    for name, expected_times in times_by_region.items():
        region_events = [event for event in events if event["region"] == name]
        expected_events = [("appeared", "bottle"), ("left", "bottle")] * (len(expected_times) // 2)
        assert [(event["event"], event["label"]) for event in region_events] == expected_events
        # The tolerance covers the time for which a hand occludes the bottle.
        assert [event["time"] for event in region_events] == pytest.approx(expected_times, abs=1.5)


def test_region_detector_pixels_outside_mask_do_not_affect_result(gallery, tmp_path, rng):
    config_path = tmp_path / "config.toml"
    config_path.write_text(
        "[cameras.a.regions.slot]\nbox = [0, 0, 400, 240]\nmask = [[0, 0], [310, 0], [310, 240], [0, 240]]"
    )
    recognizer, gear = fewsight.Recognizer(gallery, config=config_path), render_object("gear", rng)
    first, second = (
        recognizer.recognize_still(np.hstack([gear, rng.integers(0, 256, gear.shape, np.uint8)])) for _ in range(2)
    )
    assert first == second
    assert (first[0].region, first[0].nearest) == ("slot", "gear")
    with pytest.raises(fewsight.BadFrame, match=r"region slot .* does not fit in a 320x240"):
        recognizer.recognize(gear)
