"""Loading and validating embedding models."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from fewsight import FewsightError, Preprocessing, Recognizer
from fewsight.config.model import ModelConfig
from fewsight.inference import model_store
from fewsight.inference.embedder import Embedder
from fewsight.inference.metadata import ModelMetadata

SYMMETRIC = Preprocessing((0.5,), (0.5,))
FEATURE_MAP_SIGNATURE = "(float[N,3,8,8] x) => (float[N,3,8,8] y)"


@pytest.mark.parametrize("crop_count", [0, 1, 2, 5])
def test_embed_accepts_any_crop_count_as_array_or_list(write_model, crop_count):
    embedder = Embedder(ModelConfig(write_model(FEATURE_MAP_SIGNATURE), Preprocessing((0,), (1,)), "cpu"))
    crops = np.random.default_rng(0).integers(0, 256, (crop_count, 8, 8, 3), np.uint8)
    for batch in (crops, list(crops)):
        np.testing.assert_allclose(embedder.embed(batch), crops.mean(axis=(1, 2)) / 255, atol=1e-5)


@pytest.mark.parametrize("preprocessing", [None, SYMMETRIC])
def test_embedder_rejects_file_that_is_not_onnx(tmp_path, preprocessing):
    (tmp_path / "vendor.onnx").write_text("<html>404</html>")
    with pytest.raises(FewsightError, match=r"cannot load .*vendor\.onnx as a model"):
        Embedder(ModelConfig(tmp_path / "vendor.onnx", preprocessing))


@pytest.mark.parametrize("preprocessing", [None, SYMMETRIC])
@pytest.mark.parametrize(
    ("versions", "message"),
    [
        ({"opset": onnx.defs.onnx_opset_version() + 1}, f"opset {onnx.defs.onnx_opset_version() + 1}, but"),
        ({"ir_version": 99}, "IR version 99, but"),
    ],
    ids=["opset", "IR version"],
)
def test_embedder_names_file_version_and_remedy_for_too_new_model(write_model, versions, message, preprocessing):
    with pytest.raises(FewsightError, match=rf"vendor\.onnx .*{message}.*export --opset.*upgrade") as raised:
        Embedder(ModelConfig(write_model(FEATURE_MAP_SIGNATURE, **versions), preprocessing))
    assert "::" not in str(raised.value)


def test_recognizer_rejects_model_that_returns_nan(write_model, gallery):
    with pytest.raises(FewsightError, match="NaN"):
        Recognizer(gallery, write_model(FEATURE_MAP_SIGNATURE, "y = Log(x)"), preprocessing=SYMMETRIC)


@pytest.mark.parametrize("embedding_dim", [192, -1], ids=["raises", "concatenates the images"])
def test_embedder_rejects_model_with_broken_dynamic_batch(write_model, embedding_dim):
    body = f"shape = Constant<value=int64[2] {{1, {embedding_dim}}}>() y = Reshape(x, shape)"
    with pytest.raises(FewsightError, match="fixed batch size of 1"):
        Embedder(ModelConfig(write_model("(float[N,3,8,8] x) => (float[M,D] y)", body), SYMMETRIC, "cpu"))


def test_embedder_rejects_incomplete_metadata(write_model):
    with pytest.raises(FewsightError, match="metadata is damaged"):
        Embedder(ModelConfig(write_model(FEATURE_MAP_SIGNATURE, metadata={"fewsight.format": "1"})))


def test_model_metadata_uses_format_version_1_keys():
    metadata = ModelMetadata(width=6, height=8, origin="resnet18", kind="finder")
    properties = {
        "fewsight.format": "1",
        "fewsight.width": "6",
        "fewsight.height": "8",
        "fewsight.origin": "resnet18",
        "fewsight.kind": "finder",
    }
    assert metadata.to_metadata() == properties
    assert ModelMetadata.from_metadata(properties) == metadata


def test_model_store_rebuilds_wrapper_cached_by_older_build_version(write_model, monkeypatch):
    model = str(write_model(FEATURE_MAP_SIGNATURE))
    with monkeypatch.context() as patch:
        patch.setattr(model_store, "_WRAPPER_BUILD_VERSION", 1)
        stale_path = model_store.resolve_model_file(model, SYMMETRIC).path
    assert model_store.resolve_model_file(model, SYMMETRIC).path != stale_path


def test_model_store_keeps_preset_cache_key_of_offline_hosts(embedder):
    assert embedder.path.name.startswith("default-555f0ad806a7-")


def test_engine_with_cached_model_disables_telemetry_and_imports_no_torch_or_hub(gallery, recognizer):
    script = (
        "import os, sys, fewsight; fewsight.Recognizer(sys.argv[1]);"
        "print(os.environ['ORT_DISABLE_TELEMETRY'], {'torch', 'huggingface_hub'} & set(sys.modules))"
    )
    env = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", script, gallery], env=env, text=True) == "1 set()\n"
