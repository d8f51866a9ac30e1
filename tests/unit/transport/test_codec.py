import contextlib
import json
import math
from decimal import Decimal

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewsight.config.limits import MAX_BOXES
from fewsight.core.errors import BadFrame
from fewsight.transport.codec import FRAME_FORMATS, check_boxes, check_timestamp, parse_frame, parse_imagezmq_frame

UNIX_TIME_S = 1_799_100_000.25

msgpack_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text()
    | st.binary()
    | st.sampled_from(FRAME_FORMATS)
    | st.integers(0, 4),
    lambda children: st.lists(children, max_size=4) | st.dictionaries(st.text(max_size=3), children, max_size=2),
    max_leaves=8,
)
header_keys = st.sampled_from(["seq", "time", "format", "width", "height", "boxes", "trigger"])
headers = st.dictionaries(header_keys, msgpack_values)
json_values = st.recursive(st.none() | st.integers(-2, 5) | st.just("uint8") | st.text() | st.floats(), st.lists)


def parse_header(header):
    return parse_frame([b"door", msgpack.packb(header), b""])


@given(st.binary(max_size=40) | headers.map(msgpack.packb) | msgpack_values.map(msgpack.packb), st.binary(max_size=48))
def test_parse_frame_any_message_gives_image_or_bad_frame(header, payload):
    frame = parse_frame([b"door", header, payload])
    echoed_fields = [frame.seq, frame.time, frame.trigger]
    assert msgpack.unpackb(msgpack.packb(echoed_fields)) == echoed_fields
    with contextlib.suppress(BadFrame):
        assert frame.decode((8, 8), frame.boxes).crop((8, 8)).shape == (8, 8, 3)


@given(st.dictionaries(st.sampled_from(["msg", "dtype", "shape"]), json_values), st.binary(max_size=24))
def test_parse_imagezmq_frame_any_message_gives_image_or_bad_frame(header, payload):
    with contextlib.suppress(BadFrame):
        frame = parse_imagezmq_frame([json.dumps(header).encode(), payload])
        assert frame.decode((8, 8), None).crop((8, 8)).shape == (8, 8, 3)


@pytest.mark.parametrize("header", [{}, dict.fromkeys(["seq", "time", "format", "width", "boxes", "trigger"])])
def test_parse_frame_absent_or_nil_fields_get_defaults(header):
    frame = parse_header(header)
    assert (frame.error, frame.seq, frame.format, frame.boxes, frame.trigger) == (None, None, "jpeg", None, None)
    assert frame.time > 1e9


@pytest.mark.parametrize(
    ("header", "field", "expected"),
    [
        pytest.param({"seq": 7.0}, "seq", 7.0, id="float_seq"),
        pytest.param({"seq": 2**64 - 1}, "seq", 2**64 - 1, id="uint64_seq"),
        pytest.param({"time": 5}, "time", 5, id="integer_time"),
        pytest.param({"time": 0.0}, "time", 0.0, id="zero_time"),
        pytest.param({"trigger": b"\xff"}, "trigger", b"\xff", id="binary_trigger"),
        pytest.param({"trigger": 3.0}, "trigger", 3.0, id="float_trigger"),
        pytest.param({"format": "gray", "width": 640.0, "height": 480}, "width", 640, id="float_width"),
        pytest.param({"boxes": []}, "boxes", [], id="no_boxes"),
        pytest.param({"boxes": [[5, 1, 5, 9.5]]}, "boxes", [(5, 1, 5, 9.5)], id="zero_area_box"),
        pytest.param({"seq": 1, b"binary": 2, "other": msgpack.ExtType(5, b"x")}, "seq", 1, id="unknown_keys"),
    ],
)
def test_parse_frame_valid_field_keeps_value_and_type(header, field, expected):
    frame = parse_header(header)
    assert frame.error is None
    assert repr(getattr(frame, field)) == repr(expected)


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"time": "noon"}, "time must be a finite number of seconds, not 'noon'"),
        ({"time": math.nan}, "time must be a finite number"),
        ({"time": True}, "time must be a finite number"),
        ({"format": "h264"}, "format must be one of jpeg, png"),
        ({"width": 1.5}, "width must be a whole number, not 1.5"),
        ({"height": math.inf}, "height must be a whole number"),
        ({"boxes": [0, 0, 9, 9]}, "four finite numbers"),
        ({"boxes": "0,0,9,9"}, "boxes must be a list"),
        ({"boxes": [[50, 60, 20, 30]]}, "inverted"),
        ({"boxes": [[0, 60, 20, 30]]}, "[x, y, width, height]"),
        ({"boxes": [[0, 0, 9, 9]] * (MAX_BOXES + 1)}, "over the limit"),
    ],
)
def test_parse_frame_invalid_field_names_it_and_keeps_identifiers(fields, error):
    frame = parse_header({**fields, "seq": 4, "trigger": "part"})
    assert error in frame.error
    assert (frame.seq, frame.trigger) == (4, "part")


def test_parse_frame_integer_keys_give_error():
    assert "string keys" in parse_header({1: 2}).error


@pytest.mark.parametrize("name", [b"", b"\xff", b"x" * 257])
def test_parse_frame_invalid_camera_name_raises(name):
    with pytest.raises(BadFrame, match="name"):
        parse_frame([name, msgpack.packb({}), b""])


@pytest.mark.parametrize(("scale", "unit"), [(10**3, "milliseconds"), (10**6, "microseconds"), (10**9, "nanoseconds")])
@pytest.mark.parametrize("number_type", [int, float])
def test_timestamp_in_subsecond_unit_gives_error_with_unit(scale, unit, number_type):
    timestamp = number_type(UNIX_TIME_S * scale)
    with pytest.raises(BadFrame, match=f"time must be in seconds.*{unit}") as raised:
        check_timestamp(timestamp)
    assert parse_header({"time": timestamp}).error == str(raised.value)


@pytest.mark.parametrize("time", [12.5, np.float32(12.5), np.array(12.5), np.array([12.5]), Decimal("12.5")])
def test_check_timestamp_any_real_number_gives_builtin(time):
    assert repr(check_timestamp(time)) == "12.5"


@pytest.mark.parametrize("time", [None, "12", np.array([1.0, 2.0]), np.datetime64("2027-01-01T00:00:00"), 1j])
def test_check_timestamp_other_type_raises(time):
    with pytest.raises(BadFrame, match="time must be"):
        check_timestamp(time)


@pytest.mark.parametrize(
    "boxes",
    [np.array([[1, 2, 3, 4]], np.float16), [np.arange(1, 5)], ([np.int32(1), 2.0, np.float32(3), np.array(4)],)],
    ids=["array", "list_of_arrays", "scalars"],
)
def test_check_boxes_numpy_values_give_builtins(boxes):
    assert msgpack.unpackb(msgpack.packb(check_boxes(boxes))) == [[1, 2, 3, 4]]
