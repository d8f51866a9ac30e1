"""A snapshot is a set of lines, each one property of an interface. A compatible version has all of them."""

import json
from pathlib import Path

SNAPSHOT_DIRECTORY = Path(__file__).with_name("snapshots")
DATA_DIRECTORY = Path(__file__).with_name("data")

# Other numbers, such as coordinates, may be serialized as either integers or floats.
_INTEGER_KEYS = {"seq", "track", "number", "group", "heartbeat", "trigger", "frame", "id", "sightings", "crops"}
_ENUM_KEYS = {"type", "event", "reason", "because", "status", "kind", "method", "stream", "test", "stage", "level"}
# Paths of maps whose keys are the user's names.
_NAME_MAP_SUFFIXES = (".views", ".cameras", ".regions", ".size_limits", ".regions.value", ".size_limits.value")
_SETTING_KEYS = ("value", "instead_of")  # In settings.json, between a setting and its map.
_JSON_TYPES = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string", bytes: "bytes"}


def describe_value(path, value, enum_keys=_ENUM_KEYS, key=None):
    """Return a line for the type of each leaf of `value`, and for the value of each leaf under `enum_keys`."""
    if isinstance(value, dict):
        lines = {f"{path}: object"}
        for child_key, child in value.items():
            is_user_name = path.endswith(_NAME_MAP_SUFFIXES) and child_key not in _SETTING_KEYS
            name = "*" if is_user_name else child_key
            lines |= describe_value(f"{path}.{name}", child, enum_keys, name)
        return lines
    if isinstance(value, list):
        return {f"{path}: array"}.union(*(describe_value(f"{path}[]", element, enum_keys) for element in value))
    if isinstance(value, str) and key in enum_keys:
        return {f"{path} = {json.dumps(value)}"}
    is_integer = type(value) is int and key in _INTEGER_KEYS
    return {f"{path}: {'integer' if is_integer else _JSON_TYPES[type(value)]}"}


def describe_values(name, values, enum_keys=_ENUM_KEYS):
    return set().union(*(describe_value(f"{name} $", value, enum_keys) for value in values))


def read_snapshot(name):
    return set((SNAPSHOT_DIRECTORY / f"{name}.txt").read_text("utf-8").splitlines())


def write_snapshot(name, lines):
    SNAPSHOT_DIRECTORY.mkdir(exist_ok=True)
    (SNAPSHOT_DIRECTORY / f"{name}.txt").write_text("".join(f"{line}\n" for line in sorted(lines)), "utf-8")


def assert_snapshot_holds(name, actual_lines):
    expected_lines = read_snapshot(name)
    assert expected_lines, f"snapshots/{name}.txt is empty"
    missing_lines = sorted(expected_lines - actual_lines)
    added_lines = sorted(actual_lines - expected_lines)[:40]
    assert not missing_lines, "\n  ".join(
        [f"removed or changed since snapshots/{name}.txt:", *missing_lines, "\nnew (allowed):", *added_lines]
    )
