"""Dropout and DropBlock that can draw from a generator of their own.

Episodes that are fine-tuned at once on several threads cannot share torch's global generator: each
one's draws would depend on the others' timing.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

RAMP_STEPS = 40_000


class RandomLayer(nn.Module):
    generator: torch.Generator | None = None
    """None stands for torch's global generator."""


class Dropout(RandomLayer):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.generator is None:
            return F.dropout(x, self.rate, self.training)
        kept = torch.empty_like(x).bernoulli_(1 - self.rate, generator=self.generator)
        return x * kept.div_(1 - self.rate)


class DropBlock(RandomLayer):
    """Drops square patches, at a rate that rises with the number of training steps."""

    steps: Tensor

    def __init__(self, rate: float, size: int) -> None:
        super().__init__()
        self.rate, self.size = rate, size
        # The count is a tensor, so that replaying a CUDA graph advances it too. It is not saved,
        # so fine-tuning starts the ramp anew.
        self.register_buffer("steps", torch.zeros(()), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        batch, channels, side, _ = x.shape
        size = min(self.size, side)
        corners = side - size + 1
        rate = self.rate * (self.steps.add_(1) / RAMP_STEPS).clamp(max=1)
        shape = batch, corners, corners, channels
        draws = torch.rand(shape, device=x.device, generator=self.generator).permute(0, 3, 1, 2)
        seeds = (draws < rate * side**2 / (size * corners) ** 2).float()
        kept = 1 - F.max_pool2d(F.pad(seeds, [size - 1] * 4), size, stride=1)
        return x * (kept / kept.mean().clamp(min=1e-6)).to(x.dtype)
