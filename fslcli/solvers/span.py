"""Coordinates in the span of an episode's samples.

Gradient descent moves a linear layer only within that span, so a probe can train on as many numbers a class as
there are samples, instead of as many as there are features.
"""

import torch
from torch import Tensor

RIDGE = 1e-6
"""Added to the Gram matrix's diagonal, as a share of its largest entry, so that samples may repeat or vanish."""


class Span:
    def __init__(self, samples: Tensor) -> None:
        """`samples` is [episode, sample, feature]. With no fewer samples than features, nothing changes."""
        self.factor = (
            _cholesky(samples @ samples.mT) if samples.shape[1] < samples.shape[2] else None
        )
        self.samples, self.coordinates = (
            samples,
            samples if self.factor is None else self.factor.contiguous(),
        )

    def project(self, vectors: Tensor) -> Tensor:
        """[episode, vector, feature] to [episode, vector, coordinate]."""
        if self.factor is None:
            return vectors
        return torch.linalg.solve_triangular(self.factor, self.samples @ vectors.mT, upper=False).mT

    def lift(self, coordinates: Tensor) -> Tensor:
        """[episode, vector, coordinate] to [episode, vector, feature]."""
        if self.factor is None:
            return coordinates
        return (
            torch.linalg.solve_triangular(self.factor, coordinates, upper=False, left=False)
            @ self.samples
        )


def _cholesky(gram: Tensor) -> Tensor:
    diagonal = gram.diagonal(dim1=1, dim2=2)
    ridge = RIDGE * diagonal.amax(1, keepdim=True) + 1e-30
    diagonal += ridge
    factor, failed = torch.linalg.cholesky_ex(gram)
    # Rounding can outweigh the ridge where many samples are nearly dependent. Only those episodes get more.
    while (failed := (failed != 0) & ridge[:, 0].isfinite()).any():
        ridge *= 4
        diagonal += ridge * failed[:, None]
        factor, failed = torch.linalg.cholesky_ex(gram)
    return factor
