"""Use the files in `data/` through released interfaces. The recorder and the tests share these readers."""

import json
import shutil
import zlib

import numpy as np

import fewsight

from .images import draw_image, write_gallery
from .snapshot import DATA_DIRECTORY

EMBEDDER_PATH = DATA_DIRECTORY / "embedder.onnx"
HEAD_MODEL_PATHS = {method: DATA_DIRECTORY / f"{method}.onnx" for method in ("siamese", "triplet")}
CALIBRATOR_PATH = DATA_DIRECTORY / "calibrator.npz"
DETECTOR_PATH = DATA_DIRECTORY / "finder.onnx"
BASE_DETECTOR_LAYOUT_PATH = DATA_DIRECTORY / "base_detector.json"
EXPECTED_VALUES_PATH = DATA_DIRECTORY / "expected_values.json"

# The constant outputs of the stored detector, whose input is 96x64. The last box is more likely background.
DETECTOR_BOXES = [[0, 0, 32, 32], [48, 16, 80, 48], [8, 40, 24, 56]]
DETECTOR_PROBABILITIES = [[0.125, 0.75], [0.625, 0.25], [0.125, 0.125]]
_PROBE_LABELS = ("red", "green", "orange", "cyan", "blue", "pink", "red")


def create_deployment(directory):
    """Fill `directory` with a gallery, the config and its detector, and return the options of `serve` for them."""
    for path in (DATA_DIRECTORY / "config.toml", DETECTOR_PATH):
        shutil.copy(path, directory)
    options = ["--gallery", write_gallery(directory / "gallery"), "--config", directory / "config.toml"]
    return [*options, "--state", directory / "state", "--model", EMBEDDER_PATH, "--device", "cpu"]


def copy_state(state_directory):
    """Opening a database changes its files, so nothing may open the original."""
    return shutil.copytree(DATA_DIRECTORY / "state", state_directory)


def draw_probe_images():
    """At the models' input size, so that the values do not depend on the resampling filter."""
    return [draw_image(label, 5 + 2 * index, (48, 32)) for index, label in enumerate(_PROBE_LABELS)]


def compute_embeddings(gallery, model_path):
    return fewsight.Recognizer(gallery, model_path, device="cpu").embed(draw_probe_images()[:3]).tolist()


def compute_pair_probabilities(model_path):
    first_image, *other_images = draw_probe_images()
    return fewsight.Verifier(model_path).probabilities(first_image, other_images)


def compute_calibrated_scores(gallery, calibrator_path):
    """Return (unknown_score, confidence) for a stream of different objects, which uses every array of the file."""
    recognizer = fewsight.Recognizer(gallery, EMBEDDER_PATH, device="cpu", calibrator=calibrator_path)
    objects = [recognizer.recognize(image, 10.0 * index)[0] for index, image in enumerate(draw_probe_images())]
    return [[tracked_object.unknown_score, tracked_object.confidence] for tracked_object in objects]


def write_base_detector(path):
    """Write the recorded metadata and tensor layout with seeded values, since real weights take 30 MB."""
    from safetensors.numpy import save_file

    layout, tensors = json.loads(BASE_DETECTOR_LAYOUT_PATH.read_text()), {}
    for name, description in layout["tensors"].items():
        dtype, *sides = description.split()
        shape, rng = tuple(map(int, sides)), np.random.default_rng(zlib.crc32(name.encode()))
        if len(shape) > 1 and name.endswith(".weight"):
            values = rng.standard_normal(shape, np.float32) / np.sqrt(np.prod(shape[1:]))
        elif name.endswith((".weight", ".running_var", ".std")):
            values = rng.uniform(0.5, 1.5, shape)
        else:
            values = rng.uniform(-0.1, 0.1, shape)
        tensors[name] = np.asarray(values, dtype)
    save_file(tensors, path, layout["metadata"])
    return tensors
