"""JPEG decoding with libjpeg-turbo. Truncated or corrupt data is rejected, never filled in."""

import io
import re

import numpy as np
import simplejpeg
from PIL.JpegImagePlugin import JpegImageFile

from fewsight.config.limits import MAX_JPEG_SCANS
from fewsight.core.errors import BadFrame
from fewsight.core.typing import UInt8Array
from fewsight.imaging import _ops
from fewsight.imaging.validation import check_image_size

JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
# libjpeg-turbo also scales by 3/8, 5/8 and so on, but without SIMD: that is slower than the next larger size here.
REDUCTIONS = (1, 2, 4, 8)
CMYK_COMPONENT_COUNT = 4

_COLORSPACES = {1: "GRAY", 3: "BGR", CMYK_COMPONENT_COUNT: "CMYK"}  # By component count.
_PILLOW_RAW_MODES = {"GRAY": "L", "BGR": "BGR", "CMYK": "CMYK;I"}
_TRUNCATED = "cannot decode the image: the JPEG is damaged or cut short"

# libjpeg reports its warnings only as text. Phones and cameras cause these with intact pixels.
_HEADER_WARNING = re.compile("JFIF revision|Adobe color transform|Invalid SOS parameters|determine subsampling")
_EXTRANEOUS_BYTES_WARNING = re.compile(r"(\d+) extraneous bytes before marker 0x(\w\w)")
_MAX_ALIGNMENT_BYTES = 64
_FILL_LEVEL, _FILL_CHECK_WIDTH = 128, 4  # libjpeg completes a truncated image with this level.


def parse_jpeg_header(content: bytes | memoryview) -> tuple[int, int, int, bytes, bytes]:
    """Return width, height, component_count, exif and icc_profile. Raises BadFrame past a limit."""
    header = _ops.parse_jpeg_header(content)
    if header is None:
        raise BadFrame(_TRUNCATED)
    width, height, component_count, has_multiple_scans, exif, icc_profile = header
    check_image_size(width, height)
    if component_count not in _COLORSPACES:
        raise BadFrame(f"cannot decode the image: the JPEG has {component_count} components, not 1, 3 or 4")
    if has_multiple_scans:  # Otherwise libjpeg decodes only the first scan.
        scan_count, end_offset = _ops.count_jpeg_scans(content)
        if scan_count > MAX_JPEG_SCANS:
            raise BadFrame(
                f"the JPEG has {scan_count} scans, over the limit of {MAX_JPEG_SCANS}; save it as a baseline JPEG"
            )
        if end_offset is None:
            raise BadFrame(_TRUNCATED)
    return width, height, component_count, exif, icc_profile


def find_jpeg_end(content: bytes | memoryview) -> int | None:
    """Return the offset just past the end marker, or None if there is none."""
    return _ops.count_jpeg_scans(content)[1]


def decode_jpeg(
    content: bytes | memoryview, width: int, height: int, component_count: int, reduction: int
) -> UInt8Array:
    """Return grayscale, BGR or inverted CMYK pixels, downscaled by `reduction`. The GIL is released."""
    colorspace = _COLORSPACES[component_count]
    min_width, min_height = (-(-width // reduction), -(-height // reduction)) if reduction > 1 else (0, 0)
    try:
        return simplejpeg.decode_jpeg(content, colorspace, min_width=min_width, min_height=min_height)
    except ValueError as error:
        if not _is_harmless(str(error), content):
            raise BadFrame(f"{_TRUNCATED} ({error})") from None
    return _decode_leniently(content, colorspace, reduction)


def _decode_leniently(content: bytes | memoryview, colorspace: str, reduction: int) -> UInt8Array:
    try:
        image = JpegImageFile(io.BytesIO(content))
        image.draft(None, (max(1, image.width // reduction), max(1, image.height // reduction)))
        samples = bytearray(image.tobytes("raw", _PILLOW_RAW_MODES[colorspace]))
    except Exception as error:  # Pillow raises many exception types for corrupt files.
        raise BadFrame(f"{_TRUNCATED} ({error})") from None
    pixels = np.frombuffer(samples, np.uint8).reshape(image.height, image.width, -1)
    # The strict decoder stops at the first warning, so a harmless one can hide a truncation.
    if (pixels[-1, -_FILL_CHECK_WIDTH:] == _FILL_LEVEL).all():
        raise BadFrame(_TRUNCATED)
    return pixels


def _is_harmless(warning: str, content: bytes | memoryview) -> bool:
    """Unused bytes after a scan's data are padding, or else a sign that the decoder lost synchronization."""
    if not (match := _EXTRANEOUS_BYTES_WARNING.search(warning)):
        return bool(_HEADER_WARNING.search(warning))
    byte_count, marker = int(match[1]), int(match[2], 16)
    is_restart_marker, is_end_marker = 0xD0 <= marker <= 0xD7, marker == JPEG_END[1]
    if byte_count <= _MAX_ALIGNMENT_BYTES or not (is_restart_marker or is_end_marker):
        return True
    if is_restart_marker or (end_offset := find_jpeg_end(content)) is None:
        return False
    data = bytes(content[: end_offset - len(JPEG_END)]).rstrip(b"\xff")
    return not data[-byte_count:].strip(b"\0")
