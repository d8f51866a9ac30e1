"""The embedding model that is trained and exported. Attribute names of modules are checkpoint keys."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fewsight_export.training.augmentation import apply_dihedral
from fewsight_export.training.config import TrainingConfig
from fewsight_export.training.device import autocast_bfloat16
from fewsight_export.training.encoders import CompactEncoder, Encoder, KochEncoder
from fewsight_export.training.fine_tuning import FineTunedEncoder
from fewsight_export.training.losses import Objective


def build_encoder(config: TrainingConfig, seed: int) -> Encoder:
    """Seed PyTorch's global RNG, which the augmentations also use, and return a newly initialized encoder."""
    torch.manual_seed(seed)
    if not config.is_from_scratch:
        return FineTunedEncoder(config.encoder, config.preprocessing, config.trainable_fraction)
    return KochEncoder() if config.encoder == "koch" else CompactEncoder(config.is_drawings, config.base_channels)


class EmbeddingModel(nn.Module):
    """Maps pixels from 0 to 1, shape (n, 1 or 3, height, width), to embeddings.

    Attributes:
        test_time_transforms: Dihedral indices. `forward` concatenates the embeddings of these transforms.
        projection: Optional. Reduces the concatenation, shape (embedding_dim, concatenated_dim).
    """

    def __init__(self, encoder: Encoder, objective: Objective) -> None:
        super().__init__()
        self.encoder, self.objective = encoder, objective
        self.test_time_transforms: tuple[int, ...] = (0,)
        self.register_buffer("projection", None)

    def forward(self, pixels: Tensor) -> Tensor:
        inputs = self.encoder.preprocess(pixels)
        features = (self.encoder.encode(apply_dihedral(inputs, index)) for index in self.test_time_transforms)
        embeddings = torch.cat([self.objective.compute_embeddings(transformed) for transformed in features], 1)
        return embeddings if self.projection is None else functional.normalize(embeddings @ self.projection.T)

    def forward_mixed_precision(self, pixels: Tensor) -> Tensor:
        """Run the training-time forward pass, without test-time augmentation or the projection."""
        inputs = self.encoder.preprocess(pixels)
        with autocast_bfloat16(pixels.device):
            features = self.encoder.encode(inputs.contiguous(memory_format=torch.channels_last))
        return self.objective.compute_embeddings(features.float())
