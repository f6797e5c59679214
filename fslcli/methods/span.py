"""Coordinates in the span of an episode's samples.

Gradient descent moves a linear layer only within that span, so a probe can train on as many numbers a class as
there are samples, instead of as many as there are features.
"""

import torch
from torch import Tensor

RIDGE = 1e-10
"""Lets samples repeat or vanish. It is far below float32's resolution, and the algebra is done in float64."""


class Span:
    def __init__(self, samples: Tensor) -> None:
        """`samples` is [episode, sample, feature]. With no fewer samples than features, nothing changes."""
        self.factor: Tensor | None = None
        self.coordinates = samples
        if samples.shape[1] < samples.shape[2]:
            self.samples = samples.double()
            gram = self.samples @ self.samples.mT
            diagonal = gram.diagonal(dim1=1, dim2=2)
            diagonal += RIDGE * diagonal.amax(1, keepdim=True) + 1e-30
            self.factor = torch.linalg.cholesky_ex(gram).L
            self.coordinates = self.factor.float().contiguous()

    def project(self, vectors: Tensor) -> Tensor:
        """[episode, vector, feature] to [episode, vector, coordinate]."""
        if self.factor is None:
            return vectors
        return torch.linalg.solve_triangular(self.factor, self.samples @ vectors.double().mT, upper=False).mT.float()

    def lift(self, coordinates: Tensor) -> Tensor:
        """[episode, vector, coordinate] to [episode, vector, feature]."""
        if self.factor is None:
            return coordinates
        shares = torch.linalg.solve_triangular(self.factor, coordinates.double(), upper=False, left=False)
        return (shares @ self.samples).float()
