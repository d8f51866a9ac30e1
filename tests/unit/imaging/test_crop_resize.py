import math

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fewsight.core.errors import BadFrame
from fewsight.imaging import _ops
from fewsight.imaging.decoding import decode_raw
from fewsight.imaging.image import Chroma, DecodedImage
from fewsight.imaging.thumbnails import compute_thumbnail, crop_with_thumbnails

CHANNEL_COUNTS = {"bgr": 3, "rgb": 3, "bgrx": 4, "gray": 1, "nv12": 1, "yuyv": 2}

sizes = st.integers(1, 90)
seeds = st.integers(0, 99)


@pytest.fixture(autouse=True, scope="module", params=[True, False], ids=["native", "portable"])
def _select_instruction_set(request):
    _ops.set_avx2_allowed(request.param)
    yield
    _ops.set_avx2_allowed(True)


def create_noise(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def crop_array(pixels, format, box, size):
    return DecodedImage(pixels, format, pixels.shape[1], pixels.shape[0]).crop(size, box).astype(int)


@st.composite
def crop_cases(draw):
    """Pixels, a box on a quarter-pixel grid, and an output size."""
    width, height = draw(sizes), draw(sizes)
    x0, y0 = draw(st.integers(0, 4 * width - 1)), draw(st.integers(0, 4 * height - 1))
    x1, y1 = draw(st.integers(x0 + 1, 4 * width)), draw(st.integers(y0 + 1, 4 * height))
    return create_noise(draw(seeds), height, width, 3), (x0 / 4, y0 / 4, x1 / 4, y1 / 4), (draw(sizes), draw(sizes))


@given(crop_cases())
def test_crop_any_box_and_size_matches_pillow(case):
    pixels, box, size = case
    expected = np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR, box))
    assert np.abs(crop_array(pixels, "rgb", box, size) - expected).max() <= 1


@given(crop_cases(), st.integers(1, 9))
def test_crop_row_stride_and_channel_order_do_not_change_result(case, padding):
    pixels, box, size = case
    expected = crop_array(pixels, "rgb", box, size)
    padded = np.pad(pixels, ((0, 0), (padding, padding), (0, 0)))[:, padding:-padding]
    bottom_up = pixels[::-1].copy()[::-1]
    assert (crop_array(padded, "rgb", box, size) == expected).all()
    assert (crop_array(bottom_up, "rgb", box, size) == expected).all()
    assert (crop_array(pixels[..., [2, 1, 0, 0]].copy(), "bgrx", box, size) == expected).all()
    assert (crop_array(pixels[..., ::-1].copy(), "bgr", box, size) == expected).all()
    assert (crop_array(pixels[..., :1].copy(), "gray", box, size) == expected[..., :1]).all()


@given(crop_cases())
def test_crop_portable_kernel_matches_native_exactly(case):
    pixels, box, size = case
    planes = tuple(pixels[::2, ::2, channel, None].copy() for channel in (1, 2))
    image = DecodedImage(pixels[..., :1].copy(), "yuv", *pixels.shape[1::-1], chroma=Chroma(planes, 0.3, 0.1, False))
    crops = []
    for is_allowed in (True, False):
        _ops.set_avx2_allowed(is_allowed)
        crops.append(image.crop(size, box))
    assert np.array_equal(*crops)


@given(st.data(), st.sampled_from(list(CHANNEL_COUNTS)), sizes, sizes)
def test_crop_any_box_is_rejected_or_stays_in_bounds(data, format, half_width, half_height):
    width, height = 2 * half_width, 2 * half_height
    shape = (height * 3 // 2 if format == "nv12" else height, width, CHANNEL_COUNTS[format])
    memory = np.pad(np.full(shape, 128, np.uint8), ((1, 1), (2, 2), (0, 0)))
    image = DecodedImage(memory[1:-1, 2:-2], format, width, height)
    xs, ys = (sorted(data.draw(st.tuples(*[st.floats(0, size)] * 2))) for size in (width, height))
    box = [xs[0], ys[0], xs[1], ys[1]]
    if data.draw(st.booleans()):
        box[data.draw(st.integers(0, 3))] = data.draw(st.floats())
    batch = np.zeros((3, data.draw(sizes), data.draw(sizes), 3), np.uint8)
    if 0 <= box[0] < box[2] <= width and 0 <= box[1] < box[3] <= height:
        image.crop_into(box, batch[1])
        assert (batch[1] == (130 if format in ("nv12", "yuyv") else 128)).all()  # Limited range is expanded.
    else:
        with pytest.raises(ValueError, match="box"):
            image.crop_into(box, batch[1])
    assert not batch[::2].any()


@given(crop_cases())
def test_crop_integer_box_at_native_size_copies_exactly(case):
    pixels, box, _ = case
    x0, y0, x1, y1 = int(box[0]), int(box[1]), math.ceil(box[2]), math.ceil(box[3])
    assert (crop_array(pixels, "rgb", (x0, y0, x1, y1), (x1 - x0, y1 - y0)) == pixels[y0:y1, x0:x1]).all()


@pytest.mark.parametrize("size", [(192, 192), (16, 16), (3, 1)])
def test_crop_large_reduction_is_antialiased(size):
    stripes = np.zeros((1080, 1920, 3), np.uint8)
    stripes[:, ::2] = 254
    assert np.abs(crop_array(stripes, "bgr", None, size)[:, 1:-1] - 127).max() <= 2


@given(crop_cases(), st.integers(1, 3))
def test_crop_rotated_image_matches_upright_image(case, quarter_turns):
    pixels, box, size = case
    stored = np.rot90(pixels, -quarter_turns).copy()
    image = DecodedImage(stored, "rgb", *pixels.shape[1::-1], quarter_turns=quarter_turns)
    assert np.abs(image.crop(size, box) - crop_array(pixels, "rgb", box, size)).max() <= 1


@pytest.mark.parametrize("format", ["nv12", "yuyv", "yuv"])
@pytest.mark.parametrize("box", [(0, 0, 162, 98), (33, 17, 162, 98), (0, 0, 75.5, 51.5)], ids=["full", "corner", "odd"])
def test_crop_yuv_matches_opencv(format, box):
    bgr = cv2.resize(np.random.default_rng(1).integers(30, 226, (4, 6, 3), np.uint8), (162, 98))
    luma, chroma = np.split(cv2.cvtColor(bgr, cv2.COLOR_BGR2YUV_I420).ravel(), [162 * 98])
    if format == "yuyv":
        image = decode_raw(cv2.cvtColor(bgr, cv2.COLOR_BGR2YUV_YUYV).tobytes(), format, 162, 98)
    else:
        image = decode_raw(luma.tobytes() + chroma.reshape(2, -1).T.tobytes(), "nv12", 162, 98)
    converted = cv2.cvtColor(image.pixels, cv2.COLOR_YUV2BGR_YUYV if format == "yuyv" else cv2.COLOR_YUV2BGR_NV12)
    if format == "yuv":
        planes = Chroma(tuple(chroma.reshape(2, 49, 81, 1)), 0.299, 0.114, False)
        image = DecodedImage(luma.reshape(98, 162, 1), format, 162, 98, chroma=planes)
    actual = image.crop((31, 23), box)
    assert np.abs(actual - crop_array(converted, "bgr", box, (31, 23))).max() <= 3
    assert np.abs(actual - crop_array(bgr, "bgr", box, (31, 23))).mean() < 3


@pytest.mark.parametrize(
    ("shape", "format", "box"),
    [
        pytest.param((8, 8, 3), "bgr", (0, 0, 9, 8), id="outside"),
        pytest.param((8, 8, 3), "bgr", (-1, 0, 8, 8), id="negative"),
        pytest.param((8, 8, 3), "bgr", (4, 4, 4, 8), id="no area"),
        pytest.param((8, 8, 3), "bgr", (0, 0, np.nan, 8), id="nan"),
        pytest.param((8, 8, 1), "bgr", (0, 0, 8, 8), id="too few channels"),
        pytest.param((8, 8, 1), "nv12", (0, 0, 4, 4), id="no rows for chroma"),
        pytest.param((12, 8, 1), "nv12", (0, 0, 4, 4), id="height includes chroma"),
        pytest.param((8, 8, 1), "yuv", (0, 0, 4, 4), id="no chroma planes"),
        pytest.param((8, 7, 2), "yuyv", (0, 0, 4, 4), id="odd width"),
        pytest.param((8, 8, 3), "hsv", (0, 0, 4, 4), id="unknown format"),
    ],
)
def test_crop_out_of_bounds_argument_raises_value_error(shape, format, box):
    with pytest.raises(ValueError, match=r"box|format|even"):
        crop_array(np.zeros(shape, np.uint8), format, box, (4, 4))


@given(seeds, st.tuples(*[st.integers(0, 20)] * 4))
def test_crop_padded_box_past_edges_replicates_edge_pixels(seed, margins):
    pixels, (left, top, right, bottom) = create_noise(seed, 17, 23, 3), margins
    expected = np.pad(pixels, ((top, bottom), (left, right), (0, 0)), "edge")
    image = DecodedImage(pixels, "rgb", 23, 17)
    assert np.array_equal(image.crop_padded(expected.shape[1::-1], (-left, -top, 23 + right, 17 + bottom)), expected)


def test_crop_with_thumbnails_mixed_batch_matches_single_calls():
    images = [
        DecodedImage.from_bgr(create_noise(0, 60, 80, 3)),
        DecodedImage(create_noise(1, 30, 40, 3), "rgb", 79, 59, reduction=2, to_srgb=np.invert),
        decode_raw(create_noise(2, 90, 80).tobytes(), "nv12", 80, 60),
    ]
    boxes = [(-10, 5, 50, 70), (3.5, 2, 90, 40), (0, 0, 80, 60)]
    crops, thumbnails = crop_with_thumbnails(images, boxes, (64, 48))
    expected = [image.crop_padded((64, 48), box) for image, box in zip(images, boxes, strict=True)]
    assert np.array_equal(crops, expected)
    assert np.array_equal(thumbnails, [compute_thumbnail(crop) for crop in expected])
    assert all(array.flags.owndata for array in crops + thumbnails)
    assert crop_with_thumbnails([], [], (64, 48)) == ([], [])


def test_crop_with_thumbnails_box_outside_image_raises_bad_frame():
    with pytest.raises(BadFrame, match=r"\[8, 0, 12, 4\] has no area"):
        crop_with_thumbnails([DecodedImage.from_bgr(create_noise(0, 8, 8, 3))], [(8, 0, 12, 4)], (4, 4))


@given(seeds, st.booleans())
def test_difference_statistics_match_numpy(seed, is_saturated):
    thumbnails = create_noise(seed, 2, 56, 56, 3)
    previous, current = thumbnails // 128 * 255 if is_saturated else thumbnails
    difference = current.astype(int) - previous
    gradients = np.abs([(difference[2:] - difference[:-2]).ravel(), (difference[:, 2:] - difference[:, :-2]).ravel()])
    blocks = difference.reshape(14, 4, 14, 4, 3).mean(axis=(1, 3))
    chroma = np.abs(blocks - blocks.mean(axis=2, keepdims=True))
    expected_blocks = np.abs(blocks).max(), np.abs(blocks).mean(), chroma.max()
    assert _ops.compute_block_difference(previous, current) == pytest.approx(expected_blocks)
    assert _ops.compute_gradient_difference(previous, current) == pytest.approx((gradients.max(), gradients.mean()))


@given(seeds, st.integers(0, 55))
def test_difference_statistics_uniform_brightness_change_has_no_gradient_or_chroma(seed, offset):
    previous = np.random.default_rng(seed).integers(0, 200, (56, 56, 3), np.uint8)
    for pair in ((previous, previous + offset), (previous + offset, previous)):
        assert _ops.compute_block_difference(*pair) == (offset, offset, 0)
        assert _ops.compute_gradient_difference(*pair) == (0, 0)
