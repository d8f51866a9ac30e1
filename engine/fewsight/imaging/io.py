"""Read and write image files."""

import os
import stat
from pathlib import Path

import cv2

from fewsight.config.limits import MAX_FILE_BYTES
from fewsight.core.errors import BadFrame, FewsightError
from fewsight.core.geometry import Size
from fewsight.core.typing import UInt8Array
from fewsight.imaging.decoding import decode_file
from fewsight.imaging.image import DecodedImage
from fewsight.utils.filesystem import write_atomically


def check_file_size(size_bytes: int) -> None:
    if size_bytes > MAX_FILE_BYTES:
        raise BadFrame(f"the file is over the limit of {MAX_FILE_BYTES // 2**20} MiB")


def read_bytes(path: str | Path) -> bytes:
    """Return the content of a regular file within the size limit, or raise BadFrame."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # Opening a FIFO would block.
            raise BadFrame("cannot read it: it is not an ordinary file")
        check_file_size(status.st_size)
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise BadFrame(f"cannot read the file: {error.strerror}") from error


def read_image(path: str | Path, min_size: Size | None = None) -> DecodedImage:
    """Decode an image file. `min_size` permits reduced decoding, as in `decode_file`."""
    return decode_file(read_bytes(path), min_size)


def write_image(path: Path, bgr: UInt8Array) -> None:
    """Write `bgr` atomically, in the format that the suffix of `path` names."""
    if not cv2.haveImageWriter(f"image{path.suffix}"):
        raise FewsightError(f"cannot save an image as {path}; end its name with .png or .jpg")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, cv2.imencode(path.suffix, bgr)[1].tobytes())
