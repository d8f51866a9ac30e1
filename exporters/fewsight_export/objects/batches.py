"""An endless stream of training batches."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from fewsight.detection.methods.objects import STILL_INPUT_SIZE, STREAM_INPUT_SIZE
from fewsight_export.objects.loss import Targets, create_targets
from fewsight_export.objects.synthesis.assets import SceneAssets
from fewsight_export.objects.synthesis.sampler import Sampler
from fewsight_export.objects.synthesis.scenes import SceneGenerator

Batch = tuple[Tensor, Targets]

# Small scenes hold as many objects for less computation. Large ones teach the largest boxes.
_SIZE_WEIGHTS = {(256, 224): 65, STREAM_INPUT_SIZE: 27, STILL_INPUT_SIZE: 8}
_PIXELS_PER_BATCH = 720_000


class _BatchDataset(IterableDataset):
    def __init__(self, assets: SceneAssets, seed: int) -> None:
        self._assets, self._seed = assets, seed

    def __iter__(self) -> Iterator[Batch]:
        seed = self._seed + (worker.id if (worker := get_worker_info()) else 0)
        generator, sampler = SceneGenerator(self._assets, seed), Sampler(seed)
        while True:
            width, height = sampler.sample_weighted(_SIZE_WEIGHTS)
            scenes = [generator.generate_scene((width, height)) for _ in range(_PIXELS_PER_BATCH // (width * height))]
            yield default_collate([(torch.from_numpy(scene.pixels), create_targets(scene)) for scene in scenes])


def generate_batches(assets: SceneAssets, seed: int, device: torch.device, worker_count: int) -> Iterator[Batch]:
    """Yield uint8 images of shape (n, height, width, 3), and their targets. With no workers, it uses this process."""
    for images, targets in DataLoader(_BatchDataset(assets, seed), batch_size=None, num_workers=worker_count):
        yield images.to(device), Targets(*(tensor.to(device) for tensor in targets))
