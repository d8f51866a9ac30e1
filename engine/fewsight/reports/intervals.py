"""Divide a time range into intervals that follow the local clock. Times are Unix seconds."""

import math
from datetime import datetime, timedelta

from fewsight.core.errors import FewsightError
from fewsight.utils.local_time import SECONDS_PER_DAY, to_local_datetime

MAX_INTERVALS = 10_000

_MINUTE_S, _HOUR_S, _WEEK_S = 60, 3600, 7 * SECONDS_PER_DAY
_DEFAULT_INTERVALS_S = (_MINUTE_S, 5 * _MINUTE_S, 15 * _MINUTE_S, _HOUR_S, SECONDS_PER_DAY, _WEEK_S)
_MAX_DEFAULT_INTERVALS = 64


def choose_interval(duration_s: float) -> int:
    """Return the shortest round interval that keeps a table or a chart of `duration_s` readable."""
    min_interval_s = duration_s / _MAX_DEFAULT_INTERVALS
    round_intervals_s = (interval_s for interval_s in _DEFAULT_INTERVALS_S if interval_s >= min_interval_s)
    return next(round_intervals_s, math.ceil(min_interval_s / _WEEK_S) * _WEEK_S)


def compute_interval_edges(start: float, end: float, interval_s: int, origin: int | None = None) -> list[int]:
    """Return increasing edges, from the last one up to `start` to the first one from `end` on.

    Intervals of over an hour keep their local times when the clocks change, so a day can have 23 or 25 hours. Shorter
    ones keep their length, so an hour that the clocks repeat is two intervals.

    Args:
        start, end: The range to cover.
        interval_s: The nominal length.
        origin: An edge. The default is the midnight before `start`, or for whole weeks that of its Monday.
    """
    if (end - start) / interval_s > MAX_INTERVALS:
        raise FewsightError(
            f"the time range has over {MAX_INTERVALS} intervals of {format_duration(interval_s)}; "
            "choose a longer interval or a shorter range"
        )
    if origin is None:
        day = datetime.fromtimestamp(start).replace(hour=0, minute=0, second=0, microsecond=0, fold=0)
        origin = int((day - timedelta(0 if interval_s % _WEEK_S else day.weekday())).timestamp())
    local_origin = datetime.fromtimestamp(origin)

    def get_edge(index: int) -> int:
        if interval_s <= _HOUR_S or index == 0:
            return origin + index * interval_s
        return int((local_origin + timedelta(seconds=index * interval_s)).timestamp())

    index = int((start - origin) // interval_s) + 1
    while get_edge(index) > start:
        index -= 1
    edges = [get_edge(index)]
    while edges[-1] < end or len(edges) == 1:
        index += 1
        if (edge := get_edge(index)) > edges[-1]:
            edges.append(edge)
    return edges


def format_duration(duration_s: int) -> str:
    units = {"w": _WEEK_S, "d": SECONDS_PER_DAY, "h": _HOUR_S, "m": _MINUTE_S, "s": 1}
    return next(f"{duration_s // unit_s}{unit}" for unit, unit_s in units.items() if duration_s % unit_s == 0)


def format_interval_starts(starts: list[int], interval_s: int) -> list[str]:
    """Return local times of the same precision. They have the zone's name if the clocks change among them."""
    moments = [to_local_datetime(start) for start in starts]
    if interval_s % SECONDS_PER_DAY == 0 and not any(moment.hour or moment.minute for moment in moments):
        return [moment.strftime("%Y-%m-%d") for moment in moments]
    time_format = "%Y-%m-%d %H:%M:%S" if any(moment.second for moment in moments) else "%Y-%m-%d %H:%M"
    has_clock_change = len({moment.utcoffset() for moment in moments}) > 1
    return [moment.strftime(f"{time_format} %Z" if has_clock_change else time_format) for moment in moments]
