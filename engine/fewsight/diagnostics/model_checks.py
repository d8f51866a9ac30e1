"""Checks of the embedding model, the detectors, the GPU and the gallery."""

import copy
import dataclasses
import functools
from collections.abc import Iterator

from fewsight.classification.calibrator import CalibratorWeights
from fewsight.config.model import ModelConfig
from fewsight.config.schema import CameraSettings
from fewsight.config.settings import Settings
from fewsight.detection.registry import DetectorFactory
from fewsight.diagnostics.results import CheckProblem, CheckResult, run_check
from fewsight.gallery.embedding import IDENTITY_TRANSFORM
from fewsight.gallery.loader import embed_gallery
from fewsight.gallery.scanner import list_classes
from fewsight.inference.backends.cuda_driver import DriverNotFoundError
from fewsight.inference.backends.gpu_requirements import check_gpu_requirements, has_nvidia_hardware
from fewsight.inference.embedder import Embedder

_CPU_REMEDY = "To run without a GPU, use --device cpu."


def check_recognition(settings: Settings, *, has_gallery: bool) -> Iterator[CheckResult]:
    """Only the GPU check uses the GPU, so that a GPU error fails no other check."""
    load_cpu_embedder = functools.cache(lambda: Embedder(dataclasses.replace(settings.model, device="cpu")))
    model_result = run_check("model", lambda: _check_model(load_cpu_embedder(), settings))
    yield model_result
    yield from _check_detectors(settings)
    if model_result.status == "failed":
        yield from (CheckResult(name, "skipped", "it depends on the model") for name in ("GPU", "gallery"))
        return
    yield run_check("GPU", lambda: _check_gpu(settings.model), _CPU_REMEDY)
    if has_gallery:
        remedy = "Check that this user can read the gallery."
        yield run_check("gallery", lambda: _check_gallery(settings, load_cpu_embedder()), remedy)
    else:
        yield CheckResult("gallery", "skipped", "specify --gallery")


def _check_model(embedder: Embedder, settings: Settings) -> str:
    CalibratorWeights.load(settings.calibrator)
    models = filter(None, (embedder, embedder.refiner))
    return ", and ".join(f"{model.origin} at {model.input_size[0]}x{model.input_size[1]}" for model in models)


def _check_detectors(settings: Settings) -> Iterator[CheckResult]:
    """Create the detector of each camera as the daemon does, and report each distinct result once."""
    factory = DetectorFactory(device="cpu", threads=1)

    def check_camera(camera: CameraSettings) -> str:
        factory.create_detector(camera, settings.find, settings.detector)
        return camera.find or settings.find

    cameras = [camera for camera in (CameraSettings(), *settings.cameras.values()) if not camera.regions]
    remedy = "Check the detector's file and its settings."
    results = (run_check("finder", functools.partial(check_camera, camera), remedy) for camera in cameras)
    yield from (result for result in dict.fromkeys(results) if result.detail != "frame")


def _check_gpu(model: ModelConfig) -> str:
    if model.device == "cpu":
        return "not used, because of --device cpu"
    try:
        gpu = check_gpu_requirements()
    except DriverNotFoundError as error:
        if model.device != "auto":
            raise
        if has_nvidia_hardware():
            raise CheckProblem("warning", f"the host has an NVIDIA device, but {error}", _CPU_REMEDY) from error
        return "no NVIDIA GPU or driver, so the model runs on the CPU"
    # `auto` would fall back to the CPU instead of raising the cause.
    embedder = Embedder(dataclasses.replace(model, device="cuda") if model.device == "auto" else model)
    refiner_detail = f"; {embedder.refiner.origin}: {embedder.refiner.backend.name}" if embedder.refiner else ""
    return f"{gpu.name}: {embedder.backend.name}{refiner_detail}"


def _check_gallery(settings: Settings, embedder: Embedder) -> str:
    embedder = copy.copy(embedder)
    embedder.refiner = None  # It would take minutes on the CPU, and finds no further unreadable image.
    gallery = embed_gallery(list_classes(settings.gallery, may_be_empty=True), embedder, IDENTITY_TRANSFORM)
    if gallery.skipped:
        path, reason = next(iter(gallery.skipped.items()))
        detail = f"{len(gallery.skipped)} of its images cannot be used, such as {path}: {reason}"
        raise CheckProblem("warning", detail, "Replace or delete them.")
    if not gallery.labels:
        remedy = f"Put images in a subdirectory for each class, such as {settings.gallery / 'apple'}."
        raise CheckProblem("warning", "it has no classes, so every object is unknown", remedy)
    return f"{len(gallery.labels)} classes, {sum(map(len, gallery.paths.values()))} images"
