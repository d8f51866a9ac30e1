"""Senders against a receiver that stops and starts on one address. Each enqueued frame stands for a result."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st

import fewsight
from fewsight.server.ingest import FrameReceiver, drain_receivers
from fewsight.server.session_ledger import SessionLedger
from fewsight.server.subprocess import reserve_ports
from fewsight.transport import imagezmq_responder, live_sender, lossless_sender
from fewsight.transport.addresses import FrameEndpoint
from fewsight.transport.curve_auth import CurveAuthConfig
from tests.helpers.peers import wait_until


class RestartableReceiver:
    def __init__(self, state_directory, prefix="pull+bind", address=None):
        self.endpoint = FrameEndpoint.parse(f"{prefix}:{address or f'tcp://127.0.0.1:{reserve_ports(1)[0]}'}")
        self.frames, self.delay_s = [], 0.0
        self._state_directory = state_directory

    @property
    def seqs(self):
        return [frame.seq for frame in self.frames]

    def enqueue_frames(self, frames, _senders, _is_lossless):
        time.sleep(self.delay_s * len(frames))
        self.frames += frames

    @contextlib.contextmanager
    def run(self, *, drains=True, count_pending_frames=lambda _: 0):
        ledger, stop_event = SessionLedger(self._state_directory), threading.Event()
        with zmq.Context() as context, ledger.save_periodically(count_pending_frames):
            receiver = FrameReceiver(context, self.endpoint, CurveAuthConfig(), ledger)
            thread = threading.Thread(target=receiver.run, args=(self.enqueue_frames, lambda: None, stop_event))
            thread.start()
            try:
                yield
                if drains:
                    drain_receivers([receiver], stop_event)
            finally:
                stop_event.set()
                thread.join()


def start_thread(target):
    thread = threading.Thread(target=target, daemon=True)
    thread.start()
    return thread


@pytest.mark.parametrize(
    ("prefix", "protocol", "payload_bytes", "frame_count", "drains"),
    [
        ("pull+bind", "tcp", 100_000, 300, True),
        ("pull+bind", "tcp", 3000, 1000, False),
        ("pull+bind", "tcp", 3000, 200, False),  # The camera is already closing.
        ("pull+connect", "tcp", 20_000, 300, False),
        ("pull+bind", "ipc", 3000, 400, False),
    ],
)
def test_camera_receiver_restarts_each_frame_is_enqueued_once_in_order(
    tmp_path, prefix, protocol, payload_bytes, frame_count, drains
):
    receiver = RestartableReceiver(tmp_path, prefix, f"ipc://@fewsight-{time.time_ns()}" if protocol == "ipc" else None)
    receiver.delay_s = 0.0005

    def send_frames():
        with fewsight.Camera("door", str(receiver.endpoint)) as camera:
            for _ in range(frame_count):
                camera.send(bytes(payload_bytes))

    sender = start_thread(send_frames)
    for min_count in (10, frame_count // 2):
        with receiver.run(drains=drains):
            wait_until(lambda min_count=min_count: len(receiver.frames) >= min_count)
    with receiver.run():
        sender.join(30)
    assert not sender.is_alive()
    assert receiver.seqs == list(range(frame_count))


def test_camera_idle_during_crash_resends_only_unanswered_frames(tmp_path):
    receiver = RestartableReceiver(tmp_path)
    with fewsight.Camera("door", str(receiver.endpoint)) as camera:
        with receiver.run(drains=False, count_pending_frames=lambda _: 2):
            for _ in range(5):
                camera.send(b"payload")
            wait_until(lambda: len(receiver.frames) == 5)
        with receiver.run():
            wait_until(lambda: len(receiver.frames) == 7)
    assert receiver.seqs == [0, 1, 2, 3, 4, 3, 4]


def test_camera_close_blocks_only_while_a_frame_is_unread(tmp_path):
    receiver = RestartableReceiver(tmp_path)
    with receiver.run():
        idle_camera, busy_camera = (fewsight.Camera(name, str(receiver.endpoint)) for name in ("idle", "busy"))
        idle_camera.send(b"payload")
    idle_camera.close()
    busy_camera.send(b"payload")
    closer = start_thread(busy_camera.close)
    closer.join(0.3)
    assert closer.is_alive()
    with receiver.run():
        closer.join(30)
    assert [frame.camera for frame in receiver.frames] == ["idle", "busy"]
    with pytest.raises(fewsight.FewsightError, match="is closed"):
        busy_camera.send(b"payload")


def test_camera_close_while_receiver_closes_after_last_frame_returns(tmp_path):
    endpoint = RestartableReceiver(tmp_path).endpoint
    for _ in range(40):
        with zmq.Context() as context, context.socket(zmq.PULL) as socket:
            socket.bind(endpoint.address)
            camera = fewsight.Camera("door", str(endpoint))
            camera.send(b"payload")
            socket.recv_multipart()
            closer = start_thread(camera.close)
        closer.join(20)
        assert not closer.is_alive()


def test_camera_block_left_by_error_without_daemon_warns(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("fewsight.transport.camera._EXIT_FLUSH_TIMEOUT_S", 0.1)
    endpoint = RestartableReceiver(tmp_path).endpoint
    with contextlib.suppress(KeyboardInterrupt), fewsight.Camera("door", str(endpoint)) as camera:
        camera.send(b"payload")
        raise KeyboardInterrupt
    assert "may be lost" in caplog.text


def test_frame_receiver_stop_enqueues_all_that_a_bare_push_socket_has_sent(tmp_path, zmq_context):
    receiver = RestartableReceiver(tmp_path)
    receiver.delay_s = 0.001
    with receiver.run():
        socket = zmq_context.socket(zmq.PUSH)
        socket.connect(receiver.endpoint.address)
        for seq in range(400):
            socket.send_multipart([b"door", msgpack.packb({"seq": seq}), bytes(10_000)])
        wait_until(lambda: receiver.frames)
    assert receiver.seqs == list(range(400))


def test_camera_triggered_send_without_daemon_raises_or_waits(tmp_path, monkeypatch):
    monkeypatch.setattr(live_sender, "_TRIGGER_TIMEOUT_S", 1)
    receiver = RestartableReceiver(tmp_path, "sub+bind")
    with receiver.run():
        camera = fewsight.Camera("gate", str(receiver.endpoint))
        camera.send(b"payload", trigger=1)
    time.sleep(0.2)  # Not a poll of the camera, which would let ZeroMQ process the disconnection early.
    with pytest.raises(fewsight.FewsightError, match="no daemon"):
        camera.send(b"payload", trigger=2)
    monkeypatch.undo()
    with camera, ThreadPoolExecutor() as pool:
        future = pool.submit(camera.send, b"payload", trigger=3)
        with receiver.run():
            assert future.result() == 1
            wait_until(lambda: len(receiver.frames) == 2)
    assert [frame.trigger for frame in receiver.frames] == [1, 3]


def test_camera_triggered_send_to_absent_lossless_source_blocks(tmp_path):
    receiver = RestartableReceiver(tmp_path)
    with fewsight.Camera("gate", str(receiver.endpoint)) as camera:
        sender = start_thread(lambda: camera.send(b"payload", trigger=1))
        sender.join(0.3)
        assert sender.is_alive()
        with receiver.run():
            wait_until(lambda: receiver.frames)
            sender.join()


@pytest.mark.parametrize("drains", [True, False], ids=["stop", "crash"])
def test_imagezmq_senders_after_restart_all_continue(tmp_path, zmq_context, monkeypatch, drains):
    monkeypatch.setattr(imagezmq_responder, "_PROBE_INTERVAL_S", 0.05)
    receiver, stop_event = RestartableReceiver(tmp_path, "imagezmq+bind"), threading.Event()
    receiver.delay_s = 0.002
    names = [f"pi {index}" for index in range(9)]

    def send_frames(name):
        with zmq_context.socket(zmq.REQ) as socket:
            socket.connect(receiver.endpoint.address)
            for index in range(10**6):
                socket.send_multipart([b'{"msg": "%s"}' % name.encode(), b"%d" % index])
                while not stop_event.is_set() and not socket.poll(50):
                    pass
                if stop_event.is_set():
                    return socket.close(linger=0)
                assert socket.recv() == b"OK"
        return None

    with ThreadPoolExecutor(len(names)) as pool:
        futures = [pool.submit(send_frames, name) for name in names]
        try:
            for _ in range(2):
                start = len(receiver.frames)
                with receiver.run(drains=drains):
                    wait_until(lambda start=start: {frame.camera for frame in receiver.frames[start:]} == set(names))
        finally:
            stop_event.set()
    assert not any(future.exception() for future in futures)
    for name in names if drains else ():
        indices = [int(frame.payload) for frame in receiver.frames if frame.camera == name]
        assert indices == list(range(len(indices)))


@settings(max_examples=20)
@given(st.lists(st.tuples(st.sampled_from([10, 3000, 10**5, 10**7]), st.integers(1, 1500)), min_size=1, max_size=3))
def test_resend_window_any_frame_sizes_covers_buffers_and_stays_bounded(bursts):
    window, sizes = lossless_sender.ResendWindow(), [size for size, count in bursts for _ in range(count)]
    for size in sizes:
        window.append([range(size)])
        window.mark_written()
    window.rewind()
    kept_sizes = [len(message.parts[0]) for message in window.unwritten]
    assert kept_sizes == sizes[-len(kept_sizes) :]
    assert len(kept_sizes) >= min(len(sizes), 24)
    assert sum(kept_sizes) >= min(sum(sizes), 2 * 2**20)
    assert len(kept_sizes) <= 24 or sum(kept_sizes[1:-1]) < 64 * 2**20


def test_session_ledger_damaged_file_is_ignored_and_newer_format_is_rejected(tmp_path, caplog):
    (tmp_path / "sessions.bin").write_bytes(b"\xff" * 37)
    SessionLedger(tmp_path)
    assert "damaged" in caplog.text
    (tmp_path / "sessions.bin").write_bytes(b"fewsight" + (2).to_bytes(8, "little"))
    with pytest.raises(fewsight.FewsightError, match="upgrade"):
        SessionLedger(tmp_path)
