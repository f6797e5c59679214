"""The one training loop. Step s of epoch e depends only on the state before it, the seed, e and s."""

import math
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn

from fslcli.data.augment import DRAWS, augment
from fslcli.data.bank import ImageBank
from fslcli.data.rng import EpisodeRng
from fslcli.errors import UserError
from fslcli.models.encoder import Encoder
from fslcli.recipes import RECIPES
from fslcli.recipes.muon import Muon
from fslcli.recipes.recipe import Batch, Recipe
from fslcli.runtime import distributed
from fslcli.runtime.device import Runtime
from fslcli.runtime.train_step import TrainStep
from fslcli.settings.pretraining import PretrainSettings

WARM_UP, DIVERGED_LOSS = 0.15, 1000


def rate_share(settings: PretrainSettings, done: float, step: float) -> float:
    """The learning rate as a share of its peak. `done` and one `step` are shares of the run."""
    if settings.schedule == "triangle":
        return min((done + step) / WARM_UP, (1 - done) / (1 - WARM_UP))
    return 0.1 ** sum(done + step / 2 > share for share in settings.decay_after)


class PretrainLoss(nn.Module):
    """A step's loss, as one module for DDP to wrap."""

    def __init__(self, recipe: Recipe, teacher: Recipe | None) -> None:
        super().__init__()
        self.recipe = recipe.train()
        self.teacher = teacher.eval().requires_grad_(False) if teacher else None

    def forward(
        self, images: Tensor, labels: Tensor, rows: Tensor, draws: Tensor, size: int, variant: int
    ) -> Tensor:
        encoder, settings = self.recipe.encoder, self.recipe.settings
        pixels = augment(
            encoder.pixels(images), draws[:, :DRAWS], settings.augment, encoder.spec.size, size
        )
        batch = Batch(pixels, labels, rows, draws[:, DRAWS:], variant)
        outputs = self.recipe.predict(batch)
        loss = self.recipe.loss(outputs, batch)
        if self.teacher:
            loss = loss.lerp(
                self.recipe.imitation(outputs, self.teacher.predict(batch)), settings.distill.weight
            )
        return loss


class Training:
    def __init__(
        self, settings: PretrainSettings, images: ImageBank, labels: np.ndarray, runtime: Runtime
    ) -> None:
        self.settings, self.images, self.labels, self.runtime = settings, images, labels, runtime
        self.epochs = settings.epochs * (settings.distill.generations + 1)
        self.epoch = self.step = 0
        self.curve: list[dict[str, float]] = []
        self.images_per_generation = self.images_before(settings.epochs)
        self._start_generation(0, None)

    @property
    def encoder(self) -> Encoder:
        return self.pretrain_loss.recipe.encoder

    def shape_of(self, epoch: int) -> tuple[int, int]:
        """An epoch's number of steps, and its batch size over all processes."""
        count = min(self.settings.epoch_images or len(self.images), len(self.images))
        batch = min(
            RECIPES[self.settings.recipe].phase(self.settings, epoch % self.settings.epochs)[1],
            count,
        )
        if batch < 2 * distributed.world_size():
            raise UserError(
                f"A batch of {batch} images is too small for {distributed.world_size()} processes. Raise batch."
            )
        batch -= batch % distributed.world_size()
        return count // batch, batch

    def images_before(self, epoch: int) -> int:
        """The number of images that the epochs before this one train on."""
        return sum(math.prod(self.shape_of(earlier)) for earlier in range(epoch))

    @property
    def images_seen(self) -> int:
        return self.images_before(self.epoch) + self.step * self.shape_of(self.epoch)[1]

    def cost_of_first(self, images: float) -> float:
        """The cost of the run's first images, in full-size images. One of half the side costs a third."""
        generations, rest = divmod(images, self.images_per_generation)
        half_size = self.settings.half_size_share * self.images_per_generation
        return images - 2 / 3 * (generations * half_size + min(rest, half_size))

    def run(self, validate: Callable[[Encoder], dict[str, float]]) -> Iterator[int]:
        """Train to the end, yielding each step's number of images. The state may be saved at any yield."""
        while self.epoch < self.epochs:
            generation, epoch = divmod(self.epoch, self.settings.epochs)
            if generation != self.generation:
                self._start_generation(generation, self.pretrain_loss.recipe)
            if (phase := self.pretrain_loss.recipe.phase(self.settings, epoch)[0]) != self.phase:
                self._start_phase(phase)
            yield from self._run_epoch(epoch)

            loss = distributed.all_gather(self.train_step.loss_sum[None]).mean().item() / self.step
            if not math.isfinite(loss) or loss > DIVERGED_LOSS:
                raise UserError(
                    f"The loss diverged in epoch {self.epoch + 1} ({loss:.3g}). Lower the setting lr."
                )
            self.train_step.loss_sum.zero_()
            scores = validate(self.encoder.eval())
            self.encoder.train()
            self.curve.append({"generation": generation, "loss": loss, **scores})
            self.epoch, self.step = self.epoch + 1, 0
            yield 0

    def _run_epoch(self, epoch: int) -> Iterator[int]:
        settings, recipe, device = self.settings, self.pretrain_loss.recipe, self.runtime.device
        rng = EpisodeRng(settings.seed, range(self.epoch, self.epoch + 1))
        steps, batch = self.shape_of(self.epoch)
        own = np.s_[self.step :, distributed.rank() :: distributed.world_size()]
        random = rng.generator("batches")
        rows = (
            random.permutation(len(self.images))[: steps * batch].reshape(steps, batch)[own].copy()
        )
        draws = random.random((steps, batch, DRAWS + recipe.draws), np.float32)[own].copy()
        variants = [recipe.variant(self.phase, random) for _ in range(steps)]
        seeds = random.integers(2**62, size=steps) + distributed.rank()

        columns = (
            torch.as_tensor(each, device=device) for each in (self.labels[rows], rows, draws)
        )
        for tensors in zip(self.images.batches(rows), *columns, strict=True):
            done = (epoch + self.step / steps) / settings.epochs
            size = settings.backbone.size // (2 if done < settings.half_size_share else 1)
            self.train_step.set_rate(rate_share(settings, done, 1 / (steps * settings.epochs)))
            self.runtime.seed(int(seeds[self.step]))
            self.train_step.step(*tensors, size, variants[self.step])
            self.step += 1
            yield batch

    def _new_recipe(self, generation: int) -> Recipe:
        self.runtime.seed(
            EpisodeRng(self.settings.seed, range(generation, generation + 1)).integer("weights")
        )
        encoder, classes = Encoder(self.settings.backbone, self.runtime), int(self.labels.max()) + 1
        return RECIPES[self.settings.recipe](encoder, classes, len(self.images), self.settings).to(
            self.runtime.device
        )

    def _start_generation(self, generation: int, teacher: Recipe | None) -> None:
        self.generation, self.pretrain_loss = (
            generation,
            PretrainLoss(self._new_recipe(generation), teacher),
        )
        self.loss: Callable[..., Tensor] = self.pretrain_loss
        if distributed.world_size() > 1:
            group = distributed.tensor_group(self.runtime.device.type)
            self.loss = nn.parallel.DistributedDataParallel(self.pretrain_loss, process_group=group)
        self._start_phase(0)

    def _start_phase(self, phase: int) -> None:
        settings, parameters = self.settings, list(self.pretrain_loss.recipe.parameters())
        optimizers: list[torch.optim.Optimizer] = []
        if settings.optimizer == "muon":
            optimizers.append(
                Muon([each for each in parameters if each.ndim == 4], settings.muon_lr)
            )
            parameters = [each for each in parameters if each.ndim != 4]
        common: dict[str, Any] = {
            "lr": settings.lr,
            "weight_decay": settings.weight_decay,
            "fused": True,
        }
        if settings.optimizer == "adam":
            optimizers.append(torch.optim.Adam(parameters, capturable=self.runtime.cuda, **common))
        else:
            nesterov = settings.nesterov and settings.momentum > 0
            optimizers.append(
                torch.optim.SGD(parameters, momentum=settings.momentum, nesterov=nesterov, **common)
            )
        self.phase, self.train_step = (
            phase,
            TrainStep(self.loss, optimizers, self.runtime, graphs=distributed.world_size() == 1),
        )

    def _tensors(self) -> dict[str, Tensor]:
        """Unlike a state_dict, this has the buffers that a backbone file leaves out."""
        return {
            name: each.detach()
            for name, each in chain(
                self.pretrain_loss.named_parameters(), self.pretrain_loss.named_buffers()
            )
        }

    def save(self, file: IO[bytes]) -> None:
        torch.save(self.state_dict(), file)

    def load(self, path: Path) -> None:
        self.load_state_dict(torch.load(path, "cpu", weights_only=True))

    def state_dict(self) -> dict[str, Any]:
        position = {
            name: getattr(self, name) for name in ("epoch", "step", "curve", "generation", "phase")
        }
        return position | {"tensors": self._tensors(), "descent": self.train_step.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.epoch, self.step, self.curve = saved["epoch"], saved["step"], saved["curve"]
        if saved["generation"]:
            self._start_generation(saved["generation"], self.pretrain_loss.recipe)
        self._start_phase(saved["phase"])
        for name, tensor in self._tensors().items():
            tensor.copy_(saved["tensors"][name])
        self.train_step.load_state_dict(saved["descent"])
