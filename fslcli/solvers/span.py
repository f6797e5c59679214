"""Coordinates in the span of an episode's samples.

A linear layer's gradient is a combination of its inputs, so gradient descent moves the layer only
within their span. With n samples of d > n features, a probe can thus train n numbers a class.

With samples X and the Cholesky factor L L^T = X X^T, the rows of L^-1 X are an orthonormal basis
of the span, and the rows of L are the samples' coordinates in it.
"""

import torch
from torch import Tensor

from fslcli.solvers.products import matmul

RIDGE = 1e-6
"""Added to the Gram matrix's diagonal, relative to its maximum, so that samples may repeat."""


class Span:
    def __init__(self, samples: Tensor, worthwhile: bool = True) -> None:
        """`samples` is [episode, sample, feature].

        The coordinates are the features themselves unless n < d and the change is `worthwhile`.
        """
        self.samples = self.coordinates = samples
        self.factor = None
        if worthwhile and samples.shape[1] < samples.shape[2]:
            self.factor = _cholesky(matmul(samples, samples.mT))
            self.coordinates = self.factor.contiguous()

    def project(self, vectors: Tensor) -> Tensor:
        """[episode, vector, feature] to [episode, vector, coordinate]."""
        if self.factor is None:
            return vectors
        return torch.linalg.solve_triangular(self.factor, self.samples @ vectors.mT, upper=False).mT

    def lift(self, coordinates: Tensor) -> Tensor:
        """[episode, vector, coordinate] to [episode, vector, feature]."""
        if self.factor is None:
            return coordinates
        shares = torch.linalg.solve_triangular(self.factor, coordinates, upper=False, left=False)
        return matmul(shares, self.samples)


def _cholesky(gram: Tensor) -> Tensor:
    diagonal = gram.diagonal(dim1=1, dim2=2)
    ridge = RIDGE * diagonal.amax(1, keepdim=True) + 1e-30
    diagonal += ridge
    factor, failed = torch.linalg.cholesky_ex(gram)
    # Rounding can outweigh the ridge where many samples are nearly dependent.
    # Only those episodes get a larger one.
    while (failed := (failed != 0) & ridge[:, 0].isfinite()).any():
        ridge *= 4
        diagonal += ridge * failed[:, None]
        factor, failed = torch.linalg.cholesky_ex(gram)
    return factor
