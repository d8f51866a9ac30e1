import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewsight.config.limits import MAX_WAITING_BYTES
from fewsight.imaging.frame import Frame
from fewsight.server.camera_registry import CameraRegistry
from fewsight.server.frame_queue import FrameQueue
from tests.helpers.color_model import create_bare_stream
from tests.helpers.peers import wait_until


class QueueDriver:
    """A queue with its camera registry, which takes tasks in the executor's order of priority."""

    def __init__(self, max_lossless_count=100):
        self.queue, self.registry = FrameQueue(max_lossless_count), CameraRegistry(create_bare_stream)

    def put_frame(self, frame, is_lossless=False, **options):
        (camera,) = self.registry.register_frames([frame], [None])
        self.queue.put_frames([(camera, frame, frame.trigger is not None)], is_lossless=is_lossless, **options)

    def take_frame_ids(self, max_count=100, excluded_cameras=()):
        excluded_streams = {self.registry.get_camera(name).stream for name in excluded_cameras}
        is_triggered = self.queue.has_tasks(True, excluded_streams)
        tasks = self.queue.take_tasks(is_triggered, excluded_streams, max_count)
        return [(task.frame.camera, task.frame.seq) for task in tasks]


@pytest.fixture
def driver():
    return QueueDriver()


def test_frame_queue_flooding_camera_keeps_newest_frame_and_its_position(driver):
    for seq in range(50):
        driver.put_frame(Frame("flood", seq=seq))
        if seq == 20:
            driver.put_frame(Frame("slow", seq=0))
    assert driver.take_frame_ids() == [("flood", 49), ("slow", 0)]
    assert driver.registry.compute_total_counts() == {"received": 51, "stale": 49}


def test_frame_queue_with_idle_workers_keeps_one_live_frame_for_each(driver):
    for seq in range(5):
        driver.put_frame(Frame("a", seq=seq), idle_worker_count=3)
    assert driver.take_frame_ids() == [("a", 0), ("a", 1), ("a", 4)]


def test_frame_queue_take_tasks_alternates_cameras_up_to_max_count(driver):
    for camera, seq in [("a", 0), ("a", 1), ("a", 2), ("b", 0), ("c", 0)]:
        driver.put_frame(Frame(camera, seq=seq), is_lossless=True)
    assert driver.take_frame_ids(2) == [("a", 0), ("b", 0)]
    assert driver.take_frame_ids() == [("c", 0), ("a", 1), ("a", 2)]


def test_frame_queue_excluded_stream_keeps_its_position(driver):
    for camera in "abc":
        driver.put_frame(Frame(camera, seq=0))
    assert driver.take_frame_ids(1, excluded_cameras="a") == [("b", 0)]
    assert driver.take_frame_ids() == [("a", 0), ("c", 0)]


def test_frame_queue_when_full_blocks_lossless_sender_without_loss():
    driver = QueueDriver(max_lossless_count=2)
    frames = [Frame("a", seq=seq) for seq in range(20)]
    sender = threading.Thread(target=lambda: [driver.put_frame(frame, True) for frame in frames], daemon=True)
    sender.start()
    wait_until(lambda: driver.queue.waiting_count == 2)
    sender.join(0.1)
    assert (sender.is_alive(), driver.queue.waiting_count) == (True, 2)
    assert [wait_until(lambda: driver.take_frame_ids(1)) for _ in frames] == [[("a", seq)] for seq in range(20)]


def test_frame_queue_remove_limits_releases_blocked_sender():
    driver = QueueDriver(max_lossless_count=1)
    driver.put_frame(Frame("a", seq=0), is_lossless=True)
    is_about_to_block = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(driver.put_frame, Frame("a", seq=1), True, notify_workers=is_about_to_block.set)
        assert is_about_to_block.wait(20)
        driver.queue.remove_limits()
        future.result(20)
    assert driver.take_frame_ids() == [("a", 0), ("a", 1)]


@given(st.lists(st.none() | st.tuples(st.sampled_from("abc"), st.booleans(), st.none() | st.just("id")), max_size=60))
def test_frame_queue_any_interleaving_returns_frames_in_order_or_counts_them(operations):
    driver, taken_ids, undroppable_ids = QueueDriver(), [], set()
    for seq, operation in enumerate(operations):
        if operation is None:
            taken_ids += driver.take_frame_ids(2)
            continue
        camera, is_lossless, trigger = operation
        driver.put_frame(Frame(camera, seq=seq, trigger=trigger), is_lossless, idle_worker_count=seq % 3)
        if is_lossless or trigger:
            undroppable_ids.add((camera, seq))
    while frame_ids := driver.take_frame_ids(2):
        taken_ids += frame_ids
    counts = driver.registry.compute_total_counts()
    assert len(taken_ids) + counts.get("stale", 0) == counts.get("received", 0)
    assert (driver.queue.waiting_count, undroppable_ids - set(taken_ids)) == (0, set())
    for camera in "abc":
        seqs = [seq for name, seq in taken_ids if name == camera]
        assert seqs == sorted(seqs)


def test_frame_queue_triggered_frame_goes_first_and_is_not_replaced(driver):
    for frame in [Frame("a", seq=0), Frame("b", seq=0), Frame("b", seq=1, trigger=0), Frame("b", seq=2)]:
        driver.put_frame(frame)
    assert [driver.take_frame_ids(), driver.take_frame_ids()] == [[("b", 1)], [("a", 0), ("b", 2)]]


def test_frame_queue_live_frames_over_byte_limit_are_dropped_and_counted(driver):
    raw_1080p = bytes(1920 * 1080 * 3)
    for index in range(100):
        driver.put_frame(Frame(str(index), raw_1080p))
    dropped_count = driver.registry.compute_total_counts()["over budget"]
    assert len(driver.take_frame_ids()) == MAX_WAITING_BYTES // len(raw_1080p) == 100 - dropped_count
