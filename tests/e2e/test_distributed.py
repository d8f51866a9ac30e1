"""Ray may contact external addresses when it starts, so it runs in a network namespace that has only loopback."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

import fewsight
from fewsight.demo.synthetic_images import KNOWN_OBJECTS, UNKNOWN_OBJECTS, render_object
from fewsight.imaging.io import write_image
from fewsight.inference.model_store import resolve_model_file
from fewsight.server.subprocess import FEWSIGHT_COMMAND, start_daemon
from tests.helpers.peers import (
    MosquittoBroker,
    MqttRecorder,
    create_http_client,
    render_jpeg,
    run_periodically,
    wait_until,
)

# The PID namespace hides all other processes, and terminates Ray's when the command exits.
ISOLATION_COMMAND = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
ISOLATION_COMMAND += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]
# Runs its arguments, then prints the addresses that were listened on, and the first request to a mock HTTP proxy.
NETWORK_MONITOR_SCRIPT = """
import json, socket, subprocess, sys, time, psutil
proxy = socket.create_server(("127.0.0.1", 3128))
process, hosts = subprocess.Popen(sys.argv[1:]), set()
while process.poll() is None:
    hosts |= {connection.laddr.ip for connection in psutil.net_connections("tcp") if connection.status == "LISTEN"}
    time.sleep(0.3)
proxy.setblocking(False)
try:
    request = proxy.accept()[0].recv(100).decode()
except BlockingIOError:
    request = None
print(json.dumps({"listening_hosts": sorted(hosts), "proxy_request": request}))
"""


def parse_json_lines(process):
    return [json.loads(line) for line in process.stdout.splitlines()]


@pytest.fixture(scope="module")
def run_isolated():
    """Return a function that runs a command in new namespaces, and returns its JSON lines."""
    pytest.importorskip("ray")
    if not shutil.which("unshare") or subprocess.run([*ISOLATION_COMMAND, "true"], capture_output=True).returncode:
        pytest.skip("cannot create a network namespace here")

    def run_command(*command, **env):
        process = subprocess.run(
            [*ISOLATION_COMMAND, *command], capture_output=True, text=True, timeout=240, env=os.environ | env
        )
        assert process.returncode == 0, process.stderr
        return parse_json_lines(process)

    return run_command


@pytest.fixture(scope="module")
def archive(gallery, tmp_path_factory):
    """A directory with a gallery, a model, and `files`: 900 images, a video and three unreadable files."""
    directory, rng = tmp_path_factory.mktemp("archive"), np.random.default_rng(3)
    shutil.copytree(gallery, directory / "gallery")
    shutil.copy(resolve_model_file("default").path, directory / "model.onnx")
    images = [render_object(label, rng) for label in [*KNOWN_OBJECTS, *UNKNOWN_OBJECTS] * 3]
    for index in range(900):
        write_image(directory / f"files/{index:03}.jpg", np.roll(images[index % len(images)], index // 30, 0))
    video_writer = cv2.VideoWriter(str(directory / "files/100.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 10, (320, 240))
    for image in np.repeat(images, 5, axis=0):
        video_writer.write(image)
    video_writer.release()
    for name in ("050.png", "051.mp4"):
        (directory / "files" / name).write_bytes(b"invalid")
    (directory / "files/052.png").symlink_to("missing")
    return directory


def assert_json_close(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_json_close(actual[key], expected[key])
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_json_close(*pair)
    else:
        assert actual == pytest.approx(expected, abs=1e-4)


def test_scan_on_two_nodes_with_killed_worker_matches_local_scan(run_isolated, archive, cli):
    arguments = ["--json", "--gallery", archive / "gallery", "--model", archive / "model.onnx", archive / "files"]
    expected = parse_json_lines(cli("scan", *arguments, status=1))
    assert (len(expected), sum("error" in message for message in expected)) == (993, 3)
    actual = run_isolated(sys.executable, Path(__file__).with_name("two_nodes.py"), archive, *arguments)
    assert_json_close(actual, expected)
    assert (archive / "killed").exists()


def test_scan_on_local_cluster_uses_only_loopback(run_isolated, archive, cli):
    config_path = archive / "config.toml"
    config_path.write_text('[cameras.a]\nregions.left.box = [0, 0, 300, 240]\nexpect = ["gear"]')
    arguments = ["--json", "--gallery", archive / "gallery", "--config", config_path, archive / "files/100.avi"]
    command = [sys.executable, "-c", NETWORK_MONITOR_SCRIPT, *FEWSIGHT_COMMAND, "scan", "--ray", "local", *arguments]
    *messages, network = run_isolated(*command, http_proxy="http://127.0.0.1:3128", no_proxy="127.0.0.1,localhost")
    assert_json_close(messages, parse_json_lines(cli("scan", *arguments)))
    assert network["proxy_request"] is None
    assert {host.removeprefix("::ffff:") for host in network["listening_hosts"]} == {"127.0.0.1"}


def test_two_daemons_with_shared_gallery_and_broker_both_learn_new_class(mutable_gallery, tmp_path):
    def get_last_label(host, camera):
        events = recorder.get_payloads(f"shop/{host}/event/{camera}")
        return events and (events[-1]["label"] or "unknown")

    star_jpeg = render_jpeg("star")
    with (
        MosquittoBroker(tmp_path).start() as broker,
        MqttRecorder(broker) as recorder,
        start_daemon("--gallery", mutable_gallery, "--sink", f"{broker.url}/east") as east_daemon,
        start_daemon("--gallery", mutable_gallery, "--sink", f"{broker.url}/west") as west_daemon,
        fewsight.Camera("till 1", east_daemon.live_endpoint) as east_camera,
        fewsight.Camera("till 2", west_daemon.live_endpoint) as west_camera,
        run_periodically(lambda: (east_camera.send(star_jpeg), west_camera.send(star_jpeg))),
        create_http_client(east_daemon) as client,
    ):
        wait_until(lambda: get_last_label("east", "till 1") == get_last_label("west", "till 2") == "unknown")
        client.post("/api/classes/star/photos", files={"photos": render_jpeg("star", 1)}).raise_for_status()
        wait_until(lambda: get_last_label("east", "till 1") == get_last_label("west", "till 2") == "star")
        east_daemon.process.kill()
        wait_until(lambda: recorder.get_payloads("shop/east/availability")[-1] == "offline")
        assert recorder.get_payloads("shop/west/availability") == ["online"]
