"""All settings of a pipeline, whichever interface runs it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fewsight.config.detector import NO_OVERRIDES, DetectorConfig
from fewsight.config.model import ModelConfig
from fewsight.config.retention import RetentionSettings
from fewsight.config.schema import CameraSettings, StationSettings
from fewsight.core.anomaly import DEFAULT_ANOMALY_THRESHOLD, check_anomaly_threshold
from fewsight.core.errors import FewsightError
from fewsight.sinks.registry import SinkSettings

_DEFAULT_CAMERA = CameraSettings()


@dataclass(frozen=True)
class Settings:
    """`find` and `detector` apply to cameras without their own. Without `state`, nothing is stored."""

    gallery: Path
    model: ModelConfig = field(default_factory=ModelConfig)
    find: str = "frame"
    cameras: Mapping[str, CameraSettings] = field(default_factory=dict)
    state: Path | None = None
    miss_cost: float = 1.0
    calibrator: str | Path | None = None
    gate: bool = True
    stations: Mapping[str, StationSettings] = field(default_factory=dict)
    sinks: Mapping[str, SinkSettings] = field(default_factory=dict)
    detector: DetectorConfig = NO_OVERRIDES
    retention: RetentionSettings | None = None
    inspect: bool = False
    anomaly_threshold: float = DEFAULT_ANOMALY_THRESHOLD
    unknown_threshold: float = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "unknown_threshold", compute_unknown_threshold(self.miss_cost))
        check_anomaly_threshold(self.anomaly_threshold)
        for name, camera in self.cameras.items():
            if camera.ignore and (camera.find or self.find) == "frame":
                raise FewsightError(f'cameras.{name}.ignore needs a detector, such as find = "objects"')

    def get_camera(self, name: str) -> CameraSettings:
        return self.cameras.get(name, _DEFAULT_CAMERA)

    def get_camera_names(self, name: str) -> list[str]:
        """Return the cameras of the station `name`, or else `name` itself."""
        station = self.stations.get(name)
        return station.cameras if station else [name]

    def is_inspected(self, camera: CameraSettings) -> bool:
        return self.inspect if camera.inspect is None else camera.inspect

    def get_miss_cost(self, name: str) -> float:
        """Return that of a camera, or the highest among the cameras of the station `name`."""
        return max(self.get_camera(camera).miss_cost or self.miss_cost for camera in self.get_camera_names(name))

    def get_unknown_threshold(self, name: str) -> float:
        """`name` is a camera or a station."""
        return compute_unknown_threshold(self.get_miss_cost(name))


def load_config_fields(path: str | Path | None) -> dict[str, Any]:
    """Return the fields of `Settings` that a config file sets."""
    if path is None:
        return {}
    from fewsight.config.loader import read_config  # Pydantic is slow to import.

    return read_config(path)


def compute_unknown_threshold(miss_cost: float) -> float:
    """Return the unknown score with the least expected cost, if a missed unknown costs `miss_cost` false unknowns."""
    if not (math.isfinite(miss_cost) and miss_cost > 0):
        raise FewsightError(f"the miss cost is {miss_cost}; it must be above 0 (1 weighs both errors equally)")
    return 1 / (1 + miss_cost)
