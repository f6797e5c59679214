"""The features that all of `auto`'s classifiers act on."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fslcli.engine.head import Transform
from fslcli.engine.split import LayerGroups
from fslcli.engine.task import Task

ROWS_PER_BLOCK = 2048


class Linear(NamedTuple):
    """A classifier on scaled features."""

    weight: Tensor
    """[class, feature]"""
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return features @ self.weight.T + self.bias

    def times(self, factor: Tensor | float) -> "Linear":
        return Linear(factor * self.weight, factor * self.bias)

    def plus(self, other: "Linear") -> "Linear":
        return Linear(self.weight + other.weight, self.bias + other.bias)


def first_rows(classes: np.ndarray, labels: np.ndarray, per_class: int) -> np.ndarray:
    """The first few rows of each class in `labels`."""
    return np.concatenate([np.flatnonzero(classes == label)[:per_class] for label in labels])


class ScaledFeatures:
    """One episode's support features, centred, with each group of layers scaled to a variance of 1.

    A large support set takes a gigabyte, so its rows are transformed when needed and not kept.
    """

    def __init__(
        self, support: Tensor, task: Task, groups: LayerGroups, transform: Transform
    ) -> None:
        self.support, self.transform, self.classes = support, transform, task.tensor(task.classes)
        self.sizes = task.tensor(np.bincount(task.classes).astype(float))
        self.lengths = [sum(group) for group in groups]
        self.group_of_column = task.tensor(np.repeat(np.arange(len(groups)), self.lengths))
        self.blocks = [
            slice(start, start + ROWS_PER_BLOCK) for start in range(0, len(support), ROWS_PER_BLOCK)
        ]
        # A middle layer's mean can dwarf its spread, so sums are taken relative to one image.
        origin, sums = transform(support[0]), support.new_zeros(task.ways, support.shape[1])
        squares = torch.zeros_like(origin)
        for block in self.blocks:
            features = transform(support[block]).sub_(origin)
            sums.index_add_(0, self.classes[block], features)
            squares += features.square_().sum(0)
        variances = squares / len(support) - (sums.sum(0) / len(support)).square()
        blocks_in_group = [len(group) for group in groups for _ in group]  # They share it equally.
        self.scale = torch.cat(
            [
                (count * block.sum()).clamp(min=1e-8).rsqrt().expand(len(block))
                for count, block in zip(
                    blocks_in_group, variances.split(transform.blocks), strict=True
                )
            ]
        )
        means = sums / self.sizes[:, None]
        self.centre, self.means = origin + means.mean(0), (means - means.mean(0)) * self.scale

    def __getitem__(self, rows: slice | Tensor) -> Tensor:
        return self.scaled(self.support[rows])

    def scaled(self, features: Tensor) -> Tensor:
        return self.transform(features).sub_(self.centre).mul_(self.scale)

    def residuals(self, rows: slice | Tensor) -> Tensor:
        return self[rows].sub_(self.means[self.classes[rows]])

    def kernels(self, features: Tensor) -> Tensor:
        """[group, image, image]"""
        return torch.stack([group @ group.T for group in features.split(self.lengths, dim=1)])
