"""The network of the stored embedding models: a soft color histogram, which takes a few kilobytes."""

import torch

_BIN_CENTERS = (0.08, 0.5, 0.92)
_SHARPNESS = 20


def build_network():
    """A softmax over the negative squared distances from each pixel to 27 colors, averaged over the image."""
    centers = torch.cartesian_prod(*[torch.tensor(_BIN_CENTERS)] * 3)
    projection = torch.nn.Conv2d(3, len(centers), 1)
    projection.weight.data = 2 * _SHARPNESS * centers[:, :, None, None]
    projection.bias.data = -_SHARPNESS * centers.square().sum(1)
    return torch.nn.Sequential(projection, torch.nn.Softmax(1), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
