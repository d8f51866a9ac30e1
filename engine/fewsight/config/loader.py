"""Read the TOML file of cameras, stations, sinks and retention limits."""

import dataclasses
import difflib
import json
import re
from pathlib import Path
from typing import Any, Literal

import pydantic
import tomli

from fewsight.config.detector import DetectorConfig
from fewsight.config.limits import MAX_NAME_BYTES
from fewsight.config.retention import RetentionSettings
from fewsight.config.schema import CameraSettings, Region, StationSettings, is_detector_file
from fewsight.core.errors import FewsightError
from fewsight.sinks.registry import SinkSettings

_TABLES: dict[str, Any] = {"cameras": CameraSettings, "stations": StationSettings, "sinks": SinkSettings}
_SECRETS = re.compile(r"(?<=://).*|(?<=headers).*|(?<=Authorization).*")
_EXAMPLES = {
    "box": "[10, 20, 110, 220]",
    "mask": "[[0, 0], [90, 0], [0, 60]]",
    "ignore": "[[[0, 0], [90, 0], [0, 60]]]",
    "expect": '["M6 bolt", "M6 nut"]',
    "size": "[1280, 720]",
    "input_size": "[640, 640]",
    "source": '"rtsp://camera/stream"',
}
_ENTRY_EXAMPLES = {"size_limits": "[80, 110]", "lines": "[[320, 0], [320, 480]]"}


class _ConfigFile(pydantic.BaseModel, extra="forbid", allow_inf_nan=False):
    version: Literal[1] = 1
    cameras: dict[str, CameraSettings] = {}
    stations: dict[str, StationSettings] = {}
    sinks: dict[str, SinkSettings] = {}
    retention: RetentionSettings | None = None


def read_config(path: str | Path) -> dict[str, Any]:
    """Return `cameras`, `stations`, `sinks` and `retention`."""
    try:
        document = tomli.loads(Path(path).expanduser().read_text("utf-8-sig"))
        config = _ConfigFile.model_validate(document)
    except OSError as error:
        raise FewsightError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise FewsightError(f"{path} is not UTF-8; save it with that encoding") from error
    except tomli.TOMLDecodeError as error:
        line = _SECRETS.sub("...", error.doc.split("\n")[error.lineno - 1].strip())
        is_bare_name = re.match(r"\[[^\"']*[^\w.\[\]\"'-]", line, re.ASCII)
        hint = '. A name with spaces or accents needs quotes, as in [cameras."tür 1"]' if is_bare_name else ""
        raise FewsightError(f"{path} is not valid TOML: {error}: {line[:80]!r}{hint}") from error
    except pydantic.ValidationError as error:
        messages = dict.fromkeys(_format_validation_error(details, document) for details in error.errors())
        raise FewsightError("\n  ".join([f"in {path}:", *messages])) from error
    _check_names(path, config)
    directory = Path(path).expanduser().parent  # Relative paths start here.
    return {
        "cameras": {name: _resolve_camera_paths(directory, camera) for name, camera in config.cameras.items()},
        "stations": config.stations,
        "sinks": {name: _resolve_sink_path(directory, sink) for name, sink in config.sinks.items()},
        "retention": config.retention,
    }


def _check_names(path: str | Path, config: _ConfigFile) -> None:
    members = [camera for station in config.stations.values() for camera in station.cameras]
    for name in (*config.cameras, *config.stations, *members):
        if not 0 < len(name.encode()) <= MAX_NAME_BYTES:
            raise FewsightError(f"in {path}: the name {name[:40]!r} must have 1 to {MAX_NAME_BYTES} bytes")
        if members.count(name) > 1:
            raise FewsightError(f"in {path}: the camera {name!r} is in two stations; keep it in one")
        if name in config.stations and (name in config.cameras or name in members):
            raise FewsightError(f"in {path}: {name!r} names both a station and a camera; rename one")


def _resolve_camera_paths(directory: Path, camera: CameraSettings) -> CameraSettings:
    find, source = camera.find, camera.source
    if find and is_detector_file(find):
        find = str(directory / Path(find).expanduser())
    if isinstance(source, str) and "://" not in source and not source.isdecimal():
        source = str(directory / Path(source).expanduser())
    return dataclasses.replace(camera, find=find, source=source)


def _resolve_sink_path(directory: Path, sink: SinkSettings) -> SinkSettings:
    return dataclasses.replace(sink, to=str(directory / Path(sink.to).expanduser())) if sink.kind == "file" else sink


def _format_validation_error(details: Any, document: dict[str, Any]) -> str:
    """Return the key, its value and the remedy."""
    keys: list[str] = []
    value: Any = document
    for key in details["loc"]:
        if not isinstance(value, dict) or key not in value:
            break
        keys.append(key)
        value = value[key]
    name = ".".join(key if re.fullmatch(r"[\w-]+", key) else json.dumps(key) for key in keys)
    if details["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        table = {2: RetentionSettings, 3: _TABLES.get(keys[0]), 4: DetectorConfig, 5: Region}.get(len(keys))
        valid_keys = [field.name for field in dataclasses.fields(table)] if table else list(_ConfigFile.model_fields)
        suggestions = difflib.get_close_matches(keys[-1].lower(), valid_keys, 1)
        return f"{name} is not a setting; " + (
            f"did you mean {suggestions[0]}?" if suggestions else f"here you can set: {', '.join(valid_keys)}"
        )
    if keys == ["version"]:
        is_newer = isinstance(value, int) and value > 1
        remedy = "this fewsight reads version 1; upgrade it" if is_newer else "write version = 1"
    elif details["type"] == "missing" and isinstance(value, dict):
        remedy = f"it needs {details['loc'][-1]}"
    elif details["type"] == "value_error":
        remedy = str(details["ctx"]["error"])
    elif details["type"] in ("dict_type", "dataclass_type"):
        has_subtables = details["type"] == "dict_type" and keys[-1] not in _ENTRY_EXAMPLES
        remedy = f"write a table, such as [{name}{'.NAME' * has_subtables}]"
    elif len(keys) == 4 and keys[2] in _ENTRY_EXAMPLES:
        remedy = f"write it like {_ENTRY_EXAMPLES[keys[2]]}"
    else:
        remedy = (
            f"write it like {_EXAMPLES[keys[-1]]}" if keys[-1] in _EXAMPLES else details["msg"].replace("Input", "it")
        )
    value_text = json.dumps(value, default=str)
    return (
        f"{name}: {remedy}" if keys[0] == "sinks" or "://" in value_text else f"{name} = {value_text[:120]}: {remedy}"
    )
