"""Parse times as people type them, and format them, in the local time zone. Timestamps are Unix seconds."""

import re
import time
from contextlib import suppress
from datetime import date, datetime, timedelta, timezone
from datetime import time as TimeOfDay

from fewsight.core.errors import FewsightError

SECONDS_PER_DAY = 86_400

_SECONDS_PER_UNIT = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), SECONDS_PER_DAY),
    **dict.fromkeys(("w", "week", "weeks"), 7 * SECONDS_PER_DAY),
}
_DURATION_TERM = re.compile(r"(\d+(?:\.\d+)?) ?([a-z]+) ?")
_TIME_OF_DAY = re.compile(
    r"(?:^|(?<=\d)t|[ _])(?P<hour>\d\d?)(?=:| ?[ap]m)(?::(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?)?"
    r" ?(?P<meridiem>[ap]m)? ?(?P<zone>z|utc|gmt)?(?P<offset>[+-]\d\d?(?::?\d\d)?)?$"
)
_DATE_FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d-%b-%Y"),
)
_DAYS_AGO = {"today": 0, "yesterday": 1, "tomorrow": -1}
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
# A smaller number is more likely a year, a date or a duration without its unit. A larger one is in milliseconds.
_MIN_BARE_TIMESTAMP, _MAX_TIMESTAMP = 1e8, 1e11


def parse_duration(text: str) -> float:
    """Return the seconds in `text`, such as `90s`, `1h30m` or `2 days`. A day is 24 hours."""
    duration_s = _find_duration(_normalize_text(text))
    if duration_s is None:
        raise FewsightError(f"cannot parse the duration {text!r}; write it like 30s, 15m, 8h, 1h30m or 7d")
    return duration_s


def parse_time(text: str, *, now: float | None = None, after: float | None = None) -> float:
    """Return the timestamp of `text`, such as `8h` (ago), `yesterday 22:00`, `2027-01-07 06:00` or Unix seconds.

    Args:
        text: A date without a time of day is the start of that day. Without a UTC offset, it is local time.
        now: The current timestamp.
        after: A time of day without a date is its first occurrence after this timestamp. The default is its last
            occurrence up to `now`.

    Raises:
        FewsightError: `text` is not a time, or is ambiguous.
    """
    try:
        timestamp = _parse_normalized_time(_normalize_text(text), time.time() if now is None else now, after)
        if abs(timestamp) < _MAX_TIMESTAMP:
            return timestamp
    except (ValueError, OverflowError, OSError):
        pass
    raise FewsightError(
        f"cannot parse the time {text!r}; write it like 8h (ago), 06:00, yesterday 22:00, 2027-01-07, "
        "2027-01-07 06:00, 2027-01-07T06:00+01:00 or Unix seconds"
    )


def parse_time_range(
    since: str | None, until: str | None, *, now: float | None = None
) -> tuple[float | None, float | None]:
    """Return the start and the exclusive end. `22:00` to `06:00` is the night that started most recently."""
    now = time.time() if now is None else now
    start = None if since is None else parse_time(since, now=now)
    end = None if until is None else parse_time(until, now=now, after=start)
    if start is not None and end is not None and start >= end:
        raise FewsightError(
            f"since ({format_time(start)}) must be before until ({format_time(end)}). "
            "A date without a time is the start of that day"
        )
    return start, end


def format_time(timestamp: float) -> str:
    """Return local time with its UTC offset, such as `2027-01-07 06:00:00+01:00`, which `parse_time` accepts."""
    return to_local_datetime(timestamp).isoformat(" ", "seconds")


def to_local_datetime(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, timezone.utc).astimezone()


def _normalize_text(text: str) -> str:
    return " ".join(text.lower().replace(", ", " ").split())


def _find_duration(text: str) -> float | None:
    terms = _DURATION_TERM.findall(text)
    if not terms or _DURATION_TERM.sub("", text) or any(unit not in _SECONDS_PER_UNIT for _, unit in terms):
        return None
    return sum(float(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in terms)


def _parse_normalized_time(text: str, now: float, after: float | None) -> float:
    if text == "now":
        return now
    if (duration_s := _find_duration(text.removeprefix("-").removesuffix(" ago"))) is not None:
        return now - duration_s
    if re.fullmatch(r"@?\d+(\.\d+)?", text):
        timestamp = float(text.removeprefix("@"))
        if text.startswith("@") or timestamp == 0 or timestamp >= _MIN_BARE_TIMESTAMP:
            return timestamp
    match = _TIME_OF_DAY.search(text)
    if match is None:  # Where a clock change skips midnight, this is the first moment of the day.
        return datetime.combine(_parse_date(text, now), TimeOfDay()).timestamp()
    since_midnight, zone = _parse_time_of_day(match)

    def combine_with_date(day: date) -> datetime:
        return datetime.combine(day, TimeOfDay(), zone) + since_midnight

    if date_text := text[: match.start()]:
        return _resolve_datetime(combine_with_date(_parse_date(date_text, now)))
    reference_day = datetime.fromtimestamp(now if after is None else after, zone).date()
    candidates = [combine_with_date(reference_day + timedelta(days)) for days in (-1, 0, 1)]
    if after is None:
        return _resolve_datetime(max(moment for moment in candidates if moment.timestamp() <= now))
    return _resolve_datetime(min(moment for moment in candidates if moment.timestamp() > after))


def _parse_date(text: str, now: float) -> date:
    today = date.fromtimestamp(now)
    if text in _DAYS_AGO:
        return today - timedelta(_DAYS_AGO[text])
    for weekday, name in enumerate(_WEEKDAYS):
        if text in (name, name[:3]):
            return today - timedelta((today.weekday() - weekday) % len(_WEEKDAYS))
    days = set()
    for date_format in ("%Y%m%d",) if re.fullmatch(r"\d{8}", text) else _DATE_FORMATS:
        with suppress(ValueError):
            days.add(datetime.strptime(text, date_format).date())
    if len(days) > 1:
        raise FewsightError(f"the date {text!r} is ambiguous; write {' or '.join(map(str, sorted(days)))}")
    (day,) = days
    return day


def _parse_time_of_day(match: re.Match[str]) -> tuple[timedelta, timezone | None]:
    """Return the wall-clock time since midnight, and the zone if the text has one."""
    hour, minute, second = int(match["hour"]), int(match["minute"] or 0), float(match["second"] or 0)
    if minute >= 60 or second >= 60 or (hour, minute, second) > (24, 0, 0) or (match["meridiem"] and hour > 12):
        raise ValueError("the time of day is out of range")
    if match["meridiem"]:
        hour = hour % 12 + 12 * (match["meridiem"] == "pm")
    zone = timezone.utc if match["zone"] else None
    if offset := match["offset"]:
        digits = offset[1:].replace(":", "")
        hours, minutes = divmod(int(digits), 100) if len(digits) > 2 else (int(digits), 0)
        zone = timezone(timedelta(hours=hours, minutes=minutes) * (-1 if offset[0] == "-" else 1))
    return timedelta(hours=hour, minutes=minute, seconds=second), zone


def _resolve_datetime(moment: datetime) -> float:
    """Return the timestamp of `moment`, unless a clock change skips or repeats that local time."""
    first, second = moment.timestamp(), moment.replace(fold=1).timestamp()
    if first < second:
        raise FewsightError(
            f"{moment} occurs twice, because the clocks go back; write {format_time(first)} or {format_time(second)}"
        )
    # The start of the skipped period, such as 02:00, is the moment of the change.
    if first > second and to_local_datetime(first - 1).utcoffset() == to_local_datetime(first).utcoffset():
        raise FewsightError(
            f"{moment} does not exist, because the clocks go forward; "
            f"write {format_time(second)} or {format_time(first)}"
        )
    return first
