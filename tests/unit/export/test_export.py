"""ONNX export of backbones."""

import cv2
import numpy as np
import onnx
import pytest

torch = pytest.importorskip("torch")

import fewsight
from fewsight.config.model import ModelConfig
from fewsight.imaging.reference_images import create_reference_images
from fewsight.inference.embedder import Embedder
from fewsight.inference.metadata import IMAGENET_MEAN, IMAGENET_STD
from fewsight.inference.presets import DEFAULT_BACKBONE
from fewsight_export import export_backbone, export_module
from fewsight_export.export.backbones import load_backbone

CUSTOM_MODULE_SOURCE = """
import torch
def build():
    return torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.Dropout(0.5))
"""


def test_stock_preset_built_without_torch_matches_timm():
    stock_embedder = Embedder(ModelConfig("stock", device="cpu"))
    images = create_reference_images(stock_embedder.input_size)[-3:]
    pixels = torch.tensor((images / 255 - IMAGENET_MEAN) / IMAGENET_STD).float().permute(0, 3, 1, 2)
    with torch.inference_mode():
        np.testing.assert_allclose(
            stock_embedder.embed(images), load_backbone(DEFAULT_BACKBONE).module.eval()(pixels), atol=1e-4
        )


@pytest.mark.parametrize(
    ("name", "embedding_dim"), [(DEFAULT_BACKBONE, 1280), ("resnet18.a1_in1k", 512), ("facebook/dinov2-small", 384)]
)
def test_export_backbone_with_pretrained_weights_classifies_gallery_image(tmp_path, gallery, name, embedding_dim):
    assert export_backbone(name, tmp_path / "model.onnx") < 1e-4
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]
    recognizer = fewsight.Recognizer(gallery, tmp_path / "model.onnx")
    image = cv2.imread(gallery / "chip/0.jpg")[10:-10, 20:]
    assert recognizer.embed([image] * 3).shape == (3, embedding_dim)
    assert recognizer.recognize(image)[0].label == "chip"


def test_export_command_with_custom_module_stores_preprocessing_and_opset(tmp_path, cli):
    (tmp_path / "net.py").write_text(CUSTOM_MODULE_SOURCE)
    command = ["export", f"{tmp_path}/net.py:build", "-o", tmp_path / "model.onnx"]
    assert "--mean" in cli(*command, status=1).stderr
    cli(*command, "--opset", 21, "--mean", "0.5", "--std", "0.25", "--input-size", "40x24", "--channel-order", "bgr")
    embedder = Embedder(ModelConfig(tmp_path / "model.onnx"))
    assert (embedder.input_size, embedder.embedding_dim, embedder.origin) == ((40, 24), 8, "net.py:build")
    assert str(tmp_path).encode() not in (tmp_path / "model.onnx").read_bytes()
    assert [entry.version for entry in onnx.load(tmp_path / "model.onnx").opset_import] == [21]


@pytest.mark.parametrize("opset", [17, 99], ids=["too_old", "too_new"])
def test_export_module_with_unsupported_opset_writes_nothing(tmp_path, opset):
    preprocessing = fewsight.Preprocessing((0,), (1,), (8, 8))
    with pytest.raises(fewsight.FewsightError, match=rf"\b{opset}\b") as error_info:
        export_module(torch.nn.Conv2d(3, 4, 3), tmp_path / "model.onnx", preprocessing, opset=opset)
    assert "--opset" in str(error_info.value)
    assert list(tmp_path.iterdir()) == []


def test_export_module_with_mismatching_graph_writes_nothing(tmp_path):
    class ExportDependentModule(torch.nn.Module):
        def forward(self, pixels):
            return pixels.mean((2, 3)) + torch.compiler.is_exporting()

    with pytest.raises(fewsight.FewsightError, match="differs from PyTorch"):
        export_module(ExportDependentModule(), tmp_path / "model.onnx", fewsight.Preprocessing((0,), (1,), (8, 8)))
    assert list(tmp_path.iterdir()) == []
