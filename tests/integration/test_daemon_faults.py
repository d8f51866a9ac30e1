"""The daemon exits instead of hanging, bounds its memory, and survives restarts of its peers in any order."""

import subprocess
import sys
import time

import msgpack
import psutil
import pytest
import zmq

import fewsight
from fewsight.config.limits import MAX_CAMERAS, MAX_MESSAGE_BYTES
from fewsight.server.subprocess import reserve_ports, start_daemon
from tests.helpers.peers import create_http_client, get_labels, read_metric, render_jpeg, run_periodically, wait_until

MIB = 2**20
GEAR_JPEG = render_jpeg("gear")
EPHEMERAL_ADDRESS_OPTIONS = ["--results", "tcp://127.0.0.1:0", "--http", "127.0.0.1:0"]
# The fault starts once a flag file exists, because startup embeds the gallery. `patch.object` fails on a missing name.
FAULT_INJECTION_SCRIPT = """
import os, threading
from unittest.mock import patch
from fewsight.cli import main
from fewsight.inference.embedder import Embedder
from fewsight.server import daemon

embed_batch = Embedder.embed_batch

def embed_batch_with_fault(*args, **kwargs):
    if os.path.exists({flag_path!r}):
        {fault}
    return embed_batch(*args, **kwargs)

with patch.object(Embedder, "embed_batch", embed_batch_with_fault), patch.object(daemon, "WATCHDOG_TIMEOUT_S", 0.5):
    main()
"""


@pytest.mark.parametrize(
    ("fault", "expected_error"),
    [("1 / 0", "the worker thread failed"), ("threading.Event().wait()", "stuck")],
    ids=["exception", "hang"],
)
def test_daemon_worker_fault_exits_with_status_1(gallery, tmp_path, fault, expected_error):
    endpoint = f"pull+bind:tcp://127.0.0.1:{reserve_ports(1)[0]}"
    options = ["--gallery", gallery, "--frames", endpoint, *EPHEMERAL_ADDRESS_OPTIONS]
    flag_path = tmp_path / "inject-fault"
    script = FAULT_INJECTION_SCRIPT.format(fault=fault, flag_path=str(flag_path))
    command = [sys.executable, "-c", script, "serve", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any("results on" in line for line in process.stderr), "the daemon did not start"
        flag_path.touch()
        with fewsight.Camera("door", endpoint) as camera:
            camera.send(GEAR_JPEG)
        assert expected_error in process.stderr.read()
    assert process.returncode == 1


def test_clients_and_daemon_restarting_in_any_order_get_results(gallery):
    frames_address, results_address = (f"tcp://127.0.0.1:{port}" for port in reserve_ports(2))
    options = ["--gallery", gallery, "--frames", f"sub+bind:{frames_address}", "--results", results_address]
    with (
        fewsight.Subscriber(results_address, cameras="door", events=False, timeout=30) as persistent_subscriber,
        fewsight.Camera("door", frames_address) as persistent_camera,
        run_periodically(lambda: persistent_camera.send(GEAR_JPEG)),
    ):
        for _ in range(2):
            start_time = time.time()
            with start_daemon(*options) as daemon:
                result = next(result for result in persistent_subscriber if result["time"] > start_time)
                assert get_labels(result) == ["gear"]
                for _ in range(20):
                    with (
                        fewsight.Subscriber(results_address, cameras="new", events=False, timeout=30) as subscriber,
                        fewsight.Camera("new", frames_address) as camera,
                    ):
                        camera.send(GEAR_JPEG)
                        assert get_labels(next(subscriber)) == ["gear"]
                daemon.process.kill()


def test_daemon_input_over_limits_is_rejected_and_next_frame_is_served(gallery):
    def exchange_frame(camera_name, *payloads):
        socket.send_multipart([camera_name.encode(), msgpack.packb({}), *payloads], copy=False)
        return next(results)

    with (
        start_daemon("--gallery", gallery) as daemon,
        create_http_client(daemon) as client,
        fewsight.Subscriber(daemon.results_address, events=False, timeout=30) as results,
        zmq.Context() as context,
        context.socket(zmq.PUSH) as socket,
    ):
        socket.connect(daemon.lossless_endpoint.partition(":")[2])
        assert "128 MiB" in exchange_frame("door", bytes(MAX_MESSAGE_BYTES + 1))["error"]

        assert get_labels(exchange_frame("door", GEAR_JPEG)) == ["gear"]
        process = psutil.Process(daemon.process.pid)
        baseline_bytes = process.memory_info().rss
        for part_bytes, part_count in [(MIB, 300), (MIB // 32, 10_000)]:
            assert "over the limit" in exchange_frame("door", *[bytes(part_bytes)] * part_count)["error"]
            wait_until(lambda: process.memory_info().rss - baseline_bytes < 50 * MIB, timeout_s=10)

        errors = [exchange_frame(f"camera {index}", b"")["error"] for index in range(MAX_CAMERAS + 50)]
        assert "cameras at once" in errors[-1]
        assert get_labels(exchange_frame("door", GEAR_JPEG)) == ["gear"]
        wait_until(lambda: "objects" in exchange_frame("new", GEAR_JPEG))
        assert len(client.get("/api/status").json()["cameras"]) == read_metric(daemon, "camera_status") == MAX_CAMERAS


def test_daemon_unreadable_settings_exits_and_keeps_file(gallery, tmp_path, cli):
    settings_path = tmp_path / "settings.json"
    for content, remedy in [('{"version": 2}', "upgrade"), ("{", "repair it")]:
        settings_path.write_text(content)
        process = cli("serve", "--gallery", gallery, "--state", tmp_path, *EPHEMERAL_ADDRESS_OPTIONS, status=1)
        assert remedy in process.stderr
        assert settings_path.read_text() == content
