"""The MQTT sink: publishes messages to a broker, and receives commands from it."""

import contextlib
import json
import logging
import secrets
import socket
import ssl
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote, urlsplit

from fewsight.config.limits import MAX_CAMERAS, MAX_NAME_BYTES
from fewsight.sinks import home_assistant
from fewsight.sinks.base import Sink
from fewsight.sinks.message import OutboundMessage
from fewsight.sinks.registry import INVALID_URL_MESSAGE, SinkContext, SinkSettings, SinkType, validate_url

if TYPE_CHECKING:
    from paho.mqtt.client import Client, MQTTMessage
    from paho.mqtt.reasoncodes import ReasonCode

_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
_KEEPALIVE_S = 5  # The broker publishes the last will after 1.5 times this interval.
_MAX_IN_FLIGHT_MESSAGES = 64
_BROKER_TIMEOUT_S = 1.0
_AT_LEAST_ONCE = 1  # The QoS level.
_COMMANDS = ("trigger", "expect")
_CLIENT_ID_RANDOM_BYTES = 7  # Brokers need to accept only 23 letters and digits.
_UNTRUSTED_ISSUER_CODES = (2, 18, 19, 20, 21)  # OpenSSL's X509_V_ERR values for a self-signed or incomplete chain.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MqttTopics:
    prefix: str

    @property
    def availability(self) -> str:
        return self.get_topic("availability")

    def get_topic(self, kind: str, camera: str | None = None) -> str:
        """Return PREFIX/KIND[/CAMERA], with `camera` percent-encoded so that it is one valid topic level."""
        if camera is None:
            return f"{self.prefix}/{kind}"
        level = "".join(
            quote(character, safe="") if character in "/+#%" or not character.isprintable() else character
            for character in camera
        )
        return f"{self.prefix}/{kind}/{level}"


class MqttSink(Sink):
    def __init__(self, name: str, settings: SinkSettings, context: SinkContext) -> None:
        super().__init__(name, include_results=settings.results)
        self._context = context
        self._topics = MqttTopics(unquote(urlsplit(settings.to).path).strip("/") or f"fewsight/{socket.gethostname()}")
        self._is_discovery_enabled = settings.home_assistant
        self._home_assistant_state = home_assistant.HomeAssistantState()
        self._stale_statuses: deque[Mapping[str, Any]] = deque(maxlen=MAX_CAMERAS)
        self._state_changed = threading.Condition()  # Guards the next three attributes.
        self._in_flight_count = 0
        self._is_connected = self._is_resending = False
        self._has_broker_responded = False
        self._republish_requested = threading.Event()
        self._connection_error = "no connection to the broker"
        self._client = self._create_client(settings.to)

    def run(self) -> None:
        self._client.loop_start()
        super().run()

    def send(self, message: OutboundMessage) -> None:
        self.run_maintenance()
        camera = message.message.get("camera")
        if message.kind == "status":
            self._publish_status(message.message)
        else:
            self._publish(self._topics.get_topic(message.kind, camera), message.to_json())
        if message.kind == "event" and self._is_discovery_enabled:
            self._home_assistant_state.apply_event(message.message)
            state = self._home_assistant_state.serialize_state(message.message["camera"])
            self._publish(self._topics.get_topic("state", camera), state, retain=True)

    def flush(self) -> None:
        with self._state_changed:
            self._wait_for_broker(lambda: not self._in_flight_count)

    def run_maintenance(self) -> None:
        """Republish the retained topics, which a restarted broker or Home Assistant may have lost."""
        if not self._republish_requested.is_set():
            return
        self._republish_requested.clear()
        try:
            self._publish(self._topics.availability, "online", retain=True)
            statuses = [*self._stale_statuses, *self._context.get_camera_statuses()]
            for status in {status["camera"]: status for status in statuses}.values():
                self._publish_status(status)
        except OSError:
            self._republish_requested.set()
            raise

    def release_resources(self) -> None:
        if self._client.is_connected():
            delivery = self._client.publish(self._topics.availability, "offline", qos=_AT_LEAST_ONCE, retain=True)
            delivery.wait_for_publish(_BROKER_TIMEOUT_S)
        self._client.disconnect()
        self._client.loop_stop()

    def _create_client(self, url: str) -> "Client":
        from paho.mqtt.client import Client
        from paho.mqtt.enums import CallbackAPIVersion

        url_parts = urlsplit(url)
        # With an id, a reconnection replaces the old connection, whose will would otherwise follow `online`.
        client = Client(CallbackAPIVersion.VERSION2, f"fewsight{secrets.token_hex(_CLIENT_ID_RANDOM_BYTES)}")
        client.on_connect = self._on_connect
        # paho calls this while it handles the exception, which it does not pass on.
        client.on_connect_fail = lambda *_: self._set_connection_error(_describe_connect_error(sys.exc_info()[1]))
        client.on_disconnect = self._on_disconnect
        client.on_message = self._on_message
        client.on_publish = self._on_publish
        client.on_socket_open = self._on_socket_open
        client.max_inflight_messages_set(_MAX_IN_FLIGHT_MESSAGES)
        client.reconnect_delay_set(min_delay=1, max_delay=4)
        client.will_set(self._topics.availability, "offline", qos=_AT_LEAST_ONCE, retain=True)
        if url_parts.username:
            client.username_pw_set(unquote(url_parts.username), unquote(url_parts.password or ""))
        if url_parts.scheme == "mqtts":
            client.tls_set()
        client.connect_async(url_parts.hostname or "", url_parts.port or _DEFAULT_PORTS[url_parts.scheme], _KEEPALIVE_S)
        return client

    def _publish(self, topic: str, payload: bytes | str, *, retain: bool = False) -> None:
        with self._state_changed:
            # paho buffers unacknowledged messages without a limit. After a reconnection it resends them, and a new
            # message could overtake them.
            self._wait_for_broker(
                lambda: (
                    self._is_connected and not self._is_resending and self._in_flight_count < _MAX_IN_FLIGHT_MESSAGES
                )
            )
            self._in_flight_count += 1
        self._client.publish(topic, payload, qos=_AT_LEAST_ONCE, retain=retain)

    def _wait_for_broker(self, is_ready: Callable[[], bool]) -> None:
        if not self._state_changed.wait_for(is_ready, _BROKER_TIMEOUT_S):
            raise OSError("the broker does not acknowledge messages" if self._is_connected else self._connection_error)

    def _set_connection_error(self, message: str) -> None:
        if message != self._connection_error and not self.is_up:  # The base class logs only an outage's first error.
            log.warning("the sink %s is still down: %s", self.name, message)
        self._connection_error = message

    def _publish_status(self, status: Mapping[str, Any]) -> None:
        camera = status["camera"]
        status_topic, state_topic = self._topics.get_topic("status", camera), self._topics.get_topic("state", camera)
        payloads: dict[str, bytes | str] = {status_topic: OutboundMessage("status", status).to_json()}
        if self._is_discovery_enabled:
            discovery_configs = home_assistant.create_discovery_configs(
                camera, state_topic=state_topic, status_topic=status_topic, availability_topic=self._topics.availability
            )
            payloads = {**discovery_configs, **payloads}
            payloads[state_topic] = self._home_assistant_state.serialize_state(camera)
        for topic, payload in payloads.items():
            # An empty payload deletes a retained message.
            self._publish(topic, "" if status["status"] == "forgotten" else payload, retain=True)

    def _on_connect(
        self, client: "Client", _userdata: object, _flags: object, reason_code: "ReasonCode", _properties: object
    ) -> None:
        self._has_broker_responded = True
        if reason_code.is_failure:
            self._set_connection_error(f"the broker rejected the connection: {reason_code}")
            return
        client.subscribe([(self._topics.get_topic(command), _AT_LEAST_ONCE) for command in _COMMANDS])
        client.subscribe(self._topics.get_topic("status") + "/+")
        client.subscribe(self._topics.availability)
        if self._is_discovery_enabled:
            client.subscribe(home_assistant.BIRTH_TOPIC)
        self._republish_requested.set()
        with self._state_changed:
            self._is_connected, self._is_resending = True, self._in_flight_count > 0
            self._state_changed.notify_all()

    def _on_socket_open(self, _client: "Client", _userdata: object, connection: Any) -> None:
        self._has_broker_responded = False
        # Nagle's algorithm would delay a trigger's answer by up to 40 ms.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _on_disconnect(self, *_: object) -> None:
        if self._is_connected:
            self._connection_error = "lost the connection to the broker"
        elif not self._has_broker_responded:
            self._set_connection_error(
                "the broker did not answer the connection request; it may require mqtts:// or a client certificate"
            )
        with self._state_changed:
            self._is_connected = False

    def _on_publish(self, *_: object) -> None:
        with self._state_changed:
            self._in_flight_count -= 1
            self._is_resending &= self._in_flight_count > 0
            self._state_changed.notify_all()

    def _on_message(self, _client: "Client", _userdata: object, message: "MQTTMessage") -> None:
        if message.topic == home_assistant.BIRTH_TOPIC:
            if message.payload == b"online":
                self._republish_requested.set()
        elif message.topic == self._topics.availability:
            if message.payload == b"offline" and not message.retain:  # The will of an earlier daemon's connection.
                self._republish_requested.set()
        elif message.topic.startswith(self._topics.get_topic("status") + "/"):
            if message.retain:
                self._expire_retained_status(bytes(message.payload))
        elif not message.retain:  # The broker repeats a retained command on every connection.
            self._context.handle_command(message.topic.rpartition("/")[2], bytes(message.payload))

    def _expire_retained_status(self, payload: bytes) -> None:
        """Mark a camera of an earlier run as `silent`, or the broker would report it `online` indefinitely."""
        with contextlib.suppress(ValueError, LookupError, TypeError):
            status = json.loads(payload)
            camera = str(status["camera"]).encode()[:MAX_NAME_BYTES].decode()
            is_current = any(current["camera"] == camera for current in self._context.get_camera_statuses())
            if status["status"] != "silent" and not is_current:
                self._stale_statuses.append(status | {"camera": camera, "status": "silent", "time": time.time()})
                self._republish_requested.set()


def _describe_connect_error(error: BaseException | None) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        is_untrusted = error.verify_code in _UNTRUSTED_ISSUER_CODES
        remedy = ". For a private certificate authority, set SSL_CERT_FILE to its certificate" if is_untrusted else ""
        return f"the broker's TLS certificate was rejected: {error.verify_message.rstrip('.')}{remedy}"
    if isinstance(error, ssl.SSLError | ConnectionResetError):
        cause = getattr(error, "reason", None) or error.strerror
        return f"the TLS handshake with the broker failed ({cause}); check that its port uses TLS"
    return f"no connection to the broker: {getattr(error, 'strerror', None) or 'timed out'}"


def _validate_settings(settings: SinkSettings) -> None:
    validate_url(settings.to)
    url_parts = urlsplit(settings.to)
    # An unescaped / ? or # in the password ends the authority early, so the wrong host would be contacted.
    if settings.to.count("@") > url_parts.netloc.count("@"):
        raise ValueError(INVALID_URL_MESSAGE)
    if set("+#") & set(unquote(url_parts.path)) or "#" in settings.to:
        raise ValueError("an MQTT topic cannot contain + or #")


SINK_TYPE = SinkType(
    kind="mqtt",
    schemes=tuple(_DEFAULT_PORTS),
    usage="mqtt://HOST, mqtts://HOST",
    create=MqttSink,
    validate=_validate_settings,
)
