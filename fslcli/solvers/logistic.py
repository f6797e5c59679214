"""Multinomial logistic regression, for all episodes at once, by nonlinear conjugate gradients.

With inputs X [sample, input], targets Y [class, sample] and P = softmax(W X^T) over the classes,
it minimises scikit-learn's default objective

    L(W) = -sum(Y log P) + l2 |W|^2 / 2,    whose gradient is    G = (P - Y) X + l2 W.

The intercept is the weight of a last, constant input, and has no penalty.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fslcli.solvers.products import matmul
from fslcli.solvers.span import Span

TOLERANCE = 2e-5
"""On the norm of the mean loss's gradient. scikit-learn stops at 1e-4, on its largest entry."""
MAX_ITERATIONS, MAX_LINE_STEPS = 1000, 30
USUAL_ITERATIONS = 20
MAX_STALLS = 2
"""An episode stops after this many line searches in which rounding hid the way down."""
SPARE_DIRECTIONS = 8
"""The preconditioner rescales one principal direction for each class, and this many more."""
MIN_SAMPLES_PER_DIRECTION = 8
"""With fewer, the preconditioner costs more than the iterations that it saves."""

Preconditioner = Callable[[Tensor], Tensor]


def logistic_regression(
    features: Tensor, one_hot: Tensor, l2: float, firth: float
) -> tuple[Tensor, Tensor]:
    """Fit `features` [episode, sample, feature] to `one_hot` [sample, class].

    Returns the weight [episode, class, feature] and the bias [episode, class].
    """
    (samples, ways), size = one_hot.shape, features.shape[2]
    # The span costs samples^2 x size multiplications, and shortens two products an iteration.
    span = Span(features, samples * size < 2 * USUAL_ITERATIONS * ways * (size - samples))
    # The intercept is free, so centring changes no prediction. An input of this constant size
    # makes the intercept converge as fast as the weights.
    centre, constant = span.coordinates.mean(1, keepdim=True), (l2 * ways / samples) ** 0.5
    inputs = features.new_empty(len(features), samples, centre.shape[2] + 1)
    torch.sub(span.coordinates, centre, out=inputs[..., :-1])
    inputs[..., -1] = constant
    # The Firth loss is (1 + lambda) times the cross-entropy to smoothed labels.
    targets, rank = (one_hot.T + firth / ways) / (1 + firth), ways + SPARE_DIRECTIONS
    is_tall = samples > inputs.shape[2] > rank and samples > MIN_SAMPLES_PER_DIRECTION * rank
    precondition = _preconditioner(inputs, rank, l2) if is_tall else lambda gradient: gradient
    solution = _minimise(inputs, targets, l2 / (1 + firth), precondition)
    weight = solution[..., :-1]
    return span.lift(weight), constant * solution[..., -1] - (weight * centre).sum(2)


def _dot(one: Tensor, other: Tensor) -> Tensor:
    return (one * other).sum((1, 2), keepdim=True)


def _preconditioner(inputs: Tensor, rank: int, l2: float) -> Preconditioner:
    """Divides a gradient by the inputs' variance along their `rank` principal directions.

    On `dc`'s samples, this saves three iterations of four.
    """
    # Two rounds of subspace iteration find the directions well enough.
    basis = matmul(inputs[..., :rank].mT, inputs)
    basis = torch.linalg.qr(matmul(matmul(basis, inputs.mT), inputs).mT).Q
    projected = matmul(inputs, basis)
    variances, rotation = torch.linalg.eigh(projected.mT @ projected)
    basis, variances = basis @ rotation, variances[:, None].clamp(min=0) + l2
    # A factor below 1e-4 would be lost in the rounding of the sum below.
    shrinkage = (variances[..., :1] / variances).clamp(min=1e-4) - 1
    return lambda gradient: matmul(matmul(gradient, basis) * shrinkage, basis.mT).add_(gradient)


def _minimise(inputs: Tensor, targets: Tensor, l2: float, precondition: Preconditioner) -> Tensor:
    """Weights [episode, class, input]. An episode stops moving once it converges or stalls."""
    episodes, samples, size = inputs.shape
    penalty = torch.cat([inputs.new_full((size - 1,), l2), inputs.new_zeros(1)])
    weights = inputs.new_zeros(episodes, len(targets), size)
    logits = inputs.new_zeros(episodes, len(targets), samples)
    stalls = inputs.new_zeros(episodes, 1, 1)
    probabilities = logits.softmax(1)
    gradient = matmul(probabilities - targets, inputs)
    direction = -precondition(gradient)
    norm = -_dot(gradient, direction)
    for _ in range(MAX_ITERATIONS):
        moving = (_dot(gradient, gradient) > (TOLERANCE * samples) ** 2) & (stalls < MAX_STALLS)
        if not moving.any():
            break
        change, penalised = matmul(direction, inputs.mT), penalty * direction
        offset = _dot(penalised, weights) - _dot(targets, change)
        length, probabilities, stalled = _line_search(
            logits, probabilities, change, offset, _dot(penalised, direction), moving
        )
        stalls += stalled
        weights.addcmul_(length, direction)
        logits.addcmul_(length, change)

        previous_gradient, previous_norm = gradient, norm
        gradient = matmul(probabilities - targets, inputs).addcmul_(penalty, weights)
        steepest = precondition(gradient)
        norm = _dot(gradient, steepest)
        # Polak-Ribiere: beta = max(0, S . (G - G_before) / (S_before . G_before)), S = steepest.
        beta = (norm - _dot(steepest, previous_gradient)) / previous_norm.clamp(min=1e-30)
        direction = beta.clamp(min=0) * direction - steepest
        direction = torch.where(_dot(direction, gradient) < 0, direction, -steepest)
    return weights


def _line_search(
    logits: Tensor,
    probabilities: Tensor,
    change: Tensor,
    offset: Tensor,
    penalty_curvature: Tensor,
    moving: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Find a step length at which the slope has fallen tenfold, by Newton's method in a bracket.

    Along a direction D, the logits change by C = D X^T. With P = softmax(logits + t C),

        L'(t)  = P . C + offset + t l2 |D|^2,    where offset = l2 D . W - Y . C,
        L''(t) = (the variance of C under P, summed over the samples) + l2 |D|^2.

    Returns the length, the probabilities there, and which episodes stalled: their slope was not
    negative although D points downhill, or their bracket closed.
    """
    length, low = torch.zeros_like(offset), torch.zeros_like(offset)
    high = torch.full_like(offset, torch.inf)
    flat_enough, stalled = None, torch.zeros_like(moving)
    for _ in range(MAX_LINE_STEPS):
        weighted = probabilities * change
        expected = weighted.sum(1, keepdim=True)
        slope = expected.sum(2, keepdim=True) + offset + length * penalty_curvature
        if flat_enough is None:
            flat_enough, stalled = slope.abs() / 10, moving & (slope >= 0)
        moving = moving & ~stalled & (slope.abs() > flat_enough)
        if not moving.any():
            break
        low, high = torch.where(slope < 0, length, low), torch.where(slope > 0, length, high)
        variance = (_dot(weighted, change) - _dot(expected, expected)).clamp(min=1e-30)
        newton = length - slope / (variance + penalty_curvature)
        proposal = torch.where((low <= newton) & (newton < high), newton, (low + high) / 2)
        stalled |= moving & (proposal == length)
        length = torch.where(moving, proposal, length)
        probabilities = logits.addcmul(length, change).softmax(1)
    return length, probabilities, stalled
