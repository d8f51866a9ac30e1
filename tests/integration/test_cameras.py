"""imagezmq's own senders, and the camera statuses that the daemon reports."""

import contextlib
import functools
import itertools
import time

import cv2
import imagezmq
import numpy as np
import pytest

import fewsight
from fewsight.demo.synthetic_images import render_object
from fewsight.server.subprocess import reserve_ports, start_daemon
from tests.helpers.peers import get_labels, read_metric, render_jpeg, run_periodically, wait_until

GEAR_IMAGE = render_object("gear", np.random.default_rng(5))
REQUEST_ADDRESS, PUBLISH_ADDRESS = (f"tcp://127.0.0.1:{port}" for port in reserve_ports(2))


@pytest.fixture(scope="module")
def daemon(gallery, tmp_path_factory):
    config_path = tmp_path_factory.mktemp("config") / "config.toml"
    config_path.write_text("[cameras.absent]")
    endpoints = ["--frames", f"imagezmq+bind:{REQUEST_ADDRESS}", "--frames", f"imagezmq+connect:{PUBLISH_ADDRESS}"]
    with start_daemon("--gallery", gallery, "--config", config_path, *endpoints) as daemon:
        yield daemon


def test_imagezmq_request_sender_gets_replies_and_loses_nothing(daemon):
    four_channel_image = np.dstack([GEAR_IMAGE, np.zeros(GEAR_IMAGE.shape[:2], np.uint8)])
    gray_image = cv2.cvtColor(GEAR_IMAGE, cv2.COLOR_BGR2GRAY)
    with (
        fewsight.Subscriber(daemon.results_address, cameras="pi", events=False, timeout=20) as results,
        imagezmq.ImageSender(REQUEST_ADDRESS) as sender,
    ):
        for image in (GEAR_IMAGE, four_channel_image, np.asfortranarray(GEAR_IMAGE), gray_image):
            assert sender.send_image("pi", image) == b"OK"
        assert sender.send_jpg("pi", cv2.imencode(".jpg", GEAR_IMAGE)[1]) == b"OK"
        assert sender.send_image("pi", GEAR_IMAGE.astype(np.float32)) == sender.send_jpg(None, b"no name") == b"OK"
        for _ in range(40):
            sender.send_jpg("pi", render_jpeg("bolt"))
        assert [next(results)["objects"][0]["nearest"] for _ in range(5)] == ["gear"] * 5
        assert "uint8" in next(results)["error"]
        assert [get_labels(next(results)) for _ in range(40)] == [["bolt"]] * 40


@pytest.mark.parametrize("method_name", ["send_image", "send_jpg"])
def test_imagezmq_publishing_sender_is_received_after_restart(daemon, method_name):
    image = GEAR_IMAGE if method_name == "send_image" else render_jpeg("gear")
    with (
        fewsight.Subscriber(daemon.results_address, cameras=method_name, events=False, timeout=20) as results,
        imagezmq.ImageSender(PUBLISH_ADDRESS, REQ_REP=False) as sender,
        run_periodically(lambda: getattr(sender, method_name)(method_name, image)),
    ):
        assert get_labels(next(results)) == ["gear"]


def test_daemon_publishes_status_of_each_camera_fault(daemon):
    seeds = itertools.count()
    constant_images = {"stuck": render_jpeg("gear"), "covered": np.full_like(GEAR_IMAGE, 4)}

    def send_frame(camera):
        is_constant = camera.name in constant_images
        camera.send(constant_images[camera.name] if is_constant else render_jpeg("die", next(seeds)))

    statuses = {}
    with contextlib.ExitStack() as stack:
        subscriber = fewsight.Subscriber(daemon.results_address, results=False, events=False, status=True, timeout=20)
        stack.enter_context(subscriber)
        for name in ("live", "stuck", "covered", "shared", "shared"):
            camera = stack.enter_context(fewsight.Camera(name, daemon.live_endpoint))
            stack.enter_context(run_periodically(functools.partial(send_frame, camera), interval_s=0.4))
        with fewsight.Camera("unplugged", daemon.live_endpoint) as camera:
            camera.send(GEAR_IMAGE)
        for message in subscriber:
            if "status" in message:
                status = "duplicate" if message["duplicate"] else message["status"]
                statuses.setdefault(message["camera"], []).append(status)
            elif message["cameras"].get("stuck") == "frozen":
                break
        assert read_metric(daemon, "camera_status", camera="stuck", status="frozen") == 1
    assert message["cameras"].items() >= {"absent": "silent", "live": "online", "covered": "dark"}.items()
    assert statuses["live"] == ["online"]
    expected = {"stuck": "frozen", "covered": "dark", "shared": "duplicate", "unplugged": "silent"}
    assert {name: statuses[name][-1] for name in expected} == expected
    assert any("two senders" in line and "shared" in line for line in daemon.log_path.read_text().splitlines())


def test_daemon_camera_changing_resolution_seq_and_clock_is_answered(daemon):
    sizes_and_timestamps = [((320, 240), 1e9), ((1280, 720), 0), ((64, 48), -5), ((640, 480), 1e300), ((320, 240), 1)]
    with fewsight.Subscriber(daemon.results_address, cameras="changing", events=False, timeout=20) as results:
        for size, timestamp in sizes_and_timestamps:
            with fewsight.Camera("changing", daemon.lossless_endpoint) as camera:
                camera.send(cv2.resize(GEAR_IMAGE, size, interpolation=cv2.INTER_AREA), time=timestamp)
            result = next(results)
            assert (result["seq"], result["time"], result["objects"][0]["nearest"]) == (0, timestamp, "gear")
            assert result["objects"][0]["box"] == [0, 0, *size]
    wait_until(lambda: read_metric(daemon, "frames_processed_total", camera="changing") == 5)
    assert read_metric(daemon, "camera_duplicate", camera="changing") == 0


def test_daemon_live_camera_with_millisecond_uptime_gets_error(daemon):
    boot_time = time.monotonic()
    with (
        fewsight.Subscriber(daemon.results_address, cameras="uptime", events=False, timeout=20) as results,
        fewsight.Camera("uptime", daemon.live_endpoint) as camera,
        run_periodically(lambda: camera.send(GEAR_IMAGE, time=(time.monotonic() - boot_time) * 1000)),
    ):
        assert "milliseconds" in wait_until(lambda: next(results).get("error"))
