"""Home Assistant's MQTT discovery configs and entity states, for the MQTT sink."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

BIRTH_TOPIC = "homeassistant/status"

_MAX_STATE_LENGTH = 255
_DEVICE_HASH_LENGTH = 16


def create_discovery_configs(
    camera: str, *, state_topic: str, status_topic: str, availability_topic: str
) -> dict[str, bytes | str]:
    """Return the retained payload of each discovery topic that describes `camera`."""
    # Identifiers must be ASCII, and a camera name need not be.
    device_id = "fewsight_" + hashlib.sha256(state_topic.encode()).hexdigest()[:_DEVICE_HASH_LENGTH]
    entities = [
        ("object", "sensor", "Object", state_topic),
        ("unknown", "binary_sensor", "Unknown object", state_topic),
        ("unexpected", "binary_sensor", "Unexpected object", state_topic),
        ("status", "sensor", "Status", status_topic),
    ]
    configs: dict[str, bytes | str] = {}
    for json_key, component, display_name, topic in entities:
        is_binary = component == "binary_sensor"
        expression = f"'ON' if value_json.{json_key} else 'OFF'" if is_binary else f"value_json.{json_key}"
        config = {
            "name": display_name,
            "unique_id": f"{device_id}_{json_key}",
            "state_topic": topic,
            "value_template": "{{ " + expression + " }}",
            "availability_topic": availability_topic,
            "device": {"identifiers": [device_id], "name": camera, "manufacturer": "fewsight"},
        }
        if is_binary:
            config["device_class"] = "problem"
        configs[f"homeassistant/{component}/{device_id}_{json_key}/config"] = json.dumps(config)
    return configs


class HomeAssistantState:
    """Accumulates events into the set of objects that each camera has in view."""

    def __init__(self) -> None:
        self._last_events: dict[str, dict[int, Mapping[str, Any]]] = {}  # By camera, then by track.

    def apply_event(self, event: Mapping[str, Any]) -> None:
        events_by_track = self._last_events.setdefault(event["camera"], {})
        events_by_track[event["track"]] = event
        if event["event"] == "left":
            del events_by_track[event["track"]]
        if not events_by_track:
            del self._last_events[event["camera"]]

    def serialize_state(self, camera: str) -> str:
        events = self._last_events.get(camera, {}).values()
        # Home Assistant reserves the state "unknown".
        labels = ", ".join(event["label"] or "unidentified" for event in events)
        flags = {flag: any(event.get(flag) for event in events) for flag in ("unknown", "unexpected")}
        return json.dumps({"object": labels[:_MAX_STATE_LENGTH] or "nothing", **flags})
