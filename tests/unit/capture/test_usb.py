import contextlib
import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import msgpack
import numpy as np
import pytest
import zmq
from PIL import Image

from fewsight.core.errors import BadFrame
from fewsight.imaging.decoding import decode_file
from fewsight.server.subprocess import FEWSIGHT_COMMAND
from tests.helpers.peers import render_jpeg, wait_until
from tests.unit.capture.helpers import TIMEOUT_S, run_process

PADDING = bytes(1000)


@pytest.fixture(scope="module")
def driver_library(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("gcc"):
        pytest.skip("the fake V4L2 driver needs Linux and gcc")
    library, source = tmp_path_factory.mktemp("driver") / "driver.so", Path(__file__).with_name("fake_v4l2_driver.c")
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", library], check=True)
    return library


@pytest.fixture
def start_publisher(driver_library, tmp_path):
    """Starts `fewsight publish` on the link `by-id`. Returns functions that receive a frame and read the log."""
    with contextlib.ExitStack() as stack:

        def start(*options, **environment):
            receiver = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.PULL))
            receiver.rcvtimeo = TIMEOUT_S * 1000
            endpoint = f"pull+bind:tcp://127.0.0.1:{receiver.bind_to_random_port('tcp://127.0.0.1')}"
            log_file = stack.enter_context((tmp_path / "log").open("w"))
            arguments = ["publish", f"/dev/..{tmp_path}/by-id", "--camera", "till", "--to", endpoint, *options]
            environment = {**os.environ, "LD_PRELOAD": driver_library, **environment}
            stack.enter_context(run_process(*FEWSIGHT_COMMAND, *arguments, stderr=log_file, env=environment))
            return lambda: receiver.recv_multipart()[1:], (tmp_path / "log").read_text

        yield start


def plug_in_camera(node, frame):
    node.write_bytes(frame)
    (node.parent / "by-id").symlink_to(node)


def replace_frame(node, frame):
    """In place, because the node is memory-mapped."""
    with node.open("r+b") as file:
        file.write(frame.ljust(node.stat().st_size, b"\0"))


def encode_webcam_jpeg(label):
    """With 4:2:2 subsampling, as webcams send it."""
    Image.open(io.BytesIO(render_jpeg(label))).resize((1280, 720)).save(buffer := io.BytesIO(), "JPEG", subsampling=1)
    return buffer.getvalue()


def remove_huffman_tables(jpeg):
    while (start := jpeg.find(b"\xff\xc4")) > 0:
        jpeg = jpeg[:start] + jpeg[start + 2 + int.from_bytes(jpeg[start + 2 : start + 4], "big") :]
    return jpeg


def test_usb_camera_mjpeg_passes_through_across_replug_and_torn_frames(start_publisher, tmp_path):
    originals = [encode_webcam_jpeg(label) for label in ("gear", "bolt")]
    gear, bolt = map(remove_huffman_tables, originals)
    assert len(gear) < len(originals[0])
    plug_in_camera(tmp_path / "video0", gear + PADDING)
    receive_frame, read_log = start_publisher("--size", "1280x720", "--fps", "15", "--exposure", "8.3", MJPEG="1")
    assert receive_frame()[1] == gear

    replace_frame(tmp_path / "video0", gear[: len(gear) // 2])  # This camera sends end markers, so it is dropped.
    wait_until(lambda: "dropped a torn frame" in read_log())
    with (tmp_path / "video0").open():  # Kept open, so that the next node cannot reuse its inode number.
        (tmp_path / "by-id").unlink()
        (tmp_path / "video0").unlink()
        wait_until(lambda: "lost the camera" in read_log())
        plug_in_camera(tmp_path / "video2", bolt[:-2] + PADDING)  # This camera never sends an end marker.
    while (payload := receive_frame()[1]) == gear:
        pass
    assert payload == bolt[:-2].rstrip(b"\0") + bytes(2) + bolt[-2:]
    assert read_log().count("driver: MJPG 1280x720 at 15, manual 83") == 2
    assert read_log().count("Trying again") == 1
    for min_size in (None, (192, 192)):
        assert np.array_equal(decode_file(payload, min_size).pixels, decode_file(originals[1], min_size).pixels)

    replace_frame(tmp_path / "video2", bolt[: len(bolt) // 2])
    while len(payload := receive_frame()[1]) > 0.6 * len(bolt):
        pass
    with pytest.raises(BadFrame, match="cut short"):
        decode_file(payload)


def test_usb_camera_unsupported_options_are_logged(start_publisher, tmp_path):
    red_yuyv = bytes([81, 90, 81, 240])
    plug_in_camera(tmp_path / "video0", red_yuyv * (640 * 480 // 2))
    receive_frame, read_log = start_publisher(
        "--size", "1280x720", "--fps", "20", "--exposure", "900", "--format", "bgr"
    )
    header, pixels = receive_frame()
    assert [msgpack.unpackb(header)[key] for key in ("format", "width", "height")] == ["bgr", 640, 480]
    assert list(pixels[:3]) == pytest.approx([0, 0, 255], abs=2)
    assert "driver: YUYV 640x480 at 30, manual 2000" in read_log()  # 15 is nearer to 20, but too slow.
    assert "has no size 1280x720, and gives 640x480" in read_log()
    assert "exposes for 200 ms" in read_log()
