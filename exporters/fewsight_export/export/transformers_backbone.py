"""Load a Hugging Face Transformers model as a feature extractor."""

import inspect
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import (
    MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
    AutoImageProcessor,
    AutoModel,
    AutoModelForImageClassification,
)

from fewsight.core.geometry import Size
from fewsight.core.typing import Float32Array, UInt8Array
from fewsight_export.export.normalization import ImageProcessor
from fewsight_export.export.pooling import infer_pooling, report_input_size_error

_DEFAULT_INPUT_SIZE = 224
_POOLING_TOLERANCE = 1e-4
# The engine resizes crops itself, so these steps of a processor are disabled.
_GEOMETRIC_STEPS = ("do_resize", "do_center_crop", "do_pad", "do_thumbnail", "do_align_long_axis")


def load_transformers_processor(name: str) -> tuple[ImageProcessor, Size]:
    """Return the model's image processor, without its geometric steps, and its native (width, height)."""
    processor = AutoImageProcessor.from_pretrained(name)
    size_config = dict(processor.crop_size if getattr(processor, "do_center_crop", False) else processor.size or {})
    shortest_edge = size_config.get("shortest_edge") or _DEFAULT_INPUT_SIZE
    native_size = (size_config.get("width") or shortest_edge, size_config.get("height") or shortest_edge)
    for step in _GEOMETRIC_STEPS:
        setattr(processor, step, False)

    def process_images(images: UInt8Array) -> Float32Array:
        return np.asarray(processor(list(map(Image.fromarray, images)), return_tensors="pt")["pixel_values"])

    return process_images, native_size


@torch.no_grad()
def load_transformers_module(name: str, size: Size) -> torch.nn.Module:
    """Return a module whose output, after `infer_pooling`, is the model's own image embedding.

    That is the output of its trained pooler or, without one, the input of its classification layer.
    """
    model, loading_info = AutoModel.from_pretrained(name, output_loading_info=True, dtype=torch.float32)
    pixels = torch.randn(1, 3, size[1], size[0], generator=torch.Generator().manual_seed(0))
    # A classifier's checkpoint has no pooler weights, so the pooler is randomly initialized.
    is_pooler_trained = not any("pooler" in key for key in loading_info["missing_keys"])
    with report_input_size_error(size):
        outputs = _run_model(model, pixels)
    if isinstance(outputs, torch.Tensor) or (is_pooler_trained and outputs.get("pooler_output") is not None):
        return _FeatureExtractor(model, "pooler_output")

    base_extractor = _FeatureExtractor(model, "last_hidden_state")
    headless_classifier = _load_headless_classifier(name, model.config)
    if headless_classifier is None:
        return base_extractor
    expected, actual = headless_classifier(pixels), infer_pooling(base_extractor, size)(outputs.last_hidden_state)
    is_equivalent = actual.shape == expected.shape and torch.allclose(actual, expected, atol=_POOLING_TOLERANCE)
    # The base model is preferred, because its parameter names are the keys of stored fine-tuning checkpoints.
    return base_extractor if is_equivalent else headless_classifier


def _load_headless_classifier(name: str, config: Any) -> torch.nn.Module | None:
    """Return the architecture's image classifier without its last layer, or None if it has none."""
    if type(config) not in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        return None
    classifier = AutoModelForImageClassification.from_pretrained(name, dtype=torch.float32)
    head_names = [child_name for child_name, _ in classifier.named_children() if child_name.endswith("classifier")]
    for head_name in head_names:
        setattr(classifier, head_name, torch.nn.Identity())
    return _FeatureExtractor(classifier, "logits") if head_names else None


def _run_model(model: Any, pixels: torch.Tensor) -> Any:
    # Vision-language models, such as CLIP, have a separate method for images.
    forward = getattr(model, "get_image_features", model.forward)
    # Without this, a transformer accepts only its native size. At that size it has no effect.
    can_interpolate = "interpolate_pos_encoding" in inspect.signature(forward).parameters
    return forward(pixel_values=pixels, **{"interpolate_pos_encoding": True} if can_interpolate else {})


class _FeatureExtractor(torch.nn.Module):
    """Adapts a Transformers model to one input tensor and one output tensor."""

    def __init__(self, model: Any, output_name: str) -> None:
        super().__init__()
        self.model, self.output_name = model, output_name

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        outputs = _run_model(self.model, pixels)
        features = outputs if isinstance(outputs, torch.Tensor) else outputs[self.output_name]
        # A CNN's pooler returns shape (n, d, 1, 1).
        return features.flatten(1) if self.output_name == "pooler_output" else features
