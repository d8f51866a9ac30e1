"""SigLIP's graph, its int8 layers, and the preset `large`, with small random weights."""

import json

import numpy as np
import onnx
import pytest
import safetensors.numpy
from hypothesis import given, settings, strategies
from hypothesis.extra.numpy import arrays

from fewsight import FewsightError, Preprocessing
from fewsight.cli import app
from fewsight.config.model import ModelConfig
from fewsight.config.settings import Settings
from fewsight.diagnostics.model_checks import check_recognition
from fewsight.evaluation.metrics import compute_cosine_similarity
from fewsight.inference import embedder as embedder_module
from fewsight.inference import large_preset, model_store, runtime
from fewsight.inference.backends.cpu import CpuBackend
from fewsight.inference.embedder import Embedder
from fewsight.inference.graph_builder import GraphBuilder
from fewsight.inference.quantization import add_int8_linear, quantize_weights
from fewsight.inference.siglip import build_siglip
from tests.unit.inference import siglip_weights
from tests.unit.inference.siglip_weights import IMAGE_SIZE, WIDTH, create_siglip_weights

IMAGES = np.random.default_rng(1).integers(0, 256, (3, IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)


@pytest.fixture(scope="module")
def weights_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("siglip") / "weights.safetensors"
    safetensors.numpy.save_file(create_siglip_weights(), path)
    return path


@pytest.fixture
def small_refiner(monkeypatch, tmp_path, weights_path, embedder):
    """Make `large` build from the small weights, in a cache that holds only the default model."""
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / embedder.path.name).symlink_to(embedder.path)
    monkeypatch.setenv("FEWSIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(large_preset, "download_refiner_weights", lambda: weights_path)


def run_model(model, images):
    return runtime.create_session(model.SerializeToString()).run(None, {"images": images})[0]


def run_int8_linear(tokens, weights, bias):
    builder = GraphBuilder()
    output_name = add_int8_linear(builder, "images", len(tokens), weights, bias)
    builder.model.graph.input.append(onnx.helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, tokens.shape))
    builder.model.graph.output.append(onnx.helper.make_tensor_value_info(output_name, onnx.TensorProto.FLOAT, None))
    return run_model(builder.model, tokens)


def test_build_siglip_float_matches_transformers(weights_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.SiglipVisionConfig(
        hidden_size=WIDTH,
        intermediate_size=siglip_weights.HIDDEN_WIDTH,
        num_hidden_layers=siglip_weights.LAYER_COUNT,
        num_attention_heads=2,
        image_size=IMAGE_SIZE,
        patch_size=siglip_weights.PATCH_SIZE,
    )
    reference = transformers.SiglipVisionModel(config).eval()
    tensors = {name.removeprefix("vision_model."): torch.tensor(x) for name, x in create_siglip_weights().items()}
    getattr(reference, "vision_model", reference).load_state_dict(tensors)
    with torch.no_grad():
        expected = reference(torch.tensor(IMAGES).permute(0, 3, 1, 2) / 127.5 - 1).pooler_output.numpy()
    actual = run_model(build_siglip(weights_path, "test", is_quantized=False), IMAGES)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_build_siglip_int8_and_fp16_match_float(weights_path):
    float_model = build_siglip(weights_path, "test", is_quantized=False)
    expected = run_model(float_model, IMAGES)
    int8_model = build_siglip(weights_path, "test", is_quantized=True)
    int8_embeddings = np.concatenate([run_model(int8_model, image[None]) for image in IMAGES])
    assert compute_cosine_similarity(int8_embeddings, expected).min() > 0.9995
    fp16_embeddings = run_model(runtime.convert_to_fp16(float_model), IMAGES)
    assert compute_cosine_similarity(fp16_embeddings, expected).min() > 0.9999


@settings(derandomize=True, max_examples=50, deadline=None)
@given(arrays(np.float32, (3, 8), elements=strategies.floats(-100, 100, width=32)))
def test_quantize_weights_any_values_cannot_saturate_int16(weights):
    int8_weights, scales = quantize_weights(weights)
    pairs = int8_weights.astype(int).reshape(-1, 2)
    assert 255 * max(pairs.clip(min=0).sum(axis=1).max(), -pairs.clip(max=0).sum(axis=1).min()) < 2**15
    assert (np.abs(int8_weights * scales[:, None] - weights) <= 0.501 * scales[:, None]).all()


def test_int8_linear_outlier_and_zero_tokens_keep_other_tokens_exact(rng):
    tokens, weights, bias = (rng.normal(size=shape).astype(np.float32) for shape in [(4, 64), (16, 64), 16])
    ordinary_output = run_int8_linear(tokens, weights, bias)
    tokens[0, 5], tokens[1] = 2000, 0
    output = run_int8_linear(tokens, weights, bias)
    np.testing.assert_array_equal(output[1:], [bias, *ordinary_output[2:]])
    assert compute_cosine_similarity(output, tokens @ weights.T + bias).min() > 0.999


def test_embedder_large_is_default_with_int8_refiner(small_refiner, embedder, monkeypatch):
    large = Embedder(ModelConfig("large", device="cpu"))
    assert (large.fingerprint, embedder.refiner) == (embedder.fingerprint, None)
    assert (large.refiner.origin, large.refiner.embedding_dim) == (large_preset.REFINER_BACKBONE, WIDTH)
    assert "int8" in large.refiner.path.name
    # Neither the batch nor a restart changes an embedding, and a restart needs no weights.
    monkeypatch.setattr(large_preset, "download_refiner_weights", pytest.fail)
    restarted = Embedder(ModelConfig("large", device="cpu")).refiner
    np.testing.assert_array_equal(large.refiner.embed(IMAGES)[2:], restarted.embed(IMAGES[2:]))


def test_embedder_refiner_file_sets_max_input_size(embedder):
    combined = Embedder(ModelConfig("fast", device="cpu", refiner=embedder.path))
    assert (combined.input_size, combined.max_input_size) == ((128, 128), (192, 192))


@pytest.mark.parametrize(
    ("device", "refiner_fails", "expected_model"),
    [("auto", False, "fp32"), ("tensorrt", False, "fp32"), ("auto", True, "int8"), ("cuda", True, None)],
)
def test_embedder_large_on_gpu_selects_refiner_precision(
    small_refiner, monkeypatch, caplog, device, refiner_fails, expected_model
):
    def create_backend(path, output_names, *, device, **options):
        if refiner_fails and "fp32" in path.name:
            raise FewsightError("out of GPU memory")
        backend = CpuBackend(path, output_names)
        backend.is_accelerated = device != "cpu"
        return backend

    monkeypatch.setattr(embedder_module, "create_backend", create_backend)
    if expected_model is None:
        with pytest.raises(FewsightError, match="out of GPU memory"):
            Embedder(ModelConfig("large", device=device))
        return
    refiner = Embedder(ModelConfig("large", device=device)).refiner
    assert expected_model in refiner.path.name
    assert refiner.backend.is_accelerated != refiner_fails
    assert ("runs on the CPU: out of GPU memory" in caplog.text) == refiner_fails


def test_resolve_model_file_large_rejects_preprocessing_and_is_listed():
    with pytest.raises(FewsightError, match="large model includes its preprocessing"):
        model_store.resolve_model_file("large", Preprocessing((0.5,), (0.5,)))
    with pytest.raises(FewsightError, match=r"one of: .*large"):
        model_store.resolve_model_file("larg")


def test_check_recognition_large_names_both_models(small_refiner, gallery):
    settings = Settings(gallery, ModelConfig("large", device="cpu"))
    results = {result.name: result for result in check_recognition(settings, has_gallery=True)}
    assert {result.status for result in results.values()} == {"ok"}
    assert results["model"].detail.endswith(f"192x192, and {large_preset.REFINER_BACKBONE} at 32x32")


def test_eval_gallery_large_uses_refiner(small_refiner, gallery, capsys):
    options = ["--model", "default", "--model", "large", "--device", "cpu", "--max-missed", "50", "--json"]
    app(["eval", "gallery", str(gallery), *options], standalone_mode=False)
    default, large = json.loads(capsys.readouterr().out)["models"]
    assert default["miss_cost"] != large["miss_cost"]


def test_fine_tuned_encoder_large_is_rejected():
    fine_tuning = pytest.importorskip("fewsight_export.training.fine_tuning")
    with pytest.raises(FewsightError, match="cannot be fine-tuned"):
        fine_tuning.FineTunedEncoder("large", None, trainable_fraction=0.5)
