"""Create the detector that a camera's settings select."""

import functools
import importlib
import pkgutil

from fewsight.config.detector import NO_OVERRIDES, DetectorConfig, get_set_fields, merge_detector_configs
from fewsight.config.schema import CameraSettings, is_detector_file
from fewsight.config.settings import Settings
from fewsight.core.errors import FewsightError
from fewsight.detection import methods
from fewsight.detection.base import Detector
from fewsight.detection.onnx import OnnxDetector
from fewsight.detection.static import RegionDetector

METHOD_NAMES = tuple(module.name for module in pkgutil.iter_modules(methods.__path__))


def check_detector_names(settings: Settings) -> None:
    """Reject any `find` that is neither a method nor an ONNX file."""
    values = {f"cameras.{name}.find": camera.find for name, camera in settings.cameras.items()}
    for key, find in {"find": settings.find, **values}.items():
        if find is not None and find not in METHOD_NAMES and not is_detector_file(find):
            raise FewsightError(f"{key} is {find!r}; use {', '.join(METHOD_NAMES)}, or the path of an .onnx detector")


class DetectorFactory:
    """Loads each model once for each set of overrides. The arguments are those of `OnnxDetector`."""

    def __init__(self, *, device: str, threads: int) -> None:
        self._load_model = functools.cache(functools.partial(OnnxDetector, device=device, threads=threads))

    def create_detector(
        self,
        camera: CameraSettings,
        default_find: str,
        default_overrides: DetectorConfig = NO_OVERRIDES,
        *,
        is_still: bool = False,
    ) -> Detector:
        """`default_overrides` belong to `default_find`, so they do not apply to a camera with another detector."""
        if camera.regions:
            return RegionDetector(camera.regions)
        find, overrides = camera.find or default_find, camera.detector
        if find == default_find:
            overrides = merge_detector_configs(default_overrides, overrides)
        if is_detector_file(find):
            return self._load_model(find, overrides)
        method = importlib.import_module(f"{methods.__name__}.{find}")
        if hasattr(method, "select_model"):
            path, config = method.select_model(is_still=is_still)
            return self._load_model(path, merge_detector_configs(config, overrides))
        if names := ", ".join(get_set_fields(overrides)):
            raise FewsightError(
                f"find is {find!r}, which runs no model, so the detector's {names} would have no effect. The --find-* "
                "options go with --find; a camera with its own find takes them in [cameras.NAME.detector]"
            )
        return method.create_detector(camera, is_still=is_still)
