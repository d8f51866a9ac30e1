"""Exports of small, randomly initialized models, compared with each model's own processor and pooling."""

import numpy as np
import pytest
from PIL import Image

import fewsight
from fewsight.config.model import ModelConfig
from fewsight.inference.embedder import Embedder

torch = pytest.importorskip("torch")

import timm
import transformers

from fewsight_export import export_backbone, export_module
from fewsight_export.export.backbones import load_backbone
from fewsight_export.export.normalization import measure_preprocessing, normalize_images
from fewsight_export.export.pooling import Pooling, infer_pooling
from fewsight_export.training.fine_tuning import FineTunedEncoder

NATIVE_SIZE = {"height": 32, "width": 32}
TRANSFORMER_OPTIONS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT_OPTIONS = {**TRANSFORMER_OPTIONS, "image_size": 32, "patch_size": 8, "initializer_range": 0.2}


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def create_images(width=32, height=32):
    return np.random.default_rng(0).integers(0, 256, (3, height, width, 3), np.uint8)


def process_images(processor, images, **options):
    return processor(list(map(Image.fromarray, images)), return_tensors="pt", **options)["pixel_values"]


def save_pretrained(directory, model, processor=None):
    model.save_pretrained(directory)
    (processor or transformers.ViTImageProcessor(size=NATIVE_SIZE)).save_pretrained(directory)
    return str(directory)


def create_vit():
    return transformers.ViTModel(transformers.ViTConfig(**VIT_OPTIONS)).eval()


def assert_embeddings_match(model_path, images, expected):
    actual = Embedder(ModelConfig(model_path, device="cpu")).embed(images)
    np.testing.assert_allclose(actual, expected.detach(), atol=1e-4 * expected.abs().max().item())


@pytest.mark.parametrize(
    ("processor_class", "options"),
    [
        pytest.param("EfficientNetImageProcessor", {"rescale_offset": True, "rescale_factor": 1 / 127.5}, id="offset"),
        pytest.param("MobileViTImageProcessor", {"do_center_crop": False, "do_resize": False}, id="bgr"),
        pytest.param("ViTImageProcessor", {"do_rescale": False, "do_normalize": False}, id="range_0_to_255"),
        pytest.param("ViTImageProcessor", {"image_mean": 0.4, "image_std": 0.3}, id="scalar_mean_and_std"),
    ],
)
def test_load_backbone_preprocessing_matches_processor(tmp_path, processor_class, options):
    processor = getattr(transformers, processor_class)(size=NATIVE_SIZE, **options)
    preprocessing = load_backbone(save_pretrained(tmp_path, create_vit(), processor)).preprocessing
    images = create_images()
    np.testing.assert_allclose(normalize_images(images, preprocessing), process_images(processor, images), atol=1e-3)


def test_export_backbone_with_efficientnet_matches_its_processor(tmp_path):
    config = transformers.EfficientNetConfig(
        width_coefficient=0.25,
        hidden_dim=320,
        in_channels=[32],
        out_channels=[16],
        kernel_sizes=[3],
        strides=[1],
        num_block_repeats=[1],
        expand_ratios=[1],
        depth_coefficient=1.0,
        initializer_range=0.5,
    )
    model, images = transformers.EfficientNetModel(config).eval(), create_images()
    processor = transformers.EfficientNetImageProcessor(size=NATIVE_SIZE, image_std=[0.48, 0.47, 0.46])
    export_backbone(save_pretrained(tmp_path, model, processor), tmp_path / "model.onnx")
    assert_embeddings_match(tmp_path / "model.onnx", images, model(process_images(processor, images)).pooler_output)


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(np.sqrt, id="gamma"),
        pytest.param(lambda pixels: pixels - pixels.mean((1, 2, 3), keepdims=True), id="per_image_mean"),
        pytest.param(lambda pixels: pixels[:, [1, 2, 0]], id="rotated_channels"),
        pytest.param(lambda pixels: pixels[..., ::-1], id="mirrored"),
    ],
)
def test_measure_preprocessing_with_irreproducible_processor_returns_none(transform):
    assert measure_preprocessing(lambda images: transform(images.transpose(0, 3, 1, 2) / 255), (32, 32)) is None


def test_export_backbone_with_irreproducible_processor_writes_nothing(tmp_path):
    name = save_pretrained(tmp_path, create_vit(), transformers.Siglip2ImageProcessor())  # Returns patches.
    with pytest.raises(fewsight.FewsightError, match="reproduce the image processor"):
        export_backbone(name, tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()


@pytest.mark.parametrize(("std", "is_warning_expected"), [(0.5, False), (0.25, True)])
def test_load_backbone_with_override_warns_only_on_mismatch(tmp_path, caplog, std, is_warning_expected):
    override = fewsight.Preprocessing((0.5,), (std,), (32, 32))
    assert load_backbone(save_pretrained(tmp_path, create_vit()), preprocessing=override).preprocessing == override
    assert ("differs from the image processor" in caplog.text) == is_warning_expected


PYRAMID_OPTIONS = {"num_encoder_blocks": 1, "depths": [1], "hidden_sizes": [16], "patch_sizes": [4], "strides": [4]}
CVT_OPTIONS = {"embed_dim": [8, 8, 16], "num_heads": [1, 1, 1], "depth": [1, 2, 3]}


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        pytest.param("ViT", VIT_OPTIONS, id="class_token_with_untrained_pooler"),
        pytest.param("IJepa", VIT_OPTIONS, id="no_class_token"),
        pytest.param("Data2VecVision", VIT_OPTIONS, id="class_token_with_mean_pooling"),
        pytest.param("PoolFormer", PYRAMID_OPTIONS, id="norm_before_pooling"),
        pytest.param("Cvt", CVT_OPTIONS, id="class_token_beside_feature_map"),
    ],
)
def test_load_backbone_without_pooler_matches_classifier_input(tmp_path, architecture, options):
    config = getattr(transformers, f"{architecture}Config")(**options)
    model = getattr(transformers, f"{architecture}ForImageClassification")(config).eval()
    encoder = FineTunedEncoder(save_pretrained(tmp_path, model), None, trainable_fraction=0.5)
    model.classifier, pixels = torch.nn.Identity(), torch.randn(2, 3, 32, 32)
    expected = torch.nn.functional.normalize(model(pixels).logits)
    torch.testing.assert_close(encoder.extract_features(pixels), expected, atol=1e-5, rtol=0)


def test_export_backbone_with_ijepa_averages_tokens(tmp_path):
    model, images = transformers.IJepaModel(transformers.IJepaConfig(**VIT_OPTIONS)).eval(), create_images()
    export_backbone(save_pretrained(tmp_path, model), tmp_path / "model.onnx")
    pixels = process_images(transformers.AutoImageProcessor.from_pretrained(tmp_path), images)
    assert_embeddings_match(tmp_path / "model.onnx", images, model(pixels).last_hidden_state.mean(1))


class Postprocessed(torch.nn.Module):
    def __init__(self, module, postprocess):
        super().__init__()
        self.module, self.postprocess = module, postprocess

    def forward(self, pixels):
        return self.postprocess(self.module(pixels))


def create_timm_swin(size, embed_dim):
    options = {"depths": (1,), "num_heads": (1,), "window_size": 4, "num_classes": 0, "global_pool": ""}
    return timm.models.SwinTransformer(img_size=size[::-1], embed_dim=embed_dim, **options).eval()


def create_timm_vit(**options):
    options |= {"embed_dim": 16, "depth": 1, "num_heads": 1, "num_classes": 0, "global_pool": ""}
    return timm.models.VisionTransformer(img_size=32, patch_size=8, **options).eval()


def create_convolution(postprocess):
    """The output has 8 channels on an 8x8 grid, so its shape does not reveal the layout."""
    return Postprocessed(torch.nn.Conv2d(3, 8, 4, stride=4), postprocess)


@pytest.mark.parametrize(
    ("create_module", "expected"),
    [
        pytest.param(lambda: create_convolution(torch.relu), Pooling((2, 3)), id="channels_first"),
        pytest.param(lambda: create_convolution(lambda x: x.movedim(1, 3)), Pooling((1, 2)), id="channels_last"),
        pytest.param(lambda: create_convolution(lambda x: x.flatten(2)), Pooling((2,)), id="tokens_last"),
        pytest.param(lambda: create_convolution(torch.nn.AdaptiveAvgPool2d(1)), Pooling((2, 3)), id="one_cell"),
        pytest.param(lambda: create_timm_swin((32, 32), 16), Pooling((1, 2)), id="fixed_size_channels_last"),
        pytest.param(create_timm_vit, Pooling((1,), uses_class_token=True), id="class_token"),
        pytest.param(lambda: create_timm_vit(class_token=False), Pooling((1,)), id="no_class_token"),
        pytest.param(lambda: Postprocessed(create_timm_vit(), lambda x: x[:, 1:]), Pooling((1,)), id="patches_only"),
    ],
)
def test_infer_pooling_selects_spatial_axes_or_class_token(create_module, expected):
    assert infer_pooling(create_module(), (32, 32)) == expected


def test_export_module_with_swin_feature_map_averages_spatial_axes(tmp_path):
    module, images = create_timm_swin((48, 32), embed_dim=16), create_images(48, 32)
    preprocessing = fewsight.Preprocessing((0.5,), (0.25,), (48, 32))
    export_module(module, tmp_path / "model.onnx", preprocessing)
    features = module(torch.from_numpy(normalize_images(images, preprocessing)))
    assert_embeddings_match(tmp_path / "model.onnx", images, features.mean((1, 2)))


def test_export_module_with_ambiguous_layout_writes_nothing(tmp_path):
    module = create_timm_swin((32, 32), embed_dim=8)
    with pytest.raises(fewsight.FewsightError, match=r"channel axis .* shape \(1, 8, 8, 8\)"):
        export_module(module, tmp_path / "model.onnx", fewsight.Preprocessing((0,), (1,), (32, 32)))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("architecture", ["CLIP", "Siglip", "ViT"])
def test_export_backbone_with_other_size_interpolates_position_embeddings(tmp_path, architecture):
    if architecture == "ViT":
        model = forward = create_vit()
    else:
        text_options = {**TRANSFORMER_OPTIONS, "vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1}
        config = getattr(transformers, f"{architecture}Config")(text_config=text_options, vision_config=VIT_OPTIONS)
        model = getattr(transformers, f"{architecture}Model")(config).eval()
        forward = model.get_image_features
    processor = getattr(transformers, f"{architecture}ImageProcessor")(size=NATIVE_SIZE, crop_size=NATIVE_SIZE)
    export_backbone(save_pretrained(tmp_path, model, processor), tmp_path / "model.onnx", size=(48, 24))
    images = create_images(48, 24)
    pixels = process_images(processor, images, do_resize=False, do_center_crop=False)
    expected = forward(pixel_values=pixels, interpolate_pos_encoding=True).pooler_output
    assert_embeddings_match(tmp_path / "model.onnx", images, expected)


def test_export_backbone_with_size_below_patch_size_names_the_size(tmp_path):
    with pytest.raises(fewsight.FewsightError, match=r"input of 4x4 .*--size"):
        export_backbone(save_pretrained(tmp_path, create_vit()), tmp_path / "model.onnx", size=(4, 4))


def test_export_module_with_unsupported_size_names_the_size(tmp_path):
    with pytest.raises(fewsight.FewsightError, match=r"input of 48x48 .*--size"):
        export_module(create_timm_vit(), tmp_path / "model.onnx", fewsight.Preprocessing((0,), (1,), (48, 48)))
