"""The linear classifier that most methods return."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from fslcli.engine.samples import Samples
from fslcli.solvers.logistic import logistic_regression
from fslcli.solvers.products import matmul


def inverse_norms(features: Tensor) -> Tensor:
    return features.norm(dim=-1, keepdim=True).clamp(min=1e-12).reciprocal()


def l2_normalize(features: Tensor) -> Tensor:
    return features * inverse_norms(features)  # This is quicker than dividing.


@dataclass(frozen=True, eq=False)
class Transform:
    """What is done to each feature vector, on its own, before a head scores it."""

    centre: Tensor | None = None
    power: float = 1.0
    normalise: bool = True
    blocks: tuple[int, ...] = ()
    """The lengths of parts of the vector that are normalised separately."""

    def __call__(self, features: Tensor) -> Tensor:
        if self.centre is not None:
            features = features - self.centre
        if self.power != 1:
            features = features.sign() * features.abs().pow(self.power)  # ONNX has no copysign.
        if self.blocks:
            blocks = features.split(self.blocks, dim=-1)
            return torch.cat([l2_normalize(block) for block in blocks], dim=-1)
        return l2_normalize(features) if self.normalise else features

    def __eq__(self, other: object) -> bool:
        # Comparing the centres' values would make the host wait for a GPU.
        return (
            isinstance(other, Transform)
            and self.centre is other.centre
            and (self.power, self.normalise, self.blocks)
            == (other.power, other.normalise, other.blocks)
        )


@dataclass(frozen=True)
class LinearHead:
    """A linear classifier for each episode. It scores each query independently of the others."""

    weight: Tensor
    """[episode, class, feature]"""
    bias: Tensor
    """[episode, class]"""
    transform: Transform = field(default_factory=Transform)
    hidden: Tensor | None = None
    """[episode, feature, feature]: an optional first layer, before a ReLU and normalisation."""

    def __call__(self, features: Tensor) -> Tensor:
        """Features [episode, sample, feature] to logits [episode, sample, class]."""
        return self._logits(self.transform(features), slice(None))

    def scores(self, queries: Samples) -> Tensor:
        blocks = queries.blocks(self.transform)
        return torch.cat([self._logits(features, episodes) for episodes, features in blocks])

    def _logits(self, transformed: Tensor, episodes: slice) -> Tensor:
        if self.hidden is not None:
            transformed = l2_normalize((transformed @ self.hidden[episodes].mT).relu())
        return matmul(transformed, self.weight[episodes].mT).add_(self.bias[episodes, None])


def nearest_mean_head(means: Tensor, transform: Transform) -> LinearHead:
    """Its logits are -|z - m|^2 / 2, without the term that all classes share."""
    return LinearHead(means, -means.norm(dim=2).square() / 2, transform)


def fit_logistic(
    features: Tensor, one_hot: Tensor, transform: Transform, l2: float = 1.0, firth: float = 0.0
) -> LinearHead:
    """Fit transformed `features` [episode, sample, feature] to `one_hot` [sample, class]."""
    return LinearHead(*logistic_regression(features, one_hot, l2, firth), transform)
