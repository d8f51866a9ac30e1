import json
import os
from contextlib import closing
from datetime import datetime, timezone

import av
import pytest

from fewsight import Strangers
from fewsight.config.runtime_config import RuntimeConfig
from fewsight.imaging.recording_time import read_start_time
from fewsight.imaging.video import VideoReader
from fewsight.storage.event_history import EventFilter, EventHistory
from tests.golden.images import KNOWN_LABELS, draw_image, draw_scene, write_image
from tests.helpers.color_model import COLOR_MODEL_OPTIONS, create_color_settings
from tests.helpers.peers import get_labels
from tests.helpers.videos import KEYFRAME_INTERVAL, create_moving_frames, write_video


def run_scan(cli, gallery, *arguments, status=0):
    output = cli("scan", "--json", "--gallery", gallery, *COLOR_MODEL_OPTIONS, *arguments, status=status).stdout
    return [json.loads(line) for line in output.splitlines()]


def test_scan_with_state_applies_saved_settings(color_gallery, tmp_path, cli):
    config = RuntimeConfig(create_color_settings(color_gallery, state=tmp_path))
    config.update_cameras(["gate"], {"expect": ["green"], "regions": {"slot": {"box": [0, 0, 80, 60]}}})
    image_path = write_image(tmp_path / "red.png", draw_image("red"))
    (message,) = run_scan(cli, color_gallery, "--state", tmp_path, image_path)
    (tracked_object,) = message["objects"]
    assert [tracked_object[key] for key in ("label", "region", "because")] == ["red", "slot", "other label"]


def test_scan_damaged_video_reads_on_and_exits_with_status_1(color_gallery, tmp_path, cli):
    frames_per_label = 3 * KEYFRAME_INTERVAL
    # The texture gives every frame a similar compressed size.
    textures = create_moving_frames(frames_per_label)
    frames = [draw_image(label) - texture // 32 for label in KNOWN_LABELS for texture in textures]
    video_path = write_video(tmp_path / "clip.mp4", frames, options={"qp": "10"})
    content = bytearray(video_path.read_bytes())
    content[len(content) // 4 : len(content) // 4 + 2000] = bytes(2000)
    video_path.write_bytes(content)
    image_path = write_image(tmp_path / "green.png", draw_image("green"))

    *frame_messages, error_message, image_message = run_scan(cli, color_gallery, video_path, image_path, status=1)
    assert len(frames) - 2 * KEYFRAME_INTERVAL <= len(frame_messages) < len(frames)
    events = [event for message in frame_messages for event in message.get("events", [])]
    assert [event["label"] for event in events if event["event"] == "left"] == list(KNOWN_LABELS)
    assert error_message["path"] == str(video_path)
    assert f"the video is damaged: {len(frames) - len(frame_messages)} frame" in error_message["error"]
    assert get_labels(image_message) == ["green"]


def list_stored_objects(state_directory):
    with closing(EventHistory(state_directory)) as history:
        return history.list_objects(EventFilter(), 100)[::-1]


def test_scan_with_state_and_start_time_stores_consecutive_videos_and_stills(color_gallery, tmp_path, cli):
    videos = [write_video(tmp_path / f"{label}.mp4", [draw_image(label)] * 50) for label in ("red", "green")]
    still = write_image(tmp_path / "cyan.png", draw_image("cyan"))
    options = ("--state", tmp_path / "state", "--start-time", "2026-03-04T06:00:00Z")
    messages = run_scan(cli, color_gallery, *options, *videos, still)
    events = [event for message in messages for event in message.get("events", [])]
    assert [event["time"] for event in events] == pytest.approx([0, 1.96] * 2)
    assert len({event["id"] for event in events}) == 4

    start_time, stored = (
        datetime(2026, 3, 4, 6, tzinfo=timezone.utc).timestamp(),
        list_stored_objects(tmp_path / "state"),
    )
    assert [(o.message["camera"], o.message["label"]) for o in stored] == [
        ("scan", "red"),
        ("scan", "green"),
        ("scan", None),
    ]
    assert [o.time - start_time for o in stored] == pytest.approx([1.96, 3.96, 4], abs=1e-3)
    assert [group.sightings for group in Strangers(color_gallery, tmp_path / "state").groups()] == [1]


@pytest.mark.parametrize(
    ("tag", "expected"),
    [("2026-03-04T06:00:00Z", 1_772_604_000), ("1970-01-01T00:00:05Z", 1_700_000_000 - 2), (None, 1_700_000_000 - 2)],
    ids=["tagged", "unset_clock", "untagged"],
)
def test_read_start_time_prefers_valid_tag_to_modification_time(tmp_path, tag, expected):
    source, path = write_video(tmp_path / "source.mp4", [draw_image("red")] * 50), tmp_path / "clip.mp4"
    with av.open(str(source)) as original, av.open(str(path), "w") as copy:
        copy.metadata.update({"creation_time": tag} if tag else {})
        stream = copy.add_stream_from_template(original.streams.video[0])
        for packet in filter(lambda packet: packet.size, original.demux()):
            packet.stream = stream
            copy.mux(packet)
    os.utime(path, (1_700_000_000, 1_700_000_000))
    assert read_start_time(str(path)) == pytest.approx(expected, abs=0.1, rel=0)


def test_scan_with_lines_counts_and_draws_crossings(color_gallery, tmp_path, cli):
    offsets = [*range(0, 250, 8), *range(250, 0, -8)]
    scenes = [draw_scene([("red", (x, 40, x + 50, 90))], (320, 120)) for x in offsets]
    video = write_video(tmp_path / "belt.mp4", [draw_scene([], (320, 120))] * 5 + scenes, options={"qp": "10"})
    (config := tmp_path / "config.toml").write_text("[cameras.belt.lines]\nexit = [[160, 0], [160, 120]]")
    still = write_image(tmp_path / "still.png", draw_image("green"))
    options = ("--find", "motion", "--config", config, "--annotate", tmp_path / "out")
    process = cli("scan", "--gallery", color_gallery, *COLOR_MODEL_OPTIONS, *options, video, still)
    rows = [line.split()[1:] for line in process.stdout.partition("Line crossings")[2].splitlines() if "exit" in line]
    assert [(line, direction, count) for line, direction, _, count in rows] == [
        ("exit", "backward", "1"),
        ("exit", "forward", "1"),
    ]
    assert process.stderr.count("--find objects") == 1
    _, first_frame = next(iter(VideoReader(next((tmp_path / "out").glob("*.mp4")))))
    blue, _, red = first_frame.to_bgr()[100, 160].astype(int)
    assert blue - red > 50
