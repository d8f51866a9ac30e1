import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewsight.imaging.frame import Frame
from fewsight.pipeline.batcher import Batcher
from fewsight.pipeline.batches import FrameTask
from tests.helpers.color_model import create_bare_stream
from tests.unit.pipeline.helpers import NEVER_S, FakeBackend


def submit_request(batcher, name, input_count, is_triggered=False):
    """Submit the inputs (name, 0), (name, 1) and so on, from a new stream. Return that stream."""
    task = FrameTask.create(create_bare_stream("camera"), Frame("camera"), is_triggered=is_triggered)
    batcher.submit(name, task, [(name, index) for index in range(input_count)])
    return task.stream


@pytest.mark.parametrize(
    ("input_count", "batch_timeout_s", "is_triggered", "is_more_expected", "is_ready"),
    [
        pytest.param(4, NEVER_S, False, True, True, id="full"),
        pytest.param(3, NEVER_S, False, True, False, id="partial"),
        pytest.param(3, NEVER_S, False, False, True, id="partial_with_nothing_expected"),
        pytest.param(3, NEVER_S, True, True, True, id="partial_triggered"),
        pytest.param(3, 0, False, True, True, id="partial_after_deadline"),
    ],
)
def test_batcher_has_batch_waits_only_for_expected_inputs(
    input_count, batch_timeout_s, is_triggered, is_more_expected, is_ready
):
    batcher = Batcher(FakeBackend(max_batch_size=4, batch_timeout_s=batch_timeout_s))
    submit_request(batcher, "a", input_count, is_triggered)
    assert batcher.has_batch(is_triggered, is_more_expected=is_more_expected) == is_ready


def test_batcher_at_concurrency_limit_has_no_batch_or_deadline():
    batcher = Batcher(FakeBackend(max_batch_size=1, concurrency=2))
    submit_request(batcher, "a", 3)
    batches = [batcher.take_batch(False) for _ in range(2)]
    assert (batcher.has_batch(False, is_more_expected=False), batcher.get_deadline()) == (False, None)
    batcher.complete_batch(batches[1], batches[1].inputs)
    assert batcher.has_batch(False, is_more_expected=False)
    assert batcher.get_deadline() > time.monotonic()


def test_batcher_large_request_alternates_with_others_and_is_backlogged():
    batcher = Batcher(FakeBackend(max_batch_size=2))
    large_stream = submit_request(batcher, "large", 8)
    submit_request(batcher, "small", 1)
    assert batcher.get_backlogged_streams() == {large_stream}
    batches = [batcher.take_batch(False).inputs for _ in range(3)]
    assert batches == [[("large", 0), ("large", 1)], [("small", 0), ("large", 2)], [("large", 3), ("large", 4)]]
    assert batcher.get_backlogged_streams() == set()


@given(st.lists(st.tuples(st.integers(1, 9), st.booleans()), max_size=8), st.integers(1, 5), st.data())
def test_batcher_any_completion_order_returns_each_request_once_with_its_outputs(requests, max_batch_size, data):
    batcher, batches = Batcher(FakeBackend(max_batch_size=max_batch_size, concurrency=100)), []
    for name, (input_count, is_triggered) in enumerate(requests):
        submit_request(batcher, name, input_count, is_triggered)
    for is_triggered in (True, False):
        while batcher.has_batch(is_triggered, is_more_expected=False):
            batches.append(batch := batcher.take_batch(is_triggered))
            assert 1 <= len(batch.inputs) <= max_batch_size
            assert {requests[name][1] for name, _ in batch.inputs} == {is_triggered}
    batches = data.draw(st.permutations(batches))
    completed = [pair for batch in batches for pair in batcher.complete_batch(batch, batch.inputs)]
    expected = [(name, [(name, index) for index in range(count)]) for name, (count, _) in enumerate(requests)]
    assert (sorted(completed), batcher.waiting_input_count) == (expected, 0)
