import numpy as np
import pytest

from fewsight.detection.change_gate import FrameChangeGate, compute_frame_signature
from fewsight.imaging.image import DecodedImage

FPS = 25


def list_passed_indices(frames):
    gate = FrameChangeGate()
    signatures = (
        compute_frame_signature(DecodedImage.from_bgr(frame.clip(0, 255).astype(np.uint8))) for frame in frames
    )
    return [index for index, signature in enumerate(signatures) if gate.has_changed(signature, index / FPS)]


@pytest.mark.parametrize("noise_std", [0, 3, 10])
def test_change_gate_sensor_noise_passes_one_frame_in_two_seconds(rng, noise_std):
    noise = rng.normal(0, noise_std, (7, 480, 640))
    assert list_passed_indices(100 + noise[index % 7] for index in range(2 * FPS + 5)) == [0, 2 * FPS]


def test_change_gate_small_faint_object_passes():
    frames = np.full((4, 480, 640), 100)
    frames[2:, 203:215, 301:313] += 20
    assert list_passed_indices(frames) == [0, 2]


def test_change_gate_slow_drift_accumulates():
    assert list_passed_indices(np.full((60, 80), 100 + index) for index in range(20)) == [0, 17]


def test_change_gate_new_frame_size_passes():
    assert list_passed_indices(np.full((side, side), 100) for side in (100, 100, 200)) == [0, 2]
