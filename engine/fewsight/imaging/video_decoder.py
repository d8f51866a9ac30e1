"""Decode the video stream of a file or a camera with PyAV, and withhold every frame that corruption has reached."""

import bisect
import contextlib
from collections import deque
from dataclasses import dataclass
from typing import Any, cast

import av
import numpy as np
from av.codec.hwaccel import HWAccel, hwdevices_available
from av.container import InputContainer
from av.video.codeccontext import VideoCodecContext
from av.video.frame import PictureType
from av.video.reformatter import ColorRange

from fewsight.config.limits import MAX_PIXELS
from fewsight.core.typing import UInt8Array
from fewsight.imaging.h264 import ReferenceGapDetector
from fewsight.imaging.image import Chroma, DecodedImage

_DEFAULT_FRAME_RATE, _MAX_FRAME_RATE = 25.0, 10_000
_MAX_B_FRAME_RUN = 16
_MAX_PENDING_PACKETS = 256  # A packet that has not produced its frame by then never will.
_HARDWARE_DEVICE = "cuda"
_NAL_CODECS = ("h264", "hevc")
# Disk and download errors leave runs of zeros, which these codecs escape everywhere but before a start code.
_ZERO_RUN = bytes(256)

# Python 3.10 (JetPack 6) gets PyAV 17, which by default fails on metadata that is not UTF-8.
_OPEN_ARGUMENTS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}

# Kr and Kb by matrix_coefficients (ITU-T H.273). An untagged stream is BT.601, as FFmpeg assumes.
_BT601_WEIGHTS = (0.299, 0.114)
_LUMA_WEIGHTS = {1: (0.2126, 0.0722), 4: (0.3, 0.11), 7: (0.212, 0.087), 9: (0.2627, 0.0593), 10: (0.2627, 0.0593)}
# The formats that the crop kernel reads without conversion.
_NATIVE_FORMATS = frozenset(
    {"nv12"} | {f"{prefix}{subsampling}p" for prefix in ("yuv", "yuvj") for subsampling in (420, 422, 440, 444)}
)


def open_container(url: str, options: dict[str, str], timeout_s: tuple[float, float] | None = None) -> InputContainer:
    """Open a file or URL. The text of an av.FFmpegError includes `url`, so log only its `strerror`."""
    return av.open(url, "r", options={**options, "max_pixels": str(MAX_PIXELS)}, timeout=timeout_s, **_OPEN_ARGUMENTS)


@dataclass(slots=True)
class IntactFrame:
    """`time_s` counts from the start of the stream. `follows_damage` is set if frames just before it were lost."""

    frame: av.VideoFrame
    time_s: float
    follows_damage: bool


class VideoDecoder:
    """A frame is withheld if it follows a corrupt packet in decoding order, with no intact keyframe between them.

    Each packet's `pts` is replaced by its index in decoding order, which the codec copies to the packet's frame.

    Args:
        thread_count: With more than one, errors are attributed less precisely, and a flush can lose them.
        lookahead: Packets by which frames are delayed. Damage often starts undetectably at the end of a packet, so
            with 1 the frame before a corrupt packet is withheld too.
    """

    def __init__(
        self, stream: av.VideoStream, *, thread_count: int = 1, lookahead: int = 0, allow_hardware: bool = False
    ) -> None:
        hardware_context = _open_hardware_context(stream) if allow_hardware else None
        self.is_hardware = hardware_context is not None
        self._context = hardware_context or stream.codec_context
        self._thread_count = 1 if self.is_hardware else thread_count
        self._context.thread_count = self._thread_count
        self._context.thread_type = "FRAME"  # Slice threads disable the detection of missing macroblocks.
        self._context.options = {"max_pixels": str(MAX_PIXELS)}
        # The H.264 decoder flags corrupt frames by itself, and "explode" would reject many cameras' malformed SEI.
        is_h264 = self._context.name == "h264"
        if not is_h264:
            self._context.options["err_detect"] = "explode"
        self._gap_detector = ReferenceGapDetector(self._context.extradata) if is_h264 else None
        self._has_nal_units = self._context.name in _NAL_CODECS

        frame_rate = float(stream.guessed_rate or stream.average_rate or 0)
        self.frame_rate = frame_rate if 0 < frame_rate < _MAX_FRAME_RATE else _DEFAULT_FRAME_RATE
        self._time_base_s, self._start_timestamp = float(stream.time_base or 0), stream.start_time
        self._time_s: float | None = None
        self._packet_count = 0
        self._timestamps: dict[int, int | None] = {}  # By packet index.
        self._corrupt_indices: list[int] = []  # Sorted.
        self._has_keyframe = False
        self._has_dropped_frames = False
        # A B-frame is output before the later frame that it references, and so before that frame's errors are known.
        self._delayed_frames: deque[av.VideoFrame] = deque()
        self._lookahead, self._max_b_frame_run, self._b_frame_run = lookahead, 0, 0

    @property
    def has_unreported_damage(self) -> bool:
        """Whether frames were lost after the last intact one."""
        return self._has_dropped_frames or bool(self._corrupt_indices)

    def mark_data_lost(self) -> None:
        """Record that the demuxer skipped data before the next packet."""
        self._packet_count += 1
        self._mark_latest_packets_corrupt(1)

    def decode(self, packet: av.Packet | None) -> list[IntactFrame]:
        """Return the frames that `packet` completes, in presentation order. None flushes the decoder."""
        if packet is not None:
            self._has_keyframe = self._has_keyframe or packet.is_keyframe
            if not self._has_keyframe:  # The stream starts inside a group of pictures.
                self._has_dropped_frames = True
                return []
            self._register_packet(packet)
        try:
            frames = self._context.decode(packet)
        except av.FFmpegError:
            frames = []
            self._mark_latest_packets_corrupt(self._thread_count)  # Any of those in flight can be the cause.
        for frame in frames:
            self._delay_frame(frame)
        delay = 0 if packet is None else self._max_b_frame_run + self._lookahead
        released = [self._release_frame() for _ in range(len(self._delayed_frames) - delay)]
        return [intact_frame for intact_frame in released if intact_frame]

    def _register_packet(self, packet: av.Packet) -> None:
        content = bytes(packet) if self._has_nal_units else b""
        if self._gap_detector and self._gap_detector.has_gap_before(content):
            self.mark_data_lost()
        index = self._packet_count
        self._packet_count += 1
        self._timestamps[index], packet.pts = packet.pts, index
        if len(self._timestamps) > _MAX_PENDING_PACKETS:
            del self._timestamps[next(iter(self._timestamps))]
        if packet.is_corrupt or _has_zeroed_block(content):
            self._mark_latest_packets_corrupt(1)

    def _mark_latest_packets_corrupt(self, count: int) -> None:
        for index in range(self._packet_count - count - self._lookahead, self._packet_count):
            bisect.insort(self._corrupt_indices, index)

    def _delay_frame(self, frame: av.VideoFrame) -> None:
        if frame.pts is None:
            frame.pts = self._packet_count - 1
        if frame.is_corrupt:
            bisect.insort(self._corrupt_indices, frame.pts)
        is_reordered = frame.pict_type == PictureType.B and self._context.has_b_frames
        self._b_frame_run = self._b_frame_run + 1 if is_reordered else 0
        self._max_b_frame_run = min(max(self._max_b_frame_run, self._b_frame_run), _MAX_B_FRAME_RUN)
        self._delayed_frames.append(frame)

    def _release_frame(self) -> IntactFrame | None:
        frame = self._delayed_frames.popleft()
        index = cast(int, frame.pts)
        pts = self._timestamps.pop(index, None)
        if frame.key_frame and (repaired_count := bisect.bisect_left(self._corrupt_indices, index)):
            del self._corrupt_indices[:repaired_count]
            self._has_dropped_frames = True
        if self._corrupt_indices and self._corrupt_indices[0] <= index:
            self._has_dropped_frames = True
            if pts is None:  # Corrupt frames can be out of order, so they advance only a clock that counts frames.
                self._advance_time(None, frame.dts)
            return None
        previous_time_s, time_s = self._time_s or 0.0, self._advance_time(pts, frame.dts)
        # A packet that failed to decode has no frame, and shows only as a gap in time.
        follows_gap = bool(self._corrupt_indices) and round((time_s - previous_time_s) * self.frame_rate) > 1
        follows_damage, self._has_dropped_frames = self._has_dropped_frames or follows_gap, False
        return IntactFrame(frame, time_s, follows_damage)

    def _advance_time(self, pts: int | None, dts: int | None) -> float:
        """Return a strictly increasing time, also for streams whose timestamps are absent or jump back."""
        timestamp = dts if pts is None else pts
        time_s = 0.0
        if timestamp is not None:
            if self._start_timestamp is None or (pts is None and self._time_s is None):
                self._start_timestamp = timestamp
            time_s = max(0.0, (timestamp - self._start_timestamp) * self._time_base_s)
        if self._time_s is not None and time_s <= self._time_s:
            time_s = self._time_s + 1 / self.frame_rate
        self._time_s = time_s
        return time_s


def _has_zeroed_block(content: bytes) -> bool:
    offset = content.find(_ZERO_RUN)
    return offset >= 0 and content[offset:].lstrip(b"\0")[:1] not in (b"", b"\1")


def _open_hardware_context(stream: av.VideoStream) -> VideoCodecContext | None:
    """Return a decoder on the GPU, or None if the codec, this build of PyAV or the host has none."""
    codec_name = stream.codec_context.name
    if codec_name in _NAL_CODECS and _HARDWARE_DEVICE in hwdevices_available():
        # Frames stay on the device, so that unused ones are not downloaded. The primary context is ONNX Runtime's,
        # whose flags FFmpeg rejects.
        accelerator = HWAccel(_HARDWARE_DEVICE, is_hw_owned=True, options={"primary_ctx": "0"})
        with contextlib.suppress(av.FFmpegError):
            context = cast(VideoCodecContext, av.CodecContext.create(codec_name, "r", hwaccel=accelerator))
            context.extradata = stream.codec_context.extradata
            return context if context.is_hwaccel else None
    return None


def wrap_video_frame(frame: av.VideoFrame) -> DecodedImage:
    """Wrap a frame with its color matrix, range and rotation. 8-bit planar YUV is neither converted nor copied."""
    try:
        quarter_turns = round(frame.rotation / 90) % 4 if abs(frame.rotation) <= 180 else 0
    except ValueError:  # The display matrix is singular. PyAV 17 returns INT_MIN instead.
        quarter_turns = 0
    width, height = (frame.height, frame.width) if quarter_turns % 2 else (frame.width, frame.height)
    pixel_format = frame.format
    if pixel_format.name not in _NATIVE_FORMATS and not pixel_format.name.startswith(("yuv", "p01", _HARDWARE_DEVICE)):
        # Not bgr24: uncompressed video can have that format with a negative stride, which would pass through.
        pixels = _wrap_plane(frame.reformat(format="bgr0", threads=1).planes[0], 4)
        return DecodedImage(pixels, "bgrx", width, height, quarter_turns=quarter_turns)

    luma_weights = _LUMA_WEIGHTS.get(frame.colorspace, _BT601_WEIGHTS)
    is_full_range = frame.color_range == ColorRange.JPEG or pixel_format.name.startswith("yuvj")
    if pixel_format.name not in _NATIVE_FORMATS:  # Downloads it, or reduces its bit depth.
        color_range = ColorRange.JPEG if is_full_range else ColorRange.MPEG
        frame = frame.reformat(format="nv12", src_color_range=color_range, dst_color_range=color_range, threads=1)
    luma, *chroma_planes = frame.planes
    channel_count = 2 if len(chroma_planes) == 1 else 1
    chroma = Chroma(tuple(_wrap_plane(plane, channel_count) for plane in chroma_planes), *luma_weights, is_full_range)
    return DecodedImage(_wrap_plane(luma, 1), "yuv", width, height, chroma=chroma, quarter_turns=quarter_turns)


def _wrap_plane(plane: av.video.plane.VideoPlane, channel_count: int) -> UInt8Array:
    """Return a view that keeps the frame alive. It is read-only, because later frames are predicted from it."""
    rows = np.frombuffer(cast(bytes, plane), np.uint8).reshape(plane.height, plane.line_size)
    pixels = rows[:, : plane.width * channel_count].reshape(plane.height, plane.width, channel_count)
    pixels.flags.writeable = False
    return pixels
