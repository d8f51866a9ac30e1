"""Decode raw frames and image files. Gallery images, scanned files and camera frames share this code."""

import io
from collections.abc import Sequence

import cv2
import numpy as np
import pillow_heif
from PIL import ExifTags, Image, UnidentifiedImageError

from fewsight.core.errors import BadFrame
from fewsight.core.geometry import Box, Size
from fewsight.core.typing import UInt8Array
from fewsight.imaging.bit_depth import decode_scaled_ppm, read_wide_samples, scale_to_8_bits
from fewsight.imaging.color_profiles import get_color_transform, get_profile_transform
from fewsight.imaging.image import DecodedImage, composite_on_white
from fewsight.imaging.jpeg import CMYK_COMPONENT_COUNT, JPEG_START, REDUCTIONS, decode_jpeg, parse_jpeg_header
from fewsight.imaging.validation import PIXEL_LIMIT_MESSAGE, check_decoder_cost, check_image_size, check_png_chunk_count

pillow_heif.register_heif_opener()

# An explicit list, because Pillow passes some formats (EPS) to external programs.
_PILLOW_FORMATS = ("PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM")
_RAW_CHANNEL_COUNTS = {"bgr": 3, "rgb": 3, "bgrx": 4, "gray": 1, "nv12": 1, "yuyv": 2}
RAW_FORMATS = tuple(_RAW_CHANNEL_COUNTS)

# By EXIF orientation.
_UPRIGHT = 1
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_FLIP_CODES = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}  # For cv2.flip, after the transposition.

_PIXELS_PER_STRIP = 2**19


def decode_raw(payload: bytes | memoryview, format: str, width: int, height: int) -> DecodedImage:
    """Wrap raw pixels in one of RAW_FORMATS, without copying them. The fourth channel of "bgrx" is ignored."""
    check_image_size(width, height)
    if (format in ("nv12", "yuyv") and width % 2) or (format == "nv12" and height % 2):
        raise BadFrame(f"a {format} frame cannot have an odd size, and this one is {width}x{height}")
    row_count, channel_count = height * 3 // 2 if format == "nv12" else height, _RAW_CHANNEL_COUNTS[format]
    expected_bytes = row_count * width * channel_count
    if len(payload) != expected_bytes:
        raise BadFrame(
            f"a {width}x{height} {format} frame has {expected_bytes} bytes, but the payload has {len(payload)}"
        )
    pixels = np.frombuffer(payload, np.uint8).reshape(row_count, width, channel_count)
    return DecodedImage(pixels, format, width, height)


def decode_file(
    content: bytes | memoryview, min_size: Size | None = None, boxes: Sequence[Box] | None = None
) -> DecodedImage:
    """Decode an image file, upright and opaque. Raises BadFrame if it is corrupt or over a limit.

    A JPEG is decoded at the lowest resolution that leaves `min_size` pixels for each of `boxes`, or for the full
    image if there are none.
    """
    if content[:2] == JPEG_START:
        return _decode_jpeg_file(content, min_size, boxes)
    try:
        return _decode_with_pillow(content)
    except BadFrame:
        raise
    except Image.DecompressionBombError:
        raise BadFrame(f"the size is {PIXEL_LIMIT_MESSAGE}") from None
    except UnidentifiedImageError:
        raise BadFrame("cannot decode the image: not an image in a known format") from None
    except Exception as error:  # Pillow's plugins raise many exception types for corrupt files.
        raise BadFrame(f"cannot decode the image: {error}") from error


def _decode_jpeg_file(content: bytes | memoryview, min_size: Size | None, boxes: Sequence[Box] | None) -> DecodedImage:
    stored_width, stored_height, component_count, exif, icc_profile = parse_jpeg_header(content)
    orientation = _parse_orientation(exif) if exif else _UPRIGHT
    is_transposed = orientation in _TRANSPOSED_ORIENTATIONS
    width, height = (stored_height, stored_width) if is_transposed else (stored_width, stored_height)
    reduction = _select_reduction(min_size, boxes or [(0, 0, width, height)]) if min_size else 1
    pixels = decode_jpeg(content, stored_width, stored_height, component_count, reduction)
    format = "gray" if component_count == 1 else "bgr"
    if component_count == CMYK_COMPONENT_COUNT:
        image = Image.frombuffer("CMYK", pixels.shape[1::-1], np.invert(pixels, pixels), "raw", "CMYK", 0, 1)
        pixels, format = _convert_to_rgb(image, icc_profile), "rgb"
    if orientation != _UPRIGHT:
        pixels = _apply_orientation(pixels, orientation)
    to_srgb = get_color_transform(icc_profile) if icc_profile else None
    return DecodedImage(pixels, format, width, height, reduction, to_srgb)


def _select_reduction(min_size: Size, boxes: Sequence[Box]) -> int:
    min_width, min_height = min_size
    reduction = REDUCTIONS[-1]
    for x0, y0, x1, y1 in boxes:
        while reduction > 1 and (x1 - x0 < reduction * min_width or y1 - y0 < reduction * min_height):
            reduction //= 2
    return reduction


def _decode_with_pillow(content: bytes | memoryview) -> DecodedImage:
    check_png_chunk_count(content)
    image = Image.open(io.BytesIO(content), formats=_PILLOW_FORMATS)
    check_image_size(*image.size)
    if image.mode == "F":
        raise BadFrame("its pixels are floating-point numbers, which have no set range; save it with 8 or 16 bits")
    check_decoder_cost(image, len(content))
    if (ppm_pixels := decode_scaled_ppm(image, content)) is not None:
        return DecodedImage(ppm_pixels, "rgb" if image.mode == "RGB" else "gray", *image.size)
    image.load()  # Before the orientation is read, because loading a TIFF applies and removes it.
    icc_profile = image.info.get("icc_profile")
    if (samples := read_wide_samples(image, content)) is not None:
        pixels = scale_to_8_bits(samples, image)
    else:
        pixels = _convert_to_rgb(image, icc_profile)
    pixels = _apply_orientation(pixels, _get_orientation(image))
    height, width, channel_count = pixels.shape
    format = "gray" if channel_count == 1 else "rgb"
    return DecodedImage(pixels, format, width, height, to_srgb=get_color_transform(icc_profile))


def _convert_to_rgb(image: Image.Image, icc_profile: object) -> UInt8Array:
    """Convert in strips, because each full copy of a 50-megapixel image takes 200 MB."""
    cmyk_transform = get_profile_transform(icc_profile, "CMYK") if image.mode == "CMYK" else None
    pixels, strip_height = np.empty((image.height, image.width, 3), np.uint8), _PIXELS_PER_STRIP // image.width
    for top in range(0, image.height, strip_height):
        strip = image.crop((0, top, image.width, min(top + strip_height, image.height)))
        if strip.has_transparency_data:
            pixels[top : top + strip_height] = composite_on_white(np.asarray(strip.convert("RGBA")))
        else:
            strip = cmyk_transform.apply(strip) if cmyk_transform else strip
            pixels[top : top + strip_height] = np.asarray(strip if strip.mode == "RGB" else strip.convert("RGB"))
    return pixels


def _parse_orientation(exif: bytes) -> int:
    carrier = Image.Image()
    carrier.info["exif"] = exif
    return _get_orientation(carrier)


def _get_orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, _UPRIGHT))
    except Exception:  # Editors write malformed EXIF, and viewers then display the image as it is stored.
        return _UPRIGHT


def _apply_orientation(pixels: np.ndarray, orientation: int) -> UInt8Array:
    if orientation in _TRANSPOSED_ORIENTATIONS:
        pixels = np.atleast_3d(cv2.transpose(pixels))
    if orientation in _FLIP_CODES:
        cv2.flip(pixels, _FLIP_CODES[orientation], pixels)
    return pixels
