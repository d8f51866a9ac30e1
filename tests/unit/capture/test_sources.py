import contextlib
import queue
import threading

import numpy as np
import pytest

from fewsight.capture import reader
from fewsight.capture.options import CaptureOptions, redact_url
from fewsight.capture.sources import stream_frames
from fewsight.core.errors import FewsightError
from tests.helpers.peers import render_jpeg, wait_until
from tests.helpers.videos import create_moving_frames, write_video
from tests.unit.capture.helpers import TIMEOUT_S, collect_frames


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("rtsp://camera:554/main", "rtsp://camera:554/main"),
        ("rtsp://admin:secret@camera/main", "rtsp://camera/main"),
        ("rtsp://admin:se@c/r?e#t:@[::1]:554/main?token=secret", "rtsp://[::1]:554/main"),
        ("rtsp://admin:12/34@camera/main", "rtsp://camera/main"),
        ("http://camera/video?user=admin&pwd=secret", "http://camera/video"),
        ("http://camera/video?user=me@example.com&key=secret", "http://..."),
        ("http://camera:80/video?key=se@cret", "http://..."),
        ("rtsp://camera/user=admin&password=secret&channel=1", "rtsp://camera/user=admin&"),
        ("/dev/v4l/by-id/usb-Cam@1-video-index0", "/dev/v4l/by-id/usb-Cam@1-video-index0"),
    ],
)
def test_redact_url_with_credentials_removes_them(source, expected):
    assert redact_url(source) == expected


def test_stream_frames_directory_appears_late_plays_in_loop(tmp_path, caplog):
    directory, temporary_directory = tmp_path / "images", tmp_path / "temporary"
    jpegs = [render_jpeg("gear"), render_jpeg("bolt")]
    temporary_directory.mkdir()
    for name, content in {"a.jpg": jpegs[0], "b.jpg": jpegs[1], "c.mp4": b"junk"}.items():
        (temporary_directory / name).write_bytes(content)
    with collect_frames(directory, fps=100) as frames:
        wait_until(lambda: "no camera, file or directory" in caplog.text)
        temporary_directory.rename(directory)
        wait_until(lambda: len(frames) >= 6)
    assert [image for _, image in frames[:6]] == jpegs * 3
    assert (np.diff([timestamp for timestamp, _ in frames]) > 0).all()
    assert [caplog.text.count(text) for text in ("Trying again", "frames are coming", "skipped")] == [1, 1, 1]


def test_stream_frames_damaged_video_warns_once(tmp_path, caplog):
    path = write_video(tmp_path / "clip.mp4", create_moving_frames(20))
    path.write_bytes(path.read_bytes()[:-2000])
    with collect_frames(path, fps=1000) as frames:
        wait_until(lambda: len(frames) > 60)
    assert caplog.text.count("clip.mp4: the video is damaged") == 1


def test_stream_frames_stop_event_interrupts_wait(gallery):
    with collect_frames(gallery, fps=0.001) as frames:
        wait_until(lambda: frames)
    assert len(frames) == 1


class FakeCamera:
    """Returns the values in `pending_frames` as its frames. None disconnects it."""

    def __init__(self):
        self.pending_frames, self.grab_count, self.retrieve_count = queue.Queue(), 0, 0

    def grab(self):
        self.grab_count += 1
        self._frame = self.pending_frames.get(timeout=TIMEOUT_S)
        if self._frame is None:
            raise FewsightError("disconnected")
        return True

    def retrieve(self):
        self.retrieve_count += 1
        return self._frame

    def close(self):
        self._frame = None


@pytest.fixture
def fake_camera(monkeypatch):
    camera = FakeCamera()
    monkeypatch.setattr(reader, "NetworkCamera", lambda *_: camera)
    yield camera
    camera.pending_frames.put(None)


def test_stream_frames_slow_consumer_gets_newest_frame(fake_camera):
    with contextlib.closing(stream_frames("rtsp://fake", CaptureOptions(), threading.Event())) as frames:
        fake_camera.pending_frames.put(1)
        assert next(frames)[1] == 1
        for number in (2, 3, 4):
            fake_camera.pending_frames.put(number)
        wait_until(lambda: fake_camera.grab_count == 5)
        assert next(frames)[1] == 4


def test_stream_frames_above_fps_are_not_retrieved(fake_camera):
    with collect_frames("rtsp://fake", fps=0.001) as frames:
        fake_camera.pending_frames.put(1)
        wait_until(lambda: frames)
        fake_camera.pending_frames.put(2)
        wait_until(lambda: fake_camera.grab_count == 3)
    assert ([image for _, image in frames], fake_camera.retrieve_count) == ([1], 1)
