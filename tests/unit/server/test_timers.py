import functools
import queue
import threading

import pytest

from fewsight.server.timers import TimerQueue

TIMEOUT_S = 20


@pytest.fixture
def timers():
    timers = TimerQueue()
    thread = threading.Thread(target=timers.run, daemon=True)
    thread.start()
    yield timers
    timers.close()
    thread.join(TIMEOUT_S)
    assert not thread.is_alive()


def test_timer_queue_runs_callbacks_by_deadline_and_ties_in_submission_order(monkeypatch):
    timers, calls = TimerQueue(), []
    with monkeypatch.context() as patch:
        patch.setattr("time.monotonic", lambda: -10)  # All deadlines have passed when the queue runs.
        for name, delay_s in [("c", 3), ("a", 1), ("b1", 2), ("b2", 2), ("discarded", 5)]:
            timers.call_later(delay_s, functools.partial(calls.append, name))
        timers.call_later(4, timers.close)
    timers.run()
    assert calls == ["a", "b1", "b2", "c"]


def test_timer_queue_earlier_deadline_interrupts_wait_for_later_one(timers):
    calls = queue.SimpleQueue()
    timers.call_later(3600, lambda: calls.put("late"))
    for _ in range(3):
        timers.call_later(0.01, lambda: calls.put("early"))
        assert calls.get(timeout=TIMEOUT_S) == "early"


def test_timer_queue_periodic_callback_repeats(timers):
    call_count = threading.Semaphore(0)
    timers.call_periodically(0.001, call_count.release)
    assert all(call_count.acquire(timeout=TIMEOUT_S) for _ in range(5))
