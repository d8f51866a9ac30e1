"""Read a live camera on a thread: keep only its newest frame, and reconnect after an outage."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Iterator
from typing import Protocol

from fewsight.capture.network import NetworkCamera
from fewsight.capture.options import CaptureOptions, is_url, redact_url
from fewsight.capture.usb import UsbCamera
from fewsight.core.errors import FewsightError
from fewsight.imaging.image import DecodedImage

CapturedFrame = tuple[float, DecodedImage | bytes]  # Unix time; pixels, or an encoded JPEG or PNG.

RETRY_INTERVAL_S = 1.0
_STOP_POLL_INTERVAL_S = 0.2
_MIN_INTERVAL_FRACTION = 0.25  # Frames may follow more closely than 1 / fps, so that jitter does not lower the rate.

log = logging.getLogger(__name__)


class LiveCamera(Protocol):
    """The constructor, `grab` and `retrieve` raise FewsightError when the camera is unavailable."""

    def grab(self) -> bool:
        """Wait for the camera's next data, and return whether it completes a frame."""

    def retrieve(self) -> DecodedImage | bytes | None:
        """Return the grabbed frame, or None if it is corrupt."""

    def close(self) -> None: ...


class OutageLogger:
    """Logs the start and the end of a source's outage once each."""

    def __init__(self, source: str) -> None:
        self._source_name = redact_url(source)
        self._is_in_outage = False

    def record_failure(self, error: str) -> None:
        if not self._is_in_outage:
            log.warning("%s. Trying again until it works", error)
        self._is_in_outage = True

    def record_frame(self) -> None:
        if self._is_in_outage:
            log.info("frames are coming from %s", self._source_name)
        self._is_in_outage = False


def stream_live_frames(
    source: str, options: CaptureOptions, stop_event: threading.Event, *, must_open: bool = False
) -> Iterator[CapturedFrame]:
    """With `must_open`, a camera that is unavailable at the start raises FewsightError."""
    reader = _CameraReader(source, options, must_open)
    reader.start()
    try:
        while not stop_event.is_set():
            with contextlib.suppress(queue.Empty):
                yield reader.newest_frame.get(timeout=_STOP_POLL_INTERVAL_S)
            if reader.error:
                raise reader.error
    finally:
        reader.stop_event.set()
        reader.join(_STOP_POLL_INTERVAL_S)


class _CameraReader(threading.Thread):
    """Reads continuously, because unread frames would queue in the driver or the socket and add latency."""

    def __init__(self, source: str, options: CaptureOptions, must_open: bool) -> None:
        # A daemon thread that returns from native code during interpreter shutdown aborts the process.
        super().__init__(name="capture", daemon=False)
        # It holds at most one frame. Not a Queue, whose lock a KeyboardInterrupt in `get` can leave held.
        self.newest_frame: queue.SimpleQueue[CapturedFrame] = queue.SimpleQueue()
        self.stop_event = threading.Event()
        self.error: Exception | None = None
        self._source, self._options, self._must_open = source, options, must_open
        self._outage_logger = OutageLogger(source)

    def run(self) -> None:
        try:
            while self._should_run():
                self._read_until_lost()
                self.stop_event.wait(RETRY_INTERVAL_S)
        except Exception as error:
            self.error = error

    def _should_run(self) -> bool:
        return not self.stop_event.is_set() and threading.main_thread().is_alive()

    def _read_until_lost(self) -> None:
        failure = "cannot open the camera"
        try:
            camera_type = NetworkCamera if is_url(self._source) else UsbCamera
            with contextlib.closing(camera_type(self._source, self._options)) as camera:
                failure, self._must_open = "lost the camera", False
                self._read_frames(camera)
        except FewsightError as error:
            message = f"{failure} {redact_url(self._source)}: {error}"
            if self._must_open:
                raise FewsightError(message) from None
            if self._should_run():
                self._outage_logger.record_failure(message)

    def _read_frames(self, camera: LiveCamera) -> None:
        interval_s = 1 / self._options.fps if self._options.fps else 0.0
        next_due = 0.0
        while self._should_run():
            if not camera.grab() or (now := time.monotonic()) < next_due:
                continue  # A frame above the rate is never converted.
            timestamp = time.time()
            if (image := camera.retrieve()) is None:
                continue
            next_due = max(next_due + interval_s, now + interval_s * _MIN_INTERVAL_FRACTION)
            self._outage_logger.record_frame()
            with contextlib.suppress(queue.Empty):
                self.newest_frame.get_nowait()
            self.newest_frame.put((timestamp, image))
