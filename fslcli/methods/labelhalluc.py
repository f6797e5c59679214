"""Label Hallucination (Jian and Torresani 2022). Inductive.

A teacher, fitted to the support set, gives soft labels to the base images. The backbone is then
fine-tuned on those and on the support set.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fslcli.data.augment import DRAWS, augment
from fslcli.engine.fine_tuning import Objective, Schedule, early_modules, freeze, weight_layers
from fslcli.engine.head import LinearHead, l2_normalize
from fslcli.engine.task import Task
from fslcli.engine.teacher import pseudolabel
from fslcli.models.encoder import Encoder
from fslcli.models.losses import distillation
from fslcli.settings.methods import HallucinationSettings


class StudentBatch(NamedTuple):
    images: Tensor
    """uint8 [image, side, side, 3]: base images, then support images, then any extra images."""
    draws: Tensor
    """[image, DRAWS]: the random numbers of each image's augmentation."""
    teacher_logits: Tensor
    """[base image, class]"""
    labels: Tensor
    """[support image]"""
    copies: Tensor
    """[support image]: its position in `support_copies`."""
    mix_sources: Tensor | None = None
    """This and the next two are the `features`, `shares` and `labels` of FeLMi's `Mixes`."""
    mix_shares: Tensor | None = None
    mix_labels: Tensor | None = None


class EpisodePlan(NamedTuple):
    base_rows: np.ndarray
    """The base images to distil."""
    extra_images: Tensor | None = None
    """Images that join every batch."""
    mix_fields: dict[str, Tensor] | None = None
    """Values for the last fields of every `StudentBatch`."""


def shuffled_batches(
    rows: np.ndarray, steps: int, batch: int, random: np.random.Generator
) -> np.ndarray:
    """[step, row], from shuffled passes over `rows`. A batch is at most one whole pass."""
    batch = min(batch, len(rows))
    steps_per_pass = len(rows) // batch
    passes = [
        random.permutation(rows)[: steps_per_pass * batch]
        for _ in range(steps // steps_per_pass + 1)
    ]
    return np.concatenate(passes).reshape(-1, batch)[:steps]


def support_copies(task: Task, settings: HallucinationSettings) -> np.ndarray:
    """The support set's row numbers, repeated as often as a batch holds them."""
    repeats = max(1, settings.student.support_batch // len(task.classes))
    return np.tile(np.arange(len(task.classes)), repeats)


class LabelHallucination(Objective):
    settings: HallucinationSettings
    rate_setting, batch_setting = "student.lr", "student.base_batch and student.support_batch"

    def __init__(self, student: Encoder, ways: int, settings: HallucinationSettings) -> None:
        super().__init__(student, ways, settings)
        self.head = nn.Linear(student.dimension, ways)
        early = early_modules(student, settings.student.frozen_share)
        self.frozen = [weight_layers(student)[0], *early]

    def optimizer(self) -> torch.optim.Optimizer:
        settings = self.settings.student
        freeze(self.frozen)
        trained = [parameter for parameter in self.student.parameters() if parameter.requires_grad]
        groups = [
            {"params": trained, "lr": settings.lr},
            {"params": list(self.head.parameters()), "lr": settings.head_lr},
        ]
        return torch.optim.SGD(
            groups, momentum=settings.momentum, weight_decay=settings.weight_decay, fused=True
        )

    def plan(self, task: Task, logits: Tensor) -> EpisodePlan:
        """Choose what to train on, given the teacher's `logits` [base image, class]."""
        return EpisodePlan(np.arange(len(logits)))

    def extra_loss(self, features: Tensor, batch: StudentBatch) -> Tensor | float:
        """`features` are those of the batch's support images, then of its extra images."""
        return 0.0

    def start(self, task: Task) -> Schedule:
        assert task.teacher and task.base
        if self.settings.student.from_teacher:
            weight, bias = task.teacher.weight, task.teacher.bias
        else:
            weight = task.initial_weights("weight", *self.head.weight.shape)
            bias = task.initial_weights("bias", task.ways)
        self.head.weight.copy_(weight[0])
        self.head.bias.copy_(bias[0])
        self.student.train(self.settings.student.batch_statistics)
        freeze(self.frozen)

        logits = pseudolabel(task.teacher, task.base)[0].T
        batches = self._batches(task, logits, self.plan(task, logits))
        return Schedule(self.settings.student.steps, batches)

    def _batches(self, task: Task, logits: Tensor, plan: EpisodePlan) -> Iterator[StudentBatch]:
        assert task.base and task.base.images and task.images is not None
        settings, random = self.settings.student, task.rng.generator("student")
        resized, steps = self.student.resized, settings.steps
        support_images = resized(task.images[0])
        extra_images = support_images[:0]
        if plan.extra_images is not None:
            extra_images = resized(plan.extra_images)

        repeated = support_copies(task, self.settings)
        base_rows = shuffled_batches(plan.base_rows, steps, settings.base_batch, random)
        copies = shuffled_batches(np.arange(len(repeated)), steps, settings.support_batch, random)
        batch_size = base_rows.shape[1] + copies.shape[1] + len(extra_images)
        # Everything that the steps need goes to the device at once, so that no step waits.
        draws = task.tensor(random.random((steps, batch_size, DRAWS), np.float32))
        support_rows = task.tensor(repeated[copies])
        labels = task.tensor(task.classes[repeated[copies]])
        device_base_rows, device_copies = task.tensor(base_rows), task.tensor(copies)

        for step, base_images in enumerate(task.base.images.batches(base_rows)):
            yield StudentBatch(
                torch.cat([resized(base_images), support_images[support_rows[step]], extra_images]),
                draws[step],
                logits[device_base_rows[step]],
                labels[step],
                device_copies[step],
                **(plan.mix_fields or {}),
            )

    def forward(self, *tensors: Any) -> Tensor:
        batch, settings = StudentBatch(*tensors), self.settings.student
        base_count, pixels = len(batch.teacher_logits), self.student.pixels(batch.images)
        features = self.student(
            augment(pixels, batch.draws, self.settings.augment, self.student.spec.size)
        )
        logits = self.head(l2_normalize(features[: base_count + len(batch.labels)]))
        return (
            distillation(logits[:base_count], batch.teacher_logits, settings.temperature)
            + settings.support_weight * F.cross_entropy(logits[base_count:], batch.labels)
            + self.extra_loss(features[base_count:], batch)
        )

    def rate(self, done: float) -> float:
        return 1 - done if self.settings.student.decay else 1.0

    def finish(self, task: Task) -> LinearHead:
        return LinearHead(self.head.weight[None].clone(), self.head.bias[None].clone())
