"""`find = "objects"`: the built-in class-agnostic detector for things on a belt, table, tray or counter."""

from pathlib import Path

from fewsight.config.detector import DetectorConfig

MODEL_PATH = Path(__file__).with_name("objects.onnx")
STREAM_INPUT_SIZE = (320, 256)
STILL_INPUT_SIZE = (416, 320)  # A still has no frame rate to keep, and no later frame to correct a miss.


def select_model(*, is_still: bool) -> tuple[Path, DetectorConfig]:
    return MODEL_PATH, DetectorConfig(input_size=STILL_INPUT_SIZE if is_still else STREAM_INPUT_SIZE)
