"""The cosine probe of Baseline++ and S2M2, and with lambda > 0 FBR (Ghaffari et al. 2022).

Inductive. This is also the LP stage of LP-FT-FB. It takes the published SGD steps, for all episodes
at once, on support features [episode, sample, feature].
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fslcli.engine.head import LinearHead, l2_normalize
from fslcli.engine.task import Task
from fslcli.models.heads import cosine_scale
from fslcli.settings.methods import CosineSettings, LinearProbing
from fslcli.solvers.span import Span

SMALL_PROBE, MANY_EPISODES = 400, 32
"""With at most this many weights a probe and at least this many episodes, elementwise arithmetic
along the episodes is faster than many tiny matrix products."""
MULTIPLICATIONS_PER_WEIGHT = 50
"""A step on one weight takes as long as this many multiplications in a large matrix product."""


@dataclass(frozen=True)
class CosineProbe:
    direction: Tensor
    """[episode, class, feature]"""
    gain: Tensor
    """[episode, class]"""
    hidden: Tensor | None = None
    """[episode, feature, feature], for the mlp head."""

    def unbind(self) -> Iterator["CosineProbe"]:
        """Each episode's probe by itself."""
        for episode in range(len(self.gain)):
            rows = slice(episode, episode + 1)
            hidden = None if self.hidden is None else self.hidden[rows]
            yield CosineProbe(self.direction[rows], self.gain[rows], hidden)

    def head(self) -> LinearHead:
        scale = cosine_scale(self.gain.shape[1])
        weight = scale * self.gain[..., None] * l2_normalize(self.direction)
        return LinearHead(weight, torch.zeros_like(self.gain), hidden=self.hidden)


def fit(task: Task, settings: CosineSettings) -> LinearHead:
    return train(task, settings.lp).head()


def initial_probe(task: Task, settings: LinearProbing) -> CosineProbe:
    size = task.support.shape[2]
    direction = task.initial_weights("direction", task.ways, size)
    hidden = task.initial_weights("hidden", size, size) if settings.head == "mlp" else None
    return CosineProbe(direction, direction.norm(dim=2), hidden)


def epoch_orders(task: Task, settings: LinearProbing) -> Iterator[Tensor]:
    """Each epoch's order of the support set.

    All episodes share these orders, which saves a gather in each step. That does not correlate
    them, since an episode's own images and classes are in random order.
    """
    random, samples = task.rng.shared("batches"), len(task.classes)
    return iter(task.tensor(random.random((settings.epochs, samples)).argsort(1)))


def train(task: Task, settings: LinearProbing) -> CosineProbe:
    start = initial_probe(task, settings)
    if not settings.epochs:
        return start
    targets = (task.one_hot + settings.firth / task.ways) / (1 + settings.firth)
    return (_train_linear if start.hidden is None else _train_mlp)(task, start, targets, settings)


def _train_linear(
    task: Task, start: CosineProbe, targets: Tensor, settings: LinearProbing
) -> CosineProbe:
    """SGD with hand-derived gradients, on weights [class, coordinate, episode].

    A class has a direction v and a gain g. For a unit sample x with smoothed label y,

        c = v . x / |v|,    p = softmax(scale g c),    e = (1 + lambda) scale (p - y) / batch,
        dL/dg = sum over the batch of e c,
        dL/dv = (g / |v|) (sum over the batch of e x) - (g / |v|^2) (dL/dg) v.

    Outside the samples' span, a step only rescales v. So a class's weights are its coordinates in
    the span, then the length of its part outside the span, then its gain.
    """
    count, size = task.support.shape[1:]
    # The span costs count^2 x size multiplications, and shortens the weights in every step.
    spared = settings.epochs * count / settings.batch * task.ways * (size - count)
    span = Span(l2_normalize(task.support), count**2 * size < MULTIPLICATIONS_PER_WEIGHT * spared)
    inside = span.project(start.direction)
    outside = (start.gain.square() - inside.square().sum(2)).clamp(min=1e-12).sqrt()
    weights = torch.cat([inside, outside[..., None], start.gain[..., None]], dim=2).permute(1, 2, 0)
    samples = span.coordinates.permute(1, 2, 0)
    along_episodes = weights[..., 0].numel() <= SMALL_PROBE and weights.shape[2] >= MANY_EPISODES
    if along_episodes:
        weights, samples = weights.contiguous(), samples.contiguous()
    momentum = torch.zeros_like(weights)
    spanned, direction, gain = weights[:, :-2], weights[:, :-1], weights[:, -1]
    spanned_momentum, direction_momentum = momentum[:, :-2], momentum[:, :-1]
    gain_momentum = momentum[:, -1]

    # The share of a gradient that enters the momentum. torch does not dampen the first step.
    scale, undamped = cosine_scale(task.ways), 1.0
    for order in epoch_orders(task, settings):
        for rows, target in zip(
            order.split(settings.batch), targets[order, :, None].split(settings.batch), strict=True
        ):
            if along_episodes:
                batch = samples.index_select(0, rows)
                inverse_norm = torch.linalg.vecdot(direction, direction, dim=1).rsqrt_()
                dots = (batch[:, None] * spanned).sum(2)
            else:
                batch = span.coordinates.index_select(1, rows)  # The episodes come first here.
                inverse_norm = direction.permute(2, 0, 1).norm(dim=2).reciprocal_().T
                dots = (batch @ spanned.permute(2, 1, 0)).permute(1, 2, 0)
            cosines = dots.mul_(inverse_norm)
            errors = (cosines * gain).mul_(scale).softmax(1).sub_(target)
            errors *= undamped * scale * (1 + settings.firth) / len(rows)
            gain_gradient, gain_per_norm = (errors * cosines).sum(0), gain * inverse_norm
            errors *= gain_per_norm

            decay = undamped * settings.weight_decay
            momentum.mul_(settings.momentum)
            gain_momentum.add_(gain_gradient).add_(gain, alpha=decay)
            # The factor on -v in dL/dv, with the weight decay.
            radial = gain_gradient.mul_(gain_per_norm).mul_(inverse_norm).sub_(decay)
            direction_momentum.addcmul_(direction, radial[:, None], value=-1)
            if along_episodes:
                for error, sample in zip(errors[:, :, None], batch, strict=True):
                    spanned_momentum.addcmul_(error, sample)
            else:
                spanned_momentum.permute(2, 0, 1).baddbmm_(errors.permute(2, 1, 0), batch)
            weights.sub_(momentum, alpha=settings.lr)
            undamped = 1 - settings.dampening if settings.momentum else 1.0

    outside_scale = (weights[:, -2].T / outside)[..., None]
    change = span.lift(spanned.permute(2, 0, 1) - outside_scale * inside)
    return CosineProbe(outside_scale * start.direction + change, gain.T.contiguous())


def _train_mlp(
    task: Task, start: CosineProbe, targets: Tensor, settings: LinearProbing
) -> CosineProbe:
    """SGD with autograd.

    The hidden layer trains in the samples' span. Outside it only weight decay acts, which scales
    all of that part by one factor.
    """
    assert start.hidden is not None
    span = Span(l2_normalize(task.support))
    inside = span.project(start.hidden)
    starts = inside.mT, start.direction, start.gain, start.gain.new_ones(())
    parameters = [tensor.contiguous().clone().requires_grad_() for tensor in starts]
    hidden, direction, gain, outside_scale = parameters
    options = settings.model_dump(include={"lr", "momentum", "dampening", "weight_decay"})
    optimizer = torch.optim.SGD(parameters, fused=True, **options)
    for order in epoch_orders(task, settings):
        for rows in order.split(settings.batch):
            with torch.enable_grad():
                activations = l2_normalize((span.coordinates[:, rows] @ hidden).relu())
                cosines = activations @ direction.mT / direction.norm(dim=2)[:, None]
                logits = cosine_scale(task.ways) * gain[:, None] * cosines
                log_likelihood = (targets[rows] * logits.log_softmax(2)).sum()
                loss = -(1 + settings.firth) * log_likelihood / len(rows)
                # The optimiser decays only the parameters that have a gradient.
                (loss + 0 * outside_scale).backward()
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        change = span.lift(hidden.mT - outside_scale * inside)
        return CosineProbe(direction.detach(), gain.detach(), outside_scale * start.hidden + change)
