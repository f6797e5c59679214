"""Distribution Calibration (Yang et al. 2021): fit on samples whose spread the nearest base classes lend. Inductive."""

import numpy as np
import torch
from torch import Tensor

from fslcli.engine.head import LinearHead, Transform, fit_logistic
from fslcli.engine.task import Base, Task
from fslcli.errors import UserError
from fslcli.settings.methods import Calibration, DcSettings

BLOCK_COLUMNS = 128


def fit(task: Task, settings: DcSettings) -> LinearHead:
    return calibrate(task, settings.dc)


def calibrate(task: Task, settings: Calibration) -> LinearHead:
    if (
        task.base is None
        or task.base.labels is None
        or len(task.base.class_rows) < settings.neighbours
    ):
        raise UserError(
            f"Distribution Calibration needs the features of {settings.neighbours} base classes or more. "
            "Extract the base split too, or import it with --base."
        )
    # ResNet-12 and ViT features can be negative, so the power keeps the sign.
    transform = Transform(power=settings.power, normalise=False)
    counts = settings.samples // np.bincount(task.classes)[task.classes]
    one_hot = task.one_hot[
        task.tensor(
            np.concatenate([np.arange(len(counts)), np.repeat(np.arange(len(counts)), counts)])
        )
    ]
    heads = []
    for position, support in enumerate(
        transform(task.support)
    ):  # One episode's samples already fill the cache.
        random = torch.Generator(support.device).manual_seed(task.rng.integer("samples", position))
        samples = draw(support, counts, task.base, settings, random)
        heads.append(
            fit_logistic(
                torch.cat([support, samples])[None], one_hot, transform, firth=settings.firth
            )
        )
    return LinearHead(
        torch.cat([head.weight for head in heads]),
        torch.cat([head.bias for head in heads]),
        transform,
    )


def draw(
    support: Tensor, counts: np.ndarray, base: Base, settings: Calibration, random: torch.Generator
) -> Tensor:
    """`counts[i]` samples for support vector i, with no decomposition: a sum of Gaussians has the summed covariance."""
    nearest = (
        torch.cdist(support, base.class_means).topk(settings.neighbours, largest=False).indices
    )
    means = (support + base.class_means[nearest].sum(1)) / (settings.neighbours + 1)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random, device=support.device)

    samples, block = [], support.shape[1] if support.is_cuda else BLOCK_COLUMNS
    for mean, neighbours, count in zip(means, nearest.tolist(), counts.tolist(), strict=True):
        drawn = mean + settings.spread**0.5 * noise(count, 1)
        for factor in map(base.covariance_factor, neighbours):
            normal = noise(count, len(factor))
            for end in range(
                block, factor.shape[1] + block, block
            ):  # This passes over the triangle of zeros.
                columns = slice(end - block, end)
                drawn[:, columns].addmm_(
                    normal[:, :end], factor[:end, columns], alpha=settings.neighbours**-0.5
                )
        samples.append(drawn)
    return torch.cat(samples)
