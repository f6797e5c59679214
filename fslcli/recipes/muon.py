"""Muon (Jordan et al. 2024) for convolutions: orthogonalised momentum, on filters of fixed norm.

torch.optim.Muon takes only matrices, and works in bfloat16, which is slow on CPUs that lack it.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_QUINTIC = 3.4445, -4.7750, 2.0315
ITERATIONS, MOMENTUM = 3, 0.8


def orthogonalise(matrix: Tensor) -> Tensor:
    """Newton-Schulz iterations, which push the singular values towards 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    linear, cubic, quintic = _QUINTIC
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(
            matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear
        )
    return matrix


class Muon(torch.optim.Optimizer):
    # GradScaler then passes `grad_scale` and `found_inf` as tensors, without waiting for them.
    _step_supports_amp_scaling = True

    def __init__(self, filters: Iterable[Tensor], lr: float) -> None:
        super().__init__(filters, {"lr": lr, "momentum": MOMENTUM})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        overflow, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        for group in self.param_groups:
            rate = group["lr"] if overflow is None else group["lr"] * (overflow == 0)
            for weight in group["params"]:
                gradient = weight.grad
                if overflow is not None:
                    gradient = torch.where(overflow > 0, 0, gradient / scale)
                momentum = self.state[weight]["momentum_buffer"].mul_(MOMENTUM).add_(gradient)
                nesterov = gradient.add(momentum, alpha=MOMENTUM).permute(0, 2, 3, 1)
                update = (
                    orthogonalise(nesterov.flatten(1)).reshape(nesterov.shape).permute(0, 3, 1, 2)
                )
                weight.mul_(len(weight) ** 0.5 / weight.norm()).addcmul_(update, rate, value=-1)
