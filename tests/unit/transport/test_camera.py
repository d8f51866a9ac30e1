import numpy as np
import pytest

import fewsight
from fewsight.server.subprocess import reserve_ports


def test_camera_first_frame_on_live_source_arrives(start_receiver):
    endpoint, batches = start_receiver("sub")
    for index in range(50):
        with fewsight.Camera(f"camera {index}", endpoint.address) as camera:
            camera.send(b"payload")
        (frame,), _ = batches.get(timeout=20)
        assert (frame.camera, frame.seq) == (f"camera {index}", 0)


def test_camera_wait_for_daemon_reports_subscription(start_receiver):
    endpoint, _ = start_receiver("sub")
    with fewsight.Camera("door", endpoint.address) as camera:
        assert camera.wait_for_daemon(20)
        assert camera.wait_for_daemon(0)
    with fewsight.Camera("door", f"tcp://127.0.0.1:{reserve_ports(1)[0]}") as camera:
        assert not camera.wait_for_daemon(0.01)


def test_camera_send_numpy_arguments_arrive_as_builtins(start_receiver):
    endpoint, batches = start_receiver("pull")
    triggers = [(np.int64(3), 3), (np.uint8(3), 3), (np.array(3), 3), (np.array([3]), 3), (np.str_("a"), "a")]
    with fewsight.Camera("door", str(endpoint)) as camera:
        for trigger, expected in triggers:
            camera.send(b"payload", trigger=trigger, time=np.float32(2.5), boxes=np.array([[1, 2, 3, 4]], np.int16))
            (frame,), _ = batches.get(timeout=20)
            assert (frame.error, frame.trigger, frame.time, frame.boxes) == (None, expected, 2.5, [(1, 2, 3, 4)])
        camera.send(b"payload", boxes=np.empty((0, 4)))
        assert batches.get(timeout=20)[0][0].boxes == []


def test_camera_send_invalid_argument_raises_and_keeps_seq(start_receiver):
    endpoint, _ = start_receiver("pull")
    invalid_values = {
        "trigger": [1.5, True, np.bool_(True), np.arange(2), {"id": 1}, object(), 2**64, "\ud800"],
        "time": ["noon", float("nan"), np.arange(2), np.int64(1_799_100_000_000), 10**400],
        "boxes": [5, np.arange(4), np.zeros((2, 5)), [[0, 0, 9, 9], [1, 2]], [["a"] * 4], [[0, 0, 2**64, 9]]],
    }
    with fewsight.Camera("door", str(endpoint)) as camera:
        for argument, values in invalid_values.items():
            for value in values:
                with pytest.raises(fewsight.BadFrame, match=argument):
                    camera.send(b"payload", **{argument: value})
        assert camera.send(b"payload") == 0


def test_camera_non_loopback_listener_without_key_raises():
    with pytest.raises(fewsight.FewsightError, match="any host could read"):
        fewsight.Camera("door", "sub+connect:tcp://0.0.0.0:0")
