"""What a method is given, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fslcli.data.bank import ImageBank
from fslcli.data.chance import Chance


def unit(features: Tensor) -> Tensor:
    return features * features.norm(dim=-1, keepdim=True).clamp(min=1e-12).reciprocal()  # Quicker than dividing.


def cached_episodes(tensor: Tensor, values: int = 2**19) -> int:
    """How many episodes of [episode, ...] to work on at once, so that a CPU finds them in cache from pass to pass."""
    return len(tensor) if tensor.is_cuda else max(1, values // tensor[0].numel())


@dataclass(frozen=True, eq=False)
class Transform:
    """What is done to a feature vector, on its own, before a head sees it."""

    centre: Tensor | None = None
    power: float = 1.0
    normalise: bool = True
    blocks: tuple[int, ...] = ()
    """The lengths of parts that are normalised apart."""

    def __call__(self, features: Tensor) -> Tensor:
        if self.centre is not None:
            features = features - self.centre
        if self.power != 1:
            features = features.abs().pow(self.power) * features.sign()
        if self.blocks:
            return torch.cat([unit(block) for block in features.split(self.blocks, dim=-1)], dim=-1)
        return unit(features) if self.normalise else features


@dataclass(frozen=True)
class Head:
    """A classifier for each episode. It scores each query alone, which is what makes a method inductive."""

    weight: Tensor
    """[episode, class, feature]"""
    bias: Tensor
    """[episode, class]"""
    transform: Transform = field(default_factory=Transform)
    hidden: Tensor | None = None
    """[episode, feature, feature]: a layer, with a ReLU and a normalisation after it, in front of the weight."""

    def __call__(self, features: Tensor) -> Tensor:
        """[episode, sample, feature] to logits [episode, sample, class]."""
        return self.score(self.transform(features))

    def score(self, transformed: Tensor) -> Tensor:
        if self.hidden is not None:
            transformed = unit((transformed @ self.hidden.mT).relu())
        return (transformed @ self.weight.mT).add_(self.bias[:, None])

    def __getitem__(self, episodes: slice) -> "Head":
        hidden = None if self.hidden is None else self.hidden[episodes]
        return Head(self.weight[episodes], self.bias[episodes], self.transform, hidden)


class Base:
    """The base split, or any pool of other images. Statistics are computed when first asked for, and kept."""

    def __init__(self, features: Tensor, labels: np.ndarray | None, images: ImageBank | None = None) -> None:
        self.features, self.labels, self.images = features, labels, images
        self._factors: dict[int, Tensor] = {}

    @cached_property
    def mean(self) -> Tensor:
        return self.features.mean(0)

    @cached_property
    def norms(self) -> Tensor:
        return self.features.norm(dim=1).clamp(min=1e-12)

    @cached_property
    def class_rows(self) -> list[Tensor]:
        assert self.labels is not None
        order = torch.as_tensor(np.argsort(self.labels, kind="stable"), device=self.features.device)
        return list(order.split(np.unique(self.labels, return_counts=True)[1].tolist()))

    @cached_property
    def class_means(self) -> Tensor:
        return torch.stack([self.features[rows].mean(0) for rows in self.class_rows])

    def covariance_factor(self, index: int) -> Tensor:
        """An upper triangular A [rank, feature], whose A^T A is a class's unbiased covariance, singular or not."""
        if index not in self._factors:
            centred = self.features[self.class_rows[index]] - self.class_means[index]
            self._factors[index] = torch.linalg.qr(centred, mode="r").R / max(len(centred) - 1, 1) ** 0.5
        return self._factors[index]


@dataclass(frozen=True)
class Task:
    """Some episodes of one shape. It holds no query label, and no query unless the method is transductive."""

    support: Tensor
    """[episode, sample, feature], from the pretrained backbone."""
    classes: np.ndarray
    """[sample]: each support sample's class, from 0, the same in all episodes. Classes may be unequal."""
    chance: Chance
    base: Base | None = None
    teacher: Head | None = None
    query: Tensor | None = None
    images: Tensor | None = None
    """uint8 [sample, side, side, 3]: the support images, for fine-tuning, which takes one episode at a time."""
    groups: Sequence[Sequence[int]] = ()
    """Where `support` has summaries of middle layers after the usual features: the length of each block, by group."""

    @property
    def ways(self) -> int:
        return int(self.classes.max()) + 1

    def tensor(self, array: np.ndarray) -> Tensor:
        """On the task's device, and in float32 if it holds fractions."""
        return torch.as_tensor(
            array, dtype=torch.float32 if array.dtype.kind == "f" else None, device=self.support.device
        )

    @cached_property
    def one_hot(self) -> Tensor:
        """[sample, class]"""
        return self.tensor(np.eye(self.ways, dtype=np.float32)[self.classes])

    @cached_property
    def _in_equal_runs(self) -> bool:
        return np.array_equal(self.classes, np.arange(self.ways).repeat(len(self.classes) // self.ways))

    def class_means(self, support: Tensor) -> Tensor:
        if self._in_equal_runs:
            return support.unflatten(-2, (self.ways, -1)).mean(-2)
        return (self.one_hot / self.one_hot.sum(0)).T @ support

    def initial_weights(self, purpose: str, *shape: int) -> Tensor:
        """[episode, *shape], as PyTorch starts a linear layer on these features."""
        return self.tensor(self.chance.uniform(purpose, *shape)).mul_(2).sub_(1).div_(self.support.shape[2] ** 0.5)
