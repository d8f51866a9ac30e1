"""The settings, models and gallery embeddings that the driver sends to the workers."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from fewsight.config.detector import NO_OVERRIDES, merge_detector_configs
from fewsight.config.model import ModelConfig
from fewsight.config.schema import is_detector_file
from fewsight.config.settings import Settings
from fewsight.core.detections import CropMode
from fewsight.detection.model_file import resolve_detector_file
from fewsight.gallery.loader import Gallery
from fewsight.gallery.metadata import GalleryMetadata
from fewsight.inference.large_preset import get_refiner_file
from fewsight.pipeline.classifier_registry import ClassModels
from fewsight.pipeline.pipeline import Pipeline

WORKER_CAMERA = ""  # The name of the only camera in a bundle's settings.

_MODEL_FILE, _CALIBRATOR_FILE, _DETECTOR_FILE = "model.onnx", "calibrator.npz", "detector.onnx"
_REFINER_FILE, _GPU_REFINER_FILE = "refiner.onnx", "refiner-gpu.onnx"


@dataclass(frozen=True)
class WorkerBundle:
    """Everything from which a worker builds a pipeline that is equivalent to the driver's."""

    settings: Settings
    galleries: dict[CropMode, Gallery]
    class_models: dict[CropMode, ClassModels]
    metadata: GalleryMetadata
    file_contents: dict[str, bytes]

    @classmethod
    def from_settings(cls, settings: Settings, camera: str) -> "WorkerBundle":
        """Bundle the settings of `camera`. Sources and sinks are omitted, because they may contain passwords."""
        # The driver only embeds the gallery, so it does not need the workers' GPU.
        pipeline = Pipeline(dataclasses.replace(settings, model=dataclasses.replace(settings.model, device="cpu")))
        crop_modes = {
            pipeline.create_stream(camera, is_still=is_still).detector.crop_mode for is_still in (True, False)
        }
        camera_settings = settings.get_camera(camera)
        detector_name = None if camera_settings.regions else camera_settings.find or settings.find
        detector = camera_settings.detector
        if detector_name == settings.find:
            detector = merge_detector_configs(settings.detector, detector)
        camera_settings = dataclasses.replace(
            camera_settings, find=detector_name, detector=detector, source=None, size=None, fps=None, exposure=None
        )
        paths = {
            _MODEL_FILE: pipeline.embedder.path,
            _REFINER_FILE: pipeline.embedder.refiner and pipeline.embedder.refiner.path,
            _CALIBRATOR_FILE: settings.calibrator,
        }
        if detector_name and is_detector_file(detector_name):  # The raw file may depend on others beside it.
            paths[_DETECTOR_FILE] = resolve_detector_file(Path(detector_name).expanduser(), detector).path
        return cls(
            settings=dataclasses.replace(
                settings,
                find="frame",
                detector=NO_OVERRIDES,
                cameras={WORKER_CAMERA: camera_settings},
                stations={},
                sinks={},
            ),
            galleries={crop_mode: pipeline.classifiers.get_gallery(crop_mode) for crop_mode in crop_modes},
            class_models={crop_mode: pipeline.classifiers.get_class_models(crop_mode) for crop_mode in crop_modes},
            metadata=pipeline.classifiers.metadata,
            file_contents={name: Path(path).expanduser().read_bytes() for name, path in paths.items() if path},
        )

    def prepare_for_gpus(self) -> "WorkerBundle":
        """Return a bundle that also suits GPU workers, which cannot run the int8 refiner of `large`."""
        if _REFINER_FILE not in self.file_contents or self.settings.model.refiner:
            return self
        content = get_refiner_file(is_quantized=False).read_bytes()
        return dataclasses.replace(self, file_contents={**self.file_contents, _GPU_REFINER_FILE: content})

    def create_pipeline(self, directory: Path, device: str) -> Pipeline:
        """Write the model files to `directory`, which must outlive the pipeline."""
        for name, content in self.file_contents.items():
            (directory / name).write_bytes(content)
        camera_settings = self.settings.get_camera(WORKER_CAMERA)
        if _DETECTOR_FILE in self.file_contents:
            camera_settings = dataclasses.replace(camera_settings, find=str(directory / _DETECTOR_FILE))
        refiner_names = (_REFINER_FILE,) if device == "cpu" else (_GPU_REFINER_FILE, _REFINER_FILE)
        refiner = next((directory / name for name in refiner_names if name in self.file_contents), None)
        settings = dataclasses.replace(
            self.settings,
            model=ModelConfig(directory / _MODEL_FILE, device=device, refiner=refiner),
            calibrator=directory / _CALIBRATOR_FILE if _CALIBRATOR_FILE in self.file_contents else None,
            cameras={WORKER_CAMERA: camera_settings},
        )
        pipeline = Pipeline(settings, galleries=self.galleries, class_models=self.class_models)
        pipeline.classifiers.metadata = self.metadata
        return pipeline
