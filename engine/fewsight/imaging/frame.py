"""A frame as received, before decoding."""

from collections.abc import Sequence
from time import perf_counter
from time import time as unix_time

from msgspec import Struct, field

from fewsight.core.errors import BadFrame
from fewsight.core.geometry import Box, Size
from fewsight.imaging.decoding import RAW_FORMATS, decode_file, decode_raw
from fewsight.imaging.image import DecodedImage


class Frame(Struct, frozen=True, eq=False):
    """The fields are those of the wire's header. A frame with `error` is invalid, and gets that error as its result."""

    camera: str
    payload: bytes | memoryview | DecodedImage = b""
    seq: int | None = None
    time: float = field(default_factory=unix_time)
    format: str = "jpeg"
    width: int = 0
    height: int = 0
    boxes: list[Box] | None = None
    trigger: str | int | bytes | None = None
    resend_session: int | None = None
    is_frozen: bool | None = None
    error: str | None = None
    arrival_time: float = field(default_factory=perf_counter)

    @property
    def nbytes(self) -> int:
        return self.payload.nbytes if isinstance(self.payload, DecodedImage) else len(self.payload)

    def decode(self, min_size: Size | None, boxes: Sequence[Box] | None) -> DecodedImage:
        """Decode at a size that leaves `min_size` pixels for each of `boxes`, or for the full frame."""
        if self.error:
            raise BadFrame(self.error)
        if isinstance(self.payload, DecodedImage):
            return self.payload
        if self.format in RAW_FORMATS:
            return decode_raw(self.payload, self.format, self.width, self.height)
        image = decode_file(self.payload, min_size, boxes)
        if self.width and self.height and (self.width, self.height) != (image.width, image.height):
            raise BadFrame(
                f"the header gives the size {self.width}x{self.height}, but the payload is {image.width}x{image.height}"
            )
        return image
