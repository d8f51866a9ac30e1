"""Train an embedding model on a directory or zip file of classes, and export it to ONNX."""

import hashlib
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

import numpy as np

from fewsight.config.model import Preprocessing
from fewsight.core.errors import FewsightError
from fewsight.datasets.archives import FileReaders, open_files
from fewsight.datasets.image_dataset import (
    DatasetLayout,
    group_images_by_class,
    load_image_dataset,
    load_resized_images,
)
from fewsight.utils.filesystem import check_writable, write_atomically
from fewsight_export.export.exporter import export_module
from fewsight_export.training.config import Method, TrainingConfig, create_default_config
from fewsight_export.training.dataset import get_image_indices, is_drawing_dataset, split_dataset
from fewsight_export.training.encoders import Encoder
from fewsight_export.training.hyperparameter_search import search_hyperparameters
from fewsight_export.training.loop import TrainingBudget, ValidationRecord, get_best_record, get_checkpoint_path
from fewsight_export.training.model import build_encoder
from fewsight_export.training.plots import plot_learning_curve
from fewsight_export.training.trainer import EmbeddingTrainer

_TYPE_DETECTION_IMAGE_COUNT = 48
_TYPE_DETECTION_IMAGE_SIZE = (64, 64)
_SEARCH_BUDGET_FRACTION = 0.5
_EXPORT_RESERVE_S = 20

log = logging.getLogger("fewsight.training")


@dataclass(frozen=True)
class TrainingResult:
    """The outcome of `train_embedding`.

    Attributes:
        accuracy: The exported model's one-shot accuracy on the validation classes, in percent.
        baseline_accuracy: The same for the pretrained backbone; None when training from scratch.
        history: The validation records.
    """

    accuracy: float
    baseline_accuracy: float | None
    history: list[ValidationRecord]


def train_embedding(
    method: Method,
    dataset_path: str | Path,
    output_path: str | Path,
    *,
    minutes: float = 8,
    steps: int | None = None,
    encoder: str | None = None,
    preprocessing: Preprocessing | None = None,
    image_type: Literal["auto", "drawings", "photos"] = "auto",
    layout: DatasetLayout = "auto",
    pair_count: int | None = None,
    use_augmentation: bool = True,
    search_trial_count: int = 0,
    seed: int = 0,
) -> TrainingResult:
    """Train and export an embedding model. An interrupted call resumes when it is repeated with the same arguments.

    Args:
        method: The loss.
        dataset_path: A directory or zip file of class directories.
        output_path: The ONNX file to write. The learning curve is written beside it, as `STEM-curve.svg`.
        minutes: The time budget, including loading and export.
        steps: Overrides `minutes`, and makes the run reproducible.
        encoder: `compact`, `koch`, a preset or a backbone name. Defaults to `compact` for drawings, else `default`.
        preprocessing: Overrides the backbone's preprocessing.
        image_type: Selects the default encoder and the augmentations.
        layout: `flat` for CLASS/image, or `grouped` for GROUP/CLASS/image.
        pair_count: The size of a fixed set of Siamese pairs. With None, all pairs in each batch are used.
        use_augmentation: Whether to augment the training images.
        search_trial_count: The number of hyperparameter search trials, which share half of the budget.
        seed: Seeds the split, the initialization, the sampling and the augmentations.

    Returns:
        The validation accuracies and history.

    Raises:
        FewsightError: If the arguments or the dataset are unusable, or training diverges.
    """
    start_time, output_path, budget = time.monotonic(), Path(output_path), TrainingBudget(60 * minutes, steps)
    check_writable(output_path)
    if pair_count and method != "siamese":
        raise FewsightError(f"pair_count={pair_count} requires the siamese method, got {method!r}")
    with open_files(dataset_path) as files:
        grouped_paths = group_images_by_class(files, layout)
        if image_type == "auto":
            image_paths = [path for group in grouped_paths for class_paths in group for path in class_paths]
            image_type = _detect_image_type(files, image_paths)
        config = create_default_config(
            method,
            encoder,
            is_drawings=image_type == "drawings",
            pair_count=pair_count,
            use_augmentation=use_augmentation,
            preprocessing=preprocessing,
        )
        initial_encoder = build_encoder(config, seed)
        dataset = load_image_dataset(files, grouped_paths, initial_encoder.input_size)
    training_groups, validation_groups = split_dataset(dataset.groups, np.random.default_rng(seed))
    log.info(
        "training the %s encoder on %d %s of %d classes%s, and validating on %d other classes",
        config.encoder,
        len(get_image_indices(training_groups)),
        image_type,
        sum(map(len, training_groups)),
        f" in {len(training_groups)} groups" if len(training_groups) > 1 else "",
        sum(map(len, validation_groups)),
    )

    def create_trainer(config: TrainingConfig, encoder: Encoder) -> EmbeddingTrainer:
        return EmbeddingTrainer(config, encoder, dataset.images, training_groups, validation_groups, seed)

    def evaluate_config(config: TrainingConfig) -> float:
        trial_start_time = time.monotonic()
        trainer = create_trainer(config, build_encoder(config, seed))
        trial_budget = budget.take_fraction(_SEARCH_BUDGET_FRACTION / search_trial_count)
        history = trainer.train_model(trial_budget.subtract_time(time.monotonic() - trial_start_time), quiet=True)
        return get_best_record(history).score

    dataset_digest = hashlib.sha256(dataset.images.data).digest()
    class_sizes = [list(map(len, group)) for group in dataset.groups]
    checkpoint_path = get_checkpoint_path(dataset_digest, class_sizes, config, budget, search_trial_count, seed)
    journal_path = checkpoint_path.with_suffix(".trials")
    if search_trial_count:
        search_start_time = time.monotonic()
        config = search_hyperparameters(config, evaluate_config, search_trial_count, seed, journal_path)
        budget = budget.take_fraction(1 - _SEARCH_BUDGET_FRACTION)
        start_time += time.monotonic() - search_start_time  # The search has its own part of the budget.
        initial_encoder = build_encoder(config, seed)

    trainer = create_trainer(config, initial_encoder)
    overhead_seconds = time.monotonic() - start_time + _EXPORT_RESERVE_S
    history = trainer.train_model(budget.subtract_time(overhead_seconds), checkpoint_path)
    head, accuracy = trainer.finalize_model()
    origin = f"{method} training of {Path(config.encoder).name}, seed {seed}"
    unit_range = Preprocessing(mean=(0,), std=(1,), size=initial_encoder.input_size)
    export_module(trainer.model, output_path, unit_range, origin=origin, head=head)
    checkpoint_path.unlink()
    journal_path.unlink(missing_ok=True)

    metric_name = f"{trainer.way_count}-way one-shot accuracy"
    curve_path = output_path.with_name(f"{output_path.stem}-curve.svg")
    write_atomically(curve_path, plot_learning_curve(history, f"{metric_name}, %", trainer.baseline_accuracy).encode())
    if history[-1].progress < 1:
        log.info("stopped early, because the validation accuracy stopped improving")
    log.info("wrote %s and %s; %s on the validation classes is %.1f%%", output_path, curve_path, metric_name, accuracy)
    result = TrainingResult(accuracy, trainer.baseline_accuracy, history)
    _log_improvement(result)
    return result


def _detect_image_type(files: FileReaders, image_paths: Sequence[PurePosixPath]) -> Literal["drawings", "photos"]:
    sampled_paths = image_paths[:: len(image_paths) // _TYPE_DETECTION_IMAGE_COUNT + 1]
    images, index_by_path = load_resized_images(files, sampled_paths, _TYPE_DETECTION_IMAGE_SIZE)
    return "drawings" if is_drawing_dataset(images[list(index_by_path.values())]) else "photos"


def _log_improvement(result: TrainingResult) -> None:
    """Compare the result with the pretrained backbone, or else with the initial weights."""
    if result.baseline_accuracy is None:
        if get_best_record(result.history).step == 0:
            log.warning("training did not improve on the initial weights; increase --minutes or add data")
    elif result.accuracy > result.baseline_accuracy:
        log.info("fine-tuning improved on the pretrained backbone's %.1f%%", result.baseline_accuracy)
    else:
        log.warning(
            "fine-tuning did not improve on the pretrained backbone's %.1f%%; keep using the backbone",
            result.baseline_accuracy,
        )
