"""Hyperparameters of an embedding training run."""

from dataclasses import dataclass
from typing import Literal

from fewsight.config.model import Preprocessing

Method = Literal["triplet", "siamese"]

_FROM_SCRATCH_ENCODERS = ("compact", "koch")
_COMPACT_LEARNING_RATE = 5e-3
_DEFAULT_LEARNING_RATE = 1e-4

# The key of each field in stored data: checkpoint paths and search journals.
STORED_KEY_BY_FIELD = {
    "method": "method",
    "encoder": "encoder",
    "is_drawings": "is_drawings",
    "pair_count": "pairs",
    "augmentation_strength": "distortion",
    "preprocessing": "preprocessing",
    "learning_rate": "learning_rate",
    "weight_decay": "weight_decay",
    "margin": "margin",
    "base_channels": "width",
    "trainable_fraction": "tuned_share",
}


@dataclass(frozen=True)
class TrainingConfig:
    """The model, the loss and their hyperparameters.

    Attributes:
        method: The loss.
        encoder: `compact`, `koch`, a preset, or a backbone name.
        is_drawings: Whether the images are line drawings rather than photos.
        pair_count: The size of a fixed set of Siamese pairs. With None, all pairs in each batch are used.
        augmentation_strength: Scales the limits of all augmentations; 0 disables them.
        preprocessing: Overrides the backbone's preprocessing.
        learning_rate: AdamW's peak learning rate.
        weight_decay: AdamW's weight decay, for tensors of two or more dimensions.
        margin: The triplet margin, as a Euclidean distance between unit vectors.
        base_channels: The width of the compact encoder.
        trainable_fraction: The fraction of a backbone's parameter tensors, from the last, that is fine-tuned.
    """

    method: Method
    encoder: str
    is_drawings: bool
    pair_count: int | None
    augmentation_strength: float
    preprocessing: Preprocessing | None
    learning_rate: float
    weight_decay: float = 0.05
    margin: float = 0.1
    base_channels: int = 32
    trainable_fraction: float = 0.5

    def __str__(self) -> str:
        """Return the text that `get_checkpoint_path` hashes. It is a stored format."""
        return f"Recipe({', '.join(f'{key}={getattr(self, name)!r}' for name, key in STORED_KEY_BY_FIELD.items())})"

    @property
    def is_from_scratch(self) -> bool:
        return self.encoder in _FROM_SCRATCH_ENCODERS

    @property
    def uses_dihedral_classes(self) -> bool:
        """Whether rotated and mirrored copies are new classes. That holds for characters, but not for objects."""
        return self.is_drawings and self.is_from_scratch and self.pair_count is None


def create_default_config(
    method: Method,
    encoder: str | None,
    *,
    is_drawings: bool,
    pair_count: int | None,
    use_augmentation: bool,
    preprocessing: Preprocessing | None,
) -> TrainingConfig:
    encoder = encoder or ("compact" if is_drawings else "default")
    return TrainingConfig(
        method=method,
        encoder=encoder,
        is_drawings=is_drawings,
        pair_count=pair_count,
        augmentation_strength=float(use_augmentation),
        preprocessing=preprocessing,
        learning_rate=_COMPACT_LEARNING_RATE if encoder == "compact" else _DEFAULT_LEARNING_RATE,
    )
