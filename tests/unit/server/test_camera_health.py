import numpy as np

from fewsight.demo.synthetic_images import render_object
from fewsight.imaging.image import DecodedImage
from fewsight.server.camera_health import CameraHealth


def test_camera_health_restarted_sender_is_not_duplicate():
    health = CameraHealth()
    for index in range(100):
        health.record_arrival(sender=20 + index // 40 % 2, seq=index % 40, now=index / 25)
    assert not health.has_duplicate_sender(4)


def test_camera_health_interleaved_seqs_on_one_connection_are_duplicate():
    health = CameraHealth()
    for index in range(10):
        health.record_arrival(sender="proxy", seq=index + 500 * (index % 2), now=index / 25)
    assert health.has_duplicate_sender(0.4)
    assert not health.has_duplicate_sender(60)


def test_camera_health_only_invalid_frames_is_silent():
    health = CameraHealth()
    health.record_image(DecodedImage.from_bgr(render_object("gear", np.random.default_rng(5))), 0)
    for second in range(10):
        health.record_arrival("door", second, second)
    assert health.get_status(10) == "silent"
