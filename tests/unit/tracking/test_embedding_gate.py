"""Which changes of a static scene cause a new embedding."""

import cv2
import numpy as np
import pytest

from fewsight.core.detections import Detection
from fewsight.demo.synthetic_images import render_object
from fewsight.imaging.frame import Frame
from fewsight.imaging.thumbnails import compute_thumbnail
from fewsight.pipeline import stages
from fewsight.pipeline.batches import FrameTask
from fewsight.tracking.continuity import ContinuityMonitor
from fewsight.tracking.observations import GateInput
from tests.helpers.color_model import create_bare_stream

INPUT_SIZE = (192, 192)
FRAME_RATE = 25
SCENE = render_object("chip", np.random.default_rng(2), (640, 480))


def find_embedded_indices(images, noise_std=4, jpeg_quality=75, is_triggered=False):
    """Return the indices of the images that pass the gate."""
    stream, rng, indices = create_bare_stream("camera"), np.random.default_rng(0), []
    for index, image in enumerate(images):
        noisy_image = (image + rng.normal(0, noise_std, image.shape)).clip(0, 255).astype(np.uint8)
        jpeg = cv2.imencode(".jpg", noisy_image, [cv2.IMWRITE_JPEG_QUALITY, jpeg_quality])[1].tobytes()
        task = FrameTask.create(stream, Frame("camera", jpeg, time=index / FRAME_RATE), is_triggered=is_triggered)
        (decoded,) = stages.decode_frames([task], INPUT_SIZE)
        (cropped,) = stages.crop_objects([stages.detect_objects(decoded)], INPUT_SIZE, use_gate=True)
        indices += [index] * len(cropped.new_crops)
    return indices


@pytest.mark.parametrize(("noise_std", "jpeg_quality"), [(0, 90), (4, 50), (10, 80)])
def test_gate_noisy_static_scene_is_embedded_once_per_second(noise_std, jpeg_quality):
    assert find_embedded_indices([SCENE] * 52, noise_std, jpeg_quality) == [0, 25, 50]


def test_gate_triggered_frames_are_all_embedded():
    assert find_embedded_indices([SCENE] * 3, is_triggered=True) == [0, 1, 2]


@pytest.mark.parametrize("center", [(20, 20), (26, 31), (626, 466)])
def test_gate_small_new_object_is_embedded(center):
    changed_scene = cv2.circle(SCENE.copy(), center, 4, (90, 90, 90), cv2.FILLED)
    assert find_embedded_indices([SCENE] * 3 + [changed_scene] * 3) == [0, 3]


def test_gate_slow_drift_accumulates_until_embedded():
    indices = find_embedded_indices([SCENE + 0.5 * index for index in range(20)])
    assert 2 < indices[1] < 15


def test_gate_soft_shadow_is_not_embedded():
    shadow = cv2.GaussianBlur(cv2.circle(np.zeros((480, 640)), (60, 60), 90, 0.05, cv2.FILLED), (0, 0), 30)
    assert find_embedded_indices([SCENE] * 3 + [SCENE * (1 - shadow[..., None])] * 3) == [0]


@pytest.mark.parametrize("bgr_offset", [(0, 0, 9), (14, 14, 14)], ids=["redder", "lighter"])
def test_gate_same_shape_with_other_color_is_embedded(bgr_offset):
    tinted_scene = SCENE.copy()
    tinted_scene[200:280, 280:360] += np.uint8(bgr_offset)
    assert find_embedded_indices([SCENE] * 3 + [tinted_scene] * 3) == [0, 3]


def test_gate_unrelated_images_in_a_detected_box_are_never_continuous(rng):
    monitor, box = ContinuityMonitor(), (20, 20, 80, 80)
    for index in range(10):
        pixels = cv2.resize(rng.integers(0, 256, (6, 6, 3), np.uint8), INPUT_SIZE)
        flags = {"is_moving": True, "is_truncated": False, "is_external": False, "is_triggered": False}
        current = GateInput(
            Detection(box, box), pixels, compute_thumbnail(pixels), "box", index / FRAME_RATE, "trajectory", **flags
        )
        assert not monitor.check_frame(current)
