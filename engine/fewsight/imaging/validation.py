"""Checks that bound the time and memory of decoding, before it starts."""

import struct

from PIL import ImageFile

from fewsight.config.limits import MAX_IMAGE_SIDE, MAX_PIXELS, MAX_PNG_CHUNKS, MAX_SLOW_FORMAT_BYTES
from fewsight.core.errors import BadFrame

PIXEL_LIMIT_MESSAGE = f"over the limit of {MAX_PIXELS // 10**6} megapixels"

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_CHUNK_HEADER = struct.Struct(">I4s")  # Length, type.
_PNG_CHECKSUM_BYTES = 4
_SLOW_FORMATS = {"ppm_plain": "an ASCII PPM", "bmp_rle": "a run-length BMP"}  # By the name of Pillow's decoder.


def check_image_size(width: int, height: int) -> None:
    if width < 1 or height < 1:
        raise BadFrame(f"the size {width}x{height} is empty")
    if width * height > MAX_PIXELS or width > MAX_IMAGE_SIDE or height > MAX_IMAGE_SIDE:
        raise BadFrame(f"the size {width}x{height} is {PIXEL_LIMIT_MESSAGE}, or of {MAX_IMAGE_SIDE} pixels a side")


def check_decoder_cost(image: ImageFile.ImageFile, size_bytes: int) -> None:
    """Reject a large file that Pillow would decode under the GIL. `image` is not yet loaded."""
    if size_bytes > MAX_SLOW_FORMAT_BYTES and image.tile and (name := _SLOW_FORMATS.get(image.tile[0].codec_name)):
        raise BadFrame(f"the file is over the limit of {MAX_SLOW_FORMAT_BYTES // 2**20} MiB for {name}; save it as PNG")


def check_png_chunk_count(content: bytes | memoryview) -> None:
    """Reject a PNG of very many chunks, which Pillow would parse one by one under the GIL."""
    if content[: len(_PNG_SIGNATURE)] != _PNG_SIGNATURE:
        return
    offset = len(_PNG_SIGNATURE)
    for _ in range(MAX_PNG_CHUNKS):
        if offset + _PNG_CHUNK_HEADER.size > len(content):
            return
        length, chunk_type = _PNG_CHUNK_HEADER.unpack_from(content, offset)
        if chunk_type == b"IEND":
            return
        offset += _PNG_CHUNK_HEADER.size + length + _PNG_CHECKSUM_BYTES
    raise BadFrame(f"the PNG is over the limit of {MAX_PNG_CHUNKS:,} chunks; save it again with another program")
