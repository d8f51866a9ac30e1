"""Detect frame timestamps that are in milliseconds, microseconds or nanoseconds instead of seconds."""

from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from fewsight.config.limits import MAX_CAMERAS
from fewsight.core.errors import BadFrame

# As Unix seconds this is the year 5138, and as Unix milliseconds it is 1973.
MIN_SUBSECOND_TIMESTAMP = 1e11

_TICKS_PER_SECOND = {"milliseconds": 1e3, "microseconds": 1e6, "nanoseconds": 1e9}
_MIN_RATE_WINDOW_S = 1.0
_RATE_TOLERANCE = 0.2


def check_timestamp_magnitude(timestamp: float) -> None:
    """Raise `BadFrame` if `timestamp` has the magnitude of Unix time in a unit smaller than seconds."""
    if timestamp < MIN_SUBSECOND_TIMESTAMP:
        return
    for unit, ticks_per_second in _TICKS_PER_SECOND.items():
        if timestamp / ticks_per_second < MIN_SUBSECOND_TIMESTAMP:
            raise BadFrame(
                f"time must be in seconds, and {timestamp} is too large. "
                f"If it is Unix time in {unit}, divide it by {ticks_per_second:,.0f}"
            )


@dataclass(slots=True)
class _RateWindow:
    start_arrival_time: float
    start_timestamp: float
    previous_unit: str | None = None  # What the rate in the previous window suggested.
    error: str | None = None


class ClockRateMonitor:
    """Finds the unit of an uptime counter, whose magnitude says nothing, from its rate against the arrival times.

    Use it only for live sources: a replayed recording may advance at any rate. Two consecutive windows must agree,
    so that a clock jump is not mistaken for a rate.
    """

    def __init__(self, get_arrival_time: Callable[[], float] = monotonic) -> None:
        self._get_arrival_time = get_arrival_time
        self._windows: dict[str, _RateWindow] = {}

    def check_timestamp(self, camera: str, timestamp: float) -> None:
        """Raise `BadFrame` while the timestamps of `camera` advance at the rate of a unit smaller than seconds."""
        arrival_time = self._get_arrival_time()
        window = self._windows.get(camera)
        if window is None:
            if len(self._windows) >= MAX_CAMERAS:
                del self._windows[next(iter(self._windows))]
            window = self._windows[camera] = _RateWindow(arrival_time, timestamp)
        elif (elapsed_s := arrival_time - window.start_arrival_time) >= _MIN_RATE_WINDOW_S:
            unit = _find_unit((timestamp - window.start_timestamp) / elapsed_s)
            error = _describe_rate(unit) if unit and unit == window.previous_unit else None
            window = self._windows[camera] = _RateWindow(arrival_time, timestamp, unit, error)
        if window.error:
            raise BadFrame(window.error)


def _find_unit(rate: float) -> str | None:
    units = (unit for unit, ticks in _TICKS_PER_SECOND.items() if abs(rate / ticks - 1) <= _RATE_TOLERANCE)
    return next(units, None)


def _describe_rate(unit: str) -> str:
    ticks_per_second = f"{_TICKS_PER_SECOND[unit]:,.0f}"
    return (
        f"time must be in seconds, but it advances by about {ticks_per_second} each second. If it is in {unit}, "
        f"divide it by {ticks_per_second}. To replay a recording at this speed, use a pull source"
    )
