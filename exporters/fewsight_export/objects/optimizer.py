"""Muon for convolutions, which needs far fewer scenes than Adam for the same loss."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
_ADAM_BETAS = (0.9, 0.99)
_MAX_GRADIENT_NORM = 5
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_STEP_COUNT = 4
_EPSILON = 1e-12


class MuonWithAdam(torch.optim.Adam):
    """Adam, except for the parameter groups that have `use_muon` set, which hold convolution weights.

    Muon rotates each of their filters by about `lr` radians along the orthogonalized momentum, and keeps its norm.
    The step is therefore independent of a filter's scale, which a folded batch normalization makes arbitrary.
    `torch.optim.Muon` accepts only matrices, and computes in bfloat16, which most CPUs emulate.
    """

    def __init__(self, parameter_groups: Iterable[dict[str, Any]]) -> None:
        super().__init__(parameter_groups, betas=_ADAM_BETAS, fused=True)

    @torch.no_grad()
    def step(self) -> None:
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        torch.nn.utils.clip_grad_norm_(parameters, _MAX_GRADIENT_NORM)
        for group in self.param_groups:
            for weight in group["params"] if group["use_muon"] else ():
                self._rotate_filters(weight, group["lr"])
                weight.grad = None  # Adam skips it.
        super().step()

    def _rotate_filters(self, weight: Tensor, angle: float) -> None:
        filters = weight.flatten(1)
        norms = filters.norm(dim=1, keepdim=True) + _EPSILON
        gradient = weight.grad.flatten(1) * norms
        # Adam needs a step count in every state that it loads.
        state = self.state[weight] = self.state[weight] or {"momentum": torch.zeros_like(gradient), "step": 0}
        state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
        direction = _orthogonalize(gradient.lerp(state["momentum"], _MOMENTUM))
        rotated = filters / norms - angle * max(1, len(filters) / filters.shape[1]) ** 0.5 * direction
        weight.copy_((rotated * (norms / (rotated.norm(dim=1, keepdim=True) + _EPSILON))).view_as(weight))


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Move all singular values close to 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalize(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + _EPSILON)
    for _ in range(_NEWTON_SCHULZ_STEP_COUNT):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
