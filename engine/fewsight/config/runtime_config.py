"""Settings that change while the daemon runs, and their file `settings.json` in the state directory."""

import dataclasses
import json
import logging
from collections.abc import Collection, Mapping
from typing import Any

from fewsight.config.limits import MAX_CAMERAS
from fewsight.config.schema import CameraSettings, Region
from fewsight.config.settings import Settings
from fewsight.core.errors import FewsightError, check_format_version
from fewsight.utils.filesystem import write_atomically

FORMAT_VERSION = 1

# For each config key, its `value` and the configured value that it is `instead_of`.
Overrides = dict[str, dict[str, Any]]

log = logging.getLogger(__name__)


class RuntimeConfig:
    """`settings` is `configured` with the saved overrides. A later change of the config or a flag cancels an override.

    Not thread-safe.
    """

    def __init__(self, configured: Settings) -> None:
        assert configured.state
        self._configured, self._path = configured, configured.state.expanduser() / "settings.json"
        try:
            stored: Any = json.loads(self._path.read_bytes()) if self._path.exists() else {"version": FORMAT_VERSION}
            check_format_version(self._path, stored["version"], FORMAT_VERSION)
            self._global_overrides = _drop_outdated(stored.get("overall", {}), configured)
            self._camera_overrides = {
                name: _drop_outdated(overrides, configured.get_camera(name))
                for name, overrides in stored.get("cameras", {}).items()
            }
            self.settings = self._apply_overrides(self._global_overrides, self._camera_overrides)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise FewsightError(f"cannot read {self._path} ({error}); repair it, or delete it to reset it") from error
        if self.settings != configured:
            log.info("using the settings that were changed at runtime, from %s", self._path)

    def set_miss_cost(self, miss_cost: float) -> None:
        self._commit(_create_overrides({"miss_cost": miss_cost}, self._configured), self._camera_overrides)

    def update_cameras(self, names: Collection[str], values: Mapping[str, Any]) -> None:
        """`values` is JSON data for some of the fields of the API's `CameraUpdate`."""
        if values.get("find") and not values.get("regions"):
            values = {**values, "regions": {}}
        if values.get("regions"):
            values = {"lines": {}, **values}
        cameras = dict(self._camera_overrides)
        for name in names:
            cameras[name] = cameras.get(name, {}) | _create_overrides(values, self._configured.get_camera(name))
        if len(cameras) > MAX_CAMERAS:
            raise FewsightError(f"settings for more than {MAX_CAMERAS} cameras are over the limit")
        self._commit(self._global_overrides, cameras)

    def rename_class(self, old_label: str, new_label: str) -> None:
        def rename(label: str) -> str:
            return new_label if label == old_label else label

        for name, camera in self.settings.cameras.items():
            if camera.expect and old_label in camera.expect:
                self.update_cameras([name], {"expect": list(map(rename, camera.expect))})
            if old_label in camera.size_limits:
                size_limits = {rename(label): limits for label, limits in camera.size_limits.items()}
                self.update_cameras([name], {"size_limits": size_limits})

    def _commit(self, global_overrides: Overrides, camera_overrides: dict[str, Overrides]) -> None:
        try:
            settings = self._apply_overrides(global_overrides, camera_overrides)
        except ValueError as error:
            raise FewsightError(str(error)) from error
        stored = {"version": FORMAT_VERSION, "overall": global_overrides, "cameras": camera_overrides}
        write_atomically(self._path, json.dumps(stored, indent=1).encode())
        self._global_overrides, self._camera_overrides, self.settings = global_overrides, camera_overrides, settings

    def _apply_overrides(self, global_overrides: Overrides, camera_overrides: dict[str, Overrides]) -> Settings:
        cameras = dict(self._configured.cameras)
        for name, overrides in camera_overrides.items():
            if overrides:
                cameras[name] = _override_camera(self._configured.get_camera(name), overrides, self._configured.find)
        return dataclasses.replace(self._configured, cameras=cameras, **_get_values(global_overrides))


def apply_saved_settings(configured: Settings, camera: str | None) -> tuple[Settings, str]:
    """For `scan` and `Recognizer`: return the settings with a daemon's overrides, and the camera that applies."""
    settings = RuntimeConfig(configured).settings if configured.state else configured
    if camera is not None:
        if configured.cameras and camera not in settings.cameras:
            raise _create_camera_error(settings)
        return settings, camera
    names = configured.cameras or settings.cameras
    if len(names) <= 1:
        return settings, next(iter(names), "")
    if configured.cameras:
        raise _create_camera_error(settings)
    log.warning("no camera's saved settings apply; to use some, choose with --camera: %s", ", ".join(names))
    return settings, ""


def to_json_data(value: Any) -> Any:
    return json.loads(json.dumps(value, default=dataclasses.asdict))


def _create_camera_error(settings: Settings) -> FewsightError:
    return FewsightError(f"choose one of the config's cameras with --camera: {', '.join(settings.cameras)}")


def _override_camera(camera: CameraSettings, overrides: Overrides, default_find: str) -> CameraSettings:
    values = _get_values(overrides)
    regions = camera.regions
    if "regions" in values:
        regions = {name: Region(**region) for name, region in values.pop("regions").items()}
    camera = camera.replace_detection(values.pop("find", camera.find), regions)
    if (camera.find or default_find) == "frame":
        values["ignore"] = []
    return dataclasses.replace(camera, **values)


def _get_values(overrides: Overrides) -> dict[str, Any]:
    return {key: override["value"] for key, override in overrides.items()}


def _create_overrides(values: Mapping[str, Any], configured: object) -> Overrides:
    return {key: to_json_data({"value": v, "instead_of": getattr(configured, key)}) for key, v in values.items()}


def _drop_outdated(overrides: Overrides, configured: object) -> Overrides:
    return {key: o for key, o in overrides.items() if o["instead_of"] == to_json_data(getattr(configured, key))}
