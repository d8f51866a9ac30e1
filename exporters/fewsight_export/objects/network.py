"""An anchor-free detector on MobileNetV4-Conv-S, with one class and one output level."""

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from fewsight.inference.metadata import IMAGENET_MEAN, IMAGENET_STD

BACKBONE_NAME = "mobilenetv4_conv_small.e2400_r224_in1k"
BACKBONE_STRIDE = 32
OUTPUT_STRIDE = 8

_NECK_WIDTH = 128
_NECK_BLOCK_COUNT = 4
_CONTEXT_DILATIONS = (1, 1, 2, 3)  # At stride 32. They reach the edges of an object that fills the frame.
_OUTPUT_COUNT = 5  # The score's logit, and the distances to the four sides of the box.
_SUBCELL_COUNT = 2  # Output cells along each side of a neck cell.
_BATCH_NORM_MOMENTUM = 0.02  # Low, because batches are small and differ in image size.
_INITIAL_LOGIT = -3.0
_DISTANCE_UNIT = 32.0  # In pixels.
_MAX_LOG_DISTANCE = 4.0


class ObjectNetwork(nn.Module):
    """The neck works at stride 16, where it is cheap, and predicts 2x2 output cells from each of its own."""

    def __init__(self, *, pretrained: bool) -> None:
        super().__init__()
        backbone = timm.create_model(BACKBONE_NAME, pretrained=pretrained).eval()
        # The early stages stay frozen: they keep what they know of real images, and are the slowest to train.
        self.stem = nn.Sequential(backbone.conv_stem, backbone.bn1, *backbone.blocks[:2]).requires_grad_(False)
        self.stage16, self.stage32 = backbone.blocks[2:4]
        fuse_batch_norms(self)
        self.context = nn.Sequential(_create_conv(128, _NECK_WIDTH, 1), *map(_ResidualBlock, _CONTEXT_DILATIONS))
        self.lateral8 = _create_conv(64, _NECK_WIDTH, 2, stride=2)
        self.lateral16 = _create_conv(96, _NECK_WIDTH, 1)
        self.neck = nn.Sequential(nn.ReLU(), *(_ResidualBlock() for _ in range(_NECK_BLOCK_COUNT)))
        self.head = nn.Conv2d(_NECK_WIDTH, _OUTPUT_COUNT * _SUBCELL_COUNT**2, 1)
        nn.init.normal_(self.head.weight, std=0.005)
        nn.init.zeros_(self.head.bias)
        self.register_buffer("mean", 255 * torch.tensor(IMAGENET_MEAN).view(3, 1, 1), persistent=False)
        self.register_buffer("scale", 1 / (255 * torch.tensor(IMAGENET_STD).view(3, 1, 1)), persistent=False)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return boxes (n, rows, columns, 4) as x0, y0, x1, y1 in pixels, and logits (n, rows, columns).

        Args:
            images: uint8 RGB, shape (n, height, width, 3). The height and width are multiples of BACKBONE_STRIDE.
        """
        features8 = self.stem((images.permute(0, 3, 1, 2).float() - self.mean) * self.scale)
        features16 = self.stage16(features8)
        context = functional.interpolate(self.context(self.stage32(features16)), scale_factor=2.0)
        features = self.neck(self.lateral8(features8) + self.lateral16(features16) + context)
        outputs = functional.pixel_shuffle(self.head(features), _SUBCELL_COUNT).permute(0, 2, 3, 1).float()
        # A distance can be slightly negative, because a thin object need not cover the center of any cell.
        distances = outputs[..., 1:].clamp(max=_MAX_LOG_DISTANCE).exp() * _DISTANCE_UNIT - OUTPUT_STRIDE / 2
        centers = get_cell_centers(outputs)
        boxes = torch.cat([centers - distances[..., :2], centers + distances[..., 2:]], dim=-1)
        return boxes, outputs[..., 0] + _INITIAL_LOGIT


class _ResidualBlock(nn.Module):
    def __init__(self, dilation: int = 1) -> None:
        super().__init__()
        self.spatial = _create_conv(_NECK_WIDTH, _NECK_WIDTH // 2, 3, dilation=dilation)
        self.projection = _create_conv(_NECK_WIDTH // 2, _NECK_WIDTH, 1)
        nn.init.constant_(self.projection[1].weight, 0.3)

    def forward(self, features: Tensor) -> Tensor:
        return (features + self.projection(self.spatial(features).relu())).relu()


def _create_conv(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    padding = dilation * (kernel_size - 1) // 2
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels, momentum=_BATCH_NORM_MOMENTUM))


def get_cell_centers(cells: Tensor) -> Tensor:
    """Return (x, y) in pixels, shape (rows, columns, 2), for a tensor of shape (n, rows, columns, ...)."""
    y, x = ((torch.arange(count, device=cells.device) + 0.5) * OUTPUT_STRIDE for count in cells.shape[1:3])
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1)


def fuse_batch_norms(module: nn.Module) -> None:
    """Fold each batch normalization into the convolution that is registered before it, in place."""
    children = list(module.named_children())
    for index, (name, child) in enumerate(children):
        if isinstance(child, nn.BatchNorm2d):
            conv_name, conv = children[index - 1]
            setattr(module, conv_name, fuse_conv_bn_eval(conv.eval(), child.eval()))
            setattr(module, name, getattr(child, "act", nn.Identity()))  # timm's layer includes the activation.
        else:
            fuse_batch_norms(child)
