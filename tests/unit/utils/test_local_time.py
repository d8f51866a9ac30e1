import time
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fewsight.core.errors import FewsightError
from fewsight.utils.local_time import format_time, parse_duration, parse_time, parse_time_range
from tests.helpers.time_zones import use_time_zone

NOW = datetime.fromisoformat("2027-01-08 10:00+01:00").timestamp()  # A Friday.


@pytest.fixture(autouse=True, scope="module")
def _use_berlin_time():
    with use_time_zone("Europe/Berlin"):
        yield


@pytest.mark.parametrize(
    ("expected", "texts"),
    [
        ("2027-01-08 02:00:00+01:00", ["8h", " 8 H ", "-8h", "8 hours ago", "7h60m", "480 min", "2am", "2:00"]),
        ("2027-01-07 06:00:00+01:00", ["2027-01-07 06:00", "2027-01-07T05:00:00.0Z", "2027/1/7 6:00", "1799298000"]),
        ("2027-01-07 06:00:00+01:00", ["7 Jan 2027 6am", "January 7, 2027 6:00 AM", "07.01.2027 06:00", "thu 6:00"]),
        ("2027-01-07 06:00:00+01:00", ["2027-01-07 00:00-0500", "2027-01-07 07:00 UTC+2", "2027-01-07 10:30+05:30"]),
        ("2027-01-07 22:00:00+01:00", ["22:00", "10pm", "yesterday 22:00", "Thursday 10 PM"]),
        ("2027-01-08 00:00:00+01:00", ["today", "2027-01-08", "20270108", "friday", "2027-01-07 24:00", "12am"]),
        ("2027-01-13 00:00:00+01:00", ["13/01/2027", "01/13/2027"]),
        ("2027-07-01 06:00:00+02:00", ["2027-07-01 06:00"]),
        ("2027-03-28 03:00:00+02:00", ["2027-03-28 02:00", "2027-03-28 03:00"]),
        ("1970-01-01 01:00:08+01:00", ["@8"]),
    ],
)
def test_parse_time_equivalent_spellings_give_same_time(expected, texts):
    assert {text: format_time(parse_time(text, now=NOW)) for text in texts} == dict.fromkeys(texts, expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("01/02/2027", "ambiguous; write 2027-01-02 or 2027-02-01"),
        ("2027-10-31 02:30", r"occurs twice.*02:30:00\+02:00 or .*02:30:00\+01:00"),
        ("2027-03-28 02:30", "does not exist"),
        *[
            (text, "cannot parse the time")
            for text in ("", "8", "2027", "8 parsecs", "25:00", "13pm", "2027-02-30", "1799298000000", "9" * 400 + "h")
        ],
    ],
)
def test_parse_time_invalid_or_ambiguous_text_raises(text, message):
    with pytest.raises(FewsightError, match=message):
        parse_time(text, now=NOW)


@pytest.mark.parametrize(
    ("since", "until", "now", "expected_hours"),
    [
        ("22:00", "06:00", "2027-01-08 10:00", 8),
        ("06:00", "14:00", "2027-01-08 10:00", 8),
        ("22:00", "06:00", "2027-03-28 10:00", 7),
        ("22:00", "06:00", "2027-10-31 10:00", 9),
        ("8h", "now", "2027-10-31 06:00", 8),
        ("yesterday", "today", "2027-03-29 10:00", 23),
    ],
)
def test_parse_time_range_across_clock_change_has_elapsed_length(since, until, now, expected_hours):
    start, end = parse_time_range(since, until, now=parse_time(now))
    assert (end - start) / 3600 == expected_hours
    assert start <= parse_time(now)


def test_parse_time_range_empty_range_raises():
    with pytest.raises(FewsightError, match="must be before until"):
        parse_time_range("2027-01-07", "2027-01-07")


def test_parse_time_day_without_midnight_gives_first_moment():
    with use_time_zone("America/Santiago"):
        assert format_time(parse_time("2022-09-11")) == "2022-09-11 01:00:00-03:00"


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(0, 2**32))
def test_parse_time_formatted_time_round_trips(timestamp):
    assert parse_time(format_time(timestamp), now=time.time()) == timestamp


def test_parse_duration_sums_terms_and_rejects_bare_number():
    assert parse_duration("1d 1.5h") == 91_800
    with pytest.raises(FewsightError, match="cannot parse the duration"):
        parse_duration("15")
