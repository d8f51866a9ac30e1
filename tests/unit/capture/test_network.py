import contextlib
import itertools
import shutil
import socket

import av
import numpy as np
import pytest

import fewsight
from fewsight.capture.network import NetworkCamera
from fewsight.capture.options import CaptureOptions, redact_url
from fewsight.core.errors import FewsightError
from fewsight.imaging.video import VideoReader
from fewsight.server.subprocess import reserve_ports, start_daemon
from tests.helpers.peers import get_labels, render_jpeg, run_periodically, wait_until
from tests.helpers.videos import create_moving_frames, write_video
from tests.unit.capture.helpers import TIMEOUT_S, collect_frames, run_process

PASSWORD, ESCAPED_PASSWORD = "s3cret@#1", "s3cret@%231"
MEDIAMTX_CONFIG = """
rtspAddress: 127.0.0.1:{port}
rtspTransports: [tcp]
rtmp: false
hls: false
webrtc: false
srt: false
api: false
metrics: false
pprof: false
playback: false
authInternalUsers:
  - {{user: viewer, pass: "{password}", permissions: [{{action: read}}]}}
  - {{user: publisher, pass: publisher, permissions: [{{action: publish}}]}}
paths: {{door: {{}}}}
"""


@pytest.fixture
def rtsp_camera(tmp_path, gallery):
    """An RTSP URL, and a context manager that streams an image of a class there as H.264."""
    if not (shutil.which("mediamtx") and shutil.which("ffmpeg")):
        pytest.skip("mediamtx and ffmpeg are not on PATH; conda-forge has both")
    (port,) = reserve_ports(1)
    (tmp_path / "mediamtx.yml").write_text(MEDIAMTX_CONFIG.format(port=port, password=PASSWORD))

    @contextlib.contextmanager
    def stream_class(label):
        log_path, image_path = tmp_path / "mediamtx.log", next((gallery / label).iterdir())
        encoder = ["ffmpeg", "-loglevel", "quiet", "-re", "-loop", "1", "-framerate", "60", "-i", image_path, "-g", "5"]
        encoder += ["-c:v", "libx264", "-preset", "ultrafast", "-tune", "zerolatency", "-pix_fmt", "yuv420p"]
        encoder += ["-f", "rtsp", "-rtsp_transport", "tcp", f"rtsp://publisher:publisher@127.0.0.1:{port}/door"]
        with log_path.open("w") as log_file, run_process("mediamtx", "mediamtx.yml", cwd=tmp_path, stdout=log_file):
            wait_until(lambda: "listener opened" in log_path.read_text())
            with run_process(*encoder):
                wait_until(lambda: "is publishing" in log_path.read_text())
                yield

    return f"rtsp://viewer:{ESCAPED_PASSWORD}@127.0.0.1:{port}/door", stream_class


def test_serve_rtsp_camera_starts_late_and_restarts_keeps_classifying(rtsp_camera, gallery, tmp_path):
    url, stream_class = rtsp_camera
    config = tmp_path / "fewsight.toml"
    config.write_text(f'[cameras.door]\nsource = "{url}"\nfps = 10\n')
    with (
        start_daemon("--gallery", gallery, "--config", config) as daemon,
        fewsight.Subscriber(daemon.results_address, timeout=1) as messages,
    ):

        def has_result(label):
            message = next(messages, {})
            return message.get("camera") == "door" and "objects" in message and get_labels(message) == [label]

        wait_until(lambda: "cannot open the camera" in daemon.log_path.read_text())
        with stream_class("gear"):
            wait_until(lambda: has_result("gear"), TIMEOUT_S)
        with stream_class("bolt"):
            wait_until(lambda: has_result("bolt"), TIMEOUT_S)
            log = daemon.log_path.read_text()
            daemon.process.terminate()
            assert daemon.process.wait(TIMEOUT_S) == 0
        assert "s3cret" not in daemon.log_path.read_text()
    assert [log.count(text) for text in ("cannot open", "lost the camera", "frames are coming")] == [1, 1, 2]
    assert "corrupt" not in log


def test_publish_wrong_password_fails_without_printing_it(rtsp_camera, cli):
    url, stream_class = rtsp_camera
    endpoint = f"pull+bind:tcp://127.0.0.1:{reserve_ports(1)[0]}"
    with stream_class("gear"):
        result = cli("publish", url.replace("s3cret", "wr0ng"), "--camera", "door", "--to", endpoint, status=1)
    assert f"cannot open the camera {redact_url(url)}" in result.stderr
    assert "wr0ng" not in result.stdout + result.stderr


@pytest.mark.parametrize("scheme", ["rtsp", "http", "unknown"])
def test_stream_frames_connection_fails_logs_no_password(scheme, caplog, capfd):
    with collect_frames(f"{scheme}://admin:s3cret@127.0.0.1:{reserve_ports(1)[0]}/main?token=s3cret"):
        wait_until(lambda: "cannot open the camera" in caplog.text)
    assert "s3cret" not in caplog.text + "".join(capfd.readouterr())


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(TIMEOUT_S)
        yield listener


def test_stream_frames_unresponsive_camera_blocks_neither_others_nor_stop(server):
    url = f"rtsp://127.0.0.1:{server.getsockname()[1]}/silent"
    with contextlib.ExitStack() as stack:
        with collect_frames(url), collect_frames(url):
            connections = [stack.enter_context(server.accept()[0]) for _ in range(2)]
            assert all(connection.recv(4096).startswith(b"OPTIONS") for connection in connections)
        for connection in connections:  # Neither client has timed out yet.
            with pytest.raises(BlockingIOError):
                connection.recv(1, socket.MSG_DONTWAIT)


def test_stream_frames_http_mjpeg_passes_through(server):
    jpeg = render_jpeg("gear")
    header = b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=frame\r\n\r\n"
    chunks = itertools.chain([header], itertools.repeat(b"--frame\r\nContent-Type: image/jpeg\r\n\r\n%b\r\n" % jpeg))
    url = f"http://127.0.0.1:{server.getsockname()[1]}/video"
    with collect_frames(url) as frames, server.accept()[0] as connection:
        wait_until(lambda: connection.sendall(next(chunks)) or frames)
    assert frames[0][1] == jpeg


def test_network_camera_lost_reference_frame_skips_to_next_keyframe(server, tmp_path, caplog):
    path = write_video(tmp_path / "clip.h264", create_moving_frames(40), options={"bf": "0"})
    expected = [image.to_bgr() for _, image in VideoReader(path)]
    with av.open(str(path)) as container:
        packets = [bytes(packet) for packet in container.demux()]
    pending_streams = [b"".join(packets[:13] + packets[14:])]

    def send_stream():
        while pending_streams:
            with server.accept()[0] as connection:
                connection.sendall(pending_streams.pop())

    actual = []
    with run_periodically(send_stream):
        camera = NetworkCamera(
            f"tcp://127.0.0.1:{server.getsockname()[1]}", CaptureOptions(allow_hardware_decoding=False)
        )
    with contextlib.closing(camera), contextlib.suppress(FewsightError):
        while True:
            if camera.grab():
                actual.append(camera.retrieve().to_bgr())
    assert np.array_equal(actual, expected[:13] + expected[20:])
    assert caplog.text.count("skipped corrupt frames") == 1
