"""A real daemon, over TCP."""

import contextlib
import json
import signal
import socket
import subprocess
import time

import cv2
import msgpack
import numpy as np
import pytest
import zmq
from sklearn.metrics import roc_auc_score

import fewsight
from fewsight.demo.synthetic_images import KNOWN_OBJECTS, UNKNOWN_OBJECTS, render_object
from fewsight.imaging.io import write_image
from fewsight.server.subprocess import FEWSIGHT_COMMAND, reserve_ports, start_daemon
from tests.helpers.color_model import COLOR_MODEL_OPTIONS
from tests.helpers.peers import get_labels, render_jpeg, run_periodically
from tests.helpers.throttled_daemon import start_throttled_daemon

OBJECT_NAMES = [*KNOWN_OBJECTS, *UNKNOWN_OBJECTS]
GEAR = render_object("gear", np.random.default_rng(5))
GEAR_JPEG = cv2.imencode(".jpg", GEAR)[1].tobytes()


@pytest.fixture(scope="module")
def daemon(gallery):
    with start_daemon("--gallery", gallery) as daemon:
        yield daemon


@pytest.fixture
def results(daemon):
    with fewsight.Subscriber(daemon.results_address, events=False, timeout=20) as subscriber:
        yield subscriber


@pytest.fixture
def send_parts(daemon):
    """Send a message with only ZeroMQ and msgpack, as a client in another language would."""
    with zmq.Context() as context, context.socket(zmq.PUSH) as push_socket:
        push_socket.connect(daemon.lossless_endpoint.partition(":")[2])
        yield lambda *parts: push_socket.send_multipart(
            [part if isinstance(part, bytes) else msgpack.packb(part) for part in parts]
        )


def test_serve_first_live_frame_gets_result_with_documented_fields(daemon, results):
    with fewsight.Camera("tür/1", daemon.live_endpoint) as camera:
        camera.send(GEAR, time=12.5, trigger="t7")
    result = next(results)
    (tracked_object,) = result.pop("objects")
    assert 0 < result.pop("latency_ms") < 20_000
    assert result == {"camera": "tür/1", "seq": 0, "time": 12.5, "trigger": "t7"}
    assert tracked_object.pop("candidates")[0] == {"label": "gear", "probability": tracked_object["confidence"]}
    assert tracked_object.pop("confidence") > 0.5 > tracked_object.pop("unknown_score") >= 0
    assert tracked_object == {
        "box": [0, 0, 320, 240],
        "label": "gear",
        "unknown": False,
        "nearest": "gear",
        "ambiguous": False,
        "track": 1,
    }
    assert daemon.get_status()["provider"] in daemon.log_path.read_text()


@pytest.mark.parametrize("frame_format", ["png", "bgr", "rgb", "gray", "nv12", "yuyv"])
def test_serve_each_frame_format_is_decoded(send_parts, results, frame_format):
    planes = cv2.cvtColor(GEAR, cv2.COLOR_BGR2YUV_I420)
    payload = {
        "png": cv2.imencode(".png", GEAR)[1],
        "bgr": GEAR,
        "rgb": GEAR[..., ::-1],
        "gray": cv2.cvtColor(GEAR, cv2.COLOR_BGR2GRAY),
        "nv12": np.concatenate([planes[:240].ravel(), planes[240:].reshape(2, -1).T.ravel()]),
        "yuyv": cv2.cvtColor(GEAR, cv2.COLOR_BGR2YUV_YUYV),
    }[frame_format]
    send_parts(frame_format.encode(), {"format": frame_format, "width": 320, "height": 240}, payload.tobytes())
    assert next(results)["objects"][0]["nearest"] == "gear"


def test_serve_external_boxes_are_clipped_in_original_pixels(daemon, results, rng):
    image = np.hstack([render_object(name, rng, (1280, 960)) for name in ("die", "star")])
    with fewsight.Camera("boxes", daemon.lossless_endpoint) as camera:
        camera.send(image, boxes=np.array([[-5, 0, 1280, 960], [1280, 0, 2560, 960]]))
        camera.send(image, boxes=[])
    labeled_boxes = [(tracked_object["box"], tracked_object["label"]) for tracked_object in next(results)["objects"]]
    assert labeled_boxes == [([0, 0, 1280, 960], "die"), ([1280, 0, 2560, 960], None)]
    assert next(results)["objects"] == []


@pytest.mark.parametrize("invalid_box", [[320, 10, 390, 50], [50, 10, 50, 50]], ids=["outside", "zero_width"])
def test_serve_one_box_without_area_is_skipped_with_warning(send_parts, results, invalid_box):
    for boxes in ([invalid_box, [0, 0, 320, 240]], [[0, 0, 320, 240]]):
        send_parts(b"skipping", {"boxes": boxes}, GEAR_JPEG)
    partial_result, complete_result = next(results), next(results)
    assert get_labels(partial_result) == get_labels(complete_result) == ["gear"]
    assert "skipped 1 of 2 boxes" in partial_result["warning"]
    assert "warning" not in complete_result


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        pytest.param([{"seq": 1}, b"text"], "cannot decode", id="not_an_image"),
        pytest.param([{"seq": 1}, b""], "cannot decode", id="empty"),
        pytest.param([{"seq": 1}, GEAR_JPEG[:3000]], "cut short", id="truncated"),
        pytest.param([{"seq": 1, "format": "h264"}, GEAR_JPEG], "h264", id="unknown_format"),
        pytest.param([{"seq": 1, "format": "bgr"}, b"123"], "width and height", id="no_size"),
        pytest.param([{"seq": 1, "format": "bgr", "width": 2, "height": 2}, b"123"], "12 bytes", id="wrong_size"),
        pytest.param([{"seq": 1, "format": "bgr", "width": 10**9, "height": 10**9}, b""], "limit", id="oversized"),
        pytest.param([{"seq": 1, "boxes": [[0, 0, float("nan"), 9]]}, GEAR_JPEG], "finite", id="nan_box"),
        pytest.param([{"seq": 1, "boxes": [[9, 9, 1, 1]]}, GEAR_JPEG], "x0 < x1", id="inverted_box"),
        pytest.param([{"seq": 1, "boxes": [[900, 0, 990, 9]] * 2}, GEAR_JPEG], "no area inside", id="outside_boxes"),
        pytest.param([{"seq": 1, "boxes": [[0.1, 0.1, 0.9, 0.9]]}, GEAR_JPEG], "in pixels", id="normalized_box"),
        pytest.param([{"seq": 1, "boxes": [[0, 0, 9, 9]] * 999}, GEAR_JPEG], "limit", id="too_many_boxes"),
        pytest.param([{"seq": 1, "time": "noon"}, GEAR_JPEG], "time", id="text_time"),
        pytest.param([{"seq": 1, "time": 1.8e12}, GEAR_JPEG], "milliseconds", id="time_in_ms"),
        pytest.param([[1, 2], GEAR_JPEG], "must be a map", id="list_header"),
        pytest.param([b"\xc1", GEAR_JPEG], "msgpack", id="invalid_header"),
        pytest.param([{"seq": 1}], "3 parts", id="two_parts"),
    ],
)
def test_serve_invalid_frame_gets_error_in_order(send_parts, results, parts, message):
    send_parts(b"invalid", {"seq": 0}, GEAR_JPEG)
    send_parts(b"invalid", *parts)
    send_parts(b"\xff")
    send_parts(b"invalid", {"seq": 2}, GEAR_JPEG)
    before, error_result, after = (next(results) for _ in range(3))
    assert error_result.keys() == {"camera", "seq", "error"}
    assert message in error_result["error"]
    assert [(result["seq"], get_labels(result)) for result in (before, after)] == [(0, ["gear"]), (2, ["gear"])]


def test_serve_with_concurrent_camera_gives_ordered_results_equal_to_recognizer(daemon, results, recognizer, rng):
    images = [
        image for name in rng.choice(OBJECT_NAMES, 30) for image in [render_object(name, rng)] * rng.integers(1, 4)
    ]
    with (
        fewsight.Camera("first", daemon.lossless_endpoint, format="bgr") as first_camera,
        fewsight.Camera("second", daemon.lossless_endpoint) as second_camera,
    ):
        for index, image in enumerate(images):
            first_camera.send(image, time=index / 25)
            second_camera.send(images[-index])
    first_results = [result for _ in range(2 * len(images)) if (result := next(results))["camera"] == "first"]
    assert [result["seq"] for result in first_results] == list(range(len(images)))
    for result, image in zip(first_results, images, strict=True):
        (actual,), (expected,) = result["objects"], recognizer.recognize(image)
        assert (actual["label"], actual["track"]) == (expected.label, expected.track)
        assert actual["unknown_score"] == pytest.approx(expected.unknown_score, abs=1e-3)


def test_serve_under_overload_counts_drops_and_does_not_starve_slow_camera(gallery):
    jpegs, frame_ids = [render_jpeg(name) for name in OBJECT_NAMES * 2], []

    def wait_for_result(camera, seq):
        deadline = time.monotonic() + 20
        while (camera, seq) not in frame_ids:
            assert time.monotonic() < deadline, f"frame {seq} of {camera} got no result"
            result = next(results)
            frame_ids.append((result["camera"], result["seq"]))

    with (
        start_throttled_daemon("--gallery", gallery) as daemon,
        fewsight.Subscriber(daemon.results_address, events=False, timeout=20) as results,
        fewsight.Camera("flood", daemon.live_endpoint) as flood_camera,
        fewsight.Camera("slow", daemon.live_endpoint) as slow_camera,
    ):
        with run_periodically(lambda: [flood_camera.send(jpeg) for jpeg in jpegs], 0.005):
            for _ in range(10):
                wait_for_result("slow", slow_camera.send(GEAR_JPEG))
        last_seq = flood_camera.send(GEAR_JPEG)
        wait_for_result("flood", last_seq)
        counts = daemon.get_status()["frames"]
    assert [seq for camera, seq in frame_ids if camera == "slow"] == list(range(10))
    assert counts["stale"] > 0
    assert counts["received"] == counts["stale"] + len(frame_ids)


@pytest.mark.parametrize("socket_kind", ["sub", "pull"])
def test_serve_connecting_endpoint_receives_from_bound_camera(gallery, socket_kind):
    endpoint = f"{socket_kind}+connect:tcp://127.0.0.1:{reserve_ports(1)[0]}"
    with (
        start_daemon("--gallery", gallery, "--frames", endpoint) as daemon,
        fewsight.Subscriber(daemon.results_address, timeout=20) as results,
    ):
        with fewsight.Camera("bound", endpoint) as camera:
            camera.send(GEAR)
        assert get_labels(next(results)) == ["gear"]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_serve_on_signal_ends_tracks_and_exits_cleanly(gallery, signal_number):
    with (
        start_daemon("--gallery", gallery) as daemon,
        fewsight.Subscriber(daemon.results_address, results=False, timeout=20) as events,
    ):
        with fewsight.Camera("door", daemon.lossless_endpoint) as camera:
            camera.send(GEAR)
        assert next(events)["event"] == "appeared"
        daemon.process.send_signal(signal_number)
        assert daemon.process.wait(20) == 0
        event = next(events)
        assert (event["event"], event["number"], event["label"], event["reason"]) == ("left", 2, "gear", "stopped")
        assert cv2.imread(event["picture"]).shape == (192, 256, 3)
        assert "Traceback" not in daemon.log_path.read_text()


def test_serve_silent_camera_ends_its_tracks(daemon):
    with fewsight.Subscriber(daemon.results_address, cameras=["quiet"], results=False, timeout=20) as subscriber:
        for name in ("quiet", "quieter"):  # The subscription must not match by prefix.
            with fewsight.Camera(name, daemon.lossless_endpoint) as camera:
                camera.send(GEAR)
        events = [next(subscriber), next(subscriber)]
    assert [(event["camera"], event.get("reason")) for event in events] == [("quiet", None), ("quiet", "silent")]


@pytest.mark.parametrize("option", ["--frames", "--results", "--http"])
def test_serve_port_in_use_fails_with_address(gallery, cli, option):
    prefixes = {"--frames": "sub+bind:tcp://", "--results": "tcp://", "--http": ""}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        options = [f"{name}={prefix}127.0.0.1:{port if name == option else 0}" for name, prefix in prefixes.items()]
        assert f"127.0.0.1:{port}" in cli("serve", "--gallery", gallery, *options, status=1).stderr


def test_serve_state_directory_in_use_is_rejected_until_owner_is_killed(color_gallery, tmp_path):
    options = ["--gallery", color_gallery, "--state", tmp_path, *COLOR_MODEL_OPTIONS]
    with start_daemon(*options) as first_daemon:
        with pytest.raises(fewsight.FewsightError) as error_info, start_daemon(*options):
            pass
        assert f"another daemon is using the state directory {tmp_path}" in str(error_info.value)
        assert "Traceback" not in str(error_info.value)
        assert first_daemon.get_status()["ready"]
        first_daemon.process.kill()
        first_daemon.process.wait()
        with start_daemon(*options) as second_daemon:
            assert second_daemon.get_status()["ready"]


def test_publish_directory_is_reported_by_watch(daemon, tmp_path, cli, rng):
    for index, (name, extension) in enumerate([("bolt", "jpg"), ("star", "png"), ("die", "webp")]):
        write_image(tmp_path / f"{index}.{extension}", render_object(name, rng))
    video_writer = cv2.VideoWriter(str(tmp_path / "3.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 10, (320, 240))
    for _ in range(2):
        video_writer.write(GEAR)
    video_writer.release()
    camera_name = "[red]feed"  # It must not be interpreted as terminal markup.

    def start_watcher(*options):
        command = [*FEWSIGHT_COMMAND, "watch", "--results", daemon.results_address, "--camera", camera_name, *options]
        process = stack.enter_context(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        )
        stack.callback(process.terminate)
        assert "watching" in process.stderr.readline()
        return process

    with contextlib.ExitStack() as stack:
        json_watcher, text_watcher = start_watcher("--json"), start_watcher()
        publisher = cli("publish", tmp_path, "--camera", camera_name, "--to", daemon.lossless_endpoint)
        assert "sent 5 frames" in publisher.stderr
        messages = (message for message in map(json.loads, json_watcher.stdout) if "objects" in message)
        assert [get_labels(next(messages)) for _ in range(5)] == [["bolt"], [None], ["die"], ["gear"], ["gear"]]
        lines = (line for line in text_watcher.stdout if "is online" not in line)  # A timer publishes the status.
        assert f"{camera_name}  bolt" in next(lines)


def test_serve_on_grocery_streams_meets_accuracy_and_auroc_floors(data, tmp_path):
    accuracies, aurocs = [], []
    for seed in range(10):
        rng, gallery = np.random.default_rng(seed), tmp_path / str(seed)
        class_directories = rng.choice(sorted((data / "grocery").iterdir()), 10, replace=False)
        paths_by_class = [rng.permutation(sorted(directory.iterdir())) for directory in class_directories]
        for path in (path for paths in paths_by_class[:5] for path in paths[:5]):
            (gallery / path.parent.name).mkdir(parents=True, exist_ok=True)
            (gallery / path.parent.name / path.name).symlink_to(path)
        query_paths = rng.permutation([path for paths in paths_by_class for path in paths[5:16]])
        with (
            start_daemon("--gallery", gallery) as daemon,
            fewsight.Subscriber(daemon.results_address, events=False, timeout=20) as results,
        ):
            with fewsight.Camera("till", daemon.lossless_endpoint) as camera:
                for path in query_paths:
                    camera.send(path.read_bytes())
            predictions = [next(results)["objects"][0] for _ in query_paths]
        true_labels = np.array([path.parent.name for path in query_paths])
        is_known = np.array([(gallery / label).exists() for label in true_labels])
        accuracies.append(np.mean(true_labels == [prediction["nearest"] for prediction in predictions], where=is_known))
        aurocs.append(roc_auc_score(~is_known, [prediction["unknown_score"] for prediction in predictions]))
    print(f"accuracy {100 * np.mean(accuracies):.1f}, AUROC {100 * np.mean(aurocs):.1f}")
    assert np.mean(accuracies) >= 0.95
    assert np.mean(aurocs) >= 0.90
