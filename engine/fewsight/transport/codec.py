"""Encode, parse and validate frame messages, in fewsight's own format and in imagezmq's."""

import json
import numbers
import reprlib
import sys
from collections.abc import Mapping, Sequence
from decimal import Decimal
from time import time as get_unix_time
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_type_hints

import msgspec

from fewsight.config.limits import MAX_BOXES, MAX_HEADER_BYTES, MAX_MESSAGE_BYTES, MAX_MESSAGE_PARTS, MAX_NAME_BYTES
from fewsight.core.errors import BadFrame
from fewsight.core.geometry import Box
from fewsight.imaging.decoding import RAW_FORMATS
from fewsight.imaging.frame import Frame
from fewsight.transport.time_units import MIN_SUBSECOND_TIMESTAMP, ClockRateMonitor, check_timestamp_magnitude

FRAME_FORMATS = ("jpeg", "png", *RAW_FORMATS)
MAX_SESSION = 2**63 - 1

MessagePart = bytes | memoryview

_FRAME_PART_COUNT = 3
_IMAGEZMQ_PART_COUNT = 2
# imagezmq does not send the channel order, so OpenCV's is assumed.
_IMAGEZMQ_FORMATS_BY_CHANNEL_COUNT = {1: "gray", 3: "bgr", 4: "bgrx"}

_FiniteNumber = int | Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
_WholeNumber = int | Annotated[float, msgspec.Meta(multiple_of=1)]  # JavaScript and Lua may send 640 as a float.
_BoxCoordinates = tuple[_FiniteNumber, _FiniteNumber, _FiniteNumber, _FiniteNumber]
if TYPE_CHECKING:
    _FrameFormat = str
else:
    _FrameFormat = Literal[FRAME_FORMATS]


class _FrameHeader(msgspec.Struct, gc=False):
    """The field names are wire keys. A nil value is equivalent to an absent key, and other keys are ignored."""

    seq: _WholeNumber | None = None
    trigger: str | _WholeNumber | None = None
    time: _FiniteNumber | None = None
    format: _FrameFormat | None = None
    width: _WholeNumber | None = None
    height: _WholeNumber | None = None
    boxes: list[_BoxCoordinates] | None = None
    resend_session: Annotated[int, msgspec.Meta(ge=1, le=MAX_SESSION)] | None = None
    image_frozen: bool | None = None


_FIELD_TYPES = get_type_hints(_FrameHeader, include_extras=True)
_FIELD_DESCRIPTIONS = {
    "seq": "a whole number",
    "trigger": "a string or a whole number",
    "resend_session": f"an integer from 1 to {MAX_SESSION}",
    "time": "a finite number of seconds",
    "format": f"one of {', '.join(FRAME_FORMATS)}",
    "width": "a whole number",
    "height": "a whole number",
    "image_frozen": "a boolean",
}
_DECODE_ERRORS = (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError)
_decode_valid_header = msgspec.msgpack.Decoder(_FrameHeader).decode


def parse_frame(
    parts: Sequence[MessagePart], part_count: int | None = None, clock_monitor: ClockRateMonitor | None = None
) -> Frame:
    """Parse a message of camera name, header and payload. An invalid message gives a frame with `error` set.

    Args:
        parts: The message's parts.
        part_count: The number of parts that were sent, if the receiver has discarded some.
        clock_monitor: Checks the unit of `time`, for frames that arrive in real time.

    Raises:
        BadFrame: There is no valid camera name to address an error result to.
    """
    camera = check_camera_name(parts[0])
    header: Any = None
    try:
        if len(parts) != _FRAME_PART_COUNT:
            expectation = f"a frame has {_FRAME_PART_COUNT} parts (camera, header, payload)"
            raise _create_part_count_error(expectation, part_count or len(parts))
        header, field_error = _decode_header(parts[1])
        if field_error:
            raise BadFrame(field_error)
        timestamp = header.time
        if timestamp is None:
            timestamp = get_unix_time()
        elif timestamp >= MIN_SUBSECOND_TIMESTAMP:
            check_timestamp_magnitude(timestamp)
        elif clock_monitor:
            clock_monitor.check_timestamp(camera, timestamp)
        if header.format in RAW_FORMATS and not (header.width and header.height):
            raise BadFrame(f"a {header.format} frame needs width and height in its header")
        if header.boxes:
            _check_box_geometry(header.boxes)
        return Frame(
            camera=camera,
            payload=_check_payload(parts[2]),
            seq=header.seq,
            time=timestamp,
            format=header.format or "jpeg",
            width=int(header.width or 0),
            height=int(header.height or 0),
            boxes=header.boxes,
            trigger=header.trigger,
            resend_session=header.resend_session,
            is_frozen=header.image_frozen,
        )
    except BadFrame as error:
        header = header or _FrameHeader()
        return Frame(
            camera=camera,
            seq=header.seq,
            trigger=header.trigger,
            resend_session=header.resend_session,
            error=str(error),
        )


def parse_imagezmq_frame(parts: Sequence[MessagePart], part_count: int | None = None) -> Frame:
    """Parse a message of JSON header and JPEG or array bytes. The arguments and errors are as for `parse_frame`."""
    try:
        header = json.loads(bytes(parts[0])) if parts and len(parts[0]) <= MAX_HEADER_BYTES else None
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict) or not isinstance(header.get("msg"), str | int):
        raise BadFrame('an imagezmq message starts with JSON such as {"msg": "door"}')
    camera = check_camera_name(str(header["msg"]).encode(errors="replace"))
    try:
        if len(parts) != _IMAGEZMQ_PART_COUNT:
            expectation = f"an imagezmq frame has {_IMAGEZMQ_PART_COUNT} parts"
            raise _create_part_count_error(expectation, part_count or len(parts))
        payload = _check_payload(parts[1])
        if "shape" not in header:
            return Frame(camera=camera, payload=payload)
        pixel_format, width, height = _parse_array_layout(header.get("dtype"), header["shape"])
        return Frame(camera=camera, payload=payload, format=pixel_format, width=width, height=height)
    except BadFrame as error:
        return Frame(camera=camera, error=str(error))


def encode_header(fields: Mapping[str, Any]) -> bytes:
    """Serialize validated header fields, omitting those that are None."""
    return msgspec.msgpack.encode({key: value for key, value in fields.items() if value is not None})


def check_camera_name(name: MessagePart) -> str:
    """Return `name` decoded from UTF-8, or raise `BadFrame`."""
    if not 0 < len(name) <= MAX_NAME_BYTES:
        raise BadFrame(f"a camera name must have 1 to {MAX_NAME_BYTES} bytes")
    try:
        return str(name, "utf-8")
    except UnicodeDecodeError:
        raise BadFrame("the camera name is not UTF-8") from None


def check_timestamp(time: Any) -> float:
    """Return `time` as a built-in number of seconds.

    Raises:
        BadFrame: `time` is not a finite number, or has the magnitude of Unix time in ms, µs or ns.
    """
    timestamp = _convert_field("time", _unwrap_scalar(time), is_required=True)
    _check_encodable("time", timestamp)
    check_timestamp_magnitude(timestamp)
    return timestamp


def check_trigger(trigger: Any) -> str | int | bytes:
    """Return `trigger` as a built-in value that msgpack can encode, or raise `BadFrame`."""
    trigger = _convert_field("trigger", _unwrap_scalar(trigger), is_required=True)
    _check_encodable("trigger", trigger)
    return trigger


def check_boxes(boxes: Any) -> list[Box] | None:
    """Return `boxes`, which may be or contain NumPy values, as a list of tuples. Zero-area boxes are valid.

    Raises:
        BadFrame: A box is not four finite numbers or is inverted, or there are too many.
    """
    if boxes is None:
        return None
    converted_boxes = _convert_boxes(boxes)
    _check_box_geometry(converted_boxes)
    _check_encodable("boxes", converted_boxes)
    return converted_boxes


def _decode_header(encoded: MessagePart) -> tuple[_FrameHeader, str | None]:
    """Return the header, and the error of its first invalid field. The fields before that one are set."""
    if len(encoded) > MAX_HEADER_BYTES:
        raise BadFrame(f"the header is over the limit of {MAX_HEADER_BYTES} bytes")
    try:
        return _decode_valid_header(encoded), None
    except _DECODE_ERRORS:
        return _decode_header_by_field(encoded)


def _decode_header_by_field(encoded: MessagePart) -> tuple[_FrameHeader, str | None]:
    """The slow path, whose errors quote the value. It also accepts binary keys and triggers, unlike the schema."""
    try:
        fields = msgspec.msgpack.decode(encoded)
    except _DECODE_ERRORS:
        raise BadFrame("the header is not valid msgpack") from None
    if not isinstance(fields, dict):
        raise BadFrame(f"the header must be a map, not {reprlib.repr(fields)}")
    if not all(isinstance(key, str | bytes) for key in fields):
        raise BadFrame(f"the header must be msgpack with string keys, not {reprlib.repr(list(fields))}")
    valid_fields = {}
    try:
        for key in _FIELD_DESCRIPTIONS:
            valid_fields[key] = _convert_field(key, fields.get(key))
        valid_fields["boxes"] = check_boxes(fields.get("boxes"))
    except BadFrame as error:
        return _FrameHeader(**valid_fields), str(error)
    return _FrameHeader(**valid_fields), None


def _convert_field(key: str, value: Any, *, is_required: bool = False) -> Any:
    if key == "trigger" and isinstance(value, bytes):  # msgspec has no union of str and bytes.
        return value
    try:
        if value is not None or not is_required:
            return msgspec.convert(value, _FIELD_TYPES[key])
    except (msgspec.ValidationError, UnicodeEncodeError):
        pass
    raise BadFrame(f"{key} must be {_FIELD_DESCRIPTIONS[key]}, not {reprlib.repr(value)}")


def _convert_boxes(boxes: Any) -> list[Box]:
    boxes = _unwrap_array(boxes)
    if not _is_sequence(boxes):
        raise BadFrame(f"boxes must be a list of [x0, y0, x1, y1], not {reprlib.repr(boxes)}")
    converted_boxes = []
    for box in map(_unwrap_array, boxes):
        coordinates = [_unwrap_scalar(coordinate) for coordinate in box] if _is_sequence(box) else None
        try:
            converted_boxes.append(msgspec.convert(coordinates, _BoxCoordinates))
        except msgspec.ValidationError:
            message = f"each of boxes must be four finite numbers [x0, y0, x1, y1], not {reprlib.repr(box)}"
            raise BadFrame(message) from None
    return converted_boxes


def _check_box_geometry(boxes: Sequence[Box]) -> None:
    if len(boxes) > MAX_BOXES:
        raise BadFrame(f"{len(boxes)} boxes are over the limit of {MAX_BOXES}")
    for x0, y0, x1, y1 in boxes:
        if x1 < x0 or y1 < y0:
            raise BadFrame(
                f"the box {[x0, y0, x1, y1]} is inverted: each of boxes is [x0, y0, x1, y1], with x0 < x1 and "
                "y0 < y1. If it is [x, y, width, height], send [x, y, x + width, y + height]"
            )


def _check_encodable(key: str, value: Any) -> None:
    try:
        msgspec.msgpack.encode(value)
    except OverflowError:
        raise BadFrame(f"an integer in {key} must fit in 64 bits, unlike {reprlib.repr(value)}") from None
    except UnicodeEncodeError:
        raise BadFrame(f"{key} must be valid Unicode, unlike {reprlib.repr(value)}") from None


def _check_payload(payload: MessagePart) -> MessagePart:
    if len(payload) > MAX_MESSAGE_BYTES:
        raise BadFrame(f"the payload is over the limit of {MAX_MESSAGE_BYTES // 2**20} MiB")
    return payload


def _create_part_count_error(expectation: str, part_count: int) -> BadFrame:
    excess = f", which is over the limit of {MAX_MESSAGE_PARTS}" if part_count > MAX_MESSAGE_PARTS else ""
    return BadFrame(f"{expectation}, and this message has {part_count}{excess}")


def _parse_array_layout(dtype: Any, shape: Any) -> tuple[str, int, int]:
    """Return the pixel format, width and height of an imagezmq array."""
    if dtype != "uint8":
        raise BadFrame(f"the array must be uint8, not {reprlib.repr(dtype)}")
    if isinstance(shape, list) and len(shape) in (2, 3) and all(type(size) is int for size in shape):
        height, width, channel_count = (*shape, 1)[:3]
        if channel_count in _IMAGEZMQ_FORMATS_BY_CHANNEL_COUNT:
            return _IMAGEZMQ_FORMATS_BY_CHANNEL_COUNT[channel_count], width, height
    raise BadFrame(f"the array's shape must be [height, width] or [height, width, 3], not {reprlib.repr(shape)}")


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _unwrap_array(value: Any) -> Any:
    """Convert a NumPy array or scalar, a tensor or a data frame to built-in values."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return value.__array__().tolist() if hasattr(value, "__array__") else value


def _unwrap_scalar(value: Any) -> Any:
    """Convert any real number, or an array of one element, to a built-in value."""
    if hasattr(value, "tolist"):
        value = value.tolist()
        while isinstance(value, list) and len(value) == 1:
            (value,) = value
    return float(value) if isinstance(value, numbers.Real | Decimal) and not isinstance(value, int) else value
