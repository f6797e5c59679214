"""Label Hallucination (Jian and Torresani 2022): distil a teacher's labels for the base images. Inductive."""

from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fslcli.data.augment import DRAWS, augment
from fslcli.engine.fine_tuning import Objective, early_modules, freeze, weight_layers
from fslcli.engine.head import LinearHead, l2_normalize
from fslcli.engine.task import Task
from fslcli.engine.teacher import pseudolabel
from fslcli.models.encoder import Encoder
from fslcli.models.losses import distillation
from fslcli.settings.methods import HallucinationSettings


def shuffled_batches(
    rows: np.ndarray, steps: int, batch: int, random: np.random.Generator
) -> np.ndarray:
    """[step, batch], from shuffled passes over `rows`."""
    a_pass = len(rows) // batch
    passes = [random.permutation(rows)[: a_pass * batch] for _ in range(steps // a_pass + 1)]
    return np.concatenate(passes).reshape(-1, batch)[:steps]


def support_copies(task: Task, settings: HallucinationSettings) -> np.ndarray:
    """The support set's row numbers, repeated as often as a batch holds them."""
    return np.tile(
        np.arange(len(task.classes)), max(1, settings.student.support_batch // len(task.classes))
    )


class LabelHallucination(Objective):
    settings: HallucinationSettings
    rate_setting = "student.lr"

    def __init__(self, student: Encoder, ways: int, settings: HallucinationSettings) -> None:
        super().__init__(student, ways, settings)
        self.head = nn.Linear(student.dimension, ways)
        self.fixed = [
            weight_layers(student)[0],
            *early_modules(student, settings.student.frozen_share),
        ]

    def optimizer(self) -> torch.optim.Optimizer:
        settings = self.settings.student
        freeze(self.fixed)
        groups = [
            {
                "params": [each for each in self.student.parameters() if each.requires_grad],
                "lr": settings.lr,
            },
            {"params": list(self.head.parameters()), "lr": settings.head_lr},
        ]
        return torch.optim.SGD(
            groups, momentum=settings.momentum, weight_decay=settings.weight_decay, fused=True
        )

    def prepare(self, task: Task, logits: Tensor) -> tuple[np.ndarray, Tensor, tuple[Tensor, ...]]:
        """The base rows to distil, more images for every batch, and the tensors that `extra_loss` takes."""
        assert task.images is not None
        return np.arange(len(logits)), task.images[0][:0], ()

    def extra_loss(self, features: Tensor, copies: Tensor, *constants: Tensor) -> Tensor | float:
        """A loss on the features of the batch's support `copies`, followed by those of the further images."""
        return 0.0

    def start(self, task: Task) -> tuple[int, Iterable[tuple[Tensor, ...]]]:
        assert task.teacher and task.base and task.base.images and task.images is not None
        settings, random = self.settings.student, task.rng.generator("student")
        if settings.from_teacher:
            weight, bias = task.teacher.weight, task.teacher.bias
        else:
            weight, bias = (
                task.initial_weights("weight", *self.head.weight.shape),
                task.initial_weights("bias", task.ways),
            )
        self.head.weight.copy_(weight[0])
        self.head.bias.copy_(bias[0])
        self.student.train()
        freeze(self.fixed)

        logits = pseudolabel(task.teacher, task.base)[0].T
        pool, further, constants = self.prepare(task, logits)
        repeated = support_copies(task, self.settings)
        base_rows = shuffled_batches(
            pool, settings.steps, min(settings.base_batch, len(pool)), random
        )
        copies = shuffled_batches(
            np.arange(len(repeated)),
            settings.steps,
            min(settings.support_batch, len(repeated)),
            random,
        )
        draws = random.random(
            (settings.steps, base_rows.shape[1] + copies.shape[1] + len(further), DRAWS), np.float32
        )

        resized = self.student.resized
        images = resized(task.images[0])
        further = resized(further) if len(further) else images[:0]
        columns = map(
            task.tensor,
            (base_rows, repeated[copies], task.classes[repeated[copies]], copies, draws),
        )
        return settings.steps, (
            (
                torch.cat([resized(base), images[support], further]),
                own_draws,
                logits[rows],
                labels,
                own_copies,
                *constants,
            )
            for base, rows, support, labels, own_copies, own_draws in zip(
                task.base.images.batches(base_rows), *columns, strict=True
            )
        )

    def forward(self, *batch: Tensor) -> Tensor:
        images, draws, teacher_logits, labels, copies, *constants = batch
        settings, base = self.settings.student, len(teacher_logits)
        features = self.student(
            augment(
                self.student.pixels(images), draws, self.settings.augment, self.student.spec.size
            )
        )
        logits = self.head(l2_normalize(features[: base + len(labels)]))
        return (
            distillation(logits[:base], teacher_logits, settings.temperature)
            + settings.support_weight * F.cross_entropy(logits[base:], labels)
            + self.extra_loss(features[base:], copies, *constants)
        )

    def rate(self, done: float) -> float:
        return 1 - done if self.settings.student.decay else 1.0

    def finish(self, task: Task) -> LinearHead:
        return LinearHead(self.head.weight[None].clone(), self.head.bias[None].clone())
