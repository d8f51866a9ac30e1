"""Wrapping third-party ONNX files."""

import numpy as np
import pytest

from fewsight import FewsightError, Preprocessing
from fewsight.config.model import ModelConfig
from fewsight.inference.embedder import Embedder
from fewsight.inference.output_layout import OutputPooling, infer_output_pooling

SYMMETRIC = Preprocessing((0.5,), (0.5,))
UNSCALED = Preprocessing((0,), (1,))
RGB_PIXEL = np.array([255, 51, 0])
SYMMETRIC_PIXEL = [1, -0.6, -1]
IDENTITY = "y = Identity(x)"
# From (N, 3, 8, 8) to four patch tokens, each the mean of one 4x4 patch.
PATCH_TOKENS = """
    patches = AveragePool<kernel_shape=[4,4], strides=[4,4]>(x)
    shape = Constant<value=int64[3] {0, 3, 4}>()
    channels_first = Reshape(patches, shape)
    tokens = Transpose<perm=[0,2,1]>(channels_first)
"""


@pytest.mark.parametrize(
    ("signature", "body", "preprocessing", "expected"),
    [
        pytest.param("(float[N,3,8,6] x) => (float[N,3,8,6] y)", IDENTITY, SYMMETRIC, SYMMETRIC_PIXEL, id="non-square"),
        pytest.param(
            "(float[1,3,8,8] images) => (float[1,3] embeddings)",
            "embeddings = ReduceMean<axes=[2,3], keepdims=0>(images)",
            SYMMETRIC,
            SYMMETRIC_PIXEL,
            id="fixed batch and colliding names",
        ),
        pytest.param(
            "(float[4,8,8,3] x) => (float[4,3] y)",
            "y = ReduceMean<axes=[1,2], keepdims=0>(x)",
            SYMMETRIC,
            SYMMETRIC_PIXEL,
            id="channels-last input",
        ),
        pytest.param(
            "(float[N,3,H,W] x) => (float[N,3,H,W] y)",
            IDENTITY,
            Preprocessing((0,), (1,), (9, 7), "bgr"),
            [0, 0.2, 1],
            id="bgr and dynamic size",
        ),
        pytest.param("(float[N,1,8,8] x) => (float[N,1,8,8] y)", IDENTITY, UNSCALED, [0.4164], id="grayscale"),
        pytest.param(
            "(float16[N,3,8,8] x) => (float[N,3,8,8] y)", "y = Cast<to=1>(x)", SYMMETRIC, SYMMETRIC_PIXEL, id="fp16"
        ),
        pytest.param(
            "(float[N,3,8,8] x) => (float[N,3,8,8] a, float[N,3,8,8] b)",
            "a = Identity(x) b = Neg(x)",
            Preprocessing((0.5,), (0.5,), output="b"),
            [-1, 0.6, 1],
            id="second output",
        ),
    ],
)
def test_wrapper_applies_configured_preprocessing(write_model, signature, body, preprocessing, expected):
    embedder = Embedder(ModelConfig(write_model(signature, body), preprocessing, "cpu"))
    crops = embedder.allocate_batch(5)
    crops[:] = RGB_PIXEL
    np.testing.assert_allclose(embedder.embed(crops), [expected] * 5, atol=1e-3)


@pytest.mark.parametrize(
    ("output_type", "body"),
    [
        pytest.param("float[N,3,8,8]", IDENTITY, id="channels-first map"),
        pytest.param("float[N,8,8,3]", "y = Transpose<perm=[0,2,3,1]>(x)", id="channels-last map"),
        pytest.param("float[N,A,B,C]", "y = Transpose<perm=[0,2,3,1]>(x)", id="symbolic shape"),
        pytest.param("float[]", "y = Transpose<perm=[0,2,3,1]>(x)", id="undeclared rank"),
        pytest.param("float[N,3,1]", "y = ReduceMean<axes=[2], keepdims=0>(p)", id="singleton axis"),
        pytest.param("float[N,4,3]", PATCH_TOKENS + "y = Identity(tokens)", id="tokens without a class token"),
    ],
)
def test_wrapper_averages_spatial_axes_in_any_output_layout(write_model, output_type, body):
    model = write_model(f"(float[N,3,8,8] x) => ({output_type} y)", f"p = GlobalAveragePool(x) {body}")
    crops = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3), np.uint8)
    embeddings = Embedder(ModelConfig(model, UNSCALED, "cpu")).embed(crops)
    np.testing.assert_allclose(embeddings, crops.mean(axis=(1, 2)) / 255, atol=1e-5)


def test_wrapper_selects_class_token_before_patch_tokens(write_model):
    body = f"{PATCH_TOKENS} class_token = ReduceMax<axes=[1]>(tokens) y = Concat<axis=1>(class_token, tokens)"
    model = write_model("(float[N,3,8,8] x) => (float[N,5,3] y)", body)
    crops = np.zeros((1, 8, 8, 3), np.uint8)
    crops[:, 4:, 4:] = RGB_PIXEL
    np.testing.assert_allclose(Embedder(ModelConfig(model, UNSCALED, "cpu")).embed(crops), [[1, 0.2, 0]], atol=1e-5)


@pytest.mark.parametrize(
    ("feature_shape", "input_size", "expected"),
    [
        pytest.param((2048, 7, 7), (224, 224), ("average", 1), id="ResNet"),
        pytest.param((7, 7, 768), (224, 224), ("average", 3), id="Swin"),
        pytest.param((56, 56, 96), (224, 224), ("average", 3), id="early Swin stage"),
        pytest.param((64, 16, 8), (128, 256), ("average", 1), id="portrait map"),
        pytest.param((2048, 6, 1), (128, 384), ("average", 1), id="horizontal stripes"),
        pytest.param((1, 1, 1280), (224, 224), ("flatten", 1), id="pooled channels-last map"),
        pytest.param((197, 768), (224, 224), ("class_token", 2), id="ViT"),
        pytest.param((197, 256), (224, 224), ("class_token", 2), id="ViT whose width is a patch count"),
        pytest.param((261, 384), (224, 224), ("class_token", 2), id="DINOv2 with registers"),
        pytest.param((196, 768), (224, 224), ("average", 2), id="SigLIP"),
        pytest.param((512, 49), (224, 224), ("average", 1), id="flattened channels-first map"),
    ],
)
def test_infer_output_pooling_recognizes_common_backbones(feature_shape, input_size, expected):
    assert infer_output_pooling(feature_shape, input_size) == OutputPooling(*expected)


@pytest.mark.parametrize("feature_shape", [(), (14, 14, 14), (256, 49), (100, 512), (2, 64, 7, 7)], ids=str)
def test_infer_output_pooling_rejects_ambiguous_shape(feature_shape):
    with pytest.raises(FewsightError, match=r"cannot determine the channel axis.*--output-name"):
        infer_output_pooling(feature_shape, (224, 224))


@pytest.mark.parametrize(
    ("signature", "body", "preprocessing", "message"),
    [
        ("(float[N,3,8,8] x) => (float[N,3,8,8] y)", IDENTITY, None, "--mean and --std"),
        ("(float[N,3,H,W] x) => (float[N,3,H,W] y)", IDENTITY, SYMMETRIC, "--input-size"),
        ("(float[N,3,8,8] x) => (float[N,3,8,8] y)", IDENTITY, Preprocessing((0,), (1,), (9, 9)), "only takes 8x8"),
        ("(float[N,12] x) => (float[N,12] y)", IDENTITY, SYMMETRIC, "a batch of images"),
        ("(float[N,4,8,8] x) => (float[N,4,8,8] y)", IDENTITY, SYMMETRIC, "1 or 3 channels"),
        ("(float[N,3,8,8] x) => (float[3,N,8,8] y)", "y = Transpose<perm=[1,0,2,3]>(x)", SYMMETRIC, "the first axis"),
    ],
)
def test_wrapper_names_unsupported_input_or_output(write_model, signature, body, preprocessing, message):
    with pytest.raises(FewsightError, match=message):
        Embedder(ModelConfig(write_model(signature, body), preprocessing, "cpu"))


def test_scan_accepts_third_party_model_with_preprocessing_flags(write_model, gallery, cli):
    body = "y = AveragePool<kernel_shape=[4,4], strides=[4,4]>(x) z = Flatten(y)"
    model = write_model("(float[N,3,H,W] x) => (float[N,D] z)", body)
    flags = ["--model", model, "--mean", "[0.5, 0.5, 0.5]", "--std", "0.5", "--input-size", "32x24"]
    assert '"nearest": "die"' in cli("scan", "--json", "--gallery", gallery, *flags, gallery / "die/0.jpg").stdout
