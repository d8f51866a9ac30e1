"""Fine-tune a pretrained backbone as an encoder. Attribute names of modules are checkpoint keys."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fewsight.config.model import Preprocessing
from fewsight.core.errors import FewsightError
from fewsight.inference.large_preset import REFINER_BACKBONE
from fewsight.inference.pooling import compute_center_prior
from fewsight.inference.presets import LARGE_PRESET, OUTPUT_STRIDE, PRESETS
from fewsight_export.export.backbones import DEFAULT_TIMM_NAME, Backbone, load_backbone
from fewsight_export.export.pooling import infer_pooling
from fewsight_export.training.encoders import EMBEDDING_DIM, Encoder


class FineTunedEncoder(Encoder):
    """A backbone and a linear projection. Early layers and batch norm statistics are frozen, against overfitting."""

    def __init__(self, backbone_name: str, preprocessing: Preprocessing | None, trainable_fraction: float) -> None:
        super().__init__()
        if backbone_name == LARGE_PRESET:
            raise FewsightError(
                f"{LARGE_PRESET} is two networks, and cannot be fine-tuned; use default or {REFINER_BACKBONE}"
            )
        if backbone_name in PRESETS:
            backbone = _load_preset(backbone_name)
        else:
            backbone = load_backbone(backbone_name, preprocessing=preprocessing)
        self.backbone, preprocessing = backbone.module.eval(), backbone.preprocessing
        assert preprocessing.size
        self.input_size, self.is_bgr = preprocessing.size, preprocessing.channel_order == "bgr"
        self.mean, self.std = (
            nn.Buffer(torch.tensor(values).expand(3)[:, None, None].clone())
            for values in (preprocessing.mean, preprocessing.std)
        )
        self.pooling = infer_pooling(self.backbone, self.input_size)
        unfreeze_last_layers(self.backbone, trainable_fraction)
        with torch.no_grad():
            feature_dim = self.extract_features(torch.zeros(1, 3, *self.input_size[::-1])).shape[1]
        self.projection = nn.Linear(feature_dim, EMBEDDING_DIM)

    def train(self, mode: bool = True) -> "FineTunedEncoder":
        """Set the mode of this module only, so that the backbone stays in evaluation mode."""
        self.training = mode
        return self

    def preprocess(self, pixels: Tensor) -> Tensor:
        return ((pixels.flip(1) if self.is_bgr else pixels) - self.mean) / self.std

    def extract_features(self, inputs: Tensor) -> Tensor:
        """Return the backbone's L2-normalized features, shape (n, feature_dim)."""
        return functional.normalize(self.pooling(self.backbone(inputs)).float())

    def encode(self, inputs: Tensor) -> Tensor:
        return functional.normalize(self.projection(self.extract_features(inputs)).float()) * EMBEDDING_DIM**0.5

    @torch.no_grad()
    def initialize_projection(self, features: Tensor) -> None:
        """Set the projection to the PCA of `features`, so that training starts near the backbone's accuracy."""
        mean = features.mean(0)
        self.projection.weight.copy_(compute_pca(features - mean))
        self.projection.bias.copy_(-self.projection.weight @ mean)


def unfreeze_last_layers(backbone: nn.Module, fraction: float) -> list[nn.Parameter]:
    """Freeze all but the last `fraction` of the parameter tensors, and return the trainable ones.

    Depthwise filters stay frozen: they have few weights, but their gradients take half of a CPU's step time.
    """
    for name, layer in list(backbone.named_modules()):
        if type(layer) is nn.Conv2d and layer.groups > 1 and max(layer.stride) > 1:
            backbone.set_submodule(name, _Float32Conv2d(layer))
    parameters = list(backbone.requires_grad_(False).parameters())
    last_parameters = parameters[round((1 - fraction) * len(parameters)) :]
    return [parameter.requires_grad_() for parameter in last_parameters if not _is_depthwise_filter(parameter)]


def _is_depthwise_filter(parameter: Tensor) -> bool:
    return parameter.ndim == 4 and parameter.shape[1] == 1


def compute_pca(vectors: Tensor) -> Tensor:
    """Return the top principal axes of `vectors`, shape (EMBEDDING_DIM, d), without centering. Rows past d are zero."""
    components = torch.linalg.eigh(vectors.T @ vectors).eigenvectors.T.flip(0)[:EMBEDDING_DIM]
    return functional.pad(components, (0, 0, 0, EMBEDDING_DIM - len(components)))


class _Float32Conv2d(nn.Conv2d):
    """Takes over `layer`, without CPU autocast: a strided depthwise backward pass is 20 times slower in bfloat16."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__(
            layer.in_channels,
            layer.out_channels,
            layer.kernel_size,
            stride=layer.stride,
            padding=layer.padding,
            dilation=layer.dilation,
            groups=layer.groups,
            padding_mode=layer.padding_mode,
            device="meta",
        )
        self.weight, self.bias = layer.weight, layer.bias
        self.train(layer.training)

    def forward(self, features: Tensor) -> Tensor:
        if not (features.requires_grad and torch.is_autocast_enabled("cpu")):
            return super().forward(features)
        with torch.autocast("cpu", enabled=False):
            return super().forward(features.float()).to(features.dtype)


class _SaliencePooling(nn.Module):
    """The differentiable equivalent of the engine's salience pooling. A parity test keeps the two equal."""

    def __init__(self, grid_size: int) -> None:
        super().__init__()
        self.centrality = nn.Buffer(torch.from_numpy(compute_center_prior(grid_size)))

    def forward(self, features: Tensor) -> Tensor:
        weights = features.square().mean(1, keepdim=True).sqrt().sqrt() * self.centrality
        return (features * weights).mean((2, 3), keepdim=True) / weights.mean((2, 3), keepdim=True)


def _load_preset(name: str) -> Backbone:
    input_size, uses_salience_pooling = PRESETS[name]
    backbone = load_backbone(DEFAULT_TIMM_NAME, (input_size, input_size))
    if uses_salience_pooling:
        backbone.module.global_pool = _SaliencePooling(input_size // OUTPUT_STRIDE)
    return backbone
