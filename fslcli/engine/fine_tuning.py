"""The one fine-tuning loop, and what it asks of a method."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fslcli.engine.activations import ActivationCache, FrozenLayers
from fslcli.engine.head import LinearHead
from fslcli.engine.samples import Samples
from fslcli.engine.task import Task
from fslcli.errors import UserError
from fslcli.models.dropout import RandomLayer, use_in_compiled_steps
from fslcli.models.encoder import Encoder
from fslcli.models.merging import merged
from fslcli.models.split import named_weight_layers, split_before_trained_layers
from fslcli.runtime.device import mkl_is_slow
from fslcli.runtime.memory import advise_if_out_of_memory
from fslcli.runtime.threads import stop_if_cancelled
from fslcli.runtime.train_step import TrainStep

CAPTURE_STEPS = 32
"""Enough for a GPU to capture the step of a short last batch too, in epochs of up to 8 steps."""
IMAGES_IN_MEMORY = 4096
MERGE_TOLERANCE = 0.03
"""Merged weights round differently, by up to this share of the features in 16 bits."""
WEIGHT_COPIES = 4
"""A worker holds the weights, their gradients and momenta, and a copy in the kernels' form."""
DIVERGED_GROWTH = 10
"""Training has diverged if the weights' norm grew by this factor.

The loss alone would not show it: on normalised features, it stays finite whatever the weights.
"""


class Schedule(NamedTuple):
    """An episode's training steps."""

    steps: int
    batches: Iterable[tuple[Tensor | None, ...]]
    """For each step, the arguments of `Objective.forward`."""


class EpisodeNeeds(NamedTuple):
    steps: int
    memory: int
    """An estimate of a worker's peak, in bytes."""
    global_rng: bool
    """The step draws from torch's global generator, which threads cannot share."""


class Objective(nn.Module):
    """A fine-tuning method: its head, batches and loss.

    One object serves every episode. Before each, the loop returns all of its parameters, buffers,
    layers and hooks to what they were when `optimizer` returned. Change tensors in place, since a
    CUDA graph that was captured in one episode is replayed in the next.
    """

    rate_setting = "the learning rate"
    """The setting to lower if training diverges."""
    batch_setting = "the batch size"
    """The setting to lower if memory runs out."""
    keeps_frozen_layers = False
    """No episode changes what the frozen layers give, so the queries may go through `front`."""
    front: FrozenLayers
    """The student's frozen layers. The loop sets this after it has called `optimizer`."""

    def __init__(self, student: Encoder, ways: int, settings: Any) -> None:
        super().__init__()
        self.student, self.settings = student, settings

    def optimizer(self) -> torch.optim.Optimizer:
        """Freeze what is not trained, and return an optimiser for the rest."""
        raise NotImplementedError

    @staticmethod
    def fit_probes(episodes: Task, settings: Any) -> Sequence[Any]:
        """Optionally fit, for many episodes at once, whatever needs only their features.

        An episode's result comes back as `task.probe`.
        """
        return [None] * episodes.episode_count

    def start(self, task: Task) -> Schedule:
        """Initialise the head for an episode, and set the student's training mode."""
        raise NotImplementedError

    def shuffled_support(self, task: Task, epochs: int, batch: int) -> Schedule:
        """Batches of the unaugmented support images' activations from `front`, and their labels."""
        assert task.images is not None
        images, labels = task.images[0], task.tensor(task.classes)
        draws = task.rng.generator("fine-tuning").random((epochs, len(labels)))
        orders = task.tensor(draws.argsort(1))
        activations = self.front.lookup(len(images), lambda rows: self.front.of(images[rows]))
        steps = (rows for order in orders for rows in order.split(batch))
        batches = ((activations(rows), labels[rows]) for rows in steps)
        return Schedule(epochs * math.ceil(len(labels) / batch), batches)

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
        if views > 1 or self.front.network.cut is None or not self.keeps_frozen_layers:
            return self.student.embed(images, views)
        with torch.no_grad():
            batches = images.split(self.student.batch_size)
            return torch.cat([self.front.network.back(self.front.of(batch)) for batch in batches])

    def mixed_features(self, task: Task, tuned_support: Tensor) -> tuple[Tensor, Tensor]:
        """For plots: any mixes that the episode trained on, before and after fine-tuning."""
        return tuned_support[:0], tuned_support[:0]


@dataclass(frozen=True)
class FineTunedNetwork:
    """The predictor of one episode of fine-tuning."""

    objective: Objective
    head: LinearHead
    pretrained: Encoder

    def features(self, samples: Samples) -> Tensor:
        """[1, sample, feature], from the fine-tuned backbone."""
        starts = range(0, samples.rows.shape[1], IMAGES_IN_MEMORY)
        parts = (samples[start : start + IMAGES_IN_MEMORY].images[0] for start in starts)
        return torch.cat([self.objective.embed(part, samples.bank.views) for part in parts])[None]

    def plain_encoder(self, samples: Samples) -> Encoder:
        """The tuned network in the pretrained one's form, as checked on some of these samples."""
        plain, images = merged(self.objective.student, self.pretrained), samples[:8].images[0]
        tuned = self.objective.embed(images)
        if (plain.embed(images) - tuned).norm() > MERGE_TOLERANCE * tuned.norm():
            raise UserError(
                "A classifier file holds the backbone's own layers, and this method's features "
                "cannot be had from those. It runs only on episodes, as in `fsl benchmark`."
            )
        return plain

    def scores(self, queries: Samples) -> Tensor:
        return self.head(self.features(queries))


def weight_layers(student: Encoder) -> list[nn.Conv2d | nn.Linear]:
    return list(named_weight_layers(student).values())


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


def _unfuse_attention(student: Encoder) -> None:
    """Have timm's trained attention layers use plain products. torch's fused kernel calls MKL."""
    for module in student.modules():
        is_trained = any(parameter.requires_grad for parameter in module.parameters())
        if is_trained and hasattr(module, "fused_attn"):
            vars(module)["fused_attn"] = False


class InitialState:
    """Every tensor that an episode can change, and every place where it can attach another."""

    PLACES = "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"

    def __init__(
        self,
        roots: list[nn.Module],
        optimizer: torch.optim.Optimizer,
        originals: dict[Tensor, Tensor],
    ) -> None:
        """`originals` has the pretrained tensors by their copies. They spare a further copy."""
        whole = nn.ModuleList(roots)
        places = (vars(module)[name] for module in whole.modules() for name in self.PLACES)
        self.places = [(place, dict(place)) for place in places]
        trained = (tensor for group in optimizer.param_groups for tensor in group["params"])
        self.tensors = list(dict.fromkeys([*whole.parameters(), *whole.buffers(), *trained]))
        self.values = [
            originals[tensor]
            if tensor in originals and not tensor.is_meta and torch.equal(tensor, originals[tensor])
            else tensor.detach().clone()
            for tensor in self.tensors
        ]

    def restore(self) -> None:
        for place, content in self.places:
            if [*map(id, place.values())] != [*map(id, content.values())]:
                place.clear()
                place.update(content)
        torch._foreach_copy_(self.tensors, self.values)


class FineTuner:
    """Fine-tunes a copy of the backbone, starting each episode from the pretrained weights."""

    def __init__(
        self,
        objective: type[Objective],
        encoder: Encoder,
        ways: int,
        settings: Any,
        cache: ActivationCache | None = None,
    ) -> None:
        copies: dict[int, Any] = {}
        self.student, self.runtime = copy.deepcopy(encoder, copies), encoder.runtime
        with self.runtime.seeded(0):
            self.objective = objective(self.student, ways, settings).to(self.runtime.device)
            optimizer = self.objective.optimizer()
        self.student.eval()  # A new layer starts in training mode.
        for group in optimizer.param_groups:
            if "capturable" in group:  # Otherwise Adam counts its steps on the host.
                group["capturable"] = self.runtime.replays_graphs
        if not self.runtime.cuda and mkl_is_slow():
            _unfuse_attention(self.student)
        network = split_before_trained_layers(self.student)
        self.objective.front = FrozenLayers(network, cache or ActivationCache())

        self.generator, self.seeds_global_rng = torch.Generator(self.runtime.device), True
        for module in self.student.modules():
            if isinstance(module, RandomLayer):
                module.generator = self.generator
        self.train_step = TrainStep(
            self.objective,
            [optimizer],
            self.runtime,
            grow_loss_scale=False,
            generator=self.generator,
        )
        originals = {copies[id(own)]: own for own in (*encoder.parameters(), *encoder.buffers())}
        self.initial = InitialState([self.objective, network.back], optimizer, originals)
        self.pretrained_norm = _norm(self.student)

    @torch.no_grad()
    def _start(self, task: Task) -> Schedule:
        self.initial.restore()
        self.train_step.reset()
        use_in_compiled_steps(self.generator.manual_seed(task.rng.integer("dropout")))
        return self.objective.start(task)

    def _explaining_memory_errors(self) -> AbstractContextManager[None]:
        return advise_if_out_of_memory(
            f"Lower {self.objective.batch_setting} with --set. That changes the result, so fsl "
            "does not do it by itself."
        )

    def trial(self, task: Task) -> EpisodeNeeds:
        """Measure the forward pass of an episode's first step."""
        saved_bytes: list[int] = []
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: saved_bytes.append(tensor.nbytes), lambda nothing: nothing
        )
        with self._explaining_memory_errors(), self.runtime.seeded(0):
            before = self.runtime.rng_state()
            schedule = self._start(task)
            for batch in islice(schedule.batches, 1):
                with torch.enable_grad(), hooks:
                    self.objective(*batch)
            global_rng = not torch.equal(before, self.runtime.rng_state())
        weight_bytes = sum(parameter.nbytes for parameter in self.student.parameters())
        return EpisodeNeeds(
            schedule.steps, sum(saved_bytes) + WEIGHT_COPIES * weight_bytes, global_rng
        )

    def prepare_for_threads(self, task: Task) -> None:
        """Do now what cannot be done beside other threads' episodes."""
        self.seeds_global_rng = False
        if self.train_step.graphed:
            with self._explaining_memory_errors():
                self.train(task, most_steps=CAPTURE_STEPS)
            self.train_step.graphed.may_capture = False
        self.runtime.wait()

    def train(
        self,
        task: Task,
        advance: Callable[[float], None] = lambda share: None,
        most_steps: int | None = None,
    ) -> None:
        """Take an episode's steps. `advance` is called with each one's share of the episode."""
        seed = task.rng.integer("dropout")
        seeding = self.runtime.seeded(seed) if self.seeds_global_rng else nullcontext()
        with seeding, torch.enable_grad():
            steps, batches = self._start(task)
            for step, batch in enumerate(islice(batches, most_steps)):
                stop_if_cancelled()
                self.train_step.set_rate(self.objective.rate(step / steps))
                self.train_step.step(*batch)
                advance(1 / steps)
        self.student.eval()

    def fit(self, task: Task, advance: Callable[[float], None] = lambda share: None) -> LinearHead:
        """The episode's head, for features from `objective.embed` until the next episode."""
        with self._explaining_memory_errors():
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
    return nn.utils.get_total_norm(encoder.parameters())
