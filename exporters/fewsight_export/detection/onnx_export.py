"""Export a detector to one ONNX file for `--find`."""

import json
from pathlib import Path

import numpy as np
import onnx
import torch
from torchvision import ops

from fewsight.core.errors import FewsightError
from fewsight.core.typing import UInt8Array
from fewsight.detection.layouts import LAYOUTS
from fewsight.detection.model_file import CLASSES_KEY
from fewsight.imaging.reference_images import create_reference_images
from fewsight.inference import runtime
from fewsight.inference.metadata import INPUT_NAME, ModelMetadata
from fewsight.utils.filesystem import write_atomically
from fewsight_export.detection.faster_rcnn import FasterRcnn
from fewsight_export.export.tracing import trace_module

OUTPUT_NAMES = list(LAYOUTS["fewsight"].output_names)

_PARITY_IMAGE_COUNT = 3
_MIN_PARITY_IOU = 0.99
_PROBABILITY_TOLERANCE = 1e-3
_MIN_MATCHED_FRACTION = 0.8  # Below 1, because rounding can break a tie between two proposals either way.


def export_detector(detector: FasterRcnn, output_path: Path, origin: str) -> None:
    """Write `detector`, which is moved to the CPU, with `origin` as the description in its metadata.

    Raises:
        FewsightError: ONNX Runtime's detections differ from PyTorch's. Nothing is written.
    """
    detector = detector.to("cpu", memory_format=torch.contiguous_format).eval()
    width, height = detector.extractor.config.input_size
    images = create_reference_images((width, height))[-_PARITY_IMAGE_COUNT:]
    with torch.no_grad():
        model = trace_module(detector, torch.tensor(images[:1]), input_names=[INPUT_NAME], output_names=OUTPUT_NAMES)
    metadata = ModelMetadata(width, height, origin, "finder").to_metadata()
    onnx.helper.set_model_props(model, metadata | {CLASSES_KEY: json.dumps(detector.class_names)})
    content = model.SerializeToString()
    session = runtime.create_session(content)
    if not all(_outputs_match(detector, session, image[None]) for image in images):
        raise FewsightError(f"the ONNX detector's outputs differ from PyTorch's; {output_path} was not written")
    write_atomically(output_path, content)


@torch.no_grad()
def _outputs_match(detector: FasterRcnn, session: runtime.Session, images: UInt8Array) -> bool:
    expected_boxes, expected_probabilities = detector(torch.tensor(images))
    actual_boxes, actual_probabilities = map(torch.from_numpy, session.run(OUTPUT_NAMES, {INPUT_NAME: images}))
    ious, matched_indices = ops.box_iou(expected_boxes, actual_boxes).max(1)
    probability_errors = (expected_probabilities - actual_probabilities[matched_indices]).abs().amax(1)
    is_matched = (ious > _MIN_PARITY_IOU) & (probability_errors < _PROBABILITY_TOLERANCE)
    return bool(np.mean(is_matched.numpy()) >= _MIN_MATCHED_FRACTION)
