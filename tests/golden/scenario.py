"""Drive one daemon through every kind of message, and describe all that it sends, serves and writes.

Each step waits for the message that it causes, so the description does not depend on the machine's speed.
"""

import contextlib
import itertools
import json
import re
import sqlite3
import threading
import time

import cv2
import msgpack
import numpy as np
import zmq
from prometheus_client.parser import text_string_to_metric_families

from .images import FRAME_SIZE, draw_image, draw_scene, encode_image
from .openapi import describe_openapi
from .processes import (
    FEWSIGHT_COMMAND,
    TIMEOUT_S,
    UPLOAD_TOKEN,
    parse_json_lines,
    record_mqtt,
    record_webhook,
    run_periodically,
    start_broker,
    start_daemon,
    start_process,
    wait_until,
)
from .snapshot import describe_values
from .stored_data import create_deployment

_FRAME_INTERVAL_S = 0.1
_MAX_CAMERAS = 1024
_DEADLINE_MS = 60_000
_ESCAPED_CAMERA = "a/b+c#d%"
# One object for each value of `because`, given the expected labels and size limits of the camera `gate`.
_GATE_OBJECTS = [
    ("red", (0, 0, 40, 40)),
    ("red", (50, 0, 70, 20)),
    ("red", (80, 0, 160, 70)),
    ("blue", (0, 70, 40, 110)),
    ("magenta", (100, 80, 140, 120)),
]
_NETWORK_SINKS = """
[sinks.broker]
to = "mqtt://127.0.0.1:{port}/shop"

[sinks.plain]
to = "mqtt://127.0.0.1:{port}/plain"
home_assistant = false

[sinks.hook]
to = "{webhook_url}"
headers.Authorization = "Bearer 0123"
"""


def run_scenario(directory):
    """Return the lines of each snapshot, by its name."""
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(start_broker(directory))
        mqtt_client, mqtt_messages = stack.enter_context(record_mqtt(port))
        webhook_url, webhook_requests = stack.enter_context(record_webhook())
        options = create_deployment(directory)
        with (directory / "config.toml").open("a") as config:
            config.write(_NETWORK_SINKS.format(port=port, webhook_url=webhook_url))
        daemon = stack.enter_context(start_daemon(*options, "--log-format", "json"))
        wire = stack.enter_context(contextlib.closing(WireClient(daemon.addresses)))
        stream_messages = _record_event_stream(daemon)
        watch_path = directory / "watch.jsonl"
        watch_command = [*FEWSIGHT_COMMAND, "watch", "--json", "--results", daemon.addresses["results"]]
        stack.enter_context(start_process(watch_command, stdout=stack.enter_context(watch_path.open("wb"))))
        wire.wait_for(camera="replay", objects=...)
        wait_until(lambda: watch_path.stat().st_size, "`watch` to subscribe")
        wait_until(lambda: _get_payloads(mqtt_messages, "shop/availability"), "the MQTT sink to connect")

        with run_periodically(wire.send_scenes, _FRAME_INTERVAL_S):
            wire.scenes |= {"frozen": (draw_image("blue"), {}), "dark": (draw_image("blue") * 0, {})}
            _cause_events(daemon, wire)
            frame_lines = _send_frame_variants(daemon, wire)
            _cause_answers(daemon, wire, mqtt_client)
            _cause_stale_drop(daemon, wire)
            wire.wait_for(camera="door", event="left", reason="silent")
            http_lines = _describe_http_routes(daemon, wire, directory)
            for camera, status in (("dark", "dark"), ("door", "silent"), ("frozen", "frozen")):
                wire.wait_for(camera=camera, status=status)
            wire.wait_for(heartbeat=..., cameras=...)

            def get_sink_messages():
                return {
                    "file": parse_json_lines((directory / "messages.jsonl").read_text()),
                    "webhook": [body for _, body in webhook_requests],
                    "mqtt": list(map(json.loads, _get_payloads(mqtt_messages, "shop/result/flush"))),
                    "stream": [message for _, message in stream_messages],
                    "watch": parse_json_lines(watch_path.read_text()),
                }

            _flush_sinks(wire, get_sink_messages)
            sink_messages = get_sink_messages()
            snapshots = {
                "openapi": describe_openapi(daemon.get_json("/openapi.json")),
                "http": http_lines,
                "probes": _describe_probes(daemon),
                "metrics": _describe_metrics(daemon.request("GET", "/metrics").text),
                "file_sink": _describe_typed_messages(sink_messages["file"]),
                "webhook": _describe_webhook(list(webhook_requests)),
                "mqtt": _describe_mqtt(list(mqtt_messages)),
                "event_stream": _describe_event_stream(list(stream_messages)),
                "watch": describe_values("watch", sink_messages["watch"]),
            }
            _exceed_camera_limit(wire)
            daemon.stop()
        wire.wait_for(event="left", reason="stopped")
        wire.wait_for(event="left", camera="shelf")
        wait_until(lambda: "offline" in _get_payloads(mqtt_messages, "shop/availability"), "`offline`")
        availability = _get_payloads(mqtt_messages, "shop/availability")
        snapshots["mqtt"] |= {f"shop/availability = {payload}" for payload in availability}
        snapshots["wire"] = frame_lines | _describe_wire(wire.messages)
        snapshots["log"] = describe_values("log", parse_json_lines(daemon.log_path.read_text()))
        snapshots["state_files"] = _describe_state_files(directory / "state")
    return snapshots


class WireClient:
    """Raw ZeroMQ sockets. `scenes` maps each camera to the (image, header) that `send_scenes` repeats."""

    def __init__(self, addresses):
        self.scenes, self.messages = {}, []
        self._context, self._lock, self._rng = zmq.Context(), threading.Lock(), np.random.default_rng(0)
        self._sequence_numbers = itertools.count()
        kinds = {"pull": zmq.PUSH, "sub": zmq.PUB, "imagezmq": zmq.REQ, "results": zmq.SUB}
        self.sockets = {name: self._context.socket(kind) for name, kind in kinds.items()}
        for name, socket in self.sockets.items():
            socket.rcvhwm, socket.sndhwm, socket.rcvtimeo = 0, 0, TIMEOUT_S * 1000
            socket.connect(addresses[name])
        self.sockets["results"].subscribe(b"")

    def close(self):
        self._context.destroy(linger=0)

    def send_frame(self, camera, payload, header, source="pull"):
        with self._lock:
            self.sockets[source].send_multipart([camera.encode(), msgpack.packb(header), payload])

    def send_scenes(self):
        sequence_number = next(self._sequence_numbers)
        raw_header = {"format": "bgr", "width": FRAME_SIZE[0], "height": FRAME_SIZE[1]}
        raw_header |= {"seq": sequence_number, "time": sequence_number * _FRAME_INTERVAL_S}
        sensor_noise = self._rng.integers(2, size=(*FRAME_SIZE[::-1], 3), dtype=np.uint8)
        for camera, (image, header) in self.scenes.copy().items():
            pixels = image if camera == "frozen" else image + sensor_noise
            self.send_frame(camera, pixels.tobytes(), raw_header | header)

    def wait_for(self, **fields):
        """Return the first message that has `fields`, in which `...` matches any value."""
        deadline = time.monotonic() + TIMEOUT_S
        index = 0
        while True:
            if index == len(self.messages):
                assert time.monotonic() < deadline, f"no message with {fields} in {TIMEOUT_S} s"
                topic, payload = self.sockets["results"].recv_multipart()
                self.messages.append((topic.decode(), msgpack.unpackb(payload)))
            message = self.messages[index][1]
            if all(key in message and value in (..., message[key]) for key, value in fields.items()):
                return message
            index += 1


def _record_event_stream(daemon):
    """Return the list of (event name, message) from `/api/stream`, which grows until the daemon stops."""
    messages = []
    response = daemon.client.send(daemon.client.build_request("GET", "/api/stream?results=true"), stream=True)

    def read_events():
        with contextlib.suppress(Exception):  # The connection ends with the daemon.
            for event_line, data_line in itertools.pairwise(response.iter_lines()):
                if event_line.startswith("event:") and data_line.startswith("data:"):
                    messages.append((event_line[6:].strip(), json.loads(data_line[5:])))

    threading.Thread(target=read_events, daemon=True).start()
    return messages


def _get_payloads(mqtt_messages, topic):
    return [message.payload.decode() for message in list(mqtt_messages) if message.topic == topic]


def _cause_events(daemon, wire):
    station_cameras = ("top", "side")
    wire.scenes |= dict.fromkeys(("door", "aisle", "shelf", _ESCAPED_CAMERA, *station_cameras), (draw_image("red"), {}))
    wire.scenes["gate"] = draw_scene(_GATE_OBJECTS), {"boxes": [box for _, box in _GATE_OBJECTS]}
    for camera in ("door", "aisle", "shelf", "booth", _ESCAPED_CAMERA):
        wire.wait_for(camera=camera, event="appeared", label="red")
    for cause in (None, "too small", "too large", "other label", "unknown"):
        wire.wait_for(camera="gate", event="appeared", because=cause)
    wire.wait_for(camera="booth", event="appeared", views=...)
    daemon.request("POST", "/api/trigger", json={"camera": "gate", "trigger": 1, "deadline_ms": _DEADLINE_MS})

    wire.scenes |= dict.fromkeys(station_cameras, (draw_image("green"), {}))
    wire.scenes |= {"door": (draw_image("yellow"), {}), "gate": (draw_scene([]), {"boxes": []})}
    wire.wait_for(camera="booth", event="left")
    wire.wait_for(camera="gate", event="left", reason="gone", label=None)
    wire.wait_for(camera="door", event="left", reason="replaced")
    wire.wait_for(camera="door", event="appeared", label=None)
    daemon.request("POST", "/api/classes/yellow/photos", files={"photos": encode_image(draw_image("yellow"))})
    wire.wait_for(camera="door", event="changed", previous=None)
    daemon.request("DELETE", "/api/classes/yellow")
    wire.wait_for(camera="door", event="changed", previous="yellow")
    del wire.scenes["door"]


def _send_frame_variants(daemon, wire):
    image, (width, height) = draw_image("red"), FRAME_SIZE
    luma, chroma_planes = np.split(cv2.cvtColor(image, cv2.COLOR_BGR2YUV_I420).ravel(), [width * height])
    interleaved_chroma = chroma_planes.reshape(2, -1).T.reshape(height // 2, width)
    payloads = {
        "jpeg": encode_image(image, ".jpg"),
        "png": encode_image(image),
        "bgr": image.tobytes(),
        "rgb": image[..., ::-1].tobytes(),
        "gray": image[..., 2].tobytes(),
        "nv12": luma.tobytes() + interleaved_chroma.tobytes(),
        "yuyv": np.stack([luma, interleaved_chroma.repeat(2, axis=0).ravel()], axis=1).tobytes(),
    }
    for name, payload in payloads.items():
        wire.send_frame(name, payload, {"format": name, "width": width, "height": height, "seq": 7, "time": 12.5})
    wire.send_frame("defaults", payloads["jpeg"], {})
    wire.sockets["imagezmq"].send_multipart([json.dumps({"msg": "imagezmq"}).encode(), payloads["jpeg"]])
    lines = {f"imagezmq reply = {wire.sockets['imagezmq'].recv().decode()}"}
    for name in (*payloads, "defaults", "imagezmq"):
        result = wire.wait_for(camera=name, objects=...)
        (tracked_object,) = result["objects"]
        lines.add(f"frame {name}: seq {result.get('seq')}, box {[round(edge) for edge in tracked_object['box']]}")
        lines.add(f"frame {name}: returns its time {result['time'] == 12.5}")
        if name != "gray":
            lines.add(f"frame {name}: label {tracked_object['label']}")
    wire.send_frame("", payloads["jpeg"], {})
    wire.send_frame("corrupt", b"not a JPEG", {"seq": 8, "trigger": "corrupt"})
    wire.wait_for(camera="corrupt", error=...)
    wait_until(lambda: daemon.get_json("/readyz")["frames"].get("no camera name"), "the nameless message's drop")
    return lines


def _cause_answers(daemon, wire, mqtt_client):
    daemon.request("POST", "/api/trigger", json={"camera": "booth", "deadline_ms": _DEADLINE_MS})
    commands = [
        ("trigger", {"camera": "shelf", "trigger": "mqtt", "deadline_ms": _DEADLINE_MS}),
        ("trigger", {"camera": "unplugged", "trigger": 2, "deadline_ms": 1}),
        ("trigger", {"camera": "shelf", "trigger": "invalid", "deadline_ms": -1}),
        ("expect", {"camera": "aisle", "expect": ["blue"]}),
    ]
    for topic, command in commands:
        mqtt_client.publish(f"shop/{topic}", json.dumps(command), qos=1)
    wire.wait_for(camera="shelf", trigger="mqtt", timed_out=False, objects=...)
    wire.wait_for(camera="unplugged", trigger=2, timed_out=True)
    wire.wait_for(camera="shelf", trigger="invalid", error=...)
    wire.wait_for(camera="aisle", status=..., expect=["blue"])


def _cause_stale_drop(daemon, wire):
    payload = encode_image(draw_image("red", size=(1280, 720)))

    def send_burst():
        for _ in range(20):
            wire.send_frame("overloaded", payload, {"format": "png"}, "sub")
        return daemon.get_json("/readyz")["frames"].get("stale")

    wait_until(send_burst, "a stale frame")


def _flush_sinks(wire, get_sink_messages):
    """Sinks deliver in order, so each has every earlier message once it has this triggered result."""
    wire.send_frame("flush", encode_image(draw_image("red"), ".jpg"), {"seq": 0, "trigger": 3})

    def has_every_sink_flushed():
        sinks = get_sink_messages().values()
        return all(any(message.get("trigger") == 3 for message in messages) for messages in sinks)

    wait_until(has_every_sink_flushed, "the triggered result at every sink")


def _exceed_camera_limit(wire):
    """New cameras evict the silent ones."""
    for index in range(_MAX_CAMERAS):
        wire.send_frame(f"extra {index}", bytes(4), {"format": "gray", "width": 2, "height": 2, "boxes": []})
    wire.wait_for(status="forgotten")


def _describe_http_routes(daemon, wire, directory):
    lines = set()

    def call(method, route, *, parameters=(), **options):
        response = daemon.client.request(method, route.format(*parameters), **options)
        name, media_type = f"{method} {route} -> {response.status_code}", response.headers.get("content-type", "")
        if response.content and media_type == "application/json":
            lines.update(describe_values(name, [response.json()], {"kind"}))
            return response.json()
        lines.add(f"{name} {media_type}" if response.content else name)
        return None

    image_file = encode_image(draw_image("red", 9))
    upload_headers = {"Authorization": f"Bearer {UPLOAD_TOKEN}"}
    call("GET", "/")
    call("POST", "/api/session")
    daemon.client.cookies.clear()
    call("POST", "/api/identify", files={"photo": image_file}, data={"box": "0,0,80,60"}, headers=upload_headers)
    call("POST", "/api/identify", files={"photo": encode_image(draw_image("cyan"))})
    call("POST", "/api/identify", files={"photo": b"not an image"})
    call("POST", "/api/trigger", json={"camera": "shelf", "trigger": 4, "deadline_ms": _DEADLINE_MS})
    call("POST", "/api/trigger", json={"camera": "unplugged", "deadline_ms": 1})
    call("POST", "/api/trigger", json={})
    call("GET", "/api/status")
    call("GET", "/api/status", headers={"Authorization": ""})
    call("GET", "/api/status", headers=upload_headers)
    detector_names = {camera["find"] for camera in daemon.get_json("/api/status")["cameras"]}
    lines.update(f"find = {name}" for name in detector_names if not name.endswith(".onnx"))
    call("PUT", "/api/dial", json={"miss_cost": 1.25})
    change = {"regions": {"tray": {"box": [0, 0, 9, 9]}}, "expect": ["red"], "size_limits": {"red": [1, 2]}}
    call("PATCH", "/api/cameras?camera=till", json=change)
    call("PATCH", "/api/cameras?camera=scale", json={"find": "motion"})
    (preview,) = call("GET", "/api/views?camera=shelf&side=64&have=0")
    call("GET", "/api/frames/{}", parameters=[preview["id"]])
    events = call("GET", "/api/events")
    call("GET", "/api/events/{}/picture", parameters=[events[0]["id"]])

    group_id = wire.wait_for(camera="gate", event="left", label=None)["group"]
    call("GET", "/api/unknowns")
    call("GET", "/api/unknowns/{}/crops/0", parameters=[group_id])
    call("POST", "/api/unknowns/{}/name", parameters=[group_id], json={"label": "magenta"})
    call("DELETE", "/api/unknowns/{}", parameters=[group_id])
    call("DELETE", "/api/unknowns/{}", parameters=[wire.wait_for(camera="door", reason="silent")["group"]])
    call("PATCH", "/api/classes/magenta", json={"label": "violet"})
    call("POST", "/api/classes/violet/photos", files={"photos": encode_image(draw_image("magenta"))})
    (directory / "gallery" / "green" / "corrupt.tiff").write_bytes(b"not an image")
    removal = call("DELETE", "/api/classes/red?photo=red/2.png")
    call("GET", "/api/removals")
    call("POST", "/api/removals/{}/undo", parameters=[removal["id"]])
    call("GET", "/api/classes")
    call("GET", "/api/photo?path=red/2.png&side=32")
    wait_until(lambda: any(row["kind"] == "unreadable" for row in call("GET", "/api/warnings")), "the file's warning")
    return lines


def _describe_probes(daemon):
    lines = describe_values("/readyz", [daemon.get_json("/readyz")], {"provider"})
    lines |= describe_values("/healthz", [daemon.get_json("/healthz")])
    anonymous_readiness = daemon.request("GET", "/readyz", headers={"Authorization": ""}).json()
    return lines | describe_values("/readyz without a token", [anonymous_readiness])


def _describe_metrics(text):
    lines = set()
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            lines.add(f"{sample.name}: {family.type} {sorted(sample.labels)}")
            enumerated_labels = sample.labels.keys() - {"camera", "model"}
            lines.update(f"{sample.name} {label} = {sample.labels[label]}" for label in enumerated_labels)
    return lines


def _describe_wire(messages):
    lines = set()
    for topic, message in messages:
        kind, _, camera = topic.partition("/")
        name = f"{kind}/CAMERA" if camera == message.get("camera") else topic
        lines |= describe_values(f"{name} {message['event']}" if kind == "event" else name, [message])
    return lines


def _describe_typed_messages(messages):
    return set().union(*(describe_values(message["type"], [message]) for message in messages))


def _describe_webhook(requests):
    lines = _describe_typed_messages(body for _, body in requests)
    for headers, _ in requests:
        lines |= {f"header {name} = {headers[name]}" for name in ("Content-Type", "Authorization")}
        lines.add(f"header Idempotency-Key is present: {'Idempotency-Key' in headers}")
    return lines


def _describe_event_stream(messages):
    lines = {f"event {name} has type {message['type']}" for name, message in messages}
    return lines | _describe_typed_messages(message for _, message in messages)


def _describe_mqtt(messages):
    has_state = any(message.topic.startswith("plain/state/") for message in messages)
    lines = {f"home_assistant = false publishes states: {has_state}"}
    for message in messages:
        payload = json.loads(message.payload) if message.payload.startswith(b"{") else {}
        delivery = f"qos {message.qos}, retain {bool(message.retain)}"
        if message.topic.startswith("homeassistant/") and payload["device"]["name"] == "door":
            # Exact values: Home Assistant identifies an entity by its topic and ids.
            lines.add(f"{message.topic}: {delivery}")
            fields = payload | {f"device.{key}": value for key, value in payload.pop("device").items()}
            lines |= {f"{message.topic} {key} = {fields[key]}" for key in fields.keys() - {"device"}}
        elif message.topic.startswith("shop/"):
            name = re.sub(r"^(shop/\w+)/.*", r"\1/CAMERA", message.topic)
            lines |= {f"{name}: {delivery}"} | describe_values(name, [payload] if payload else [])
            if payload.get("camera") == _ESCAPED_CAMERA:
                lines.add(f"the camera {_ESCAPED_CAMERA} has the topic {message.topic}")
            if message.topic in ("shop/state/door", "shop/state/unplugged"):
                lines.add(f"{name} object = {payload['object']}")
    return lines


def _describe_state_files(state_directory):
    settings = json.loads((state_directory / "settings.json").read_text())
    lines = describe_values("settings.json", [settings])
    for entry in (state_directory / "trash").iterdir():
        lines |= {f"trash/ID/{path.name}" for path in entry.iterdir()}
        lines |= describe_values("trash/ID/removal.json", [json.loads((entry / "removal.json").read_text())])
    lines |= {re.sub(r"\d+", "N", f"pictures/{path.name}") for path in (state_directory / "pictures").iterdir()}
    with contextlib.closing(sqlite3.connect(state_directory / "unknowns.sqlite")) as database:
        for table in ("groups", "crops"):
            columns = database.execute("SELECT name, type FROM pragma_table_info(?)", (table,))
            lines |= {f"unknowns.sqlite {table}.{name}: {column_type}" for name, column_type in columns}
    return lines
