"""Ridge regression and shrunken linear discriminants, for several settings at once.

With M the centred class means, S the scatter within the classes and A = (I + S / rho)^-1:

    discriminant   weight = M A                               bias = -diag(M A M^T) / 2
    ridge          weight = (rho / n I + M A M^T)^-1 M A      bias = 0

where n is the mean class size, so that every class counts alike. The ridge form follows from the
Woodbury identity. Both act on features minus the mean of the class means.
"""

from typing import NamedTuple

import torch
from torch import Tensor

ROUNDING = 1e-6
"""Added to rho for each sample, since rounding can make a scatter matrix slightly indefinite."""


class Settings(NamedTuple):
    """Tensors of the shape [candidate]."""

    is_discriminant: Tensor
    shrinkage: Tensor
    """rho for ridge regression. For a discriminant, rho relative to the variance within classes."""

    def rho(self, total_scatter: Tensor, samples: int, classes: int) -> Tensor:
        variance = total_scatter / max(1, samples - classes)
        return self.shrinkage * torch.where(self.is_discriminant, variance, 1) + ROUNDING * samples


def factorise(matrix: Tensor, ridge: Tensor) -> Tensor:
    """The Cholesky factors of `matrix` [..., n, n] + `ridge` [...] I. It overwrites `matrix`."""
    matrix.diagonal(dim1=-2, dim2=-1).add_(ridge[..., None])
    return torch.linalg.cholesky_ex(matrix).L  # Unlike `cholesky`, this does not wait for a GPU.


def solve(factor: Tensor, right: Tensor) -> Tensor:
    """(L L^T)^-1 `right`, where L is `factor`."""
    halfway = torch.linalg.solve_triangular(factor, right, upper=False)
    return torch.linalg.solve_triangular(factor.mT, halfway, upper=True)


def left_out_errors(leverages: Tensor, class_sizes: Tensor, rho: Tensor) -> Tensor:
    """Each sample's estimate of its class's variance under A, as if A had not seen the sample.

    `leverages` [candidate, sample] is r^T (S + rho I)^-1 r for the sample's residual r. Leaving the
    sample out takes n / (n - 1) r r^T from S, and Sherman and Morrison's formula gives the rest.
    """
    scaled = leverages * class_sizes / (class_sizes - 1).clamp(min=1)
    return rho[:, None] * scaled / (1 - scaled).clamp(min=1e-4)


def combine(
    gram: Tensor, noise: Tensor | None, sizes: Tensor, rho: Tensor, settings: Settings
) -> tuple[Tensor, Tensor]:
    """From `gram` = M A M^T, the factor [candidate, class, class] of M A, and the bias.

    `noise` [candidate, class] is the squared error of each mean under A. The part of a class's
    own score that it accounts for will be missing for new images, so half of it joins the bias.
    """
    classes = len(sizes)
    identity = torch.eye(classes, device=gram.device)
    # The rows of M sum to zero, so a constant changes no weight. It keeps the system regular.
    inverse = solve(factorise(gram + 1 / classes, rho / sizes.mean()), identity - 1 / classes)
    mixing = torch.where(settings.is_discriminant[:, None, None], identity - 1 / classes, inverse)
    bias = -gram.diagonal(dim1=1, dim2=2) / 2 * settings.is_discriminant[:, None]
    if noise is not None:
        bias = bias + mixing.diagonal(dim1=1, dim2=2) * noise * classes / (classes - 1) / 2
    return mixing, bias
