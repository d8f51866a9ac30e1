"""The command line, the daemon and its peers, as real processes and sockets on this machine."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx2
import psutil
from paho.mqtt import client as paho

import fewsight

from .images import draw_image

FEWSIGHT_COMMAND = (sys.executable, "-m", "fewsight")
MOSQUITTO_PATH = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
TOKEN, UPLOAD_TOKEN = "golden-test-token-0123", "golden-upload-token-0123"
TIMEOUT_S = 240  # The first daemon may have to compile the kernels.
_POLL_INTERVAL_S = 0.02


def wait_until(condition, description):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + TIMEOUT_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out after {TIMEOUT_S} s waiting for {description}"
        time.sleep(_POLL_INTERVAL_S)
    return value


def _run_cli_driver(argument):
    command = [sys.executable, Path(__file__).with_name("cli_driver.py"), argument]
    completed = subprocess.run(command, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr
    return json.loads(completed.stdout), completed.stderr


def describe_cli():
    return set(_run_cli_driver("describe")[0])


def run_commands(*commands, allowed_statuses=(0,)):
    """Run each argument list of `commands` in order, and return the standard output of each."""
    outcomes, log = _run_cli_driver(json.dumps([list(map(str, arguments)) for arguments in commands]))
    for arguments, (exit_status, _) in zip(commands, outcomes, strict=True):
        assert exit_status in allowed_statuses, f"{arguments} exited with status {exit_status}:\n{log}"
    return [output for _, output in outcomes]


def parse_json_lines(text):
    """Ignore a last line that is still being written."""
    return [json.loads(line) for line in text.split("\n")[:-1]]


@contextlib.contextmanager
def start_process(command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def run_periodically(action, interval_s):
    stop_event = threading.Event()

    def run_loop():
        while not stop_event.wait(interval_s):
            action()

    thread = threading.Thread(target=run_loop, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def _wait_for_listening_port(process, log_path):
    def get_port():
        assert process.poll() is None, f"{process.args} exited:\n{log_path.read_text()}"
        connections = psutil.Process(process.pid).net_connections("tcp")
        return next((connection.laddr.port for connection in connections if connection.status == "LISTEN"), None)

    return wait_until(get_port, f"{process.args} to listen")


@dataclass(frozen=True)
class Daemon:
    """`addresses` has the ZeroMQ address of each of `sub`, `pull`, `imagezmq` and `results`."""

    process: subprocess.Popen
    client: httpx2.Client
    addresses: dict[str, str]
    log_path: Path

    def request(self, method, url, **options):
        return self.client.request(method, url, **options).raise_for_status()

    def get_json(self, url, **parameters):
        return self.request("GET", url, params=parameters).json()

    def stop(self):
        self.process.terminate()
        assert self.process.wait(TIMEOUT_S) == 0, self.log_path.read_text()


@contextlib.contextmanager
def start_daemon(*arguments):
    """Run `fewsight serve` with `arguments`. Socket files and port 0 cannot collide with other tests."""
    with contextlib.ExitStack() as stack:
        # Not under pytest's directories: the path of a socket file is limited to about 100 bytes.
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        addresses = {name: f"ipc://{directory / name}" for name in ("sub", "pull", "imagezmq", "results")}
        command = [*FEWSIGHT_COMMAND, "serve", "--http", "127.0.0.1:0", "--results", addresses["results"], *arguments]
        command += [f"--frames={kind}+bind:{addresses[kind]}" for kind in ("sub", "pull", "imagezmq")]
        environment = os.environ | {"FEWSIGHT_TOKEN": TOKEN, "FEWSIGHT_UPLOAD_TOKEN": UPLOAD_TOKEN}
        log_path = directory / "log"
        log_file = stack.enter_context(log_path.open("wb"))
        process = stack.enter_context(start_process(command, stderr=log_file, env=environment))
        url = f"http://127.0.0.1:{_wait_for_listening_port(process, log_path)}"
        headers = {"Authorization": f"Bearer {TOKEN}"}
        client = stack.enter_context(httpx2.Client(base_url=url, headers=headers, timeout=TIMEOUT_S, trust_env=False))

        def is_ready():
            assert process.poll() is None, f"the daemon exited:\n{log_path.read_text()}"
            with contextlib.suppress(httpx2.TransportError):
                return client.get("/readyz").status_code == 200

        wait_until(is_ready, "/readyz")
        yield Daemon(process, client, addresses, log_path)


@contextlib.contextmanager
def connect_clients(daemon, camera_name, key_path=None):
    """Yield a lossless `Camera` and a `Subscriber` to its messages, once the subscription is in force."""
    with (
        fewsight.Subscriber(
            daemon.addresses["results"], cameras=[camera_name], key=key_path, timeout=TIMEOUT_S
        ) as messages,
        fewsight.Camera(camera_name, f"pull+bind:{daemon.addresses['pull']}", format="png", key=key_path) as camera,
    ):
        with run_periodically(lambda: camera.send(draw_image("red"), time=0, boxes=[]), _POLL_INTERVAL_S):
            next(messages)
        yield camera, messages


@contextlib.contextmanager
def start_broker(directory):
    """Run Mosquitto on loopback, and yield its port."""
    # Mosquitto cannot listen on port 0. A bound socket that does not listen reserves a port, which it can share.
    with socket.socket() as reservation, (directory / "mosquitto.log").open("wb") as log_file:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        port, config_path = reservation.getsockname()[1], directory / "mosquitto.conf"
        config_path.write_text(f"listener {port} 127.0.0.1\nallow_anonymous true\nmax_queued_messages 0\n")
        with start_process([MOSQUITTO_PATH, "-c", config_path], stderr=log_file) as process:

            def is_listening():
                assert process.poll() is None, f"Mosquitto exited:\n{Path(log_file.name).read_text()}"
                with socket.socket() as probe:
                    return probe.connect_ex(("127.0.0.1", port)) == 0

            wait_until(is_listening, "Mosquitto to listen")
            yield port


@contextlib.contextmanager
def record_mqtt(port):
    """Yield a client and the list of messages on all topics. MQTT 5 keeps their retain flags as published."""
    messages, subscribed = [], threading.Event()
    client = paho.Client(paho.CallbackAPIVersion.VERSION2, protocol=paho.MQTTv5)
    client.on_message = lambda _client, _userdata, message: messages.append(message)
    client.on_subscribe = lambda *_: subscribed.set()
    client.connect("127.0.0.1", port)
    client.subscribe("#", options=paho.SubscribeOptions(qos=2, noLocal=True, retainAsPublished=True))
    client.loop_start()
    try:
        wait_until(subscribed.is_set, "the MQTT subscription")
        yield client, messages
    finally:
        client.disconnect()
        client.loop_stop()


@contextlib.contextmanager
def record_webhook():
    """Yield a webhook's URL and the list of (headers, body) of its requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append((self.headers, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(_POLL_INTERVAL_S,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/hook", requests
        finally:
            server.shutdown()
