"""Fit a calibrator on directories of class directories, embedded by one or more models."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fewsight.classification.calibrator import CalibratorWeights, StillWeights, StreamWeights
from fewsight.config.model import ModelConfig
from fewsight.gallery.embedding import IDENTITY_TRANSFORM
from fewsight.gallery.loader import embed_gallery
from fewsight.gallery.scanner import list_classes
from fewsight.inference.embedder import Embedder
from fewsight.utils.progress import track_progress
from fewsight_export.calibration.datasets import Domain, EmbeddingDataset, load_classes
from fewsight_export.calibration.model import FeatureBatch, StillNetwork, StreamNetwork
from fewsight_export.calibration.samples import StillSamples, WindowSample, record_stills, record_stream
from fewsight_export.calibration.simulation import simulate_task

_STILL_SEED, _STREAM_SEED = 0, 1
_STILL_BATCH_SIZE, _STILL_EPOCH_COUNT, _STILL_LEARNING_RATE, _STILL_WEIGHT_DECAY = 512, 8, 6e-3, 0.15
_MIN_FEATURE_STD = 0.1
_STREAMS_PER_STEP, _STREAM_LEARNING_RATE, _FINE_TUNING_LEARNING_RATE, _STREAM_WEIGHT_DECAY = 2, 1e-2, 4e-3, 0.02
_MAX_ENTRIES_PER_BATCH, _MAX_WINDOWS_PER_BATCH = 600, 128
_BATCHES_PER_STEP = 3  # Accumulating over several window and gallery sizes keeps the weights from oscillating.
_WINDOW_SIZE_EXPONENT = 0.6  # Samples windows by their size, about as often as they occur in use.
_WARMUP_FRACTION, _MAX_GRADIENT_NORM = 0.1, 2


def fit_calibrator(
    directories: Sequence[Path], models: Sequence[str], *, streams: int, seed: int = 0
) -> CalibratorWeights:
    """Train on `streams` simulated tasks for each network. The stream network starts from the default one.

    The tasks alternate between `models`, so one listed twice counts twice.
    """
    datasets = {}
    for model in dict.fromkeys(models):
        embedder = Embedder(ModelConfig(model))
        domains = [Domain(load_classes(str(directory), list_classes(directory), embedder)) for directory in directories]
        datasets[model] = create_dataset(domains, embedder)
    task_datasets = [datasets[model] for model in models]
    still = train_still_network(simulate_stills(task_datasets, streams, seed), seed)
    calibrator = CalibratorWeights.load()._replace(still=still)
    samples = simulate_streams(task_datasets, calibrator, streams, seed)
    return calibrator._replace(
        stream=train_stream_network(samples, streams // _STREAMS_PER_STEP, seed, calibrator.stream)
    )


def create_dataset(domains: list[Domain], embedder: Embedder) -> EmbeddingDataset:
    references = embed_gallery({}, embedder, IDENTITY_TRANSFORM).fuse().references
    return EmbeddingDataset(domains, references, is_fused=embedder.refiner is not None)


def simulate_stills(datasets: Sequence[EmbeddingDataset], task_count: int, seed: int) -> StillSamples:
    calibrator, samples = CalibratorWeights.load(), []
    for index in track_progress(range(task_count), "Simulating stills"):
        rng = np.random.default_rng([seed, _STILL_SEED, index])
        samples.append(record_stills(simulate_task(rng, datasets[index % len(datasets)], is_still=True), calibrator))
    return StillSamples.concatenate(samples)


def simulate_streams(
    datasets: Sequence[EmbeddingDataset], calibrator: CalibratorWeights, task_count: int, seed: int
) -> list[WindowSample]:
    samples = []
    for index in track_progress(range(task_count), "Simulating streams"):
        rng = np.random.default_rng([seed, _STREAM_SEED, index])
        samples += record_stream(rng, simulate_task(rng, datasets[index % len(datasets)], is_still=False), calibrator)
    return samples


def train_still_network(samples: StillSamples, seed: int) -> StillWeights:
    torch.manual_seed(seed)
    network, (features, class_counts, targets, weights) = StillNetwork(), map(torch.from_numpy, samples)
    best_class_features = features[:, 0].float()
    mean, std = best_class_features.mean(dim=0), best_class_features.std(dim=0).clamp(min=_MIN_FEATURE_STD)

    def accumulate_gradients() -> None:
        rows = torch.randint(len(targets), (_STILL_BATCH_SIZE,))
        logits = network((features[rows].float() - mean) / std, class_counts[rows])
        _compute_loss(logits, targets[rows], weights[rows]).backward()

    step_count = _STILL_EPOCH_COUNT * -(-len(targets) // _STILL_BATCH_SIZE)
    _optimize(network, accumulate_gradients, step_count, _STILL_LEARNING_RATE, _STILL_WEIGHT_DECAY)
    with torch.no_grad():  # Fold the standardization into the first layer.
        network.encoder /= std[:, None]
        network.encoder_bias -= mean @ network.encoder
    return network.export_weights()


def train_stream_network(
    samples: Sequence[WindowSample], step_count: int, seed: int, initial_weights: StreamWeights | None = None
) -> StreamWeights:
    torch.manual_seed(seed)
    network, batches = StreamNetwork(), _generate_batches(samples, np.random.default_rng(seed))
    if initial_weights:
        network.load_weights(initial_weights)

    def accumulate_gradients() -> None:
        for _ in range(_BATCHES_PER_STEP):
            features, targets, weights = next(batches)
            _compute_loss(network(features), targets, weights).backward()

    learning_rate = _FINE_TUNING_LEARNING_RATE if initial_weights else _STREAM_LEARNING_RATE
    _optimize(network, accumulate_gradients, step_count, learning_rate, _STREAM_WEIGHT_DECAY)
    return network.export_weights()


def _compute_loss(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    return -(logits.log_softmax(dim=-1).gather(-1, targets[..., None])[..., 0] * weights).mean()


def _optimize(
    network: nn.Module,
    accumulate_gradients: Callable[[], None],
    step_count: int,
    peak_learning_rate: float,
    weight_decay: float,
) -> None:
    torch.set_num_threads(1)  # The tensors are too small to parallelize.
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=weight_decay, betas=(0.9, 0.99), fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, peak_learning_rate, total_steps=step_count, pct_start=_WARMUP_FRACTION
    )
    for _ in track_progress(range(step_count), "Fitting"):
        optimizer.zero_grad()
        accumulate_gradients()
        nn.utils.clip_grad_norm_(network.parameters(), _MAX_GRADIENT_NORM)
        optimizer.step()
        scheduler.step()


def collate_samples(samples: Sequence[WindowSample]) -> tuple[FeatureBatch, Tensor, Tensor]:
    """Stack samples of one shape into their features, targets and weights."""
    features = {
        name: torch.from_numpy(np.stack([sample.features[name] for sample in samples])).float()
        for name in FeatureBatch._fields
    }
    targets, weights = (
        np.stack([sample.targets for sample in samples]),
        np.stack([sample.weights for sample in samples]),
    )
    return FeatureBatch(**features), torch.from_numpy(targets), torch.from_numpy(weights)


def _generate_batches(
    samples: Sequence[WindowSample], rng: np.random.Generator
) -> Iterator[tuple[FeatureBatch, Tensor, Tensor]]:
    samples_by_shape = defaultdict(list)
    for sample in samples:
        samples_by_shape[sample.features["pair_features"].shape].append(sample)
    groups = list(samples_by_shape.values())
    entry_counts = [len(group[0].targets) for group in groups]
    odds = np.array([len(group) for group in groups]) * np.power(entry_counts, _WINDOW_SIZE_EXPONENT)
    while True:
        group_index = rng.choice(len(groups), p=odds / odds.sum())
        group = groups[group_index]
        batch_size = min(_MAX_WINDOWS_PER_BATCH, _MAX_ENTRIES_PER_BATCH // entry_counts[group_index])
        yield collate_samples([group[index] for index in rng.integers(len(group), size=batch_size)])
