import pytest

from fewsight.core.errors import BadFrame
from fewsight.transport.time_units import ClockRateMonitor

FRAMES_PER_SECOND = 10


def collect_errors(get_timestamp, duration_s=10):
    """Return the error, or None, of each frame of a camera whose `time` is a function of the arrival time."""
    arrival_times = [index / FRAMES_PER_SECOND for index in range(duration_s * FRAMES_PER_SECOND)]
    monitor = ClockRateMonitor(iter(arrival_times).__next__)
    errors = []
    for arrival_time in arrival_times:
        try:
            monitor.check_timestamp("door", get_timestamp(arrival_time))
            errors.append(None)
        except BadFrame as error:
            errors.append(str(error))
    return errors


@pytest.mark.parametrize(("scale", "unit"), [(1e3, "milliseconds"), (1e6, "microseconds"), (1e9, "nanoseconds")])
def test_clock_rate_monitor_uptime_counter_gives_error_with_unit(scale, unit):
    errors = collect_errors(lambda arrival_time: (30 + arrival_time) * scale)
    assert all(error and unit in error for error in errors[2 * FRAMES_PER_SECOND :])


@pytest.mark.parametrize(
    "get_timestamp",
    [
        lambda now: now,
        lambda now: 0,
        lambda now: 25 * now,
        lambda now: now + 1000 * (now > 4.5),
        lambda now: -1e3 * now,
    ],
    ids=["seconds", "stalled", "frame_counter", "clock_jump", "backwards"],
)
def test_clock_rate_monitor_other_clock_gives_no_error(get_timestamp):
    assert not any(collect_errors(get_timestamp))


def test_clock_rate_monitor_corrected_camera_recovers():
    errors = collect_errors(lambda arrival_time: arrival_time * (1000 if arrival_time < 5 else 1))
    assert errors[4 * FRAMES_PER_SECOND]
    assert not any(errors[6 * FRAMES_PER_SECOND :])
