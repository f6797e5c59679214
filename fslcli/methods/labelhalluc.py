"""Label Hallucination (Jian and Torresani 2022). Inductive.

A teacher, fitted to the support set, gives soft labels to the base images. The backbone is then
fine-tuned on those and on the support set.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fslcli.data.sampling.augment import DRAWS, augment
from fslcli.engine.activations import Lookup
from fslcli.engine.fine_tuning import Objective, Schedule, early_modules, freeze, weight_layers
from fslcli.engine.head import LinearHead, l2_normalize
from fslcli.engine.task import Task
from fslcli.engine.teacher import pseudolabel
from fslcli.models.encoder import Encoder
from fslcli.models.losses import distillation
from fslcli.settings.methods import HallucinationSettings

ADAM_BETA_2 = 0.99
"""Lower than torch's default, to suit schedules of a few dozen steps."""


class StudentBatch(NamedTuple):
    inputs: Tensor
    """Of the base images, then the support images, then any extra images.

    They are uint8 [image, side, side, 3] or, under `student.cache`, the frozen layers' activations.
    """
    draws: Tensor | None
    """[image, DRAWS]: the random numbers of each image's augmentation. None for activations."""
    teacher_logits: Tensor
    """[base image, class]"""
    labels: Tensor
    """[support image]"""
    copies: Tensor
    """[support image]: its position in `support_copies`."""
    mix_rows: Tensor | None = None
    """This and the next three are FeLMi's: the fields of its `Pairs`, or of its `Mixes`."""
    mix_shares: Tensor | None = None
    mix_sources: Tensor | None = None
    mix_labels: Tensor | None = None


class EpisodePlan(NamedTuple):
    base_rows: np.ndarray
    """The base images to distil."""
    extra_rows: np.ndarray = np.zeros(0, int)
    """Base images that join every batch."""


Inputs = Iterator[tuple[Tensor, Tensor | None]]
"""The first two fields of each step's `StudentBatch`."""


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
    keeps_frozen_layers = True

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
        if settings.optimizer == "adam":
            betas = settings.momentum, ADAM_BETA_2
            return torch.optim.Adam(groups, betas=betas, fused=True)
        return torch.optim.SGD(
            groups, momentum=settings.momentum, weight_decay=settings.weight_decay, fused=True
        )

    def plan(self, task: Task, logits: Tensor) -> EpisodePlan:
        """Choose what to train on, given the teacher's `logits` [base image, class]."""
        return EpisodePlan(np.arange(len(logits)))

    def mix_fields(
        self, task: Task, logits: Tensor, base_rows: np.ndarray, classes: np.ndarray
    ) -> Iterable[dict[str, Tensor]]:
        """The last fields of each step's batch. `base_rows` and `classes` are [step, image]."""
        return repeat({}, len(classes))

    def extra_loss(self, features: Tensor, logits: Tensor, batch: StudentBatch) -> Tensor | float:
        """`features` are those of the whole batch, and `logits` leave out its extra images."""
        return 0.0

    def start(self, task: Task) -> Schedule:
        assert task.teacher
        if self.settings.student.from_teacher:
            weight, bias = task.teacher.weight, task.teacher.bias
        else:
            weight = task.initial_weights("weight", *self.head.weight.shape)
            bias = task.initial_weights("bias", task.ways)
        self.head.weight.copy_(weight[0])
        self.head.bias.copy_(bias[0])
        self.student.train(self.settings.student.batch_statistics)
        freeze(self.frozen)
        return self._schedule(task)

    def _schedule(self, task: Task) -> Schedule:
        assert task.teacher and task.base
        settings, random = self.settings.student, task.rng.generator("student")
        base, base_activations = task.base, None
        if settings.cache:
            base, base_activations = self.front.base_sample(base, settings.cached_base, task.rng)
        logits = pseudolabel(task.teacher, base)[0].T
        task = replace(task, base=base)
        plan, repeated = self.plan(task, logits), support_copies(task, self.settings)

        steps = settings.steps
        base_rows = shuffled_batches(plan.base_rows, steps, settings.base_batch, random)
        copies = shuffled_batches(np.arange(len(repeated)), steps, settings.support_batch, random)
        if base_activations:
            inputs = self._activations(
                task, base_activations, base_rows, plan.extra_rows, copies, random
            )
        else:
            inputs = self._images(task, base_rows, plan.extra_rows, repeated[copies], random)
        # Everything that the steps need goes to the device at once, so that no step waits.
        classes = task.classes[repeated[copies]]
        targets = zip(
            logits[task.tensor(base_rows)], task.tensor(classes), task.tensor(copies), strict=True
        )
        mixes = self.mix_fields(task, logits, base_rows, classes)
        batches = (
            StudentBatch(*step_inputs, *step_targets, **step_mixes)
            for step_inputs, step_targets, step_mixes in zip(inputs, targets, mixes, strict=True)
        )
        return Schedule(steps, batches)

    def _images(
        self,
        task: Task,
        base_rows: np.ndarray,
        extra_rows: np.ndarray,
        support_rows: np.ndarray,
        random: np.random.Generator,
    ) -> Inputs:
        """The published way: each step augments its images anew. Rows are [step, image]."""
        assert task.base and task.base.images and task.images is not None
        resized, bank = self.student.resized, task.base.images
        support = resized(task.images[0])
        extra = resized(bank.take(extra_rows)) if len(extra_rows) else support[:0]
        batch_size = base_rows.shape[1] + support_rows.shape[1] + len(extra)
        draws = task.tensor(random.random((len(base_rows), batch_size, DRAWS), np.float32))
        steps = zip(bank.batches(base_rows), task.tensor(support_rows), draws, strict=True)
        for base, rows, step_draws in steps:
            yield torch.cat([resized(base), support[rows], extra]), step_draws

    def _activations(
        self,
        task: Task,
        base: Lookup,
        base_rows: np.ndarray,
        extra_rows: np.ndarray,
        copies: np.ndarray,
        random: np.random.Generator,
    ) -> Inputs:
        """Each support copy has a few fixed augmentations, which the steps take in turn."""
        assert task.images is not None
        if not len(copies):  # There are no steps.
            return
        images, repeated = task.images[0], support_copies(task, self.settings)
        versions = self.settings.student.cached_support // len(repeated)
        turns = np.arange(len(copies))[:, None] % max(versions, 1)
        # Only what some step takes is computed, since a large support set outlasts the steps.
        needed, places = np.unique(turns * len(repeated) + copies, return_inverse=True)
        image_rows = task.tensor(repeated[needed % len(repeated)])
        draws = task.tensor(random.random((len(needed), DRAWS), np.float32))

        @torch.no_grad()
        def compute(rows: Tensor) -> Tensor:
            if not versions:
                return self.front.of(images[image_rows[rows]])
            return self.front.network.front(self._augmented(images[image_rows[rows]], draws[rows]))

        support = self.front.lookup(len(needed), compute)
        extra = [base(task.tensor(extra_rows))] if len(extra_rows) else []
        for rows, support_rows in zip(task.tensor(base_rows), task.tensor(places), strict=True):
            yield torch.cat([base(rows), support(support_rows), *extra]), None

    def _augmented(self, images: Tensor, draws: Tensor) -> Tensor:
        pixels = self.student.pixels(images)
        return augment(pixels, draws, self.settings.augment, self.student.spec.size)

    def forward(self, *tensors: Any) -> Tensor:
        batch, settings = StudentBatch(*tensors), self.settings.student
        if batch.draws is None:
            features = self.front.network.back(batch.inputs)
        else:
            features = self.student(self._augmented(batch.inputs, batch.draws))
        base_count = len(batch.teacher_logits)
        logits = self.head(l2_normalize(features[: base_count + len(batch.labels)]))
        return (
            distillation(logits[:base_count], batch.teacher_logits, settings.temperature)
            + settings.support_weight * F.cross_entropy(logits[base_count:], batch.labels)
            + self.extra_loss(features, logits, batch)
        )

    def rate(self, done: float) -> float:
        return 1 - done if self.settings.student.decay else 1.0

    def finish(self, task: Task) -> LinearHead:
        return LinearHead(self.head.weight[None].clone(), self.head.bias[None].clone())
