"""How to run an ONNX detector. Field names are the keys of a camera's `detector` table in the config file."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

from fewsight.config.model import Preprocessing
from fewsight.core.errors import FewsightError, check_format_version

LayoutName = Literal[
    "fewsight",
    "yolov5",
    "yolov8",
    "yolo-end2end",
    "yolox",
    "yolox-decoded",
    "detr",
    "detr-sigmoid",
    "rtdetr",
    "rtdetr-ultralytics",
]
ResizeMode = Literal["letterbox", "pad", "stretch", "fill"]

METADATA_KEY = "fewsight.detector"
_METADATA_VERSION = 1
_MAX_INPUT_SIDE = 4096


class DetectorConfigError(FewsightError, ValueError):
    """Also a ValueError, so that the config loader reports it with its key."""


@dataclass(frozen=True)
class DetectorConfig:
    """Overrides for an ONNX detector. A field that is None takes the file's value, or else the layout's default.

    Attributes:
        layout: The meaning of the outputs.
        input_size: (width, height), for a graph with a dynamic size.
        resize: "letterbox" keeps the aspect ratio and centers the frame, "pad" puts it at the top left, and
            "stretch" ignores the aspect ratio. "fill" transposes a frame to the input's orientation, stretches it by a
            limited factor, and pads the rest.
        mean, std: The input is `(pixel / 255 - mean) / std`. One value for each channel, or one for all.
        channel_order: That of the graph's input.
        threshold: The minimum score of a box that starts a track.
        nms_iou: A box is suppressed if its IoU with a box of a higher score, of any class, is above this.
        labels: The class names, by index.
        classes: The names of the classes to keep.
    """

    layout: LayoutName | None = None
    input_size: tuple[int, int] | None = None
    resize: ResizeMode | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    channel_order: Literal["rgb", "bgr"] | None = None
    threshold: float | None = None
    nms_iou: float | None = None
    labels: tuple[str, ...] | None = None
    classes: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        for name in ("input_size", "mean", "std", "labels", "classes"):
            if (value := getattr(self, name)) is not None:
                if not isinstance(value, list | tuple) or not value:
                    raise DetectorConfigError(f"the detector's {name} must be a non-empty list, got {value!r}")
                object.__setattr__(self, name, tuple(value))  # Hashable, because it is a cache key.
        for name, choices in (("layout", get_args(LayoutName)), ("resize", get_args(ResizeMode))):
            if (value := getattr(self, name)) not in (None, *choices):
                raise DetectorConfigError(f"the detector's {name} is {value!r}; use one of {', '.join(choices)}")
        for name in ("threshold", "nms_iou"):
            if (value := getattr(self, name)) is not None and not 0 < value <= 1:
                raise DetectorConfigError(f"the detector's {name} must be above 0 and at most 1, got {value}")
        if (size := self.input_size) and (len(size) != 2 or not all(1 <= side <= _MAX_INPUT_SIDE for side in size)):
            raise DetectorConfigError(
                f"the detector's input_size must be a width and a height from 1 to {_MAX_INPUT_SIDE}, got {list(size)}"
            )
        try:
            create_preprocessing(self)
        except FewsightError as error:
            raise DetectorConfigError(f"in the detector's settings, {error}") from error


def create_preprocessing(config: DetectorConfig) -> Preprocessing:
    return Preprocessing(config.mean or (0,), config.std or (1,), config.input_size, config.channel_order or "rgb")


def get_set_fields(config: DetectorConfig) -> dict[str, Any]:
    return {name: value for name, value in asdict(config).items() if value is not None}


def merge_detector_configs(*configs: DetectorConfig) -> DetectorConfig:
    """Return each field's last value that is not None."""
    return DetectorConfig(**{name: value for config in configs for name, value in get_set_fields(config).items()})


def encode_detector_config(config: DetectorConfig) -> dict[str, str]:
    """Return the ONNX metadata property that stores a file's defaults."""
    return {METADATA_KEY: json.dumps({"version": _METADATA_VERSION, **get_set_fields(config)})}


def decode_detector_config(properties: Mapping[str, str]) -> DetectorConfig:
    """Parse ONNX metadata properties. Every field is None if they lack the key."""
    try:
        fields = dict(json.loads(properties.get(METADATA_KEY, "{}")))
        check_format_version("the detector's metadata", fields.pop("version", 1), _METADATA_VERSION)
        return DetectorConfig(**fields)
    except (TypeError, ValueError) as error:
        raise FewsightError(f"the detector's metadata is damaged ({error}); export it again") from error


NO_OVERRIDES = DetectorConfig()
