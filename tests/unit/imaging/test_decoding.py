import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps

from fewsight.config.limits import MAX_JPEG_SCANS, MAX_PNG_CHUNKS, MAX_SLOW_FORMAT_BYTES
from fewsight.core.errors import BadFrame
from fewsight.demo.synthetic_images import render_object
from fewsight.imaging import bit_depth
from fewsight.imaging.decoding import decode_file, decode_raw
from fewsight.imaging.file_discovery import is_image_file, walk_files
from fewsight.imaging.image import DecodedImage
from fewsight.imaging.io import read_image
from fewsight.imaging.jpeg import JPEG_END, find_jpeg_end, parse_jpeg_header

GEAR = render_object("gear", np.random.default_rng(1))  # BGR.
GEAR_IMAGE = Image.fromarray(GEAR[..., ::-1])


def encode_image(image, format, **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def compute_mean_difference(first, second):
    return np.abs(first.crop((48, 48)).astype(int) - second.crop((48, 48))).mean()


def test_read_image_png_suite_matches_opencv_on_white(data):
    paths = [path for path in walk_files(data / "formats/pngsuite") if is_image_file(path)]
    assert len(paths) > 40
    for path in paths:
        pixels = np.atleast_3d(cv2.imread(path, cv2.IMREAD_UNCHANGED))
        fractions = pixels / np.iinfo(pixels.dtype).max
        alpha = fractions[..., 3:] if pixels.shape[2] == 4 else 1
        assert np.abs(read_image(path).to_bgr() - 255 * (fractions[..., :3] * alpha + 1 - alpha)).max() <= 2, path


@pytest.mark.parametrize(
    "suffix",
    [".avif", ".bmp", ".gif", ".jpg", ".ppm", ".tif", ".webp", "_jpg.tif", "_lzw.tif", "_orientation_6.webp"],
)
def test_read_image_files_of_other_encoders_match_png(data, suffix):
    expected, actual = (read_image(data / f"formats/pillow/hopper{name}") for name in (".png", suffix))
    assert compute_mean_difference(expected, actual) < 4


@pytest.mark.parametrize(
    ("format", "mode"),
    [("JPEG", "L"), ("JPEG", "CMYK")] + [(format, "RGB") for format in ("JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF")],
)
def test_decode_file_exif_orientation_is_applied_once(format, mode):
    image = Image.fromarray(render_object("bolt", np.random.default_rng(1), (96, 64))).convert(mode)
    for orientation in range(1, 9):
        image.getexif()[ExifTags.Base.Orientation] = orientation
        expected = DecodedImage.from_bgr(np.asarray(ImageOps.exif_transpose(image).convert("RGB"))[..., ::-1])
        actual = decode_file(encode_image(image.copy(), format, exif=image.getexif().tobytes()))
        assert (actual.width, actual.height) == (expected.width, expected.height)
        assert compute_mean_difference(actual, expected) < 3


@pytest.mark.parametrize("shape", ["Landscape", "Portrait"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_read_image_reduced_jpeg_with_orientation_is_upright(data, shape, orientation):
    expected, actual = (read_image(data / f"formats/exif/{shape}_{n}.jpg", (192, 192)) for n in (1, orientation))
    assert (actual.width, actual.height) == (expected.width, expected.height)
    assert compute_mean_difference(expected, actual) < 2


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("metadata", [{"exif": b"Exif\0\0not a TIFF header"}, {"icc_profile": b"not a profile"}])
def test_decode_file_malformed_metadata_is_ignored(format, metadata):
    expected, actual = (decode_file(encode_image(GEAR_IMAGE, format, **options)) for options in ({}, metadata))
    assert compute_mean_difference(expected, actual) == 0


@pytest.mark.parametrize("format", ["JPEG", "PNG", "HEIF"])
def test_decode_file_display_p3_converts_to_srgb(data, format):
    p3_profile = Image.open(data / "formats/heif/arrow.heic").info["icc_profile"]
    srgb_image = Image.new("RGB", (64, 64), (230, 40, 30))
    p3_image = ImageCms.profileToProfile(srgb_image, ImageCms.createProfile("sRGB"), io.BytesIO(p3_profile))
    assert p3_image.getpixel((0, 0))[0] < 215
    image = decode_file(encode_image(p3_image, format, icc_profile=p3_profile, quality=100))
    assert np.abs(image.crop((4, 4)) - np.array([230, 40, 30])).max() <= 5
    assert np.abs(image.to_bgr() - np.array([30, 40, 230])).max() <= 5


@pytest.mark.parametrize("name", ["pillow/pil_sample_rgb.jpg", "jpeg/speed_bench_prog_hv_sampling.jpg"])
def test_read_image_srgb_profile_needs_no_transform(data, name):
    assert Image.open(data / "formats" / name).info["icc_profile"]
    assert read_image(data / "formats" / name, (192, 192)).to_srgb is None


@pytest.mark.parametrize("name", ["pillow/pil_sample_cmyk.jpg", "jpeg/cymk.jpg"])
def test_read_image_cmyk_jpeg_matches_pillow(data, name):
    path = data / "formats" / name
    image = Image.open(path)
    expected = decode_file(encode_image(image.copy(), "TIFF", icc_profile=image.info.get("icc_profile")))
    assert compute_mean_difference(read_image(path), expected) < 1


def test_decode_file_many_strips_are_reassembled():
    bgr = np.random.default_rng(1).integers(0, 256, (1201, 1000, 3), np.uint8)
    assert np.array_equal(decode_file(cv2.imencode(".bmp", bgr)[1].tobytes()).to_bgr(), bgr)


def test_decode_file_floating_point_pixels_are_rejected():
    with pytest.raises(BadFrame, match="floating-point"):
        decode_file(encode_image(Image.new("F", (4, 4), 0.5), "TIFF"))


@pytest.mark.parametrize(
    ("format", "mode"),
    [("JPEG", "CMYK"), ("PNG", "P"), ("WEBP", "RGB"), ("HEIF", "RGB"), ("AVIF", "RGB"), ("TIFF", "RGBA")],
)
def test_decode_file_other_modes_match_original(format, mode):
    image = decode_file(encode_image(GEAR_IMAGE.convert(mode), format))
    assert compute_mean_difference(image, DecodedImage.from_bgr(GEAR)) < 3


@pytest.fixture
def read_depth_warnings(caplog):
    bit_depth._warn_of_inferred_depth.cache_clear()
    return lambda: [record.getMessage() for record in caplog.records]


@pytest.mark.parametrize("depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize(
    ("suffix", "channel_count"), [(".png", 1), (".png", 3), (".png", 4), (".tif", 1), (".tif", 3), (".ppm", 3)]
)
def test_decode_file_partial_depth_in_16_bits_is_scaled_with_warning(read_depth_warnings, suffix, channel_count, depth):
    expected = np.random.default_rng(1).integers(0, 256, (6, 8, min(channel_count, 3)), np.uint8)
    samples = np.round(expected / 255 * (2**depth - 1)).astype(np.uint16)
    if channel_count == 4:
        samples = np.dstack([samples, np.full((6, 8), 2**16 - 1, np.uint16)])
    content = cv2.imencode(suffix, samples)[1].tobytes()
    for _ in range(2):
        assert (decode_file(content).to_bgr() == expected).all()
    assert [f"read as {depth}-bit data" in message for message in read_depth_warnings()] == [True] * (depth < 16)


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("level", [0, 9, 100])
def test_decode_file_dark_image_scaled_from_8_bits_keeps_its_level(read_depth_warnings, channel_count, level):
    content = cv2.imencode(".png", np.full((4, 4, channel_count), level * 257, np.uint16))[1].tobytes()
    assert (decode_file(content).crop((2, 2)) == level).all()
    assert not read_depth_warnings()


def test_decode_file_tiff_max_sample_value_sets_depth_of_dark_image(read_depth_warnings):
    image = Image.fromarray(np.full((4, 4), 20 << 4, np.uint16))
    content = encode_image(image, "TIFF", tiffinfo={ExifTags.Base.MaxSampleValue: 4095})
    assert (decode_file(content).crop((2, 2)) == 20).all()
    assert not read_depth_warnings()


def test_decode_file_12_bit_color_tiff_with_orientation_is_rotated_once():
    pixels = np.random.default_rng(1).integers(0, 256, (6, 8, 3), np.uint8)
    content = cv2.imencode(".tif", pixels.astype(np.uint16) << 4)[1].tobytes()
    planar_tag, orientation_tag = (struct.pack("<HHIH", tag, 3, 1, value) for tag, value in ((284, 1), (274, 6)))
    assert content.count(planar_tag) == 1
    assert np.array_equal(decode_file(content.replace(planar_tag, orientation_tag)).to_bgr(), np.rot90(pixels, -1))


@pytest.mark.parametrize(("mode", "color"), [("I;16", 300), ("L", 3), ("RGB", (3, 4, 5))])
def test_decode_file_transparent_color_becomes_white(mode, color):
    image = Image.new(mode, (4, 4), color)
    assert (decode_file(encode_image(image, "PNG", transparency=color)).crop((2, 2)) == 255).all()


def test_decode_file_zero_alpha_becomes_white():
    pixels = np.random.default_rng(1).integers(0, 256, (9, 9, 4), np.uint8)
    pixels[..., 3] = 0
    assert (decode_file(encode_image(Image.fromarray(pixels), "PNG")).crop((4, 4)) == 255).all()
    assert (DecodedImage.from_bgr(pixels).crop((4, 4)) == 255).all()


def test_decode_raw_bgrx_above_20_megapixels_ignores_fourth_channel():
    image = decode_raw(bytes([10, 20, 30, 0]) * (5472 * 3700), "bgrx", 5472, 3700)
    assert (image.crop((2, 2), (5000, 3000, 5472, 3700)) == (30, 20, 10)).all()


@pytest.mark.parametrize(
    ("size", "boxes", "reduction"),
    [((640, 480), None, 2), ((1921, 1081), None, 4), ((320, 240), None, 1), ((1921, 1081), [(101, 51, 601, 551)], 2)],
)
def test_decode_file_jpeg_is_reduced_as_far_as_boxes_allow(size, boxes, reduction):
    jpeg = cv2.imencode(".jpg", render_object("chip", np.random.default_rng(1), size))[1].tobytes()
    reduced, full = decode_file(jpeg, (192, 192), boxes), decode_file(jpeg)
    assert (reduced.reduction, reduced.width, reduced.height) == (reduction, *size)
    box = boxes and boxes[0]
    assert np.abs(reduced.crop((64, 64), box).astype(int) - full.crop((64, 64), box)).mean() < 1.5


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_decode_file_too_many_pixels_is_rejected_from_header(format):
    content = encode_image(Image.new("L", (95, 90)), format)
    if format == "PNG":
        header = b"IHDR" + struct.pack(">II", 9500, 9000) + content[24:29]
        content = content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]
    else:
        content = content.replace(struct.pack(">HH", 90, 95), struct.pack(">HH", 9000, 9500))
    with pytest.raises(BadFrame, match="9500x9000 is over the limit"):
        decode_file(content)


def test_decode_file_too_many_jpeg_scans_is_rejected():
    jpeg = encode_image(GEAR_IMAGE, "JPEG", progressive=True)
    assert compute_mean_difference(decode_file(jpeg), DecodedImage.from_bgr(GEAR)) < 3
    last_scan = jpeg[jpeg.rindex(b"\xff\xda") : -2]
    with pytest.raises(BadFrame, match=f"510 scans, over the limit of {MAX_JPEG_SCANS}"):
        decode_file(jpeg[:-2] + last_scan * 500 + JPEG_END)


def test_decode_file_large_ascii_ppm_is_rejected():
    assert decode_file(b"P2 2 1 255 7 9").to_bgr()[0, :, 0].tolist() == [7, 9]
    with pytest.raises(BadFrame, match="over the limit of 4 MiB for an ASCII PPM"):
        decode_file(b"P2 2048 1024 255 " + b"0 " * (MAX_SLOW_FORMAT_BYTES // 2))


@pytest.mark.parametrize(("magic", "channel_count"), [(b"P5", 1), (b"P6", 3)])
@pytest.mark.parametrize(("max_value", "dtype"), [(15, "u1"), (4095, ">u2")])
def test_decode_file_ppm_is_scaled_by_its_maximum_value(magic, channel_count, max_value, dtype):
    samples = np.repeat([0, max_value // 3, max_value], channel_count).astype(dtype)
    image = decode_file(b"%b 3 1 %d\n%b" % (magic, max_value, samples.tobytes()))
    assert image.to_bgr().tolist() == [[[0] * 3, [85] * 3, [255] * 3]]


def test_decode_file_too_many_png_chunks_is_rejected():
    png, empty_chunk = encode_image(GEAR_IMAGE, "PNG"), bytes(4) + b"IDAT" + struct.pack(">I", zlib.crc32(b"IDAT"))
    with pytest.raises(BadFrame, match=f"over the limit of {MAX_PNG_CHUNKS:,} chunks"):
        decode_file(png[:33] + empty_chunk * MAX_PNG_CHUNKS + png[33:])


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.5])
def test_decode_file_truncated_is_rejected(format, fraction):
    content = encode_image(GEAR_IMAGE, format)
    with pytest.raises(BadFrame, match="cannot decode"):
        decode_file(content[: int(fraction * len(content))])


# Deviations from the standard that real cameras produce, with intact pixels.
JPEG_QUIRKS = {
    "none": lambda jpeg: jpeg,
    "bytes between segments": lambda jpeg: jpeg.replace(b"\xff\xdb", bytes(100) + b"\xff\xdb", 1),
    "unknown revision": lambda jpeg: jpeg.replace(b"JFIF\0\1", b"JFIF\0\3", 1),
    "padding before end marker": lambda jpeg: jpeg[:-2] + bytes(500) + JPEG_END,
    "trailing data": lambda jpeg: jpeg + b"trailer" * 100,
}


@pytest.mark.parametrize("quirk", JPEG_QUIRKS)
def test_decode_file_harmless_jpeg_quirk_is_accepted(quirk):
    jpeg = encode_image(GEAR_IMAGE, "JPEG")
    assert np.array_equal(decode_file(JPEG_QUIRKS[quirk](jpeg)).pixels, decode_file(jpeg).pixels)


@pytest.mark.parametrize("quirk", ["none", "bytes between segments", "unknown revision"])
@pytest.mark.parametrize("min_size", [None, (16, 16)])
@pytest.mark.parametrize("damage", ["truncated", "missing block"])
def test_decode_file_torn_jpeg_with_end_marker_is_rejected(quirk, min_size, damage):
    jpeg = JPEG_QUIRKS[quirk](encode_image(GEAR_IMAGE, "JPEG"))
    remainder = JPEG_END if damage == "truncated" else jpeg[len(jpeg) * 3 // 4 :]
    with pytest.raises(BadFrame, match="damaged or cut short"):
        decode_file(jpeg[: len(jpeg) // 2] + remainder, min_size)


@pytest.mark.parametrize("options", [{"progressive": True}, {"restart_marker_rows": 1}, {"mode": "CMYK"}])
def test_decode_file_torn_jpeg_of_other_types_is_rejected(options):
    jpeg = encode_image(GEAR_IMAGE.convert(options.get("mode", "RGB")), "JPEG", **options)
    with pytest.raises(BadFrame, match="damaged or cut short"):
        decode_file(jpeg[: len(jpeg) // 2] + JPEG_END)


def test_decode_file_jpeg_with_rare_subsampling_matches_pillow():
    jpeg = encode_image(Image.new("RGB", (48, 16)), "JPEG", subsampling=0)
    header = jpeg[: jpeg.index(b"\xff\xda") + 14].replace(b"\x01\x11\x00\x02\x11", b"\x01\x31\x00\x02\x11")
    # Four units of three luma blocks and two chroma blocks. Only the first luma block has a DC difference.
    bits = "01111" + ("001010" * 3 + "0000" * 2)[2:] + ("001010" * 3 + "0000" * 2) * 3
    jpeg = header + int(bits.ljust(112, "1"), 2).to_bytes(14, "big") + JPEG_END
    assert np.array_equal(decode_file(jpeg).to_bgr(), np.asarray(Image.open(io.BytesIO(jpeg))))


def test_parse_jpeg_header_embedded_thumbnail_and_chunked_profile_are_delimited():
    exif, icc_profile = b"Exif\0\0" + encode_image(Image.new("L", (8, 8)), "JPEG"), bytes(range(256)) * 600
    jpeg = encode_image(GEAR_IMAGE, "JPEG", exif=exif, icc_profile=icc_profile)
    assert parse_jpeg_header(memoryview(jpeg)) == (*GEAR_IMAGE.size, 3, exif, icc_profile)
    assert (find_jpeg_end(jpeg + bytes(9)), find_jpeg_end(jpeg[:-2])) == (len(jpeg), None)
