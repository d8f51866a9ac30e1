"""Write `data/` and `snapshots/` from a release. Never run it against unreleased code to make a test pass.

The present files are from 0.2.0. With the release installed, or on PYTHONPATH, run in `tests/`:

    python -m golden.record [STEP ...]
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from safetensors import safe_open

import fewsight

from . import stored_data
from .images import BGR_COLORS, draw_image, write_detection_dataset, write_gallery
from .json_outputs import create_detector_evaluation_command, describe_detector_evaluation, describe_json_outputs
from .processes import connect_clients, describe_cli, run_commands, start_daemon
from .python_api import describe_signatures
from .scenario import run_scenario
from .snapshot import DATA_DIRECTORY, write_snapshot

_SCENARIO_RUN_COUNT = 3


def record_embedders(directory):
    dataset = write_gallery(directory / "dataset", BGR_COLORS, 8)
    network = f"{Path(__file__).with_name('histogram_network.py')}:build_network"
    preprocessing = ["--mean", 0, "--std", 1, "--input-size", "48x32"]
    training_options = [dataset, "--encoder", network, *preprocessing, "--steps", 20]
    run_commands(
        ["export", network, *preprocessing, "-o", stored_data.EMBEDDER_PATH],
        *(["train", method, *training_options, "-o", directory / method] for method in stored_data.HEAD_MODEL_PATHS),
    )
    for method, path in stored_data.HEAD_MODEL_PATHS.items():
        shutil.copyfile(directory / method, path)
    for path in (stored_data.EMBEDDER_PATH, *stored_data.HEAD_MODEL_PATHS.values()):
        model = onnx.load(path)
        for node in model.graph.node:  # Stack traces, with the paths of the recording machine.
            node.ClearField("metadata_props")
        onnx.save(model, path)


def record_calibrator(directory):
    dataset = write_gallery(directory / "dataset", BGR_COLORS, 12)
    options = ["--model", stored_data.EMBEDDER_PATH, "--streams", 300, "-o", stored_data.CALIBRATOR_PATH]
    run_commands(["train", "calibrator", dataset, *options])


def record_detectors(directory):
    """Keep the layout of a trained base detector, and its ONNX file with constants in place of the network."""
    options = ["--leave-out", "blue", "--size", "96x64", "--steps", 1, "-o", directory / "base"]
    run_commands(["train", "detector", write_detection_dataset(directory / "dataset"), *options])
    with safe_open(directory / "base", "np") as file:
        arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
        tensors = {name: " ".join(map(str, [array.dtype, *array.shape])) for name, array in sorted(arrays.items())}
        layout = {"metadata": file.metadata(), "tensors": tensors}
    stored_data.BASE_DETECTOR_LAYOUT_PATH.write_text(json.dumps(layout, indent=0) + "\n")

    model = onnx.load(directory / "base-finder.onnx")
    constants = {"boxes": stored_data.DETECTOR_BOXES, "probabilities": stored_data.DETECTOR_PROBABILITIES}
    nodes = [
        onnx.helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(np.float32(values)))
        for name, values in constants.items()
    ]
    model.graph.CopyFrom(onnx.helper.make_graph(nodes, model.graph.name, model.graph.input, model.graph.output))
    onnx.save(model, stored_data.DETECTOR_PATH)


def record_keys(_directory):
    shutil.rmtree(DATA_DIRECTORY / "keys", ignore_errors=True)
    run_commands(["keys", DATA_DIRECTORY / "keys", "--client", "door"])


def record_state(directory):
    options = stored_data.create_deployment(directory)
    write_gallery(directory / "gallery", ["azure"], 2)
    with start_daemon(*options) as daemon:
        daemon.request("DELETE", "/api/classes/azure")
        daemon.request("DELETE", "/api/classes/blue", params={"photo": "blue/2.png"})
        with connect_clients(daemon, "door") as (camera, messages):
            images = [draw_image(label) for label in ("yellow", "red", "yellow", "magenta", "red")]
            images[2][-30:] //= 2  # Different enough to be a second crop of the same group.
            for index, image in enumerate(np.repeat(images, 10, axis=0)):
                camera.send(image, time=0.1 * index, trigger=index)
                next(message for message in messages if "trigger" in message)
        daemon.request("PUT", "/api/dial", json={"miss_cost": 2.5})
        changes = {
            "gate": {"expect": ["blue"], "size_limits": {"blue": [10, 20]}},
            "shelf": {"find": "motion"},
            "till": {"regions": {"tray": {"box": [1, 2, 30, 40], "mask": [[1, 2], [30, 2], [1, 40]]}}},
        }
        for name, change in changes.items():
            daemon.request("PATCH", "/api/cameras", params={"camera": name}, json=change)
        daemon.stop()
    shutil.rmtree(DATA_DIRECTORY / "state", ignore_errors=True)
    shutil.copytree(directory / "state", DATA_DIRECTORY / "state", ignore=shutil.ignore_patterns("*-shm"))


def record_expected_values(directory):
    gallery, head_model_paths = write_gallery(directory), stored_data.HEAD_MODEL_PATHS.values()
    model_paths = [stored_data.EMBEDDER_PATH, *head_model_paths]
    values = {
        "embeddings": {path.name: stored_data.compute_embeddings(gallery, path) for path in model_paths},
        "pair_probabilities": {path.name: stored_data.compute_pair_probabilities(path) for path in head_model_paths},
        "calibrated_scores": stored_data.compute_calibrated_scores(gallery, stored_data.CALIBRATOR_PATH),
    }
    rounded = json.loads(json.dumps(values), parse_float=lambda text: float(f"{float(text):.6g}"))
    stored_data.EXPECTED_VALUES_PATH.write_text(json.dumps(rounded) + "\n")


def record_cli(_directory):
    write_snapshot("cli", describe_cli())


def record_json_outputs(directory):
    write_snapshot("json_outputs", describe_json_outputs(directory))


def record_detector_evaluation(directory):
    stored_data.write_base_detector(directory / "base")
    (output,) = run_commands(create_detector_evaluation_command(directory / "base", directory / "dataset"))
    write_snapshot("eval_detector", describe_detector_evaluation(output))


def record_python_api(_directory):
    for package in ("fewsight", "fewsight_export"):
        write_snapshot(f"python_{package}", describe_signatures(package))


def record_daemon(directory):
    """Keep the lines that every run gives, so that none depends on timing."""
    runs = [run_scenario(Path(tempfile.mkdtemp(dir=directory))) for _ in range(_SCENARIO_RUN_COUNT)]
    for name in runs[0]:
        line_sets = [run[name] for run in runs]
        write_snapshot(name, set.intersection(*line_sets))
        for line in sorted(set.union(*line_sets) - set.intersection(*line_sets)):
            print(f"not in every run: {name}: {line}")


_STEPS = {
    "embedders": record_embedders,
    "calibrator": record_calibrator,
    "detectors": record_detectors,
    "keys": record_keys,
    "state": record_state,
    "expected_values": record_expected_values,
    "cli": record_cli,
    "json_outputs": record_json_outputs,
    "eval_detector": record_detector_evaluation,
    "python_api": record_python_api,
    "daemon": record_daemon,
}

if __name__ == "__main__":
    for step in sys.argv[1:] or _STEPS:
        print(f"recording {step} from {Path(fewsight.__file__).parent}", flush=True)
        with tempfile.TemporaryDirectory() as temporary_directory:
            _STEPS[step](Path(temporary_directory))
