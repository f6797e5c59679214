"""`auto`: an average of linear classifiers over a backbone's layers. Inductive.

Middle layers help on textures, satellite tiles and drawings, and hurt on birds. So each candidate
is weighted by how well it predicts held-out support images. The result is one linear layer.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor

from fslcli.engine import calibration
from fslcli.engine.head import LinearHead, Transform
from fslcli.engine.size_bias import is_uneven, noise_of_means
from fslcli.engine.split import LayerGroups
from fslcli.engine.task import Task
from fslcli.settings.auto import AutoSettings
from fslcli.solvers import discriminant

FOLDS, MAX_COMPARED_IMAGES, MAX_COMPARED_CLASSES = 5, 400, 50
MIN_WEIGHT = 0.02
"""A candidate is dropped if its weight is below this share of the best one's."""
DEFAULT_SHARE, DEFAULT_INVERSE_TEMPERATURE = 0.04, 12.0
"""For one image per class, where nothing can be held out to compare candidates on."""
MAX_KERNEL_ROWS = 3000
"""Up to here the work is on [image, image] matrices, and beyond on [feature, feature] ones."""
MAX_LARGE_CANDIDATES = 3
"""Each candidate takes seconds on a large support set, so only the best few are averaged there."""
ROWS_PER_BLOCK, COLUMNS_PER_BLOCK, MAX_NOISE_ROWS = 2048, 512, 1000


@dataclass(frozen=True)
class Candidates:
    shares: Tensor
    """[candidate, group]: the share of the features' variance that each group of layers gets."""
    settings: discriminant.Settings

    @classmethod
    def of(
        cls, task: Task, mixtures: list[np.ndarray], heads: list[tuple[bool, float]]
    ) -> "Candidates":
        """Every mixture of the middle groups with every (is a discriminant, shrinkage) pair."""
        rows = [
            (max(0, 1 - mixture.sum()), *mixture, *head)
            for mixture, head in product(mixtures, heads)
        ]
        table = task.tensor(np.array(rows, float))
        return cls(table[:, :-2], discriminant.Settings(table[:, -2] > 0, table[:, -1]))

    def __getitem__(self, index: int) -> "Candidates":
        one = slice(index, index + 1)
        return Candidates(
            self.shares[one], discriminant.Settings(*(column[one] for column in self.settings))
        )

    @property
    def handicaps(self) -> Tensor:
        """In nats. A tie goes to ridge regression on the usual features, which suits photos."""
        return 2 * self.shares[:, 1:].sum(1) + self.settings.is_discriminant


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
        return self.transform(self.support[rows]).sub_(self.centre).mul_(self.scale)

    def residuals(self, rows: slice | Tensor) -> Tensor:
        return self[rows].sub_(self.means[self.classes[rows]])

    def kernels(self, features: Tensor) -> Tensor:
        """[group, image, image]"""
        return torch.stack([group @ group.T for group in features.split(self.lengths, dim=1)])


def fit(task: Task, settings: AutoSettings) -> LinearHead:
    groups = task.groups or [[task.support.shape[2]]]
    transform = Transform(blocks=tuple(length for group in groups for length in group))
    candidates, folds = _all_candidates(task, len(groups) - 1, settings), _comparison_folds(task)
    if not folds:
        mixture = np.full(len(groups) - 1, DEFAULT_SHARE)
        # One large class must not fit the classifier to its own spread, so it counts as one image.
        ridge = settings.ridge * len(task.classes) / task.ways
        candidates = Candidates.of(task, [mixture], [(False, ridge)])
    weights, biases = [], []
    for support in task.support:
        features = ScaledFeatures(support, task, groups, transform)
        factors = support.new_full((1,), DEFAULT_INVERSE_TEMPERATURE)
        if folds:
            factors = _compare(features, task, candidates, *folds)
        uses_kernels = len(support) <= max(
            MAX_COMPARED_IMAGES, min(MAX_KERNEL_ROWS, support.shape[1])
        )
        weight, bias = (_average_by_kernels if uses_kernels else _average_by_scatter)(
            features, task, candidates, factors
        )
        weights.append(weight * features.scale)
        biases.append(bias - weights[-1] @ features.centre)
    return LinearHead(torch.stack(weights), torch.stack(biases), transform)


def _all_candidates(task: Task, middle_groups: int, settings: AutoSettings) -> Candidates:
    """The mixtures are: no middle layers, each group of them alone, and all groups alike."""
    mixtures = [np.zeros(middle_groups)]
    mixtures += [
        share * one_group for one_group in np.eye(middle_groups) for share in settings.shares
    ]
    if middle_groups > 1:
        mixtures.append(np.full(middle_groups, max(settings.shares) / middle_groups))
    heads = [(False, settings.ridge), *((True, shrinkage) for shrinkage in settings.shrinkages)]
    return Candidates.of(task, mixtures, heads)


def _comparison_folds(task: Task) -> tuple[np.ndarray, np.ndarray] | None:
    """The support rows that candidates are compared on, and the fold of each."""
    random, sizes = task.rng.shared("judging"), np.bincount(task.classes)
    classes = np.lexsort((random.random(len(sizes)), sizes < 2))[:MAX_COMPARED_CLASSES]
    per_class = MAX_COMPARED_IMAGES // len(classes)
    rows = np.concatenate([np.flatnonzero(task.classes == label)[:per_class] for label in classes])
    originals = rows if task.originals is None else task.originals[rows]
    fold_of = calibration.assign_folds(task.classes[rows], originals, FOLDS, random)
    # Images of a single class would only reward whichever candidate favours that class.
    tested_classes = np.unique(task.classes[rows[fold_of != calibration.NEVER]])
    return (rows, fold_of) if len(tested_classes) > 1 else None


def _compare(
    features: ScaledFeatures,
    task: Task,
    candidates: Candidates,
    rows: np.ndarray,
    fold_of: np.ndarray,
) -> Tensor:
    """The factor on each candidate's logits: its calibration, times its posterior probability."""
    labels = np.unique(task.classes[rows], return_inverse=True)[1]
    kernels = torch.tensordot(candidates.shares, features.kernels(features[task.tensor(rows)]), 1)
    logits, truth = [], []
    for fold in np.unique(fold_of[fold_of != calibration.NEVER]):
        kept, held_out = np.flatnonzero(fold_of != fold), np.flatnonzero(fold_of == fold)
        to_kept = kernels[:, task.tensor(kept)]
        coefficients, bias = _fit_kernels(
            to_kept[..., task.tensor(kept)], labels[kept], task, candidates
        )
        logits.append((coefficients @ to_kept[..., task.tensor(held_out)]).mT + bias[:, None])
        truth.append(labels[held_out])
    loss = calibration.HeldOutLoss(torch.cat(logits, dim=1), np.concatenate(truth))
    inverse_temperatures = loss.best_inverse_temperature()
    weights = (-loss.effective_size * loss(inverse_temperatures) - candidates.handicaps).softmax(0)
    weights = torch.where(weights >= MIN_WEIGHT * weights.max(), weights, 0)
    if len(task.classes) > MAX_KERNEL_ROWS:
        best = weights.topk(min(MAX_LARGE_CANDIDATES, len(weights)))
        weights = torch.zeros_like(weights).index_copy_(0, best.indices, best.values)
    return weights / weights.sum() * inverse_temperatures


def _fit_kernels(
    kernels: Tensor, labels: np.ndarray, task: Task, candidates: Candidates
) -> tuple[Tensor, Tensor]:
    """The weights as coefficients on the images, [candidate, class, image], and the biases."""
    classes, counts = task.tensor(labels), np.bincount(labels)
    sizes, averaging = (
        task.tensor(counts.astype(float)),
        task.tensor(np.eye(len(counts))[labels].T / counts[:, None]),
    )
    centred_means = averaging - averaging.mean(0)

    def less_class_means(matrix: Tensor) -> Tensor:
        """Turn the rows of [candidate, image, any] from images into their residuals."""
        return matrix - (averaging @ matrix)[:, classes]

    residual_by_image = less_class_means(kernels)
    scatter, residual_by_mean = (
        less_class_means(residual_by_image.mT),
        residual_by_image @ centred_means.T,
    )
    rho = candidates.settings.rho(scatter.diagonal(dim1=1, dim2=2).sum(1), len(labels), len(counts))
    factor = discriminant.factorise(scatter, rho)
    # By the Woodbury identity, M A = M - M R^T (R R^T + rho I)^-1 R for the residuals R.
    whitened = centred_means - less_class_means(discriminant.solve(factor, residual_by_mean)).mT
    noise = None
    if is_uneven(labels):
        identity = torch.eye(len(labels), device=kernels.device)
        inverse_diagonal = _leverages(factor, identity)
        errors = discriminant.left_out_errors(
            1 - rho[:, None] * inverse_diagonal, sizes[classes], rho
        )
        noise = noise_of_means(errors, classes, sizes)
    weight_by_image = whitened @ kernels
    mixing, bias = discriminant.combine(
        weight_by_image @ centred_means.T, noise, sizes, rho, candidates.settings
    )
    return mixing @ whitened, bias - (mixing @ weight_by_image) @ averaging.mean(0)


def _average_by_kernels(
    features: ScaledFeatures, task: Task, candidates: Candidates, factors: Tensor
) -> tuple[Tensor, Tensor]:
    scaled = features[:]
    kernels, parts = features.kernels(scaled), [(candidates, factors)]
    if len(scaled) > MAX_COMPARED_IMAGES:
        # Skipping the dropped candidates is worth one wait for a GPU.
        parts = [
            (candidates[index], factors[index : index + 1])
            for index in factors.nonzero()[:, 0].tolist()
        ]
    coefficients, bias = (
        scaled.new_zeros(len(kernels), task.ways, len(scaled)),
        scaled.new_zeros(task.ways),
    )
    for some, their_factors in parts:
        fitted, biases = _fit_kernels(
            torch.tensordot(some.shares, kernels, 1), task.classes, task, some
        )
        coefficients += torch.tensordot(some.shares.T * their_factors, fitted, 1)
        bias += their_factors @ biases
    groups = scaled.split(features.lengths, dim=1)
    return torch.cat(
        [part @ group for part, group in zip(coefficients, groups, strict=True)], dim=1
    ), bias


def _lower_scatter(features: ScaledFeatures, columns: Tensor) -> Tensor:
    """The scatter within classes. Cholesky reads only the lower triangle, so only that is right."""
    scatter = features.means.new_zeros(len(columns), len(columns))
    for block in features.blocks:
        residuals = features.residuals(block).index_select(1, columns)
        for start in range(0, len(columns), COLUMNS_PER_BLOCK):
            stop = start + COLUMNS_PER_BLOCK
            scatter[start:stop, :stop].addmm_(residuals[:, start:stop].T, residuals[:, :stop])
    return scatter


def _leverages(factor: Tensor, residuals: Tensor) -> Tensor:
    """r^T (L L^T)^-1 r for each residual r, where L is `factor`."""
    return torch.linalg.solve_triangular(factor, residuals.T, upper=False).square_().sum(1)


def _average_by_scatter(
    features: ScaledFeatures, task: Task, candidates: Candidates, factors: Tensor
) -> tuple[Tensor, Tensor]:
    """The same classifiers, in time and memory that grow only linearly with the images."""
    chosen = factors.nonzero()[:, 0].tolist()
    group_of_column = task.tensor(np.repeat(np.arange(len(features.lengths)), features.lengths))
    shares = candidates.shares[:, group_of_column]
    used = shares[chosen].sum(0).nonzero()[:, 0]
    scatter = _lower_scatter(features, used)
    per_class = max(2, MAX_NOISE_ROWS // task.ways)
    sample = task.tensor(
        np.concatenate(
            [np.flatnonzero(task.classes == label)[:per_class] for label in range(task.ways)]
        )
    )

    weight, bias = torch.zeros_like(features.means), torch.zeros_like(features.sizes)
    for index in chosen:
        settings, among_used = candidates[index].settings, shares[index, used].nonzero()[:, 0]
        columns = used[among_used]
        mixture = shares[index, columns].sqrt()
        mixed_scatter = scatter[among_used[:, None], among_used]
        mixed_scatter.mul_(mixture).mul_(mixture[:, None])
        rho = settings.rho(mixed_scatter.trace(), len(task.classes), task.ways)
        factor = discriminant.factorise(mixed_scatter[None], rho)
        del mixed_scatter  # This and the factor can each take 170 MB.
        means = features.means[:, columns] * mixture
        whitened, noise = rho * discriminant.solve(factor, means.T).mT, None
        if is_uneven(task.classes):
            classes = features.classes[sample]
            leverages = _leverages(factor, features.residuals(sample)[:, columns].mul_(mixture))
            errors = discriminant.left_out_errors(leverages, features.sizes[classes], rho)
            noise = noise_of_means(errors, classes, features.sizes)
        mixing, biases = discriminant.combine(
            whitened @ means.T, noise, features.sizes, rho, settings
        )
        weight[:, columns] += factors[index] * (mixing @ whitened)[0] * mixture
        bias += factors[index] * biases[0]
        del factor, whitened, means
    return weight, bias
