"""Write the network as an ONNX detector, and read it back: the shipped file is also the checkpoint to fine-tune."""

import copy
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from fewsight.config.detector import DetectorConfig, encode_detector_config
from fewsight.core.errors import FewsightError
from fewsight.detection.layouts import LAYOUTS
from fewsight.detection.methods.objects import STREAM_INPUT_SIZE
from fewsight.imaging.reference_images import create_reference_images
from fewsight.inference import runtime
from fewsight.inference.metadata import DETECTOR_KIND, INPUT_NAME, ModelMetadata
from fewsight.utils.filesystem import write_atomically
from fewsight_export.export.tracing import trace_module
from fewsight_export.objects.network import BACKBONE_STRIDE, ObjectNetwork, fuse_batch_norms

CONFIG = DetectorConfig(resize="fill", threshold=0.45, nms_iou=0.5)

_OUTPUT_NAMES = list(LAYOUTS["fewsight"].output_names)
_MAX_CELL_COUNT = 128  # Along each side of the backbone's last feature map.
_PARITY_IMAGE_COUNT = 2
_PARITY_TOLERANCE = 5e-3


class _DetectorGraph(nn.Module):
    """Flattens the outputs to boxes (n, cell_count, 4) and probabilities (n, cell_count, 1)."""

    def __init__(self, network: ObjectNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        boxes, logits = self.network(images)
        scores = logits.sigmoid()[:, None]
        # Only local maxima remain, so that NMS gets few boxes, and none from the outskirts of an object.
        scores = scores * (scores >= functional.max_pool2d(scores, 3, stride=1, padding=1))
        return boxes.flatten(1, 2), scores.flatten(1)[..., None]


@torch.no_grad()
def write_network(network: ObjectNetwork, output_path: Path, origin: str) -> None:
    """Write a graph with a dynamic batch and image size. `origin` is the description in its metadata."""
    graph = _DetectorGraph(copy.deepcopy(network)).to("cpu", memory_format=torch.contiguous_format).eval()
    fuse_batch_norms(graph)
    images = create_reference_images(STREAM_INPUT_SIZE)[-_PARITY_IMAGE_COUNT:]
    height, width = (
        BACKBONE_STRIDE * torch.export.Dim(name, min=2, max=_MAX_CELL_COUNT) for name in ("rows", "columns")
    )
    dynamic_axes = {0: torch.export.Dim("batch"), 1: height, 2: width}
    model = trace_module(
        graph,
        torch.tensor(images),
        input_names=[INPUT_NAME],
        output_names=_OUTPUT_NAMES,
        dynamic_shapes=(dynamic_axes,),
    )
    metadata = ModelMetadata(*STREAM_INPUT_SIZE, origin, DETECTOR_KIND).to_metadata() | encode_detector_config(CONFIG)
    onnx.helper.set_model_props(model, metadata)
    content = model.SerializeToString()
    actual_boxes, _ = runtime.create_session(content).run(_OUTPUT_NAMES, {INPUT_NAME: images})
    if not np.allclose(actual_boxes, graph(torch.tensor(images))[0], _PARITY_TOLERANCE, atol=1):
        raise FewsightError(f"the ONNX detector's outputs differ from PyTorch's; {output_path} was not written")
    write_atomically(output_path, content)


def read_network(path: Path) -> ObjectNetwork:
    """Load a file that `write_network` wrote."""
    graph = _DetectorGraph(ObjectNetwork(pretrained=False))
    fuse_batch_norms(graph)
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}
    graph.load_state_dict({name: torch.tensor(weights[name]) for name in graph.state_dict()})
    return graph.network
