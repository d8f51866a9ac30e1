"""A base detector in the layout of 0.2.0 opens whole, for both commands that take one."""

import json

import numpy as np
import onnx
import pytest

from .json_outputs import create_detector_evaluation_command, describe_detector_evaluation
from .processes import run_commands
from .snapshot import assert_snapshot_holds
from .stored_data import DETECTOR_PATH, write_base_detector

pytest.importorskip("torch")

# One tensor of each part that few-shot training freezes and that the export does not fuse with a batch norm.
FROZEN_TENSOR_NAMES = [
    "trunk.backbone.blocks.2.0.se.conv_reduce.weight",
    "trunk.rpn.head.cls_logits.weight",
    "trunk.rpn.head.bbox_pred.weight",
    "trunk.fc1.weight",
    "head.fc2s.0.weight",
]


@pytest.fixture(scope="module")
def base_detector_run(tmp_path_factory):
    """Return the stored tensors, the output of `eval detector`, and the model from `train fadi`."""
    directory = tmp_path_factory.mktemp("base_detector")
    base_path, dataset, model_path = directory / "base", directory / "dataset", directory / "fadi.onnx"
    tensors = write_base_detector(base_path)
    evaluation_output, _ = run_commands(
        create_detector_evaluation_command(base_path, dataset),
        ["train", "fadi", dataset, "--base", base_path, "--by-looks", "--shots", 1, "-o", model_path],
    )
    return tensors, evaluation_output, onnx.load(model_path)


def get_metadata(model):
    return {entry.key: entry.value for entry in model.metadata_props}


def test_eval_detector_with_released_base_keeps_json_keys_and_skips_training_images(base_detector_run):
    _, evaluation_output, _ = base_detector_run
    assert_snapshot_holds("eval_detector", describe_detector_evaluation(evaluation_output))


def test_train_fadi_with_released_base_exports_its_weights(base_detector_run):
    tensors, _, model = base_detector_run
    initializers = [onnx.numpy_helper.to_array(initializer) for initializer in model.graph.initializer]
    for name in FROZEN_TENSOR_NAMES:
        candidates = (layout for array in initializers for layout in (array, array.T))
        assert any(np.array_equal(candidate, tensors[name]) for candidate in candidates), f"{name} was not loaded"


def test_train_fadi_with_released_base_writes_released_model_format(base_detector_run):
    _, _, model = base_detector_run
    released_model = onnx.load(DETECTOR_PATH)
    metadata, released_metadata = get_metadata(model), get_metadata(released_model)
    assert metadata.keys() >= released_metadata.keys()
    assert json.loads(metadata["fewsight.classes"]) == ["green", "red", "blue"]
    for key in ("fewsight.kind", "fewsight.width", "fewsight.height"):
        assert metadata[key] == released_metadata[key]
    assert [value.name for value in model.graph.input] == ["images"]
    assert {value.name for value in model.graph.output} >= {"boxes", "probabilities"}
