"""A features file on the device, and methods run on its episodes."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fslcli.data.bank import ImageBank
from fslcli.data.chance import Chance
from fslcli.data.episodes import Episodes, Sampler
from fslcli.errors import UserError
from fslcli.methods import Method
from fslcli.methods.fine_tuning import FineTuner
from fslcli.methods.task import Base, Head, Task
from fslcli.methods.teacher import from_arrays
from fslcli.models.encoder import Encoder
from fslcli.settings.methods import MethodSettings
from fslcli.stages.chunks import Chunk
from fslcli.stages.episodic import evaluated_split
from fslcli.stages.run import Run
from fslcli.store import backbones
from fslcli.store.features import FeatureSplit, SplitImages
from fslcli.store.hdf5 import File

CHUNK_VALUES, CHUNK_WORK, QUERY_VALUES = 2**24, 2**36, 2**20
"""On a CPU: the values that a chunk holds, the operations that it takes, and the query values scored at once."""
CUDA_FACTOR = 16
MOST_LANES = 4
"""More would wait for the interpreter's lock."""


class Evaluation:
    """The episodes of one features file. Whatever is costly is loaded when first needed."""

    def __init__(self, run: Run, features: File, settings: MethodSettings, labels: File | None = None) -> None:
        self.run, self.file, self.settings, self.labels_file = run, features, settings, labels
        self.split = evaluated_split(features, settings)
        self.sampler = Sampler(self.split.labels, self.split.classes, settings.episode)
        self.runtime = run.runtime()
        self.scale = CUDA_FACTOR if self.runtime.cuda else 1
        self.features = self.tensor(self.split.features)
        self._transformed: Tensor | None = None

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.runtime.device)

    @cached_property
    def base(self) -> Base | None:
        split = FeatureSplit(self.file, "base")
        if not split.exists:
            return None
        if split.features.shape[1] != self.features.shape[1]:
            raise UserError(f"{self.file.path}: the base and {self.split.name} features differ in length.")
        return Base(self.tensor(split.features), split.labels)

    @cached_property
    def encoder(self) -> Encoder:
        return backbones.load_encoder(self.run.workspace.input_of(self.file, "backbone"), self.runtime)

    @cached_property
    def images(self) -> SplitImages:
        return self.split.images(self.run.workspace)

    def gather(self, features: Tensor, rows: np.ndarray) -> Tensor:
        return features.index_select(0, self.tensor(rows.ravel())).view(*rows.shape, -1)

    def task(self, numbers: range, episodes: Episodes) -> Task:
        teacher = from_arrays(self.labels_file.read, numbers, self.runtime.device) if self.labels_file else None
        query = self.gather(self.features, episodes.query) if self.settings.transductive else None
        chance = Chance(self.settings.episode.seed, numbers)
        return Task(
            self.gather(self.features, episodes.support),
            self.sampler.support_classes,
            chance,
            self.base,
            teacher,
            query,
        )

    def score(self, head: Head, query: np.ndarray) -> Tensor:
        """Logits of the query rows [episode, query], a cache's worth at a time."""
        block = max(1, self.scale * QUERY_VALUES // (query.shape[1] * self.features.shape[1]))
        if self._transformed is None:  # Once for the split, rather than for each episode's copy of its rows.
            self._transformed = head.transform(self.features)
        parts = (slice(start, start + block) for start in range(0, len(query), block))
        return torch.cat([head[part].score(self.gather(self._transformed, query[part])) for part in parts])

    def outcome(self, numbers: range, episodes: Episodes, logits: Tensor) -> Chunk:
        best, chosen = logits.max(2)
        if not (finite := best.isfinite().all(1)).all():
            raise UserError(
                f"Episode {numbers[int(finite.int().argmin())]} gave scores that are NaN or infinite. "
                "Lower the method's learning rate with --set (--show-config lists them), or try --precision float32."
            )
        predicted = np.take_along_axis(episodes.classes, chosen.cpu().numpy(), axis=1).astype(np.int32)
        truth = self.split.labels[episodes.query].astype(np.int32)
        rows = {"support": episodes.support.astype(np.int32), "query": episodes.query.astype(np.int32)}
        chunk = rows | {"predicted": predicted, "truth": truth, "correct": (predicted == truth).mean(1)}
        if self.labels_file:  # The teacher is part of the method's cost.
            chunk["seconds"] = self.labels_file.read("seconds", slice(numbers.start, numbers.stop))
        return chunk


class Probing(Evaluation):
    @property
    def chunk_size(self) -> int:
        values, work = self.settings.cost(self.features.shape[1])
        return max(1, self.scale * min(CHUNK_VALUES // values, self.scale * CHUNK_WORK // max(work, 1), 8192))

    @property
    def lanes(self) -> int:
        """A probe's operations are too small for all of a CPU's threads, and its sampling runs on one."""
        return 1 if self.runtime.cuda else min(torch.get_num_threads(), MOST_LANES)

    @torch.no_grad()
    def compute(self, fit: Callable[..., Head], numbers: range, advance: Callable[[float], None]) -> Chunk:
        episodes = self.sampler.draw(numbers)
        head = fit(self.task(numbers, episodes), self.settings)
        chunk = self.outcome(numbers, episodes, self.score(head, episodes.query))
        advance(len(numbers))
        return chunk


class Tuning(Evaluation):
    def __init__(self, run: Run, features: File, settings: MethodSettings, labels: File | None, method: Method) -> None:
        super().__init__(run, features, settings, labels)
        if labels and self.base:
            self.base.images = ImageBank(
                FeatureSplit(features, "base").images(run.workspace).stored, self.runtime.device
            )
        self.tuner = FineTuner(method.load(), self.encoder, settings.episode.way, settings)

    def fit(self, number: int, advance: Callable[[float], None]) -> tuple[Episodes, Task, Head]:
        numbers = range(number, number + 1)
        episodes = self.sampler.draw(numbers)
        images = self.tensor(self.images[episodes.support[0]])
        task = replace(self.task(numbers, episodes), images=images, query=None)
        return episodes, task, self.tuner.fit(task, advance)

    def tuned_features(self, rows: np.ndarray) -> Tensor:
        return self.tuner.objective.embed(self.tensor(self.images[rows]), self.file.about.get("views", 1))

    def compute(self, numbers: range, advance: Callable[[float], None]) -> Chunk:
        [number] = numbers
        episodes, _, head = self.fit(number, advance)
        return self.outcome(numbers, episodes, head(self.tuned_features(episodes.query[0])[None]))
