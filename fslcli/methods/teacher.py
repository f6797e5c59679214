"""The teacher of Label Hallucination and FeLMi: `logistic` on augmented copies of the support set. Inductive."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fslcli.data.augment import DRAWS, augment
from fslcli.data.chance import Chance
from fslcli.methods.logistic import regress
from fslcli.methods.task import Base, Head, Task, Transform, unit
from fslcli.models.encoder import Encoder
from fslcli.settings.methods import EntropyFilter, TeacherSettings

LEAST_KEPT = 125
"""The published batch of base images. A filter never keeps fewer."""


def fit(task: Task, settings: TeacherSettings) -> Head:
    assert task.teacher is not None
    return task.teacher


@torch.no_grad()
def train(encoder: Encoder, images: Tensor, classes: np.ndarray, chance: Chance, settings: TeacherSettings) -> Head:
    """`images` is uint8 [episode, sample, side, side, 3]."""
    rows = np.tile(np.arange(len(classes)), max(1, round(settings.teacher.rows / len(classes))))
    draws = torch.as_tensor(chance.uniform("teacher", len(rows), DRAWS), dtype=torch.float32, device=images.device)
    batches = torch.as_tensor(rows, device=images.device).split(encoder.batch_size)
    features = [
        encoder(augment(encoder.pixels(support[batch]), some_draws, settings.augment, encoder.spec.size))
        for support, own_draws in zip(images, draws, strict=True)
        for batch, some_draws in zip(batches, own_draws.split(encoder.batch_size), strict=True)
    ]
    one_hot = torch.as_tensor(np.eye(classes.max() + 1, dtype=np.float32)[classes[rows]], device=images.device)
    augmented = unit(torch.cat(features)).view(len(images), len(rows), -1)
    return regress(augmented, one_hot, Transform(), firth=settings.teacher.firth)


def pseudolabel(teacher: Head, base: Base) -> Tensor:
    """The teachers' logits on the clean base images: [episode, class, image]."""
    products = (teacher.weight.flatten(0, 1) @ base.features.T).unflatten(0, teacher.bias.shape)
    return products.div_(base.norms).add_(teacher.bias[..., None])


def entropy(logits: Tensor) -> Tensor:
    """In nats, over the classes of [..., class, image]."""
    log_probabilities = logits.log_softmax(-2)
    return -(log_probabilities.exp().mul_(log_probabilities)).sum(-2)


def as_arrays(teacher: Head, kept: Tensor) -> dict[str, np.ndarray]:
    """The teachers and the images that they keep [episode, image], as a labels file holds them."""
    weight, bias = teacher.weight.cpu().numpy(), teacher.bias.cpu().numpy()
    return {"teacher/weight": weight, "teacher/bias": bias, "kept": np.packbits(kept.cpu().numpy(), axis=1)}


def from_arrays(read: Callable[[str, slice], np.ndarray], episodes: range, device: torch.device | str) -> Head:
    rows = slice(episodes.start, episodes.stop)
    weight, bias = (torch.as_tensor(read(f"teacher/{part}", rows), device=device) for part in ("weight", "bias"))
    return Head(weight, bias)


def kept(entropies: Tensor, settings: EntropyFilter, least: int = LEAST_KEPT) -> Tensor:
    """Which images of [..., image] pass the filter."""
    if not settings.enabled:
        return torch.ones_like(entropies, dtype=torch.bool)
    surest = entropies.topk(min(least, entropies.shape[-1]), largest=False, sorted=False).indices
    return (entropies <= settings.threshold).scatter_(-1, surest, True)
