"""Stored formats of a base detector: its safetensors file, and the path of its training checkpoint."""

import json
from collections import namedtuple
from collections.abc import Sequence
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from fewsight.core.errors import FewsightError
from fewsight.utils.filesystem import write_atomically
from fewsight_export.detection.dataset import AnnotatedImage
from fewsight_export.detection.faster_rcnn import DetectorConfig, FasterRcnn, RoiFeatureExtractor, create_base_head
from fewsight_export.training.loop import TrainingBudget, get_checkpoint_path

FORMAT_VERSION = 1
_METADATA_KEY = "fewsight.base"
# The repr() of these tuples is hashed into checkpoint file names, so their type and field names are a stored format.
_HashedBox = namedtuple("Mark", ["name", "box", "is_ignored"])  # type: ignore[name-match]
_HashedConfig = namedtuple("Shape", ["backbone", "size", "anchor_sides"])  # type: ignore[name-match]


def save_base_detector(detector: FasterRcnn, path: Path) -> None:
    """Write `detector` to `path` atomically."""
    config = detector.extractor.config
    metadata = {
        "version": FORMAT_VERSION,
        "classes": detector.class_names,
        "trained_on": detector.train_digests,
        "backbone": config.backbone_name,
        "size": config.input_size,
        "anchor_sides": config.anchor_sizes,
    }
    weights = {key: tensor.cpu().contiguous() for key, tensor in detector.state_dict().items()}
    write_atomically(path, safetensors.torch.save(weights, {_METADATA_KEY: json.dumps(metadata)}))


def load_base_detector(path: str | Path, device: torch.device) -> FasterRcnn:
    """Read a base detector onto `device`, in evaluation mode."""
    path = Path(path).expanduser()
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = json.loads((file.metadata() or {})[_METADATA_KEY])
    except (OSError, KeyError, safetensors.SafetensorError) as error:
        raise FewsightError(
            f"{path} is not a base detector; create one with `fewsight train detector -o BASE`"
        ) from error
    if metadata["version"] != FORMAT_VERSION:
        raise FewsightError(f"{path} has format version {metadata['version']}; upgrade fewsight to use it")
    config = DetectorConfig(metadata["backbone"], tuple(metadata["size"]), tuple(metadata["anchor_sides"]))
    extractor, class_names = RoiFeatureExtractor(config, pretrained=False), metadata["classes"]
    detector = FasterRcnn(extractor, create_base_head(len(class_names)), class_names, metadata["trained_on"])
    detector.load_state_dict(safetensors.torch.load_file(path))
    return detector.to(device, memory_format=torch.channels_last).eval()


def get_base_checkpoint_path(
    images: Sequence[AnnotatedImage], config: DetectorConfig, budget: TrainingBudget, seed: int
) -> Path:
    """Return the checkpoint path of the base training run with these inputs."""
    annotations = [(image.digest, tuple(_HashedBox(*annotation) for annotation in image.objects)) for image in images]
    hashed_config = _HashedConfig(config.backbone_name, config.input_size, config.anchor_sizes)
    return get_checkpoint_path(annotations, hashed_config, budget, seed)
