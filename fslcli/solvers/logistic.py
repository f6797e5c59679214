"""Multinomial logistic regression.

It minimises scikit-learn's default objective, for all episodes at once, by nonlinear conjugate gradients.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fslcli.solvers.span import Span

TOLERANCE = 2e-5
"""On the norm of the mean loss's gradient. scikit-learn stops at 1e-4, on its largest entry."""
MAX_ITERATIONS, MAX_LINE_STEPS = 1000, 30
SPARE_DIRECTIONS = 8
"""The preconditioner flattens a direction for each class, and this many more."""


def logistic_regression(
    features: Tensor, one_hot: Tensor, l2: float, firth: float
) -> tuple[Tensor, Tensor]:
    """The weight and bias that fit `features` [episode, sample, feature] to `one_hot` [sample, class]."""
    samples, ways = one_hot.shape
    span = Span(features)
    # The intercept is free, so centring changes no prediction. With this constant, it converges with the rest.
    centre, constant = span.coordinates.mean(1, keepdim=True), (l2 * ways / samples) ** 0.5
    inputs = torch.cat(
        [span.coordinates - centre, torch.full_like(features[..., :1], constant)], dim=2
    )
    # The Firth loss is (1 + lambda) times the cross-entropy to smoothed labels.
    targets, rank = (one_hot.T + firth / ways) / (1 + firth), ways + SPARE_DIRECTIONS
    many = samples > inputs.shape[2] > rank
    precondition = _flattening(inputs, rank, l2) if many else lambda gradient: gradient
    solution = _minimise(inputs, targets, l2 / (1 + firth), precondition)
    weight = solution[..., :-1]
    return span.lift(weight), constant * solution[..., -1] - (weight * centre).sum(2)


def _dot(one: Tensor, other: Tensor) -> Tensor:
    return (one * other).sum((1, 2), keepdim=True)


def _flattening(inputs: Tensor, rank: int, l2: float) -> Callable[[Tensor], Tensor]:
    """Shrinks the directions in which the inputs vary most. On `dc`'s samples it saves 3 iterations of 4."""
    basis = inputs[..., :rank].mT @ inputs
    basis = torch.linalg.qr((basis @ inputs.mT @ inputs).mT).Q
    projected = inputs @ basis
    variances, rotation = torch.linalg.eigh(projected.mT @ projected)
    basis, variances = basis @ rotation, variances[:, None].clamp(min=0) + l2
    shrinkage = (variances[..., :1] / variances).clamp(
        min=1e-4
    ) - 1  # Any less would be lost in rounding.
    return lambda gradient: torch.baddbmm(gradient, (gradient @ basis) * shrinkage, basis.mT)


def _minimise(
    inputs: Tensor, targets: Tensor, l2: float, precondition: Callable[[Tensor], Tensor]
) -> Tensor:
    """Weights [episode, class, input], the last input unpenalised. An episode stops moving once it has converged."""
    episodes, samples, size = inputs.shape
    penalty = torch.cat([inputs.new_full((size - 1,), l2), inputs.new_zeros(1)])
    weights = inputs.new_zeros(episodes, len(targets), size)
    logits = inputs.new_zeros(episodes, len(targets), samples)
    probabilities = logits.softmax(1)
    gradient = (probabilities - targets) @ inputs
    direction = -precondition(gradient)
    norm = -_dot(gradient, direction)
    for _ in range(MAX_ITERATIONS):
        moving = _dot(gradient, gradient) > (TOLERANCE * samples) ** 2
        if not moving.any():
            break
        change, penalised = direction @ inputs.mT, penalty * direction
        offset = _dot(penalised, weights) - _dot(targets, change)
        length, probabilities = _line_search(
            logits, probabilities, change, offset, _dot(penalised, direction), moving
        )
        weights.addcmul_(length, direction)
        logits.addcmul_(length, change)

        previous, gradient = (
            gradient,
            torch.baddbmm(penalty * weights, probabilities - targets, inputs),
        )
        steepest = precondition(gradient)
        previous_norm, norm = norm, _dot(gradient, steepest)
        carried = ((norm - _dot(steepest, previous)) / previous_norm.clamp(min=1e-30)).clamp(
            min=0
        )  # Polak-Ribiere
        direction = carried * direction - steepest
        direction = torch.where(_dot(direction, gradient) < 0, direction, -steepest)
    return weights


def _line_search(
    logits: Tensor,
    probabilities: Tensor,
    change: Tensor,
    offset: Tensor,
    stiffness: Tensor,
    moving: Tensor,
) -> tuple[Tensor, Tensor]:
    """A step at which the slope has fallen tenfold, by Newton's method within a bracket, and the probabilities there.

    The slope at t is p(logits + t x change) . change + offset + t x stiffness.
    """
    length, low, high = (
        torch.zeros_like(offset),
        torch.zeros_like(offset),
        torch.full_like(offset, torch.inf),
    )
    enough = None
    for _ in range(MAX_LINE_STEPS):
        weighted = probabilities * change
        expected = weighted.sum(1, keepdim=True)
        slope = expected.sum(2, keepdim=True) + offset + length * stiffness
        enough = slope.abs() / 10 if enough is None else enough
        moving = moving & (slope.abs() > enough)
        if not moving.any():
            break
        low, high = torch.where(slope < 0, length, low), torch.where(slope > 0, length, high)
        curvature = (_dot(weighted, change) - _dot(expected, expected)).clamp(min=1e-30) + stiffness
        newton = length - slope / curvature
        length = torch.where(
            moving, torch.where((low <= newton) & (newton < high), newton, (low + high) / 2), length
        )
        probabilities = logits.addcmul(length, change).softmax(1)
    return length, probabilities
