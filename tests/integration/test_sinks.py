"""Sinks, against a real MQTT broker, a real HTTP server and files."""

import json
import logging
import signal
import socket
import subprocess
import sys
import threading

import jinja2
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fewsight
from fewsight.server.subprocess import reserve_ports, start_daemon
from fewsight.sinks.message import OutboundMessage
from fewsight.sinks.mqtt import MqttTopics
from fewsight.sinks.queue import MAX_QUEUED_BYTES, MAX_QUEUED_MESSAGES, BoundedMessageQueue
from fewsight.sinks.registry import SinkContext, SinkSettings, create_sink
from tests.helpers.peers import (
    MosquittoBroker,
    MqttRecorder,
    WebhookServer,
    get_labels,
    read_metric,
    render_jpeg,
    run_periodically,
    wait_until,
)

GEAR_JPEG, BOLT_JPEG, STAR_JPEG = map(render_jpeg, ("gear", "bolt", "star"))
SECRET = "s3cret"
PLUGIN_SINK_SOURCE = """
from fewsight.sinks.base import Sink
from fewsight.sinks.registry import SinkType

class PrintSink(Sink):
    def send(self, message):
        print(message.kind)

SINK_TYPE = SinkType("print", ("print",), "print://", lambda name, *_: PrintSink(name, include_results=False))
"""
REGISTRY_SCRIPT = """
import sys
import fewsight.sinks
from fewsight.sinks.message import OutboundMessage
from fewsight.sinks.registry import SinkSettings, create_sink

fewsight.sinks.__path__.append(sys.argv[1])
create_sink("new", SinkSettings("print://"), None).send(OutboundMessage("event", {}))
print(SinkSettings("mqtt://broker").kind, SinkSettings("http://till").kind, {"paho", "httpx2"} & set(sys.modules))
"""


def create_standalone_sink(destination, **settings):
    context = SinkContext(handle_command=lambda *_: None, get_camera_statuses=list)
    return create_sink("test", SinkSettings(destination, **settings), context)


def deliver_events(sink, event_count):
    for number in range(event_count):
        sink.enqueue(OutboundMessage("event", {"number": number}))
    threading.Thread(target=sink.run, daemon=True).start()
    wait_until(lambda: sink.sent + sink.lost == event_count)
    sink.close()


def wait_for_payloads(recorder, topic):
    return wait_until(lambda: recorder.get_payloads(topic))


def render_discovered_entities(recorder, camera_name):
    """Return the state of each discovered entity, rendered as Home Assistant would."""
    states = {}
    for topic in {topic for topic, _ in recorder.messages if topic.startswith("homeassistant/")}:
        config = recorder.get_payloads(topic)[-1]
        assert topic.split("/")[2] == config["unique_id"]
        assert config["unique_id"].isidentifier()
        assert (config["device"]["name"], config["availability_topic"]) == (camera_name, "shop/availability")
        state = wait_for_payloads(recorder, config["state_topic"])[-1]
        states[config["name"]] = jinja2.Template(config["value_template"]).render(value_json=state)
    return states


def send_mqtt_trigger(recorder, trigger_id, **overrides):
    """Publish a trigger command, and return its answers."""
    command = {"camera": "door", "trigger": trigger_id, "deadline_ms": 9000} | overrides
    recorder.client.publish("shop/trigger", json.dumps(command))
    topic = f"shop/answer/{command['camera']}"
    return wait_until(lambda: [answer for answer in recorder.get_payloads(topic) if answer["trigger"] == trigger_id])


def test_sinks_of_every_kind_receive_events_statuses_and_heartbeats(gallery, tmp_path):
    camera_name, topic_level = "a/#+ü\n", "a%2F%23%2Bü%0A"
    config_path = tmp_path / "config.toml"
    with MosquittoBroker(tmp_path).start() as broker, MqttRecorder(broker) as recorder, WebhookServer() as webhook:
        config_path.write_text(
            f'[sinks.till]\nto = "{webhook.url}"\nheaders.X-Key = "k"\n[sinks.log]\nto = "log.jsonl"\nresults = true'
        )
        with start_daemon("--gallery", gallery, "--config", config_path, "--sink", broker.url) as daemon:
            with fewsight.Camera(camera_name, daemon.lossless_endpoint) as camera:
                camera.send(STAR_JPEG, trigger=7)
                camera.send(STAR_JPEG)
            wait_until(lambda: webhook.get_delivered("status"))
            wait_for_payloads(recorder, f"shop/status/{topic_level}")
            wait_for_payloads(recorder, "shop/heartbeat")
            assert recorder.get_payloads("shop/availability")[-1] == "online"
            assert render_discovered_entities(recorder, camera_name) == {
                "Object": "unidentified",
                "Unknown object": "ON",
                "Unexpected object": "OFF",
                "Status": "online",
            }
        wait_until(lambda: recorder.get_payloads("shop/availability")[-1] == "offline")
    records = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    events, results, statuses, heartbeats = (
        [record for record in records if record["type"] == kind] for kind in ("event", "result", "status", "heartbeat")
    )
    assert [event["event"] for event in events] == ["appeared", "left"]
    assert events == webhook.get_delivered("event") == recorder.get_payloads(f"shop/event/{topic_level}")
    assert [result["seq"] for result in results] == [0, 1]
    triggered_results = results[:1]
    assert webhook.get_delivered("result") == recorder.get_payloads(f"shop/result/{topic_level}") == triggered_results
    assert statuses[0].items() >= {"camera": camera_name, "status": "online", "duplicate": False}.items()
    assert heartbeats[0] == webhook.get_delivered("heartbeat")[0]
    assert webhook.requests[0].headers["X-Key"] == "k"


def test_mqtt_sink_late_or_restarted_broker_loses_nothing(gallery, tmp_path):
    with (
        MosquittoBroker(tmp_path) as broker,
        start_daemon("--gallery", gallery, "--sink", broker.url.replace("//", f"//user:{SECRET}@")) as daemon,
        fewsight.Subscriber(daemon.results_address, events=False, timeout=20) as results,
        fewsight.Camera("door", daemon.live_endpoint) as camera,
        run_periodically(lambda: camera.send(GEAR_JPEG)),
    ):
        assert get_labels(next(results)) == ["gear"]
        for outage_index in range(2):
            wait_until(lambda: read_metric(daemon, "sink_up", sink="mqtt") == 0)
            with fewsight.Camera(f"outage {outage_index}", daemon.lossless_endpoint) as other_camera:
                other_camera.send(BOLT_JPEG)
            assert read_metric(daemon, "sink_queued") > 0
            daemon.process.send_signal(signal.SIGSTOP)  # So that the recorder subscribes before the daemon reconnects.
            with MqttRecorder(broker.start()) as recorder:
                daemon.process.send_signal(signal.SIGCONT)
                assert wait_for_payloads(recorder, f"shop/event/outage {outage_index}")[0]["label"] == "bolt"
                assert recorder.get_payloads("shop/availability") == ["online"]
                # The camera repeats one image, so it eventually becomes frozen.
                assert recorder.get_payloads("shop/status/door")[-1]["status"] in ("online", "frozen")
                assert [get_labels(answer) for answer in send_mqtt_trigger(recorder, outage_index)] == [["gear"]]
                if outage_index == 0:
                    broker.stop()
                    continue
                recorder.client.publish("shop/expect", json.dumps({"camera": "door", "expect": ["bolt"]}))
                assert send_mqtt_trigger(recorder, "switched")[0]["objects"][0]["because"] == "other label"
                assert send_mqtt_trigger(recorder, "late", camera="absent", deadline_ms=50)[0]["timed_out"]
                assert "deadline_ms" in send_mqtt_trigger(recorder, "invalid", deadline_ms=-1)[0]["error"]
                recorder.client.publish("shop/expect", rb'{"\ud800": "\ud800", "camera": "\ud800"}')
                assert "rejected" in wait_for_payloads(recorder, "shop/answer")[0]["error"]
                assert read_metric(daemon, "sink_lost_total") == 0
                assert SECRET not in daemon.log_path.read_text()
        with MqttRecorder(broker) as recorder:
            daemon.process.kill()
            wait_until(lambda: recorder.get_payloads("shop/availability")[-1:] == ["offline"])
            assert recorder.get_payloads("shop/status/door")[-1]["status"] != "silent"
            with start_daemon("--gallery", gallery, "--sink", broker.url):
                wait_until(lambda: recorder.get_payloads("shop/status/door")[-1]["status"] == "silent")


def test_sink_unresponsive_server_blocks_neither_frames_nor_exit(gallery, tmp_path):
    config_path = tmp_path / "config.toml"
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        port = unresponsive_server.getsockname()[1]
        config_path.write_text(f'[sinks.unresponsive]\nto = "http://127.0.0.1:{port}"\nresults = true')
        with (
            start_daemon("--gallery", gallery, "--config", config_path) as daemon,
            fewsight.Subscriber(daemon.results_address, events=False, timeout=20) as results,
            fewsight.Camera("door", daemon.lossless_endpoint) as camera,
        ):
            for _ in range(MAX_QUEUED_MESSAGES + 100):
                camera.send(b"x")
                assert "error" in next(results)
            assert read_metric(daemon, "sink_lost_total", sink="unresponsive") >= 99
            assert read_metric(daemon, "sink_queued") <= MAX_QUEUED_MESSAGES + 1
        assert daemon.process.returncode == 0


def test_webhook_sink_retries_only_transient_statuses_in_order():
    with WebhookServer([503, 429, 200, 404]) as webhook:
        deliver_events(sink := create_standalone_sink(webhook.url), 3)
    attempts = [(request.response_status, request.body["number"]) for request in webhook.requests]
    assert attempts == [(503, 0), (429, 0), (200, 0), (404, 1), (200, 2)]
    assert len({request.headers["Idempotency-Key"] for request in webhook.requests}) == 3
    assert (sink.sent, sink.lost, sink.is_up) == (2, 1, True)


def test_webhook_sink_padded_header_is_stripped_and_no_secret_is_logged(caplog):
    caplog.set_level(logging.DEBUG)
    with WebhookServer([403]) as webhook:
        url = webhook.url.replace("//", f"//user:{SECRET}@") + f"?token={SECRET}"
        deliver_events(create_standalone_sink(url, headers={" X-Token ": f"\t{SECRET} "}), 2)
    assert [request.headers["X-Token"] for request in webhook.requests] == [SECRET] * 2
    assert "403 Forbidden" in caplog.text
    assert SECRET not in caplog.text


def test_webhook_sink_connection_error_has_cause_and_no_secret():
    sink = create_standalone_sink(f"http://user:{SECRET}@127.0.0.1:{reserve_ports(1)[0]}/{SECRET}")
    with pytest.raises(OSError, match=r"^ConnectError: Connection refused$"):
        sink.send(OutboundMessage("event", {}))


def test_webhook_sink_request_that_cannot_be_built_is_not_retried(caplog):
    with WebhookServer() as webhook:
        deliver_events(sink := create_standalone_sink(f"{webhook.url}?token={SECRET * 20_000}"), 2)
    assert (sink.sent, sink.lost) == (0, 2)
    assert "the request is invalid" in caplog.text
    assert SECRET not in caplog.text


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        ({"X-Token": f"{SECRET}\n"}, "value of the header X-Token"),
        ({"X-Token": f"{SECRET}é"}, "value of the header X-Token"),
        ({f"Authorization: Bearer {SECRET}": ""}, "header name"),
        ({"": SECRET}, "header name"),
        ({"Content-Length": "1"}, "Content-Length"),
    ],
)
def test_sink_settings_invalid_header_raises_without_secret(headers, cause):
    with pytest.raises(ValueError, match=cause) as raised:
        SinkSettings("http://127.0.0.1/hook", headers=headers)
    assert SECRET not in str(raised.value)


def test_file_sink_rotated_directory_is_retried_until_recreated(tmp_path):
    log_directory = tmp_path / "logs"
    log_directory.mkdir()
    sink = create_standalone_sink(str(log_directory / "events.jsonl"))
    sink.send(OutboundMessage("result", {"trigger": b"\x01"}))
    log_directory.rename(tmp_path / "rotated")
    threading.Timer(0.3, log_directory.mkdir).start()
    deliver_events(sink, 2)
    assert json.loads((tmp_path / "rotated/events.jsonl").read_text()) == {"type": "result", "trigger": "01"}
    assert len((log_directory / "events.jsonl").read_text().splitlines()) == 2


def test_registry_new_module_adds_sink_and_imports_no_client_library(tmp_path):
    (tmp_path / "printer.py").write_text(PLUGIN_SINK_SOURCE)
    output = subprocess.check_output([sys.executable, "-c", REGISTRY_SCRIPT, tmp_path], text=True)
    assert output.splitlines() == ["event", "mqtt webhook set()"]


def test_message_queue_when_full_drops_untriggered_results_first():
    queue, large_result = BoundedMessageQueue(), OutboundMessage("result", {"objects": [{}] * 256})
    queue.put(OutboundMessage("event", {"number": 1}))
    for _ in range(1000):
        queue.put(large_result)
    assert len(queue) + queue.dropped_count == 1001
    assert (len(queue) - 1) * large_result.estimated_bytes <= MAX_QUEUED_BYTES
    assert queue.take(timeout_s=0).kind == "event"


@given(st.text(min_size=1), st.text(min_size=1))
def test_mqtt_topic_any_camera_name_is_one_unique_level(camera_name, other_name):
    topics = MqttTopics("shop")
    topic = topics.get_topic("event", camera_name)
    assert topic.count("/") == 2
    assert topic.isprintable()
    assert not set(topic) & set("+#")
    assert (topic == topics.get_topic("event", other_name)) == (camera_name == other_name)


@pytest.mark.parametrize(
    "url",
    [
        f"amqp://user:{SECRET}@localhost",
        f"mqtt://user:{SECRET}/x@localhost",
        f"mqtt://user:{SECRET}@localhost/a/#",
        f"mqtt:/user:{SECRET}@localhost",
        "http://",
    ],
)
def test_serve_invalid_sink_url_exits_without_password(url, gallery, cli):
    error_output = cli("serve", "--gallery", gallery, "--sink", url, status=1).stderr
    assert "--sink" in error_output
    assert SECRET not in error_output
