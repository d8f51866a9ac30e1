import itertools

from hypothesis import given
from hypothesis import strategies as st

from fewsight.tracking.clock import NOMINAL_FRAME_INTERVAL_S, StreamClock


def test_stream_clock_timestamp_that_goes_back_advances_one_nominal_frame():
    clock = StreamClock()
    stream_times = [clock.advance(timestamp).stream_time for timestamp in (100, 101, 5)]
    assert stream_times == [0, 1, 1 + NOMINAL_FRAME_INTERVAL_S]


@given(st.lists(st.floats(-1e12, 1e12)))
def test_stream_clock_any_timestamps_give_monotonic_stream_time(timestamps):
    clock = StreamClock()
    stream_times = [clock.advance(timestamp).stream_time for timestamp in timestamps]
    assert all(earlier <= later for earlier, later in itertools.pairwise(stream_times))
