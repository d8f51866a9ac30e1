"""Train an embedding model, validate it on one-shot episodes, and calibrate its similarity head."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from fewsight.core.typing import Float32Array, Int64Array, UInt8Array
from fewsight.datasets.image_dataset import ClassGroups
from fewsight.evaluation.metrics import SimilarityFunction, compute_cosine_similarity, compute_episode_accuracies
from fewsight.evaluation.samplers import sample_one_shot_episodes, sample_verification_pairs
from fewsight.inference.head import SimilarityHead
from fewsight_export.training.augmentation import FLIP_HORIZONTAL, FLIP_VERTICAL, TRANSPOSE
from fewsight_export.training.config import TrainingConfig
from fewsight_export.training.dataset import get_image_indices
from fewsight_export.training.device import select_device
from fewsight_export.training.encoders import Encoder
from fewsight_export.training.fine_tuning import FineTunedEncoder, compute_pca
from fewsight_export.training.loop import TrainingBudget, ValidationRecord, fit_model
from fewsight_export.training.losses import SiameseObjective, TripletObjective
from fewsight_export.training.model import EmbeddingModel
from fewsight_export.training.samplers import BatchSampler

_MAX_VALIDATION_WAYS = 20
_VALIDATION_EPISODE_COUNT = 400
_CALIBRATION_PAIR_COUNT = 4000
_CALIBRATION_INVERSE_REGULARIZATION = 100
_MIN_CALIBRATION_SLOPE = 1e-3  # Calibration must not reverse the ranking.
_PCA_SAMPLE_COUNT = 1024
_INFERENCE_BATCH_PIXELS = 2**20
_QUARTER_ROTATIONS = (0, FLIP_VERTICAL | FLIP_HORIZONTAL, FLIP_VERTICAL | TRANSPOSE, FLIP_HORIZONTAL | TRANSPOSE)


class EmbeddingTrainer:
    """Trains `encoder` on `training_groups`, and validates on `validation_groups`. Both index `images`.

    Attributes:
        model: The encoder with its objective.
        way_count: The number of classes in the largest validation episode.
        baseline_accuracy: The pretrained backbone's validation accuracy in percent; None when training from scratch.
    """

    def __init__(
        self,
        config: TrainingConfig,
        encoder: Encoder,
        images: UInt8Array,
        training_groups: ClassGroups,
        validation_groups: ClassGroups,
        seed: int,
    ) -> None:
        self._config, self._seed, device = config, seed, select_device()
        with torch.no_grad():
            feature_dim = encoder.eval()(torch.zeros(1, 3, *encoder.input_size[::-1])).shape[1]
        objective = (
            TripletObjective(config.margin)
            if config.method == "triplet"
            else SiameseObjective(feature_dim, is_paired=config.pair_count is not None)
        )
        self.model = EmbeddingModel(encoder, objective).to(device, memory_format=torch.channels_last)
        self._sampler = BatchSampler(images, training_groups, config, device, seed)

        rng = np.random.default_rng(seed)
        self._pca_indices = rng.permutation(get_image_indices(training_groups))[:_PCA_SAMPLE_COUNT]
        self._validation_indices = get_image_indices(validation_groups)
        # Episodes and pairs index the validation embeddings, not `images`.
        row_indices = iter(range(len(self._validation_indices)))
        reindexed_groups = [
            [np.fromiter(row_indices, np.int64, len(indices)) for indices in group] for group in validation_groups
        ]
        self._episodes = sample_one_shot_episodes(
            rng, reindexed_groups, _MAX_VALIDATION_WAYS, _VALIDATION_EPISODE_COUNT
        )
        self._calibration_pairs = sample_verification_pairs(rng, reindexed_groups, _CALIBRATION_PAIR_COUNT)
        self.way_count = max(len(episode.support) for episode in self._episodes)

        self.baseline_accuracy: float | None = None
        if isinstance(encoder, FineTunedEncoder):

            def extract_features(pixels: Tensor) -> Tensor:
                return encoder.extract_features(encoder.preprocess(pixels))

            encoder.initialize_projection(self._embed_images(extract_features, self._pca_indices))
            baseline_features = self._embed_images(extract_features, self._validation_indices)
            self.baseline_accuracy = self._compute_accuracy(baseline_features, head=None)

    def train_model(
        self, budget: TrainingBudget, checkpoint: Path | None = None, *, quiet: bool = False
    ) -> list[ValidationRecord]:
        """Train with AdamW, and return the validation history. See `fit_model`."""
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        weights = [parameter for parameter in parameters if parameter.ndim > 1]
        biases_and_scales = [parameter for parameter in parameters if parameter.ndim <= 1]
        parameter_groups = [
            {"params": weights, "weight_decay": self._config.weight_decay},
            {"params": biases_and_scales, "weight_decay": 0},
        ]
        return fit_model(
            self.model,
            torch.optim.AdamW(parameter_groups, self._config.learning_rate, fused=True),
            self._compute_batch_loss,
            budget,
            seed=self._seed,
            validate=self._validate_model,
            checkpoint=checkpoint,
            quiet=quiet,
        )

    def finalize_model(self) -> tuple[SimilarityHead, float]:
        """Prepare `model` for export on the CPU. Return its calibrated head, and its validation accuracy in percent."""
        # The model has learned each rotation as another class, so their embeddings are complementary.
        if self._config.uses_dihedral_classes and self._config.encoder == "compact":
            self.model.test_time_transforms = _QUARTER_ROTATIONS
            if self._config.method == "triplet":
                self.model.projection = compute_pca(self._embed_images(self.model, self._pca_indices))
        embeddings = self._embed_images(self.model, self._validation_indices)
        head = self.model.objective.create_head(embeddings.shape[1])
        self.model.to("cpu", memory_format=torch.contiguous_format)
        return self._calibrate_head(head, embeddings.cpu().numpy()), self._compute_accuracy(embeddings, head)

    def _calibrate_head(self, head: SimilarityHead, embeddings: Float32Array) -> SimilarityHead:
        """Apply Platt scaling, on equally many matching and non-matching validation pairs."""
        pairs = self._calibration_pairs
        logits = head.compute_logits(embeddings[pairs.left], embeddings[pairs.right])
        regression = LogisticRegression(C=_CALIBRATION_INVERSE_REGULARIZATION).fit(logits[:, None], pairs.is_same)
        slope, intercept = max(regression.coef_.item(), _MIN_CALIBRATION_SLOPE), regression.intercept_.item()
        return SimilarityHead(head.weights * np.float32(slope), head.bias * slope + intercept, head.power)

    def _compute_batch_loss(self, rng: np.random.Generator) -> Tensor:
        batch = self._sampler.sample_batch(rng)
        return self.model.objective.compute_loss(self.model.forward_mixed_precision(batch.pixels), batch.labels)

    def _validate_model(self) -> float:
        embeddings = self._embed_images(self.model.forward_mixed_precision, self._validation_indices)
        return self._compute_accuracy(embeddings, self.model.objective.create_head(embeddings.shape[1]))

    def _compute_accuracy(self, embeddings: Tensor, head: SimilarityHead | None) -> float:
        """Return the mean one-shot accuracy in percent, by the logits of `head`, or else by cosine similarity."""
        if head and embeddings.is_cuda:
            row_indices: np.ndarray = np.arange(len(embeddings))
            accuracies = compute_episode_accuracies(
                self._episodes, row_indices, _create_indexed_similarity(embeddings, head)
            )
        else:
            accuracies = compute_episode_accuracies(
                self._episodes, embeddings.cpu().numpy(), head.compute_logits if head else compute_cosine_similarity
            )
        return float(np.mean(accuracies))

    @torch.no_grad()
    def _embed_images(self, forward: Callable[[Tensor], Tensor], image_indices: Int64Array) -> Tensor:
        width, height = self.model.encoder.input_size
        batch_size = max(1, _INFERENCE_BATCH_PIXELS // (width * height))
        batches = (image_indices[start : start + batch_size] for start in range(0, len(image_indices), batch_size))
        return torch.cat([forward(self._sampler.load_pixels(indices)) for indices in batches])


def _create_indexed_similarity(embeddings: Tensor, head: SimilarityHead) -> SimilarityFunction:
    """Return `head`'s logits as a function of row indices, on the device. NumPy takes seconds at 4,096 dimensions."""
    weights = embeddings.new_tensor(head.weights)

    def compute_logits(left_indices: np.ndarray, right_indices: np.ndarray) -> Float32Array:
        differences = (embeddings[left_indices] - embeddings[right_indices]).abs()
        return (differences**head.power @ weights + head.bias).cpu().numpy()

    return compute_logits
