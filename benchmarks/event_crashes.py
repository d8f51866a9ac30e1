"""Kill a daemon at random times, with its broker and its webhook down at random. See docs/events.md.

python benchmarks/event_crashes.py [KILL_COUNT]

It exits with an error unless every stored event reached both sinks in order, and the report's counts equal the store's.
"""

import contextlib
import itertools
import json
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path
from random import Random

import msgpack
import zmq

import repository_path  # noqa: F401
from fewsight.cli.output import print_table
from fewsight.server.subprocess import FEWSIGHT_COMMAND, start_daemon
from tests.golden.images import KNOWN_LABELS, draw_image, encode_image, write_gallery
from tests.helpers.color_model import COLOR_MODEL_OPTIONS
from tests.helpers.peers import MosquittoBroker, MqttRecorder, WebhookServer, read_metric, wait_until

DEFAULT_KILL_COUNT = 50
CAMERA_NAMES, FRAME_INTERVAL_S, FRAMES_PER_OBJECT = ("belt", "till", "gate"), 0.03, 3
RUN_RANGE_S, OUTAGE_SWITCH_RANGE_S = (0.1, 0.9), (0.2, 4.0)
DELIVERY_TIMEOUT_S = 60


class BrokerProxy(contextlib.AbstractContextManager):
    """The daemon's route to the broker. An outage first discards traffic, which stays unacknowledged, and then cuts it.

    The recorder connects directly, so it gets every message that the broker accepted.
    """

    def __init__(self, broker_port):
        self._broker_port, self._listener = broker_port, socket.create_server(("127.0.0.1", 0))
        self.url = f"mqtt://127.0.0.1:{self._listener.getsockname()[1]}/shop"
        self._is_up, self._connections = True, []
        threading.Thread(target=self._accept_clients, daemon=True).start()

    def set_available(self, is_up):
        if is_up and not self._is_up:
            while self._connections:
                with contextlib.suppress(OSError):
                    self._connections.pop().shutdown(socket.SHUT_RDWR)
        self._is_up = is_up

    def __exit__(self, *_):
        self._listener.close()

    def _accept_clients(self):
        with contextlib.suppress(OSError):
            while client := self._listener.accept()[0]:
                if not self._is_up:
                    client.close()
                    continue
                upstream = socket.create_connection(("127.0.0.1", self._broker_port))
                self._connections += (client, upstream)
                for sockets in (client, upstream), (upstream, client):
                    threading.Thread(target=self._forward_bytes, args=sockets, daemon=True).start()

    def _forward_bytes(self, source, destination):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if self._is_up:
                    destination.sendall(data)
        with contextlib.suppress(OSError):
            destination.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def run_random_outages(set_available, rng):
    """Switch a service off and on until the context exits. Yields a list of the states that were set."""
    stop_event, states = threading.Event(), [True]

    def switch_states():
        while not stop_event.wait(rng.uniform(*OUTAGE_SWITCH_RANGE_S)):
            states.append(not states[-1])
            set_available(states[-1])
        set_available(True)

    thread = threading.Thread(target=switch_states)
    thread.start()
    try:
        yield states
    finally:
        stop_event.set()
        thread.join()


def send_frames(daemon, duration_s, frame_indices):
    """A bare PUSH socket, because a camera would wait for the daemon after the kill."""
    jpegs = [encode_image(draw_image(label), ".jpg") for label in (*KNOWN_LABELS, "yellow")]
    with zmq.Context.instance().socket(zmq.PUSH) as sender:
        sender.linger, deadline = 0, time.monotonic() + duration_s
        sender.connect(daemon.lossless_endpoint.partition(":")[2])
        while (remaining_s := deadline - time.monotonic()) > 0:
            index = next(frame_indices)
            for offset, name in enumerate(CAMERA_NAMES):
                jpeg = jpegs[(index + offset) // FRAMES_PER_OBJECT % len(jpegs)]
                sender.send_multipart([name.encode(), msgpack.packb({"time": 1.8e9 + index / 2}), jpeg])
            time.sleep(min(remaining_s, Random(index).uniform(0, 2 * FRAME_INTERVAL_S)))
        daemon.process.send_signal(signal.SIGKILL)


def read_stored_events(state_directory):
    with contextlib.closing(sqlite3.connect(state_directory / "events.sqlite")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        rows = database.execute("SELECT message FROM events ORDER BY id").fetchall()
    return [{"type": "event", **msgpack.unpackb(message)} for (message,) in rows]


def check_store(events, state_directory):
    numbers, kinds = defaultdict(list), defaultdict(list)
    for event in events:
        numbers[event["camera"]].append(event["number"])
        kinds[event["camera"], event["track"]].append(event["event"])
    assert all(values == list(range(1, len(values) + 1)) for values in numbers.values()), "numbers skip or repeat"
    for key, values in kinds.items():
        assert [kind for kind in values if kind != "changed"] == ["appeared", "left"], f"track {key} has {values}"
    pictures = {event["picture"] for event in events if event.get("picture")}
    assert pictures == set(map(str, (state_directory / "pictures").iterdir())), "an image is missing, or is an orphan"


def check_sink(name, received, stored):
    """Return its row of the table."""
    first_deliveries = {}
    for event in received:
        assert first_deliveries.setdefault(event["id"], event) == event, f"a repeat differs at the {name}"
    missing_count = len({event["id"] for event in stored} - first_deliveries.keys())
    assert list(first_deliveries.values()) == stored, f"{missing_count} are missing at the {name}, or out of order"
    return name, len(first_deliveries), missing_count, len(received) - len(first_deliveries)


def run_crashes(kill_count, directory):
    rng, state_directory, frame_indices = Random(0), directory / "state", itertools.count()
    options = "--gallery", write_gallery(directory / "gallery"), "--state", state_directory
    webhook_status = [200]
    with (
        MosquittoBroker(directory).start() as broker,
        MqttRecorder(broker) as recorder,
        BrokerProxy(broker.port) as proxy,
        WebhookServer(iter(lambda: webhook_status[-1], None)) as webhook,
    ):
        webhook.handle_error = lambda *_: None  # The killed daemon resets its connections.
        serve_options = *options, *COLOR_MODEL_OPTIONS, "--sink", proxy.url, "--sink", webhook.url
        with (
            run_random_outages(proxy.set_available, Random(1)) as broker_states,
            run_random_outages(lambda is_up: webhook_status.append(200 if is_up else 503), Random(2)) as webhook_states,
        ):
            for _ in range(kill_count):
                with start_daemon(*serve_options) as daemon:
                    send_frames(daemon, rng.uniform(*RUN_RANGE_S), frame_indices)
        with start_daemon(*serve_options) as daemon:
            wait_until(lambda: read_metric(daemon, "event_store_queued") == 0)
            wait_until(lambda: read_metric(daemon, "sink_queued") == 0, DELIVERY_TIMEOUT_S)
            assert read_metric(daemon, "sink_lost_total") == 0
        wait_until(lambda: recorder.get_payloads("shop/availability")[-1] == "offline")
    stored = read_stored_events(state_directory)
    check_store(stored, state_directory)
    broker_events = [json.loads(payload) for topic, payload in recorder.messages if topic.startswith("shop/event/")]
    rows = [
        (*check_sink("broker", broker_events, stored), broker_states.count(False)),
        (*check_sink("webhook", webhook.get_delivered("event"), stored), webhook_states.count(False)),
    ]
    left_events = [event for event in stored if event["event"] == "left"]
    report = json.loads(subprocess.check_output([*FEWSIGHT_COMMAND, "report", *options, "--json"]))
    report_counts = {row["label"]: row["count"] for row in report["counts"]}
    assert report_counts == Counter(event["label"] for event in left_events), f"the report has {report_counts}"
    recovered_count = sum(event["reason"] == "stopped" for event in left_events)
    print_table(f"{kill_count} kills", ("", "received", "missing", "repeated", "outages"), rows)
    print(f"{len(stored)} events are stored. {recovered_count} of {len(left_events)} objects were ended after a kill.")
    print(f"The report's counts equal the store's: {report_counts}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_crashes(int(sys.argv[1]) if sys.argv[1:] else DEFAULT_KILL_COUNT, Path(temporary_directory))
