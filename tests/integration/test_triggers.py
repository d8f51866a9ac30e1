"""Triggers, expected labels and stations, through a real daemon."""

import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fewsight
from fewsight.demo.synthetic_images import render_object
from fewsight.server.subprocess import reserve_ports, start_daemon
from tests.helpers.peers import create_http_client, get_labels, read_metric, render_jpeg, run_periodically, wait_until
from tests.helpers.throttled_daemon import start_throttled_daemon

GEAR, BOLT, DIE, STAR = map(render_jpeg, ("gear", "bolt", "die", "star"))
REJECT_GATE_PATH = Path(__file__).parents[2] / "examples/reject_gate.py"
CONFIG = """
[cameras.sorter]
expect = ["gear", "bolt"]
size_limits.bolt = [300, 380]

[stations.booth]
cameras = ["top", "left", "right"]

[stations.faulty]
cameras = ["covered", "unplugged"]
"""


@pytest.fixture(scope="module")
def config_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "config.toml"
    path.write_text(CONFIG)
    return path


@pytest.fixture(scope="module")
def daemon(gallery, config_path):
    with start_daemon("--gallery", gallery, "--config", config_path) as daemon:
        yield daemon


@pytest.fixture
def client(daemon):
    with create_http_client(daemon) as client:
        yield client


def test_triggered_frames_under_overload_are_neither_dropped_nor_gated(gallery):
    with (
        start_throttled_daemon("--gallery", gallery) as daemon,
        fewsight.Subscriber(daemon.results_address, cameras="barrier", events=False, timeout=20) as results,
        fewsight.Camera("flood", daemon.live_endpoint) as flood_camera,
        fewsight.Camera("barrier", daemon.live_endpoint) as camera,
        run_periodically(lambda: [flood_camera.send(DIE) for _ in range(10)], 0.005),
    ):
        wait_until(lambda: read_metric(daemon, "frames_dropped_total", camera="flood") > 0)
        for trigger_id in range(200):
            camera.send(GEAR, trigger=trigger_id)
        assert [next(results)["trigger"] for _ in range(200)] == list(range(200))
        assert read_metric(daemon, "frames_gated_total", camera="barrier") == 0


def test_http_trigger_is_answered_from_later_valid_frame(daemon, client):
    with fewsight.Camera("till", daemon.lossless_endpoint) as camera, ThreadPoolExecutor() as pool:
        camera.send(BOLT)
        wait_until(lambda: read_metric(daemon, "frames_processed_total", camera="till"))
        response = client.post("/api/trigger", json={"camera": "till", "trigger": 1, "deadline_ms": 100})
        assert (response.status_code, response.json()["timed_out"], response.json()["trigger"]) == (504, True, 1)

        bodies = [{"camera": "till", "trigger": f"t{index}", "deadline_ms": 30_000} for index in range(4)]
        futures = [pool.submit(client.post, "/api/trigger", json=body) for body in bodies]
        with run_periodically(lambda: (camera.send(b"not an image"), camera.send(GEAR)), 0.2):
            answers = [future.result().json() for future in futures]
    expected = [(body["trigger"], ["gear"]) for body in bodies]
    assert [(answer["trigger"], get_labels(answer)) for answer in answers] == expected
    assert all(answer["seq"] > 0 and answer["status"] == "online" for answer in answers)


@pytest.mark.parametrize(
    ("body", "field"),
    [
        pytest.param({}, "camera", id="no_camera"),
        pytest.param({"camera": ""}, "camera", id="empty_camera"),
        pytest.param({"camera": "a", "deadline_ms": 1e9}, "deadline_ms", id="long_deadline"),
        pytest.param({"camera": "a", "id": 1}, "id", id="unknown_field"),
    ],
)
def test_http_trigger_invalid_body_is_rejected_with_field(client, body, field):
    response = client.post("/api/trigger", json=body)
    assert response.status_code == 422
    assert response.json()["error"].startswith(f"body.{field}:")


def test_camera_rules_flag_other_labels_and_sizes(daemon, client, gallery, config_path):
    def get_violation(jpeg, box=(0, 0, 320, 240)):
        camera.send(jpeg, boxes=[box])
        (tracked_object,) = next(results)["objects"]
        assert tracked_object["unexpected"] == (tracked_object["because"] is not None)
        return tracked_object["because"]

    with (
        fewsight.Subscriber(daemon.results_address, cameras="sorter", events=False, timeout=20) as results,
        fewsight.Camera("sorter", daemon.lossless_endpoint) as camera,
    ):
        assert [get_violation(jpeg) for jpeg in (GEAR, DIE, STAR)] == [None, "other label", "unknown"]
        boxes = [(0, 0, 320, 240), (20, 10, 300, 230), (50, 30, 270, 210)]
        assert [get_violation(BOLT, box) for box in boxes] == ["too large", None, "too small"]
        client.patch("/api/cameras?camera=sorter", json={"expect": ["die"]}).raise_for_status()
        assert [get_violation(GEAR), get_violation(DIE)] == ["other label", None]
    recognizer = fewsight.Recognizer(gallery, config=config_path)
    assert recognizer.recognize(render_object("die", np.random.default_rng(0)))[0].unexpected


def test_reject_gate_example_passes_only_expected_object(daemon, client):
    def request_decision():
        print(file=gate_process.stdin, flush=True)
        return gate_process.stdout.readline().strip()

    command = [sys.executable, REJECT_GATE_PATH, "gate", daemon.url]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as gate_process,
        fewsight.Camera("gate", daemon.live_endpoint) as camera,
    ):
        assert request_decision().startswith("reject: ")
        for jpeg, expected_labels, decision in [
            (GEAR, None, "reject: nothing is expected"),
            (GEAR, ["gear"], "pass"),
            (BOLT, ["gear"], "reject: other label"),
            (STAR, ["gear"], "reject: unknown"),
        ]:
            client.patch("/api/cameras?camera=gate", json={"expect": expected_labels}).raise_for_status()
            with run_periodically(lambda jpeg=jpeg: camera.send(jpeg)):
                wait_until(lambda decision=decision: request_decision() == decision)


def test_reject_gate_example_without_daemon_rejects():
    command = [sys.executable, REJECT_GATE_PATH, "gate", f"http://127.0.0.1:{reserve_ports(1)[0]}"]
    assert subprocess.run(command, input="\n", capture_output=True, text=True).stdout.startswith("reject: no answer")


def test_station_gives_one_event_pair_per_object_and_one_answer_per_trigger(daemon, client):
    camera_names = ["top", "left", "right"]
    views_by_object = [("gear", "gear", "gear"), ("bolt", "die", "bolt"), ("star", "star", "star")]
    with contextlib.ExitStack() as stack:
        subscriber = stack.enter_context(
            fewsight.Subscriber(daemon.results_address, cameras=["booth", *camera_names], results=False, timeout=20)
        )
        cameras = [stack.enter_context(fewsight.Camera(name, daemon.lossless_endpoint)) for name in camera_names]
        client.patch("/api/cameras?camera=booth", json={"expect": ["gear"]}).raise_for_status()
        events = []
        for object_index, views in enumerate(views_by_object):
            jpegs = [render_jpeg(name, seed) for seed, name in enumerate(views, 5)]
            for frame_index in range(10):
                for camera, jpeg in zip(cameras, jpegs, strict=True):
                    camera.send(jpeg, time=object_index + frame_index / 10)
            events += [next(subscriber) for _ in range(2 if events else 1)]
        keys = ("camera", "event", "number", "track", "label", "because")
        assert [tuple(event[key] for key in keys) for event in events] == [
            ("booth", "appeared", 1, 1, "gear", None),
            ("booth", "left", 2, 1, "gear", None),
            ("booth", "appeared", 3, 2, "bolt", "other label"),
            ("booth", "left", 4, 2, "bolt", "other label"),
            ("booth", "appeared", 5, 3, None, "unknown"),
        ]
        view_labels = {camera: view["label"] for camera, view in events[3]["views"].items()}
        assert view_labels == {"top": "bolt", "left": "die", "right": "bolt"}

        with run_periodically(lambda: [camera.send(GEAR) for camera in cameras]):
            answer = client.post("/api/trigger", json={"camera": "booth", "deadline_ms": 20_000}).json()
        (fused,) = answer["objects"]
        assert (fused["label"], fused["unexpected"], fused["views"].keys()) == ("gear", False, set(camera_names))


def test_station_with_dark_and_silent_cameras_is_silent(daemon):
    black_image = np.zeros((48, 64, 3), np.uint8)
    with (
        fewsight.Subscriber(daemon.results_address, results=False, events=False, status=True, timeout=20) as messages,
        fewsight.Camera("covered", daemon.lossless_endpoint) as camera,
        run_periodically(lambda: camera.send(black_image), 0.2),
    ):
        heartbeats = (message["cameras"] for message in messages if "heartbeat" in message)
        statuses = next(statuses for statuses in heartbeats if statuses["covered"] == "dark")
    assert (statuses["unplugged"], statuses["faulty"]) == ("silent", "silent")
