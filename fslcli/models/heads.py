"""Classification layers that are trained together with a backbone."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def cosine_scale(classes: int) -> float:
    return 2.0 if classes <= 200 else 10.0


class CosineLayer(nn.Module):
    """logit_k = scale x gain_k x cos(direction_k, z): Baseline++'s weight-normalised layer."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.direction = nn.Linear(features, classes, bias=False).weight
        self.gain = nn.Parameter(self.direction.detach().norm(dim=1))

    def weight(self) -> Tensor:
        return (
            cosine_scale(len(self.gain)) * self.gain[:, None] * F.normalize(self.direction, dim=1)
        )

    def forward(self, features: Tensor) -> Tensor:
        return torch.mm(F.normalize(features, dim=1), self.weight().T)
