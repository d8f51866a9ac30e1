"""Train the class-agnostic detector from its backbone, or fine-tune the built-in one for a site."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from fewsight.detection.methods.objects import MODEL_PATH
from fewsight.inference.model_store import compute_file_digest
from fewsight.utils.filesystem import check_writable
from fewsight.utils.system import count_usable_cores
from fewsight_export.objects.asset_loading import load_base_assets, load_gallery_assets
from fewsight_export.objects.batches import Batch, generate_batches
from fewsight_export.objects.loss import compute_loss
from fewsight_export.objects.network import ObjectNetwork
from fewsight_export.objects.onnx_file import read_network, write_network
from fewsight_export.objects.optimizer import MuonWithAdam
from fewsight_export.objects.synthesis.assets import SceneAssets
from fewsight_export.training.device import select_device
from fewsight_export.training.loop import TrainingBudget, fit_model, get_checkpoint_path

# By (whether Muon updates the parameter, whether it is in the backbone).
_LEARNING_RATES = {(True, False): 0.012, (True, True): 0.005, (False, False): 2e-3, (False, True): 7e-4}
_FINE_TUNING_RATE_SCALE = 0.15
_MAX_SEED = 2**62

log = logging.getLogger("fewsight.training")


def train_base_model(
    photo_directory: Path, cutout_directory: Path, output_path: Path, budget: TrainingBudget, seed: int = 0
) -> None:
    """Run `fewsight train objects-base`. An interrupted run resumes when it is called with the same arguments."""
    check_writable(output_path)
    assets = load_base_assets(photo_directory, cutout_directory)
    log.info("generating scenes from %d photos and %d cutouts", len(assets.photos), len(assets.cutouts))
    torch.manual_seed(seed)
    _train_network(ObjectNetwork(pretrained=True), "objects", assets, output_path, budget, seed, rate_scale=1)


def fine_tune_model(
    gallery_directory: Path, empty_scene_paths: Sequence[Path], output_path: Path, budget: TrainingBudget, seed: int = 0
) -> None:
    """Run `fewsight train objects`. An interrupted run resumes when it is called with the same arguments."""
    check_writable(output_path)
    assets = load_gallery_assets(gallery_directory, empty_scene_paths)
    log.info("generating scenes from %d objects and %d empty scenes", len(assets.cutouts), len(assets.backgrounds))
    origin = f"objects {compute_file_digest(MODEL_PATH)}, fine-tuned"
    _train_network(read_network(MODEL_PATH), origin, assets, output_path, budget, seed, _FINE_TUNING_RATE_SCALE)


def _train_network(
    network: ObjectNetwork,
    origin: str,
    assets: SceneAssets,
    output_path: Path,
    budget: TrainingBudget,
    seed: int,
    rate_scale: float,
) -> None:
    device = select_device()
    network.to(device, memory_format=torch.channels_last)
    # On a CPU, the network takes most of the time, and uses every core.
    worker_count = count_usable_cores() - 1 if device.type == "cuda" else 0
    batches: Iterator[Batch] | None = None

    def compute_batch_loss(rng: np.random.Generator) -> torch.Tensor:
        nonlocal batches
        # Seeded from `rng`, which a checkpoint restores, so that a resumed run repeats no scene.
        batches = batches or generate_batches(assets, int(rng.integers(_MAX_SEED)), device, worker_count)
        images, targets = next(batches)
        boxes, logits = network(images)
        return compute_loss(boxes, logits, targets)

    checkpoint_path = get_checkpoint_path(origin, _compute_asset_digest(assets), budget, seed)
    optimizer = _create_optimizer(network, rate_scale)
    fit_model(network, optimizer, compute_batch_loss, budget, seed=seed, checkpoint=checkpoint_path)
    write_network(network, output_path, origin)
    checkpoint_path.unlink()
    log.info("wrote %s; use it with --find %s", output_path, output_path)


def _create_optimizer(network: ObjectNetwork, rate_scale: float) -> MuonWithAdam:
    parameters: dict[tuple[bool, bool], list[torch.Tensor]] = {key: [] for key in _LEARNING_RATES}
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            is_dense_conv = parameter.ndim == 4 and parameter.shape[1] > 1
            parameters[is_dense_conv and not name.startswith("head"), name.startswith("stage")].append(parameter)
    return MuonWithAdam(
        {"params": parameters[key], "lr": rate_scale * rate, "use_muon": key[0]}
        for key, rate in _LEARNING_RATES.items()
    )


def _compute_asset_digest(assets: SceneAssets) -> str:
    digest = hashlib.sha256()
    for image in (*assets.photos, *assets.cutouts, *assets.backgrounds):
        digest.update(image.tobytes())
    return digest.hexdigest()
