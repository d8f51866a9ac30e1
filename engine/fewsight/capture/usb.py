"""USB cameras, through OpenCV's V4L2 backend."""

import logging
import math
import os
import sys

import cv2
import numpy as np

from fewsight.capture.options import CaptureOptions
from fewsight.core.errors import FewsightError
from fewsight.imaging.image import DecodedImage
from fewsight.imaging.jpeg import JPEG_END, JPEG_START, find_jpeg_end

_MJPEG = cv2.VideoWriter.fourcc(*"MJPG")
_MANUAL_EXPOSURE = 1  # V4L2_EXPOSURE_MANUAL.
_EXPOSURE_STEPS_PER_MS = 10
_MIN_RATE_FRACTION = 0.99  # Accepts 29.97 for 30.
_MAX_FINAL_ZERO_BYTES = 2  # A JPEG's own data can end in zeros.
_LOG_LEVEL_SILENT = 0

log = logging.getLogger(__name__)

# OpenCV would print a warning on each retry. Version 4.11 (JetPack 6) has this function at the top level.
getattr(cv2.utils, "logging", cv2).setLogLevel(_LOG_LEVEL_SILENT)


class UsbCamera:
    """A LiveCamera. MJPEG frames are returned without decoding."""

    def __init__(self, source: str, options: CaptureOptions) -> None:
        self._source = source
        self._capture = _open_capture(source)
        self._is_mjpeg = self._sends_end_marker = False
        self._torn_frame_count = 0
        if sys.platform == "linux":  # First, because the available sizes and rates depend on the format.
            self._capture.set(cv2.CAP_PROP_FOURCC, _MJPEG)
        if options.size:
            self._set_size(*options.size)
        if options.fps:  # After the size, which resets it.
            self._set_frame_rate(options.fps)
        if options.exposure is not None:
            self._lock_exposure(options.exposure)
        # Read back, because `set` reports success after OpenCV has fallen back to another format.
        if sys.platform == "linux" and self._capture.get(cv2.CAP_PROP_FOURCC) == _MJPEG:
            self._is_mjpeg = self._capture.set(cv2.CAP_PROP_CONVERT_RGB, 0)

    def grab(self) -> bool:
        if not self._capture.grab():
            raise FewsightError("the driver returns no frames")
        return True

    def retrieve(self) -> DecodedImage | bytes | None:
        try:
            frame = self._capture.retrieve()[1]
        except cv2.error:
            raise FewsightError("OpenCV cannot convert its frames") from None
        if frame is None:
            return None
        if not self._is_mjpeg:
            return DecodedImage.from_bgr(np.asarray(frame, np.uint8))
        if (jpeg := self._extract_jpeg(frame.tobytes())) is None:
            self._torn_frame_count += 1
            if self._torn_frame_count.bit_count() == 1:  # At powers of two.
                log.warning("dropped a torn frame from %s (occurrence %d)", self._source, self._torn_frame_count)
        return jpeg

    def close(self) -> None:
        self._capture.release()

    def _extract_jpeg(self, content: bytes) -> bytes | None:
        """Remove the padding. Returns None for a torn frame, which uvcvideo delivers like any other."""
        if not content.startswith(JPEG_START):
            return None
        if end_offset := find_jpeg_end(content):
            self._sends_end_marker = True
            return content[:end_offset]
        if self._sends_end_marker:
            return None
        # Some cameras never send the marker. If such a frame is torn, the decoder rejects it.
        return content[: len(content.rstrip(b"\0")) + _MAX_FINAL_ZERO_BYTES] + JPEG_END

    def _set_size(self, width: int, height: int) -> None:
        self._capture.set(cv2.CAP_PROP_FRAME_WIDTH, width)
        self._capture.set(cv2.CAP_PROP_FRAME_HEIGHT, height)
        actual_size = self._capture.get(cv2.CAP_PROP_FRAME_WIDTH), self._capture.get(cv2.CAP_PROP_FRAME_HEIGHT)
        if actual_size != (width, height):
            log.warning("the camera %s has no size %dx%d, and gives %dx%d", self._source, width, height, *actual_size)

    def _set_frame_rate(self, fps: float) -> None:
        """The driver selects its nearest rate. A faster one is preferred, because frames can be dropped later."""
        default_fps = self._capture.get(cv2.CAP_PROP_FPS)
        self._capture.set(cv2.CAP_PROP_FPS, math.ceil(fps))
        if self._capture.get(cv2.CAP_PROP_FPS) < min(fps, default_fps):
            self._capture.set(cv2.CAP_PROP_FPS, default_fps)
        actual_fps = self._capture.get(cv2.CAP_PROP_FPS)
        if 0 < actual_fps < _MIN_RATE_FRACTION * fps:
            log.warning("the camera %s gives %g frames a second at this size, not %g", self._source, actual_fps, fps)

    def _lock_exposure(self, exposure_ms: float) -> None:
        steps = max(1, round(exposure_ms * _EXPOSURE_STEPS_PER_MS))
        # In this order: the driver rejects an exposure time in automatic mode.
        is_manual = self._capture.set(cv2.CAP_PROP_AUTO_EXPOSURE, _MANUAL_EXPOSURE)
        if not (is_manual and self._capture.set(cv2.CAP_PROP_EXPOSURE, steps)):
            log.warning("the camera %s does not let its exposure be set", self._source)
        elif (actual_steps := self._capture.get(cv2.CAP_PROP_EXPOSURE)) != steps:
            actual_ms = actual_steps / _EXPOSURE_STEPS_PER_MS
            log.warning("the camera %s exposes for %g ms, its nearest to %g", self._source, actual_ms, exposure_ms)


def _open_capture(source: str) -> cv2.VideoCapture:
    if sys.platform != "linux" and source.isdecimal():
        capture = cv2.VideoCapture(int(source))
    else:
        path = f"/dev/video{int(source)}" if source.isdecimal() else source
        if not os.path.exists(path):
            raise FewsightError("it is not plugged in; `ls /dev/v4l/by-id` lists the cameras that are")
        if not os.access(path, os.R_OK | os.W_OK):
            raise FewsightError("permission denied; add this user to the group `video`")
        # The node that a link resolves to has an ASCII name. OpenCV crashes on a path that is not UTF-8.
        capture = cv2.VideoCapture(os.path.realpath(path), cv2.CAP_V4L2)
    if not capture.isOpened():
        raise FewsightError("check that nothing else is using it, and that it is the camera's first node (index0)")
    return capture
