"""The one fine-tuning loop, and what it asks of a method."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fslcli.engine.head import LinearHead
from fslcli.engine.samples import Samples
from fslcli.engine.task import Task
from fslcli.errors import UserError
from fslcli.models.encoder import Encoder
from fslcli.runtime.memory import advise_if_out_of_memory
from fslcli.runtime.train_step import TrainStep

DIVERGED_GROWTH = 10
"""Training has diverged if the weights' norm grew by this factor.

The loss alone would not show it: on normalised features, it stays finite whatever the weights.
"""


class Schedule(NamedTuple):
    """An episode's training steps."""

    steps: int
    batches: Iterable[tuple[Tensor | None, ...]]
    """For each step, the arguments of `Objective.forward`."""


class Objective(nn.Module):
    """A fine-tuning method: its head, batches and loss.

    One object serves every episode. Change its tensors in place, since a CUDA graph that was
    captured in one episode is replayed in the next.
    """

    rate_setting: str
    """The setting to lower if training diverges."""
    batch_setting: str
    """The setting to lower if memory runs out."""

    def __init__(self, student: Encoder, ways: int, settings: Any) -> None:
        super().__init__()
        self.student, self.settings = student, settings

    def optimizer(self) -> torch.optim.Optimizer:
        """Freeze what is not trained, and return an optimiser for the rest."""
        raise NotImplementedError

    def prefit(self, episodes: Task) -> None:
        """Optionally fit, for many coming episodes at once, whatever needs only their features."""

    def start(self, task: Task) -> Schedule:
        """Initialise the head for an episode, and set the student's training mode."""
        raise NotImplementedError

    def forward(self, *batch: Any) -> Tensor:
        """A step's loss. A tensor that is replaced between episodes must come in the batch."""
        raise NotImplementedError

    def rate(self, done: float) -> float:
        """The learning rate as a share of its peak, when this share of the steps is done."""
        return 1.0

    def finish(self, task: Task) -> LinearHead:
        """The episode's head, once every step is taken."""
        raise NotImplementedError

    def embed(self, images: Tensor, views: int = 1) -> Tensor:
        """The tuned features of uint8 images."""
        return self.student.embed(images, views)

    def mixed_features(self, task: Task, tuned_support: Tensor) -> tuple[Tensor, Tensor]:
        """For plots: any mixes that the episode trained on, before and after fine-tuning."""
        return tuned_support[:0], tuned_support[:0]


@dataclass(frozen=True)
class FineTunedNetwork:
    """The predictor of one episode of fine-tuning."""

    objective: Objective
    head: LinearHead

    def features(self, samples: Samples) -> Tensor:
        """[1, sample, feature], from the fine-tuned backbone."""
        return self.objective.embed(samples.images[0], samples.bank.views)[None]

    def scores(self, queries: Samples) -> Tensor:
        return self.head(self.features(queries))


def weight_layers(student: Encoder) -> list[nn.Conv2d | nn.Linear]:
    """The convolutions and, in a network that has them, the linear layers."""
    return [
        module for module in student.network.modules() if isinstance(module, nn.Conv2d | nn.Linear)
    ]


def early_modules(student: Encoder, share: float) -> list[nn.Module]:
    """The modules at the input end that hold this share of the weight layers."""
    modules, layers = list(student.network.modules()), weight_layers(student)
    count = int(share * len(layers))
    return modules[: modules.index(layers[count])] if count else []


def freeze(modules: Iterable[nn.Module]) -> None:
    """Freeze these modules' own parameters and statistics, not their children's."""
    for module in modules:
        module.training = False
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(False)


class FineTuner:
    """Fine-tunes a copy of the backbone, starting each episode from the pretrained weights."""

    def __init__(
        self, objective: type[Objective], encoder: Encoder, ways: int, settings: Any
    ) -> None:
        self.student, self.runtime = copy.deepcopy(encoder), encoder.runtime
        self.pretrained = [*encoder.parameters(), *encoder.buffers()]
        self.tuned = [*self.student.parameters(), *self.student.buffers()]
        with self.runtime.seeded(0):
            self.objective = objective(self.student, ways, settings).to(self.runtime.device)
        self.train_step = TrainStep(
            self.objective, [self.objective.optimizer()], self.runtime, grow_loss_scale=False
        )
        self.pretrained_norm = _norm(encoder)

    def train(self, task: Task, advance: Callable[[float], None] = lambda share: None) -> None:
        """Take an episode's steps. `advance` is called with each one's share of the episode."""
        with torch.no_grad():
            for tuned, pretrained in zip(self.tuned, self.pretrained, strict=True):
                tuned.copy_(pretrained)
            self.train_step.reset()
            steps, batches = self.objective.start(task)
        with self.runtime.seeded(task.rng.integer("dropout")), torch.enable_grad():
            for step, batch in enumerate(batches):
                self.train_step.set_rate(self.objective.rate(step / steps))
                self.train_step.step(*batch)
                advance(1 / steps)
        self.student.eval()

    def fit(self, task: Task, advance: Callable[[float], None] = lambda share: None) -> LinearHead:
        """The episode's head, for features from `objective.embed` until the next episode."""
        with advise_if_out_of_memory(
            f"Lower {self.objective.batch_setting} with --set. That changes the result, so fsl "
            "does not do it by itself."
        ):
            self.train(task, advance)
        is_bounded = _norm(self.student) < DIVERGED_GROWTH * self.pretrained_norm
        if not (self.train_step.loss_sum.isfinite() & is_bounded):
            raise UserError(
                f"Fine-tuning diverged in episode {task.rng.episodes[0]}. "
                f"Lower {self.objective.rate_setting} with --set."
            )
        with torch.no_grad():
            return self.objective.finish(task)


def _norm(encoder: Encoder) -> Tensor:
    return torch.stack([parameter.detach().norm() for parameter in encoder.parameters()]).norm()
