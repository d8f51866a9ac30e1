"""The MQTT and webhook sinks against real servers that reconnect, use TLS, or ask for a delay."""

import contextlib
import getpass
import shutil
import socket
import subprocess
import threading

import pytest

from fewsight.sinks import webhook
from fewsight.sinks.message import OutboundMessage
from fewsight.sinks.registry import SinkContext, SinkSettings, create_sink
from tests.helpers.peers import MosquittoBroker, MqttRecorder, WebhookServer, wait_until


def create_event(event_id):
    return OutboundMessage("event", {"camera": "door", "event": "left", "id": event_id, "time": 1.5})


def open_sink(url):
    return create_sink("test", SinkSettings(url, home_assistant=False), SinkContext(lambda *_: None, list))


@contextlib.contextmanager
def run_sink(url):
    sink = open_sink(url)
    threading.Thread(target=sink.run, daemon=True).start()
    with contextlib.closing(sink):
        yield sink


def create_answer(number):
    return OutboundMessage("answer", {"camera": "door", "trigger": number})


class TcpProxy(contextlib.AbstractContextManager):
    """Forwards connections. It can drop their data, and cut a client while its upstream connection stays open."""

    def __init__(self, upstream_port):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port, self.clients, self._upstreams, self.drops_data = self._listener.getsockname()[1], [], [], False
        threading.Thread(target=self._accept_clients, args=(upstream_port,), daemon=True).start()

    def __exit__(self, *_):
        for connection in (self._listener, *self.clients, *self._upstreams):
            with connection, contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _accept_clients(self, upstream_port):
        with contextlib.suppress(OSError):
            while True:
                self.clients.append(self._listener.accept()[0])
                self._upstreams.append(socket.create_connection(("127.0.0.1", upstream_port)))
                pair = self.clients[-1], self._upstreams[-1]
                for arguments in (pair, pair[::-1]):
                    threading.Thread(target=self._forward_bytes, args=arguments, daemon=True).start()

    def _forward_bytes(self, source, destination):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if not self.drops_data:
                    destination.sendall(data)


def test_mqtt_sink_reconnection_keeps_order_and_ends_online(tmp_path):
    with (
        MosquittoBroker(tmp_path).start() as broker,
        MqttRecorder(broker) as recorder,
        TcpProxy(broker.port) as proxy,
        run_sink(f"mqtt://127.0.0.1:{proxy.port}/shop") as sink,
    ):
        wait_until(lambda: recorder.get_payloads("shop/availability") == ["online"])
        proxy.drops_data = True
        for number in range(10):
            sink.enqueue(create_answer(number))
        wait_until(lambda: sink.sent == 10)
        with pytest.raises(OSError, match="does not acknowledge"):
            sink.flush()
        proxy.clients[0].shutdown(socket.SHUT_RDWR)
        proxy.drops_data = False
        for number in range(10, 100):
            sink.enqueue(create_answer(number))
        wait_until(lambda: len(recorder.get_payloads("shop/answer/door")) >= 100)
        assert [answer["trigger"] for answer in recorder.get_payloads("shop/answer/door")] == list(range(100))
        # The broker has already replaced the half-open connection, so no will can follow.
        wait_until(lambda: recorder.get_payloads("shop/availability") == ["online", "offline", "online"])

        recorder.client.publish("shop/availability", "offline", qos=1, retain=True)  # As an earlier daemon's will.
        wait_until(lambda: recorder.get_payloads("shop/availability")[3:] == ["offline", "online"])


@pytest.fixture(scope="module")
def tls_broker(tmp_path_factory):
    """A broker whose self-signed certificate is for the name localhost, and that certificate's path."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    directory = tmp_path_factory.mktemp("tls")
    certificate_path, key_path = directory / "certificate.pem", directory / "key.pem"
    options = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=broker -addext"
    command = ["openssl", *options.split(), "subjectAltName=DNS:localhost", "-keyout", key_path, "-out"]
    subprocess.run([*command, certificate_path], check=True, capture_output=True)
    config = f"certfile {certificate_path}\nkeyfile {key_path}\nuser {getpass.getuser()}\n"
    with MosquittoBroker(directory, config).start() as broker:
        yield broker, certificate_path


def test_mqtt_sink_trusted_certificate_delivers(tls_broker, monkeypatch):
    broker, certificate_path = tls_broker
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate_path))
    with run_sink(f"mqtts://localhost:{broker.port}/shop") as sink:
        sink.enqueue(create_answer(1))
        wait_until(lambda: sink.sent == 1)
        sink.flush()  # It returns only after the broker's acknowledgement.


def test_mqtt_sink_tls_failure_logs_its_cause(tls_broker, tmp_path, monkeypatch, caplog):
    broker, certificate_path = tls_broker
    with contextlib.ExitStack() as stack:
        plain_broker = stack.enter_context(MosquittoBroker(tmp_path).start())
        sinks = [open_sink(f"mqtts://user:secret@localhost:{broker.port}")]
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate_path))
        urls = f"mqtts://127.0.0.1:{broker.port}", f"mqtts://localhost:{plain_broker.port}", broker.url
        for sink in (*sinks, *map(open_sink, urls)):
            threading.Thread(target=sink.run, daemon=True).start()
            stack.callback(sink.close)
            sink.enqueue(OutboundMessage("heartbeat", {"heartbeat": 1}))
        causes = ["set SSL_CERT_FILE", "certificate is not valid for '127.0.0.1'", "port uses TLS", "require mqtts://"]
        wait_until(lambda: all(cause in caplog.text for cause in causes), 10)
    assert "secret" not in caplog.text


def test_webhook_sink_retry_after_delays_every_request():
    with WebhookServer([429, 503], {"Retry-After": "1"}) as server, run_sink(server.url) as sink:
        sink.enqueue(OutboundMessage("heartbeat", {"heartbeat": 1}))
        sink.enqueue(create_answer(1))
        wait_until(lambda: server.get_delivered("answer"))
    first, second, third = server.arrival_times
    assert min(second - first, third - second) >= 1


@pytest.mark.parametrize(
    ("headers", "expected_s"),
    [
        ({"retry-after": " 120 "}, 120),
        ({"retry-after": "9" * 400}, 3600),
        ({"retry-after": "Thu, 07 Jan 2027 06:00:30 GMT", "date": "Thu, 07 Jan 2027 06:00:00 GMT"}, 30),
        ({"retry-after": "Thu Jan  7 06:00:30 2027", "date": "Thursday, 07-Jan-27 06:00:00 GMT"}, 30),
        ({"retry-after": "Thu, 01 Jan 1998 00:00:00 GMT"}, 0),
        *[({"retry-after": value}, None) for value in ("", "-5", "soon", "nan")],
    ],
)
def test_parse_retry_after_any_form_gives_bounded_delay(headers, expected_s):
    assert webhook._parse_retry_after(headers) == expected_s


def test_webhook_sink_event_has_same_idempotency_key_after_restart():
    with WebhookServer() as server:
        for event_id in (1000, 1000, 2000):
            sink = open_sink(server.url)
            sink.send(create_event(event_id))
            sink.release_resources()
    first, repeated, other = (request.headers["Idempotency-Key"] for request in server.requests)
    assert first == repeated != other
