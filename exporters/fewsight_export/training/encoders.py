"""Encoders that are trained from scratch. All take pixels from 0 to 1, shape (n, 1 or 3, height, width).

Attribute names of modules are checkpoint keys.
"""

import torch
from torch import Tensor, nn

from fewsight.core.geometry import Size

EMBEDDING_DIM = 128

_COMPACT_INPUT_SIZE = 64
_COMPACT_STRIDE = 8
_NORMALIZED_DRAWING_SIZE = 32
_CROP_RADIUS_STDS = 2.4  # In standard deviations of the stroke pixels' positions.
_MIN_STROKE_CONTRAST = 0.2  # Limits the amplification of noise in a blank image.
_BACKGROUND_THRESHOLD = 0.15  # A fraction of the maximum contrast.
_EPSILON = 1e-3


class Encoder(nn.Module):
    """Base class of encoders. `input_size` is (width, height)."""

    input_size: Size

    def preprocess(self, pixels: Tensor) -> Tensor:
        """Normalize the input. This step has no parameters, and must run in float32."""
        raise NotImplementedError

    def encode(self, inputs: Tensor) -> Tensor:
        """Map preprocessed inputs to features of about unit variance, shape (n, feature_dim)."""
        raise NotImplementedError

    def forward(self, pixels: Tensor) -> Tensor:
        return self.encode(self.preprocess(pixels))


class CompactEncoder(Encoder):
    """A five-layer CNN: 20 million multiplications for a drawing, with 32 base channels."""

    input_size = (_COMPACT_INPUT_SIZE, _COMPACT_INPUT_SIZE)

    def __init__(self, is_drawings: bool, base_channels: int) -> None:
        super().__init__()
        self.is_drawings = is_drawings
        early_channels, late_channels = 2 * base_channels, 4 * base_channels
        # Drawings skip global pooling, because the position of a stroke is discriminative.
        output_positions = (_NORMALIZED_DRAWING_SIZE // _COMPACT_STRIDE) ** 2 if is_drawings else 1
        self.layers = nn.Sequential(
            *_create_conv_block(1 if is_drawings else 3, early_channels, kernel_size=5, stride=2),
            *_create_conv_block(early_channels, early_channels),
            nn.MaxPool2d(2),
            *_create_conv_block(early_channels, late_channels),
            *_create_conv_block(late_channels, late_channels),
            nn.MaxPool2d(2),
            *_create_conv_block(late_channels, late_channels),
            nn.Identity() if is_drawings else nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(late_channels * output_positions, EMBEDDING_DIM, bias=False),
            nn.BatchNorm1d(EMBEDDING_DIM),
        )

    def preprocess(self, pixels: Tensor) -> Tensor:
        return _normalize_moments(_extract_strokes(pixels)) if self.is_drawings else pixels - 0.5

    def encode(self, inputs: Tensor) -> Tensor:
        return self.layers(inputs)


class KochEncoder(Encoder):
    """Koch et al., "Siamese Neural Networks for One-shot Image Recognition", 2015, up to its last sigmoid."""

    input_size = (105, 105)

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, 64, 10), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(64, 128, 7), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(128, 128, 4), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(128, 256, 4), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(256 * 6 * 6, 4096)),
            nn.BatchNorm1d(4096, affine=False),  # Keeps the sigmoid from saturating. The export folds it.
        )
        # The paper's initialization depends on per-layer learning rates that it does not publish.
        for layer in self.layers:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight)

    def preprocess(self, pixels: Tensor) -> Tensor:
        return 1 - pixels.mean(1, keepdim=True)

    def encode(self, inputs: Tensor) -> Tensor:
        return self.layers(inputs)


def _extract_strokes(pixels: Tensor) -> Tensor:
    """Return stroke intensity from 0 (background) to 1, for either polarity, shape (n, 1, height, width)."""
    gray = pixels.mean(1, keepdim=True)
    border = torch.cat([gray[..., 0, :], gray[..., -1, :], gray[..., 0], gray[..., -1]], -1)
    contrast = (gray - border.mean(-1)[..., None, None]).abs()
    max_contrast = contrast.amax((2, 3), keepdim=True).clamp(min=_MIN_STROKE_CONTRAST)
    return (contrast / max_contrast - _BACKGROUND_THRESHOLD).relu() / (1 - _BACKGROUND_THRESHOLD)


def _normalize_moments(strokes: Tensor) -> Tensor:
    """Resample each drawing to a fixed centroid and variance, for invariance to translation and scale."""
    source_coordinates, target_coordinates = (
        torch.linspace(1 / size - 1, 1 - 1 / size, size, device=strokes.device)
        for size in (_COMPACT_INPUT_SIZE, _NORMALIZED_DRAWING_SIZE)
    )
    marginals = torch.cat([strokes.sum(3), strokes.sum(2)], 1)  # Over y and over x: (n, 2, input_size).
    marginals = marginals / (marginals.sum(2, keepdim=True) + _EPSILON)
    centroids = (marginals * source_coordinates).sum(2, keepdim=True)
    variance = (marginals * (source_coordinates - centroids) ** 2).sum(2, keepdim=True).mean(1, keepdim=True)
    crop_radius = _CROP_RADIUS_STDS * (variance + _EPSILON).sqrt()
    # A separable triangle filter, widened for antialiasing when it downsamples.
    filter_radius = (2 * crop_radius / _NORMALIZED_DRAWING_SIZE).clamp(min=2 / _COMPACT_INPUT_SIZE)
    distances = ((centroids + crop_radius * target_coordinates)[..., None] - source_coordinates).abs()
    weights = (1 - distances / filter_radius[..., None]).relu()
    weights = weights / weights.sum(3, keepdim=True).clamp(min=1)
    return weights[:, :1] @ strokes @ weights[:, 1:].transpose(2, 3)


def _create_conv_block(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> list[nn.Module]:
    return [
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    ]
