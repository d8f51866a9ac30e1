"""Export a Hugging Face detector of the DETR family to one self-describing ONNX file, and verify it against PyTorch."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fewsight.config.detector import DetectorConfig
from fewsight.config.model import Preprocessing
from fewsight.core.errors import FewsightError
from fewsight.core.geometry import Size
from fewsight.detection.conversion.hints import ExportHints, convert_class_names, get_processor_size
from fewsight.detection.conversion.wrapper import wrap_detector
from fewsight.inference import runtime
from fewsight.inference.metadata import INPUT_NAME
from fewsight.utils.filesystem import check_writable, write_atomically
from fewsight_export.export.backbones import read_hub_config, report_load_error, select_preprocessing
from fewsight_export.export.exporter import MAX_RELATIVE_ERROR
from fewsight_export.export.normalization import create_test_images, normalize_images
from fewsight_export.export.pooling import report_input_size_error
from fewsight_export.export.tracing import DEFAULT_OPSET, trace_backbone

_ARCHITECTURE_SUFFIX = "ForObjectDetection"
_OUTPUT_NAMES = ["logits", "pred_boxes"]
_MIN_MATCHED_FRACTION = 0.9  # Below 1, because rounding can break a tie in a two-stage model's choice of queries.


def is_transformers_detector(name: str) -> bool:
    """Return whether `name` is the Hugging Face id or directory of an object detector."""
    with report_load_error(name):
        architectures = (read_hub_config(name) or {}).get("architectures") or ()
    return any(architecture.endswith(_ARCHITECTURE_SUFFIX) for architecture in architectures)


def export_transformers_detector(
    name: str,
    output: str | Path,
    *,
    size: Size | None = None,
    preprocessing: Preprocessing | None = None,
    opset: int = DEFAULT_OPSET,
) -> float:
    """Export a detector for `--find`. The arguments and the result are those of `export_backbone`.

    `size` defaults to what the model's processor makes of a 4:3 frame.
    """
    # Importing transformers takes seconds.
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    from fewsight_export.export.transformers_backbone import load_transformers_processor

    check_writable(output := Path(output))
    with report_load_error(name):
        model = AutoModelForObjectDetection.from_pretrained(name, dtype=torch.float32).eval()
        processor, native_size = load_transformers_processor(name)
        processor_size = get_processor_size(dict(AutoImageProcessor.from_pretrained(name).size or {}))
    size = size or (preprocessing and preprocessing.size) or processor_size or native_size
    preprocessing = replace(select_preprocessing(name, processor, size, override=preprocessing), size=size)
    images = create_test_images(size)[:1]
    with torch.no_grad(), report_input_size_error(size):
        outputs = model(pixel_values=torch.from_numpy(normalize_images(images, preprocessing)))
    if missing_names := " or ".join(key for key in _OUTPUT_NAMES if key not in outputs):
        raise FewsightError(f"{name} returns no {missing_names}; only detectors of the DETR family can be exported")
    logits, boxes = (outputs[key] for key in _OUTPUT_NAMES)

    labels = convert_class_names(model.config.id2label)
    config = DetectorConfig(
        layout="detr" if logits.shape[-1] > len(labels or ()) else "detr-sigmoid",
        mean=preprocessing.mean,
        std=preprocessing.std,
        channel_order=preprocessing.channel_order,
        labels=labels,
    )
    network = trace_backbone(_DetectorOutputs(model).eval(), size, opset=opset, output_names=_OUTPUT_NAMES)
    origin = Path(name).name if Path(name).exists() else name
    content = wrap_detector(network, config, ExportHints(), origin).SerializeToString()
    actual = np.concatenate(runtime.create_session(content).run(None, {INPUT_NAME: images}), axis=2)
    error = _compute_query_error(torch.from_numpy(actual[0]), torch.cat([logits, boxes], dim=2)[0])
    if not error <= MAX_RELATIVE_ERROR:
        raise FewsightError(f"the ONNX model differs from PyTorch by {error:.2g}; nothing was written")
    write_atomically(output, content)
    return error


class _DetectorOutputs(torch.nn.Module):
    """Adapts a Transformers detector to one input tensor and the tensors of `_OUTPUT_NAMES`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = self.model(pixel_values=pixels)
        return tuple(outputs[name] for name in _OUTPUT_NAMES)


def _compute_query_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the relative distance within which most expected queries have an actual one, in any order."""
    distances = torch.cdist(expected.double(), actual.double()).amin(dim=1) / expected.norm(dim=1)
    return float(distances.quantile(_MIN_MATCHED_FRACTION))
