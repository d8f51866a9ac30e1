import cv2
import msgpack
import numpy as np
import pytest
import zmq

from fewsight.cli.publish import publish
from fewsight.demo.synthetic_images import render_object
from fewsight.imaging.image import DecodedImage
from fewsight.imaging.video import VideoReader
from fewsight.server.camera_registry import CameraRegistry
from fewsight.transport.codec import parse_frame
from tests.helpers.still_video import find_frozen_times, find_frozen_video_times, write_still_video

SCENE = cv2.resize(render_object("gear", np.random.default_rng(5)), (320, 176))
CONSTANT_QUALITY = {"g": "20", "crf": "25"}
CONSTANT_BIT_RATE = {"g": "20", "b": "120k", "maxrate": "120k", "bufsize": "240k"}


@pytest.mark.parametrize("options", [CONSTANT_QUALITY, CONSTANT_BIT_RATE], ids=["crf", "cbr"])
def test_freeze_detector_frozen_h264_is_frozen_until_sensor_recovers(tmp_path, options):
    frozen, live = (
        list(VideoReader(str(write_still_video(tmp_path / f"{level}.mp4", SCENE, level, 30, **options))))
        for level in (0, 1)
    )
    assert find_frozen_times(live) == []
    frozen_times = find_frozen_times([*frozen, *((30 + time_s, image) for time_s, image in live)])
    assert 10 <= frozen_times[0] < 30 <= frozen_times[-1] < 55
    assert np.diff(frozen_times).max() < 0.2


def test_freeze_detector_live_scene_with_long_keyframe_interval_is_not_frozen(tmp_path):
    assert find_frozen_video_times(write_still_video(tmp_path / "live.mp4", SCENE, 2, 24, g="250", crf="23")) == []


def test_freeze_detector_loop_of_noisy_images_is_not_frozen(rng):
    images = [
        DecodedImage.from_bgr((SCENE + rng.normal(0, 1, SCENE.shape)).clip(0, 255).astype(np.uint8)) for _ in "abc"
    ]
    assert find_frozen_times((index / 10, images[index % 3]) for index in range(400)) == []


def test_publish_frozen_h264_gives_camera_frozen_status(tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    path = write_still_video(tmp_path / "frozen.mp4", SCENE, 0, 30, **CONSTANT_BIT_RATE)
    with zmq.Context() as context, context.socket(zmq.PULL) as socket:
        socket.bind("tcp://127.0.0.1:0")
        publish(str(path), "door", f"pull+bind:{socket.last_endpoint.decode()}")
        messages = [socket.recv_multipart() for _ in range(300)]
    assert "image_frozen" not in msgpack.unpackb(messages[0][1])
    frame = parse_frame(messages[-1])
    (camera,) = CameraRegistry(lambda name: name).register_frames([frame], ["sender"])
    camera.health.record_image(frame.decode(None, None), frame.arrival_time)
    assert camera.health.get_status(frame.arrival_time) == "frozen"
