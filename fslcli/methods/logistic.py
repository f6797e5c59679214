"""Multinomial logistic regression on normalised features, as RFS (Tian et al. 2020) evaluates. Inductive.

It minimises scikit-learn's default objective, for all episodes at once, by nonlinear conjugate gradients.
"""

import torch
from torch import Tensor

from fslcli.methods.span import Span
from fslcli.methods.task import Head, Task, Transform, unit
from fslcli.settings.methods import LogisticSettings

TOLERANCE = 2e-5
"""On the norm of the mean loss's gradient. scikit-learn stops at 1e-4, on its largest entry."""
MAX_ITERATIONS, MAX_LINE_STEPS = 1000, 30


def fit(task: Task, settings: LogisticSettings) -> Head:
    return regress(unit(task.support), task.one_hot, Transform(), settings.l2, settings.firth)


def regress(features: Tensor, one_hot: Tensor, transform: Transform, l2: float = 1.0, firth: float = 0.0) -> Head:
    """Fit transformed `features` [episode, sample, feature] to `one_hot` [sample, class]."""
    samples, ways = one_hot.shape
    span = Span(features)
    # The intercept is free, so centring changes no prediction. With this constant, it converges with the rest.
    centre, constant = span.coordinates.mean(1, keepdim=True), (l2 * ways / samples) ** 0.5
    inputs = torch.cat([span.coordinates - centre, torch.full_like(features[..., :1], constant)], dim=2)
    # The Firth loss is (1 + lambda) times the cross-entropy to smoothed labels.
    solution = _minimise(inputs, (one_hot.T + firth / ways) / (1 + firth), l2 / (1 + firth))
    weight = solution[..., :-1]
    return Head(span.lift(weight), constant * solution[..., -1] - (weight * centre).sum(2), transform)


def _dot(one: Tensor, other: Tensor) -> Tensor:
    return (one * other).sum((1, 2), keepdim=True)


def _minimise(inputs: Tensor, targets: Tensor, l2: float) -> Tensor:
    """Weights [episode, class, input], the last input unpenalised. An episode stops moving once it has converged."""
    episodes, samples, size = inputs.shape
    penalty = torch.cat([inputs.new_full((size - 1,), l2), inputs.new_zeros(1)])
    weights = inputs.new_zeros(episodes, len(targets), size)
    logits = inputs.new_zeros(episodes, len(targets), samples)
    probabilities = logits.softmax(1)
    gradient = (probabilities - targets) @ inputs
    direction, norm = -gradient, _dot(gradient, gradient)
    for _ in range(MAX_ITERATIONS):
        moving = norm > (TOLERANCE * samples) ** 2
        if not moving.any():
            break
        change, penalised = direction @ inputs.mT, penalty * direction
        offset = _dot(penalised, weights) - _dot(targets, change)
        length, probabilities = _line_search(logits, probabilities, change, offset, _dot(penalised, direction), moving)
        weights.addcmul_(length, direction)
        logits.addcmul_(length, change)

        previous, gradient = gradient, torch.baddbmm(penalty * weights, probabilities - targets, inputs)
        previous_norm, norm = norm, _dot(gradient, gradient)
        carried = ((norm - _dot(gradient, previous)) / previous_norm.clamp(min=1e-30)).clamp(min=0)  # Polak-Ribiere
        direction = carried * direction - gradient
        direction = torch.where(_dot(direction, gradient) < 0, direction, -gradient)
    return weights


def _line_search(
    logits: Tensor, probabilities: Tensor, change: Tensor, offset: Tensor, stiffness: Tensor, moving: Tensor
) -> tuple[Tensor, Tensor]:
    """A step at which the slope has fallen tenfold, by Newton's method within a bracket, and the probabilities there.

    The slope at t is p(logits + t x change) . change + offset + t x stiffness.
    """
    length, low, high = torch.zeros_like(offset), torch.zeros_like(offset), torch.full_like(offset, torch.inf)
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
        length = torch.where(moving, torch.where((low <= newton) & (newton < high), newton, (low + high) / 2), length)
        probabilities = logits.addcmul(length, change).softmax(1)
    return length, probabilities
