"""Read and write video files."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import cast

import av

from fewsight.core.errors import BadFrame, FewsightError
from fewsight.core.typing import UInt8Array
from fewsight.imaging.image import DecodedImage
from fewsight.imaging.video_decoder import IntactFrame, VideoDecoder, open_container, wrap_video_frame

_MAX_CONSECUTIVE_READ_ERRORS = 100
_MAX_LISTED_GAPS = 5
# Containers whose header states the duration, so that truncation can be detected. Others estimate it.
_FORMATS_WITH_DURATION = frozenset({"mov", "matroska", "avi", "flv"})
_DURATION_TOLERANCE_S, _DURATION_TOLERANCE_FRAMES = 0.25, 3
# These demuxers resynchronize after corrupt data without an error, which shows as unread bytes between packets.
_RESYNCHRONIZING_FORMATS = frozenset({"matroska", "flv"})
_MAX_PACKET_OVERHEAD_BYTES = 1024

_OUTPUT_CODEC, _OUTPUT_QUANTIZER, _MAX_OUTPUT_TICKS_PER_S = "mpeg4", 3, 2**16 - 1


def _to_file_url(path: str | Path) -> str:
    """The explicit protocol keeps FFmpeg from interpreting a name such as "concat:a"."""
    return f"file:{os.path.abspath(path)}"


@dataclass(frozen=True)
class _Gap:
    start_s: float
    end_s: float
    frame_count: int


class VideoReader:
    """A video file, to be iterated once. Corrupt frames, and those that depend on them, are skipped.

    Attributes:
        frame_rate: Frames a second.
        estimated_frame_count: At least 1.

    Raises:
        BadFrame: If the file cannot be opened or, during iteration, if it has no intact frame.
    """

    def __init__(self, path: str | Path) -> None:
        if not os.path.isfile(path):
            raise BadFrame("cannot read the file: No such file or directory")
        try:
            self._container = open_container(_to_file_url(path), {"protocol_whitelist": "file"})
        except av.FFmpegError as error:
            raise BadFrame(f"cannot decode the video: {error.strerror}") from None
        stream = self._container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            raise BadFrame("cannot decode the video: it has no video stream in a known format")
        self._stream, self._format = stream, self._container.format.name.partition(",")[0]
        self._decoder = VideoDecoder(stream, lookahead=1)
        self.frame_rate = self._decoder.frame_rate
        # FFmpeg scales the duration of a truncated AVI to its size, but not the frame count, which is in ticks.
        stream_ticks = stream.frames if self._format == "avi" else stream.duration
        self._has_stream_duration = bool(stream_ticks)
        if stream_ticks:
            self._duration_s = stream_ticks * float(stream.time_base or 0)
        else:
            self._duration_s = (self._container.duration or 0) / av.time_base
        self.estimated_frame_count = max(round(self._duration_s * self.frame_rate), 1)
        self._demuxed_until_s = 0.0  # The end of the latest packet of the streams that `_duration_s` covers.
        self._gaps: list[_Gap] = []

    @property
    def damage(self) -> str | None:
        """After iteration: a description of the frames that were skipped or are missing, or None."""
        if not self._gaps:
            return None
        frame_count = sum(gap.frame_count for gap in self._gaps)
        intervals = [f"{gap.start_s:.2f} to {gap.end_s:.2f} s" for gap in self._gaps[:_MAX_LISTED_GAPS]]
        if len(self._gaps) > _MAX_LISTED_GAPS:
            intervals.append(f"and {len(self._gaps) - _MAX_LISTED_GAPS} more intervals")
        frames = "1 frame is" if frame_count == 1 else f"{frame_count} frames are"
        return f"the video is damaged: {frames} corrupt or missing, at {', '.join(intervals)}"

    def __iter__(self) -> Iterator[tuple[float, DecodedImage]]:
        """Yield each intact frame with its time in seconds."""
        end_s = 0.0  # Of the last frame that was yielded.
        with self._container:
            for intact_frame in self._decode_frames():
                if intact_frame.follows_damage:
                    self._record_gap(end_s, intact_frame.time_s)
                end_s = intact_frame.time_s + 1 / self.frame_rate
                try:
                    image = wrap_video_frame(intact_frame.frame)
                except av.FFmpegError as error:
                    raise BadFrame(f"cannot convert the video's pixel format: {error.strerror}") from None
                yield intact_frame.time_s, image
        if not end_s:
            raise BadFrame("cannot decode the video: it has no intact frame")
        tolerance_s = max(_DURATION_TOLERANCE_S, _DURATION_TOLERANCE_FRAMES / self.frame_rate)
        is_truncated = self._format in _FORMATS_WITH_DURATION and self._duration_s > self._demuxed_until_s + tolerance_s
        if is_truncated or self._decoder.has_unreported_damage:
            self._record_gap(end_s, self._duration_s)

    def _record_gap(self, start_s: float, end_s: float) -> None:
        frame_count = max(1, round((end_s - start_s) * self.frame_rate))
        self._gaps.append(_Gap(start_s, start_s + frame_count / self.frame_rate, frame_count))

    def _decode_frames(self) -> Iterator[IntactFrame]:
        read_offset = None  # The end of the previous packet of any stream.
        for packet in self._read_packets():
            if self._format in _RESYNCHRONIZING_FORMATS and packet.pos is not None:
                if read_offset is not None and packet.pos > read_offset + _MAX_PACKET_OVERHEAD_BYTES:
                    self._decoder.mark_data_lost()
                # Laced packets share one position.
                read_offset = max(packet.pos, read_offset or 0) + packet.size
            is_video = packet.stream_index == self._stream.index
            timestamp = packet.dts if packet.pts is None else packet.pts
            if timestamp is not None and packet.time_base and (is_video or not self._has_stream_duration):
                packet_end_s = (timestamp + (packet.duration or 0)) * float(packet.time_base)
                self._demuxed_until_s = max(self._demuxed_until_s, packet_end_s)
            if is_video:
                yield from self._decoder.decode(packet)
        yield from self._decoder.decode(None)

    def _read_packets(self) -> Iterator[av.Packet]:
        """Yield the packets of all streams, and continue after read errors."""
        error_count = 0
        while error_count < _MAX_CONSECUTIVE_READ_ERRORS:
            try:
                for packet in self._container.demux():
                    if packet.size:  # An empty packet would flush the decoder.
                        error_count = 0
                        yield packet
                return
            except av.FFmpegError:
                error_count += 1
                self._decoder.mark_data_lost()


class VideoWriter:
    """Writes MPEG-4 video, in the container that the suffix of `path` names. The first frame sets the size."""

    def __init__(self, path: Path, frame_rate: float) -> None:
        self._path = path
        frame_interval_s = Fraction(1 / frame_rate).limit_denominator(_MAX_OUTPUT_TICKS_PER_S)
        self._container = av.open(_to_file_url(path), "w")
        options = {"qmin": str(_OUTPUT_QUANTIZER), "qmax": str(_OUTPUT_QUANTIZER)}
        self._stream = cast(
            av.VideoStream, self._container.add_stream(_OUTPUT_CODEC, 1 / frame_interval_s, options=options)
        )
        self._frame_count = 0
        self._is_closed = False

    def write(self, bgr: UInt8Array) -> None:
        """Append a frame. Raises FewsightError if the file cannot be written."""
        context = self._stream.codec_context
        if not self._frame_count:
            context.height, context.width = bgr.shape[:2]
        frame = av.VideoFrame.from_ndarray(bgr, "bgr24")
        frame.pts = self._frame_count
        self._frame_count += 1
        try:
            self._container.mux(self._stream.encode(frame))
        except av.FFmpegError as error:
            self._is_closed = True
            raise FewsightError(f"cannot write {self._path}: {error.strerror}") from None

    def close(self) -> None:
        """Finish the file. Later calls do nothing."""
        if self._is_closed:
            return
        self._is_closed = True
        try:
            with self._container:
                if self._frame_count:
                    self._container.mux(self._stream.encode(None))
        except av.FFmpegError as error:
            raise FewsightError(f"cannot write {self._path}: {error.strerror}") from None
