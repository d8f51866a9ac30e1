"""Network cameras, through PyAV. No error that leaves this module contains the URL."""

import logging
import time

import av

from fewsight.capture.options import CaptureOptions, redact_url
from fewsight.core.errors import FewsightError
from fewsight.imaging.image import DecodedImage
from fewsight.imaging.video_decoder import VideoDecoder, open_container, wrap_video_frame

_OPEN_TIMEOUT_S, _READ_TIMEOUT_S = 10, 5
_KEYFRAME_TIMEOUT_S = 30  # For a stream that delivers packets, but no intact frame.
_DEMUXER_OPTIONS = {
    "rtsp_flags": "prefer_tcp",
    "allowed_media_types": "video",
    "fpsprobesize": "0",  # Frames that are buffered to measure the rate would be stale.
}
# A second thread costs CPU time and a frame of latency, so only streams above 1080p get one.
_MAX_SINGLE_THREAD_PIXELS = 1920 * 1088

log = logging.getLogger(__name__)


class NetworkCamera:
    """A LiveCamera. It passes MJPEG on undecoded. Other codecs need every packet decoded, for prediction."""

    def __init__(self, url: str, options: CaptureOptions) -> None:
        try:
            self._container = open_container(url, _DEMUXER_OPTIONS, (_OPEN_TIMEOUT_S, _READ_TIMEOUT_S))
        except av.FFmpegError as error:
            remedy = "check its address and password, in which / ? # % are written %2F %3F %23 %25"
            raise FewsightError(f"{_describe_error(error)}; {remedy}") from None
        stream = self._container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            self.close()
            raise FewsightError("it has no video stream in a known format")
        pixel_count = stream.codec_context.width * stream.codec_context.height
        thread_count = 1 if pixel_count <= _MAX_SINGLE_THREAD_PIXELS else 2
        self._decoder = VideoDecoder(stream, thread_count=thread_count, allow_hardware=options.allow_hardware_decoding)
        self._packets = self._container.demux(stream)
        self._is_mjpeg = stream.codec_context.name == "mjpeg"
        self._frame: av.VideoFrame | av.Packet | None = None
        self._last_frame_time = time.monotonic()
        self._name = redact_url(url)
        self._damage_count = 0
        if self._decoder.is_hardware:
            log.info("decoding %s on the GPU", self._name)

    def grab(self) -> bool:
        try:
            packet = next(self._packets, None)
        except av.FFmpegError as error:
            raise FewsightError(_describe_error(error)) from None
        if packet is None:
            raise FewsightError("the stream has ended")
        if not packet.size:  # It would flush the decoder, whose delayed frames would then appear to be new.
            return False
        if self._is_mjpeg:
            self._frame = packet
            return not packet.is_corrupt
        frames = self._decoder.decode(packet)
        now = time.monotonic()
        if not frames:
            if now - self._last_frame_time > _KEYFRAME_TIMEOUT_S:
                raise FewsightError(f"no intact keyframe in {_KEYFRAME_TIMEOUT_S} s")
            return False
        # The first frame does not count, because a stream is normally joined between keyframes.
        if self._frame is not None and any(frame.follows_damage for frame in frames):
            self._log_damage()
        self._frame, self._last_frame_time = frames[-1].frame, now
        return True

    def retrieve(self) -> DecodedImage | bytes | None:
        if isinstance(self._frame, av.Packet):
            return bytes(self._frame)
        try:
            return wrap_video_frame(self._frame) if self._frame is not None else None
        except av.FFmpegError as error:
            raise FewsightError(f"cannot convert its frames: {_describe_error(error)}") from None

    def close(self) -> None:
        self._container.close()

    def _log_damage(self) -> None:
        self._damage_count += 1
        if self._damage_count.bit_count() == 1:  # At powers of two.
            log.warning(
                "skipped corrupt frames from %s up to the next keyframe (occurrence %d)", self._name, self._damage_count
            )


def _describe_error(error: av.FFmpegError) -> str:
    """`str(error)` includes the URL and its password."""
    return "timed out" if isinstance(error, av.ExitError) else str(error.strerror)
