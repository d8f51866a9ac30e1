"""Real servers and clients for a daemon to communicate with, and helpers that poll it."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

import cv2
import httpx2
import numpy as np
import pytest
from paho.mqtt import client as paho
from prometheus_client.parser import text_string_to_metric_families

from fewsight.demo.synthetic_images import render_object
from fewsight.server.subprocess import reserve_ports

POLL_INTERVAL_S = 0.05


def render_jpeg(name, seed=5):
    return cv2.imencode(".jpg", render_object(name, np.random.default_rng(seed)))[1].tobytes()


def get_labels(result):
    return [tracked_object["label"] for tracked_object in result["objects"]]


def wait_until(condition, timeout_s=30):
    """Poll `condition`, and return its first truthy value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_s} s"
        time.sleep(POLL_INTERVAL_S)
    return value


def create_http_client(daemon, **options):
    return httpx2.Client(base_url=daemon.url, timeout=60, trust_env=False, **options)


def read_metric(daemon, name, **label_values):
    """Return the sum of the samples of `fewsight_<name>` that have `label_values`."""
    with create_http_client(daemon) as client:
        families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == f"fewsight_{name}"]
    return sum(sample.value for sample in samples if label_values.items() <= sample.labels.items())


@contextlib.contextmanager
def run_periodically(action, interval_s=POLL_INTERVAL_S):
    stop_event = threading.Event()

    def run_loop():
        while not stop_event.wait(interval_s):
            action()

    thread = threading.Thread(target=run_loop)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class MosquittoBroker(contextlib.AbstractContextManager):
    """Mosquitto on a reserved loopback port. A restart keeps the port, and loses all retained messages."""

    def __init__(self, config_directory, listener_config=""):
        self._executable = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
        if not self._executable:
            pytest.skip("mosquitto is not installed")
        (self.port,) = reserve_ports(1)
        self.url = f"mqtt://127.0.0.1:{self.port}/shop"
        self._config_path = config_directory / "mosquitto.conf"
        self._config_path.write_text(f"listener {self.port} 127.0.0.1\nallow_anonymous true\n{listener_config}")
        self._process = None

    def start(self):
        self._process = subprocess.Popen([self._executable, "-c", self._config_path], stderr=subprocess.DEVNULL)
        wait_until(lambda: is_listening(self.port))
        return self

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def __exit__(self, *_):
        self.stop()


class MqttRecorder(contextlib.AbstractContextManager):
    """An MQTT client that records the messages of every topic, as (topic, payload)."""

    def __init__(self, broker):
        self.messages = []
        subscribed = threading.Event()
        self.client = paho.Client(paho.CallbackAPIVersion.VERSION2)
        self.client.on_message = lambda _, __, message: self.messages.append((message.topic, message.payload))
        self.client.on_subscribe = lambda *_: subscribed.set()
        self.client.connect("127.0.0.1", broker.port)
        self.client.subscribe("#", qos=1)
        self.client.loop_start()
        assert subscribed.wait(20)

    def get_payloads(self, topic):
        """Return the payloads of `topic`: JSON objects as dicts, and others as strings."""
        payloads = [payload for message_topic, payload in self.messages if message_topic == topic]
        return [json.loads(payload) if payload.startswith(b"{") else payload.decode() for payload in payloads]

    def __exit__(self, *_):
        self.client.disconnect()
        self.client.loop_stop()


class WebhookRequest(NamedTuple):
    response_status: int
    headers: Any
    body: dict


class WebhookServer(ThreadingHTTPServer):
    """Records POST requests. It responds with each of `statuses` in order, and then with 200."""

    def __init__(self, statuses=(), response_headers=None):
        self.requests = requests = []
        self.arrival_times = arrival_times = []
        remaining_statuses = iter(statuses)

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                arrival_times.append(time.monotonic())
                status = next(remaining_statuses, 200)
                requests.append(WebhookRequest(status, self.headers, body))
                self.send_response(status, self.requestline)  # The reason phrase echoes the URL, as some servers do.
                for name, value in (response_headers or {}).items():
                    self.send_header(name, value)
                self.end_headers()

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/hook"
        threading.Thread(target=self.serve_forever, args=(POLL_INTERVAL_S,), daemon=True).start()

    def get_delivered(self, kind):
        """Return the accepted messages whose `type` is `kind`."""
        return [body for status, _, body in self.requests if status == 200 and body["type"] == kind]

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
