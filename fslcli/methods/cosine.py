"""The cosine probe of Baseline++ and S2M2, and with lambda > 0 FBR (Ghaffari et al. 2022). Inductive.

This is also the LP stage of LP-FT-FB. It takes the published SGD steps, for all episodes at once.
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
"""Up to this many weights a probe, and from this many episodes on, arithmetic runs along the episodes."""


@dataclass(frozen=True)
class CosineProbe:
    direction: Tensor
    """[episode, class, feature]"""
    gain: Tensor
    """[episode, class]"""
    hidden: Tensor | None = None

    def head(self) -> LinearHead:
        weight = (
            cosine_scale(self.gain.shape[1]) * self.gain[..., None] * l2_normalize(self.direction)
        )
        return LinearHead(weight, torch.zeros_like(self.gain), hidden=self.hidden)


def fit(task: Task, settings: CosineSettings) -> LinearHead:
    return train(task, settings.lp).head()


def initial_probe(task: Task, settings: LinearProbing) -> CosineProbe:
    size = task.support.shape[2]
    direction = task.initial_weights("direction", task.ways, size)
    hidden = task.initial_weights("hidden", size, size) if settings.head == "mlp" else None
    return CosineProbe(direction, direction.norm(dim=2), hidden)


def epoch_orders(task: Task, settings: LinearProbing) -> Iterator[Tensor]:
    """Episodes share these shuffles, which spares a gather a step. Their own rows and classes are in random order."""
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
    """With hand-written gradients, on [class, coordinate, episode].

    A class has its coordinates in the span, then the length of its part outside the span, then its gain.
    """
    span = Span(l2_normalize(task.support))
    inside = span.project(start.direction)
    outside = (start.gain.square() - inside.square().sum(2)).clamp(min=1e-12).sqrt()
    weights = torch.cat([inside, outside[..., None], start.gain[..., None]], dim=2).permute(1, 2, 0)
    samples = span.coordinates.permute(1, 2, 0)
    along_episodes = weights[..., 0].numel() <= SMALL_PROBE and weights.shape[2] >= MANY_EPISODES
    if along_episodes:
        weights, samples = weights.contiguous(), samples.contiguous()
    momentum = torch.zeros_like(weights)
    spanned, direction, gain = weights[:, :-2], weights[:, :-1], weights[:, -1]
    spanned_momentum, direction_momentum, gain_momentum = (
        momentum[:, :-2],
        momentum[:, :-1],
        momentum[:, -1],
    )

    scale, admitted = cosine_scale(task.ways), 1.0  # torch does not dampen the first step.
    for order in epoch_orders(task, settings):
        shuffled = samples[order] if along_episodes else span.coordinates[:, order].permute(1, 2, 0)
        for batch, wanted in zip(
            shuffled.split(settings.batch),
            targets[order, :, None].split(settings.batch),
            strict=True,
        ):
            inverse = torch.linalg.vecdot(direction, direction, dim=1).rsqrt_()
            if along_episodes:
                dots = (batch[:, None] * spanned).sum(2)
            else:
                dots = (batch.permute(2, 0, 1) @ spanned.permute(2, 1, 0)).permute(1, 2, 0)
            cosines = dots.mul_(inverse)
            errors = (cosines * gain).mul_(scale).softmax(1).sub_(wanted)
            errors *= admitted * scale * (1 + settings.firth) / len(batch)
            gain_gradient, reach = (errors * cosines).sum(0), gain * inverse
            errors *= reach

            momentum.mul_(settings.momentum)
            gain_momentum.add_(gain_gradient).add_(gain, alpha=admitted * settings.weight_decay)
            shrinkage = (
                gain_gradient.mul_(reach).mul_(inverse).sub_(admitted * settings.weight_decay)
            )
            direction_momentum.addcmul_(direction, shrinkage[:, None], value=-1)
            if along_episodes:
                for error, sample in zip(errors[:, :, None], batch, strict=True):
                    spanned_momentum.addcmul_(error, sample)
            else:
                spanned_momentum.permute(2, 0, 1).baddbmm_(
                    errors.permute(2, 1, 0), batch.permute(2, 0, 1)
                )
            weights.sub_(momentum, alpha=settings.lr)
            admitted = 1 - settings.dampening if settings.momentum else 1.0

    kept = (weights[:, -2].T / outside)[..., None]
    return CosineProbe(
        kept * start.direction + span.lift(spanned.permute(2, 0, 1) - kept * inside),
        gain.T.contiguous(),
    )


def _train_mlp(
    task: Task, start: CosineProbe, targets: Tensor, settings: LinearProbing
) -> CosineProbe:
    """With autograd. The hidden layer trains in the span; outside it, only weight decay acts, alike on all of it."""
    assert start.hidden is not None
    span = Span(l2_normalize(task.support))
    inside = span.project(start.hidden)
    starts = inside.mT, start.direction, start.gain, start.gain.new_ones(())
    hidden, direction, gain, kept = (each.contiguous().clone().requires_grad_() for each in starts)
    options = settings.model_dump(include={"lr", "momentum", "dampening", "weight_decay"})
    optimizer = torch.optim.SGD([hidden, direction, gain, kept], fused=True, **options)
    for order in epoch_orders(task, settings):
        for rows in order.split(settings.batch):
            with torch.enable_grad():
                cosines = (
                    l2_normalize((span.coordinates[:, rows] @ hidden).relu())
                    @ direction.mT
                    / direction.norm(dim=2)[:, None]
                )
                log_probabilities = (cosine_scale(task.ways) * gain[:, None] * cosines).log_softmax(
                    2
                )
                loss = -(1 + settings.firth) * (targets[rows] * log_probabilities).sum() / len(rows)
                (loss + 0 * kept).backward()
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        return CosineProbe(
            direction.detach(),
            gain.detach(),
            kept * start.hidden + span.lift(hidden.mT - kept * inside),
        )
