import os
import struct
import sys

import av
import numpy as np
import pytest

from fewsight.core.errors import BadFrame, FewsightError
from fewsight.imaging.file_discovery import is_video_file
from fewsight.imaging.h264 import ReferenceGapDetector
from fewsight.imaging.video import VideoReader, VideoWriter
from tests.helpers.videos import FRAME_RATE, KEYFRAME_INTERVAL, create_moving_frames, write_video

FRAME_COUNT = 40
FRAMES = create_moving_frames(FRAME_COUNT)
BT601, BT709, BT2020 = (6, 0.299, 0.114), (1, 0.2126, 0.0722), (9, 0.2627, 0.0593)  # Tag, Kr and Kb.


def read_frames(path):
    """Return the reader, and its frames by index."""
    reader = VideoReader(path)
    return reader, {round(time_s * FRAME_RATE): image.to_bgr() for time_s, image in reader}


@pytest.mark.parametrize(
    ("suffix", "codec", "arguments"),
    [
        (".mp4", "libx264", {}),
        (".mkv", "libx264", {}),
        (".3gp", "libx264", {}),
        (".m2ts", "libx264", {}),
        (".h264", "libx264", {}),
        (".h265", "libx265", {"container_format": "hevc"}),
        (".mjpg", "mjpeg", {"pixel_format": "yuvj422p"}),
        (".avi", "mpeg4", {}),
        (".avi", "rawvideo", {"pixel_format": "bgr24"}),
    ],
)
def test_video_reader_intact_file_yields_every_frame(tmp_path, suffix, codec, arguments):
    path = write_video(tmp_path / f"clip{suffix}", FRAMES[:12], codec, **arguments)
    reader, frames = read_frames(path)
    assert is_video_file(path)
    assert (list(frames), reader.damage, reader.frame_rate) == (list(range(12)), None, FRAME_RATE)
    assert np.abs(np.array(list(frames.values()), int) - FRAMES[:12]).mean() < 15


@pytest.mark.parametrize("is_full_range", [False, True])
@pytest.mark.parametrize(
    ("matrix", "pixel_format"), [(BT601, "yuv420p"), (BT709, "yuv420p"), (BT709, "yuv444p"), (BT2020, "yuv420p10le")]
)
def test_video_reader_tagged_matrix_and_range_give_true_colors(tmp_path, matrix, pixel_format, is_full_range):
    (tag, red_weight, blue_weight), (red, green, blue) = matrix, (230, 60, 20)
    luma = red_weight * red + (1 - red_weight - blue_weight) * green + blue_weight * blue
    yuv = np.array([luma, (blue - luma) / (2 - 2 * blue_weight), (red - luma) / (2 - 2 * red_weight)])
    yuv = yuv + np.array([0, 128, 128]) if is_full_range else yuv * [219, 224, 224] / 255 + [16, 128, 128]
    frame, color_range = av.VideoFrame(64, 48, pixel_format), 1 + is_full_range
    frame.colorspace, frame.color_range = tag, color_range
    dtype, scale = (np.uint16, 4) if "10" in pixel_format else (np.uint8, 1)
    for plane, level in zip(frame.planes, yuv, strict=True):
        np.frombuffer(plane, dtype)[:] = round(level * scale)
    tags = {"colorspace": tag, "color_range": color_range}
    path = write_video(tmp_path / "clip.mp4", [frame], pixel_format=pixel_format, options={"qp": "0"}, **tags)
    ((_, image),) = VideoReader(path)
    assert np.abs(image.crop((8, 8)) - np.array([red, green, blue])).max() <= 2


@pytest.mark.parametrize(("quarter_turns", "cos", "sin"), [(1, 0, -1), (2, -1, 0), (3, 0, 1), (0, 0, 0)])
def test_video_reader_display_matrix_rotates_frames(tmp_path, quarter_turns, cos, sin):
    def pack_matrix(cos, sin):
        return struct.pack(">9i", cos << 16, sin << 16, 0, -sin << 16, cos << 16, 0, 0, 0, 1 << 30)

    path = write_video(tmp_path / "clip.mp4", FRAMES[:1])
    expected = np.rot90(read_frames(path)[1][0], quarter_turns)
    before_track, marker, track = path.read_bytes().partition(b"tkhd")
    path.write_bytes(before_track + marker + track.replace(pack_matrix(1, 0), pack_matrix(cos, sin), 1))
    assert np.array_equal(read_frames(path)[1][0], expected)


@pytest.mark.parametrize(
    ("suffix", "codec", "damage"),
    [
        (".mp4", "libx264", "zeroed"),
        (".mp4", "libx265", "zeroed"),
        (".mkv", "libx264", "zeroed"),
        (".mkv", "libx264", "deleted"),
        (".ts", "libx264", "zeroed"),
        (".avi", "mpeg4", "zeroed"),
    ],
)
def test_video_reader_damaged_block_yields_only_intact_frames_and_reports_rest(tmp_path, suffix, codec, damage):
    path = write_video(tmp_path / f"clip{suffix}", FRAMES, codec)
    expected, content = read_frames(path)[1], path.read_bytes()
    for offset in np.linspace(0.25, 0.45, 4) * len(content):
        start, length = int(offset), 1500
        path.write_bytes(content[:start] + bytes(length if damage == "zeroed" else 0) + content[start + length :])
        reader, actual = read_frames(path)
        assert all(np.array_equal(frame, expected[index]) for index, frame in actual.items())
        missing = sorted(expected.keys() - actual.keys())
        assert 0 < len(missing) <= 2 * KEYFRAME_INTERVAL + 4
        assert FRAME_COUNT - 1 in actual
        assert f"{len(missing)} frame" in reader.damage
        assert f"at {missing[0] / FRAME_RATE:.2f} to" in reader.damage


@pytest.mark.parametrize(("suffix", "codec"), [(".mp4", "libx264"), (".mkv", "libx264"), (".avi", "mpeg4")])
def test_video_reader_truncated_at_packet_boundary_reports_missing_frames(tmp_path, suffix, codec):
    path = write_video(tmp_path / f"clip{suffix}", FRAMES, codec)
    with av.open(str(path)) as container:
        keyframes = [packet for packet in container.demux() if packet.is_keyframe]
    os.truncate(path, keyframes[2].pos - 8 * (suffix == ".avi"))
    reader, frames = read_frames(path)
    assert 15 <= len(frames) <= 20
    assert f"{FRAME_COUNT - len(frames)} frames are corrupt or missing" in reader.damage


@pytest.mark.parametrize("suffix", [".mp4", ".h264"])
@pytest.mark.parametrize("parameters", ["bframes=0", "bframes=3:b-adapt=0", "cqm=jvt:slices=3", "interlaced=1"])
def test_reference_gap_detector_reports_only_lost_reference_frames(tmp_path, suffix, parameters):
    path = write_video(tmp_path / f"clip{suffix}", FRAMES, options={"x264-params": parameters, "g": "30"})
    with av.open(str(path)) as container:
        extradata = container.streams.video[0].codec_context.extradata
        packets = [bytes(packet) for packet in container.demux() if packet.size]

    def find_gaps(packets):
        detector = ReferenceGapDetector(extradata)
        return [index for index, packet in enumerate(packets) if detector.has_gap_before(packet)]

    assert find_gaps(packets) == []
    assert find_gaps(packets[:1] + packets[2:]) == [1]  # The packet after a keyframe is a reference frame.


@pytest.mark.parametrize("content", [b"", b"junk" * 1000, None])
def test_video_reader_unreadable_file_raises_bad_frame(tmp_path, content):
    if content is not None:
        (tmp_path / "clip.mp4").write_bytes(content)
    with pytest.raises(BadFrame, match="cannot"):
        list(VideoReader(tmp_path / "clip.mp4"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")
@pytest.mark.parametrize("name", [b"caf\xe9.mp4", b"concat:a|b %03d.mp4"])
@pytest.mark.parametrize("frame_rate", [30000 / 1001, 0.5])
def test_video_writer_unusual_name_and_odd_size_round_trip(tmp_path, monkeypatch, name, frame_rate):
    monkeypatch.chdir(tmp_path)
    path, frames = (tmp_path / os.fsdecode(name)).relative_to(tmp_path), [frame[:51, :71] for frame in FRAMES[:3]]
    writer = VideoWriter(path, frame_rate)
    for frame in frames:
        writer.write(frame)
    writer.close()
    writer.close()
    reader = VideoReader(path)
    assert np.abs(np.array([image.to_bgr() for _, image in reader], int) - frames).mean() < 15
    assert (reader.frame_rate, reader.estimated_frame_count, reader.damage) == (pytest.approx(frame_rate), 3, None)


def test_video_writer_missing_directory_raises_error_with_path(tmp_path):
    with pytest.raises(FewsightError, match=r"cannot write .*clip\.mp4"):
        VideoWriter(tmp_path / "absent/clip.mp4", FRAME_RATE).write(FRAMES[0])
