import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fewsight.detection.letterbox import letterbox, map_boxes_to_frame
from fewsight.imaging.image import DecodedImage

SIZES = st.tuples(st.integers(64, 160), st.integers(64, 160))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(SIZES, SIZES, st.sampled_from(["letterbox", "pad", "stretch", "fill"]))
def test_letterbox_box_in_input_maps_back_to_frame(frame_size, input_size, mode):
    frame = np.zeros(frame_size[::-1], np.uint8)
    frame[30:60, 10:30] = 255
    pixels = letterbox(DecodedImage.from_bgr(frame), input_size, mode)
    assert pixels.shape == (*input_size[::-1], 3)
    x, y, width, height = cv2.boundingRect(cv2.inRange(pixels[..., 0], 128, 255))
    (box,) = map_boxes_to_frame(np.array([[x, y, x + width, y + height]]), frame_size, input_size, mode)
    assert box == pytest.approx((10, 30, 30, 60), abs=2.5)
