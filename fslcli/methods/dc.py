"""Distribution Calibration (Yang et al. 2021). Inductive.

Each support feature becomes a Gaussian, with the covariance of its nearest base classes. A logistic
regression is fitted to the support set and to samples of these Gaussians.
"""

import numpy as np
import torch
from torch import Tensor

from fslcli.engine.head import LinearHead, Transform, fit_logistic
from fslcli.engine.task import Base, Task
from fslcli.errors import UserError
from fslcli.settings.methods import Calibration, DcSettings
from fslcli.solvers.products import matmul

BLOCK_COLUMNS = 128
"""On a CPU, a triangular factor is multiplied in blocks of columns, which skips its zeros."""
CUDA_BLOCK_VALUES = 2**27
"""The sampled values that a GPU fits at once. On a CPU, one episode's already fill the cache."""


def fit(task: Task, settings: DcSettings) -> LinearHead:
    return calibrate(task, settings.dc)


def calibrate(task: Task, settings: Calibration) -> LinearHead:
    base = task.base
    if base is None or base.labels is None or len(base.class_rows) < settings.neighbours:
        raise UserError(
            f"Distribution Calibration needs the features of {settings.neighbours} base classes "
            "or more. Extract the base split too, or import it with --base."
        )
    # ResNet-12 and ViT features can be negative, so the power keeps the sign.
    transform = Transform(power=settings.power, normalise=settings.normalise)
    if settings.normalise:
        base = base.transformed(transform)
    support = transform(task.support)
    episodes, support_count, dimension = support.shape
    counts = settings.samples // np.bincount(task.classes)[task.classes]
    origins = np.concatenate([np.arange(support_count), np.arange(support_count).repeat(counts)])
    one_hot = task.one_hot[task.tensor(origins)]

    block = max(1, CUDA_BLOCK_VALUES // (len(origins) * dimension)) if support.is_cuda else 1
    heads = []
    for start in range(0, episodes, block):
        vectors = support[start : start + block]
        generators = [
            torch.Generator(support.device).manual_seed(task.rng.integer("samples", position))
            for position in range(start, start + len(vectors))
        ]
        features = with_samples(vectors, counts, base, settings, generators)
        heads.append(fit_logistic(features, one_hot, transform, settings.l2, settings.firth))
    weights, biases = [head.weight for head in heads], [head.bias for head in heads]
    return LinearHead(torch.cat(weights), torch.cat(biases), transform)


def with_samples(
    support: Tensor,
    counts: np.ndarray,
    base: Base,
    settings: Calibration,
    generators: list[torch.Generator],
) -> Tensor:
    """`support` [episode, vector, feature], followed by `counts[i]` samples for each vector i.

    With k neighbours of covariances A_j^T A_j and standard normal n, a sample is

        mean + sqrt(spread) n_0 + (n_1 A_1 + ... + n_k A_k) / sqrt(k).

    Its covariance is the neighbours' mean one, plus `spread` in every entry, as in the paper. So
    nothing has to be decomposed for an episode. Each episode draws from its own generator.
    """
    episodes, support_count, dimension = support.shape
    distances = torch.cdist(support.flatten(0, 1), base.class_means).view(*support.shape[:2], -1)
    nearest = distances.topk(settings.neighbours, largest=False).indices
    borrowed = settings.base_weight * base.class_means[nearest].sum(2)
    means = (support + borrowed) / (1 + settings.base_weight * settings.neighbours)

    features = support.new_empty(episodes, support_count + int(counts.sum()), dimension)
    features[:, :support_count] = support
    for episode, all_neighbours in enumerate(nearest.tolist()):
        outputs = features[episode, support_count:].split(counts.tolist())
        for output, mean, neighbours in zip(outputs, means[episode], all_neighbours, strict=True):
            factors = [base.covariance_factor(neighbour) for neighbour in neighbours]
            _draw(output, mean, factors, settings.spread, generators[episode])
    return features


def _draw(
    output: Tensor, mean: Tensor, factors: list[Tensor], spread: float, random: torch.Generator
) -> None:
    """Fill `output` [sample, feature] with samples of one Gaussian."""
    count, dimension = output.shape

    def normal(columns: int) -> Tensor:
        return torch.randn(count, columns, generator=random, device=output.device)

    torch.add(mean, spread**0.5 * normal(1), out=output)
    block = dimension if output.is_cuda else BLOCK_COLUMNS
    for factor in factors:
        noise = normal(len(factor))
        for end in range(block, dimension + block, block):
            columns = slice(end - block, end)
            product = matmul(noise[None, :, :end], factor[None, :end, columns])[0]
            output[:, columns].add_(product, alpha=len(factors) ** -0.5)
