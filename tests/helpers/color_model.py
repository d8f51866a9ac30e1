"""A color-histogram model that runs in microseconds, for tests that do not concern the accuracy of a real model."""

import fewsight
from fewsight.config.model import ModelConfig
from fewsight.config.schema import CameraSettings
from fewsight.config.settings import Settings
from fewsight.detection.methods.frame import FullFrameDetector
from fewsight.pipeline.stream_state import StreamState
from tests.golden.stored_data import EMBEDDER_PATH

COLOR_MODEL_OPTIONS = ("--model", EMBEDDER_PATH, "--device", "cpu")


def create_color_settings(gallery, **fields):
    return Settings(gallery, ModelConfig(EMBEDDER_PATH, device="cpu"), **fields)


def create_color_recognizer(gallery, **options):
    return fewsight.Recognizer(gallery, EMBEDDER_PATH, device="cpu", **options)


def create_bare_stream(camera):
    """Return a stream that needs no model, for tests of queues."""
    return StreamState(camera, CameraSettings(), FullFrameDetector())
