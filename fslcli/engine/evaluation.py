"""Running a method on a split's episodes, and scoring it on their queries."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from threading import Lock
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fslcli.data.sampling.episodes import Episodes, FixedSplitSampler, Sampler
from fslcli.data.sampling.varying_episodes import MAX_QUERIES_PER_CLASS, MAX_SUPPORT, VaryingSampler
from fslcli.engine import teacher
from fslcli.engine.estimator import inductive_scores
from fslcli.engine.head import LinearHead
from fslcli.engine.learner import Learner
from fslcli.engine.samples import Predictor
from fslcli.engine.task import Task
from fslcli.engine.task_builder import TaskBuilder
from fslcli.engine.workers import Workers, max_workers
from fslcli.errors import UserError
from fslcli.settings.episodes import PADDING
from fslcli.settings.methods import LabelSettings

CHUNK_VALUES, CHUNK_OPERATIONS, MAX_CHUNK_EPISODES = 2**24, 2**36, 8192
"""Limits on a probe's chunk of episodes on a CPU. An interruption loses the current chunk."""
CUDA_FACTOR = 16
"""On a GPU, a chunk may hold this many times the values, and its square times the operations."""
PROBE_BLOCK_EPISODES = 256
"""A fine-tuning method's probes are fitted for up to this many episodes at once."""
MAX_PROBE_WORKERS = 4
"""More threads would only wait for Python's interpreter lock."""
CHUNK_BASE_LOGITS = 2**25
VARYING_CHUNK_EPISODES = 8
"""Episodes of varying shape are fitted one by one, so a chunk is only what is saved together."""
PER_QUERY = "query", "predicted", "truth", "confidence"

Arrays = dict[str, np.ndarray]


class Evaluation:
    def __init__(
        self, learner: Learner, tasks: TaskBuilder, teachers: teacher.StoredTeachers | None = None
    ) -> None:
        self.learner, self.tasks, self.teachers = learner, tasks, teachers
        episode = learner.settings.episode
        split = tasks.split.labels, tasks.split.class_names
        self.sampler = (
            FixedSplitSampler(*split, tasks.split.parts, episode)
            if episode.fixed_split
            else (VaryingSampler if episode.varying else Sampler)(*split, episode)
        )
        self._workers: Workers | None = None
        self._probes: dict[int, Any] = {}
        self._probes_lock = Lock()

    @property
    def chunk_size(self) -> int:
        """How many episodes to give `run` at once."""
        if self.learner.method.fine_tunes:
            return 1
        if self.learner.settings.episode.varying:
            return VARYING_CHUNK_EPISODES
        return self._probes_at_once()

    def _probes_at_once(self) -> int:
        if self.learner.settings.episode.fixed_split:  # There are few episodes, and large ones.
            return 1
        scale = CUDA_FACTOR if self.tasks.device.type == "cuda" else 1
        values, operations = self.learner.settings.cost(self.tasks.split.features.shape[1])
        by_time = scale * CHUNK_OPERATIONS // max(operations, 1)
        return max(1, scale * min(CHUNK_VALUES // values, by_time, MAX_CHUNK_EPISODES))

    def start_workers(self, chunks: int) -> int:
        """Get ready for this many chunks, and say how many threads may call `run` at once."""
        device, episode = self.tasks.device, self.learner.settings.episode
        if not self.learner.method.fine_tunes:  # A probe alone cannot keep several cores busy.
            most = 1 if device.type == "cuda" else min(torch.get_num_threads(), MAX_PROBE_WORKERS)
            return max(1, min(most, chunks))
        # Rounding depends on a worker's number of cores, so a resumed run takes as many as before.
        episodes = chunks if device.type == "cuda" else episode.count
        if min(max_workers(device), episodes) <= 1 or episode.varying:
            return 1
        self._workers = Workers(self.learner, self.draw(range(1))[1], episodes)
        return self._workers.count

    def draw(self, numbers: range) -> tuple[Episodes, Task]:
        episodes = self.sampler.draw(numbers)
        task = self.tasks.task(
            numbers, episodes.support, episodes.support_classes, episodes.classes
        )
        if self.teachers:
            stored = teacher.from_arrays(self.teachers, numbers, self.tasks.device)
            task = replace(task, teacher=stored)
        if "queries" in self.learner.method.needs and self.learner.settings.queries_in_task:
            task = replace(task, query=self.tasks.samples(episodes.query).features)
        if self.learner.method.fine_tunes and not self.learner.settings.episode.varying:
            task = replace(task, probe=self._probe(numbers.start))
        return episodes, task

    def fit(
        self, task: Task, advance: Callable[[float], None], learner: Learner | None = None
    ) -> Predictor:
        if self.learner.settings.episode.varying:
            learner = self._learner_for(task)
        return (learner or self.learner).fit(task, advance)

    def _learner_for(self, task: Task) -> Learner:
        """A learner for one episode's shape, which evens out its classes only on request."""
        method = self.learner.method
        if not self.learner.settings.episode.oversample:
            method = replace(method, weighs_classes=True)
        settings, shot = self.learner.settings, round(len(task.classes) / task.ways)
        episode = settings.episode.model_copy(update={"way": task.ways, "shot": shot})
        return self.learner.sibling(method, settings.model_copy(update={"episode": episode}))

    @torch.no_grad()
    def _probe(self, number: int) -> Any:
        """Fit the probes of this episode and its neighbours, in about the time that one takes.

        Blocks start at multiples of their size and are always whole. So an episode's rounding
        does not depend on the episode count, on resuming, or on the number of processes.
        """
        with self._probes_lock:
            if number not in self._probes:
                size = min(self._probes_at_once(), PROBE_BLOCK_EPISODES)
                first = number - number % size
                block = range(first, first + size)
                drawn = self.sampler.draw(block)
                task = self.tasks.task(
                    block, drawn.support, drawn.support_classes, drawn.classes, with_images=False
                )
                probes = self.learner.method.load().fit_probes(task, self.learner.settings)
                self.learner.encoder.runtime.wait()  # Other workers read them on other streams.
                # A slower worker may still ask for one of the block before.
                earlier = {n: probe for n, probe in self._probes.items() if n >= first - size}
                self._probes = earlier | dict(zip(block, probes, strict=True))
            return self._probes[number]

    @torch.no_grad()
    def run(self, numbers: range, advance: Callable[[float], None]) -> Arrays:
        """The rows, predictions and true labels of these episodes."""
        if not isinstance(self.sampler, VaryingSampler):
            return self._run_batch(numbers, advance)
        singles = [self._run_batch(range(number, number + 1), advance) for number in numbers]
        return _padded(singles, self.sampler.max_ways)

    def _run_batch(self, numbers: range, advance: Callable[[float], None]) -> Arrays:
        with self._workers.idle_learner() if self._workers else nullcontext() as learner:
            episodes, task = self.draw(numbers)
            predictor = self.fit(task, advance, learner)
            queries = self.tasks.samples(episodes.query)
            method = self.learner.method
            if method.user_code and not method.is_transductive(self.learner.settings):
                scores = inductive_scores(predictor, queries, method.user_code.name)
            else:
                scores = predictor.scores(queries)
            return self.outcome(numbers, episodes, scores)

    def outcome(self, numbers: range, episodes: Episodes, logits: Tensor) -> Arrays:
        best, chosen = logits.max(2)
        finite = best.isfinite().all(1)
        if not finite.all():
            raise UserError(
                f"Episode {numbers[int(finite.int().argmin())]} gave scores that are NaN or "
                "infinite. Lower the method's learning rate with --set (--show-config lists the "
                "settings), or try --precision float32."
            )
        arrays = {
            "support": episodes.support,
            "query": episodes.query,
            "predicted": np.take_along_axis(episodes.classes, chosen.cpu().numpy(), axis=1),
            "truth": self.tasks.split.labels[episodes.query],
        }
        if self.learner.method.scores == "probabilities":
            confidence = best / logits.sum(2)
        else:
            confidence = 1 / (logits - best[..., None]).exp_().sum(2)
        whole_numbers = {name: array.astype(np.int32) for name, array in arrays.items()}
        return whole_numbers | {"confidence": confidence.half().cpu().numpy()}


def _padded(singles: list[Arrays], max_ways: int) -> Arrays:
    """Single episodes' arrays, stacked at the largest length that an episode can give them."""
    lengths = {
        "support": MAX_SUPPORT,
        **dict.fromkeys(PER_QUERY, max_ways * MAX_QUERIES_PER_CLASS),
        **dict.fromkeys(("episode_classes", "teacher/weight", "teacher/bias"), max_ways),
    }
    stacked = {}
    for name, first in singles[0].items():
        shape = len(singles), lengths.get(name, len(first[0])), *first.shape[2:]
        stacked[name] = np.full(shape, PADDING if first.dtype.kind == "i" else 0, first.dtype)
        for target, single in zip(stacked[name], singles, strict=True):
            target[: single[name].shape[1]] = single[name][0]
    return stacked


class TeacherEvaluation(Evaluation):
    """Also returns each episode's teacher, and the base images that pass its entropy filter."""

    @property
    def chunk_size(self) -> int:
        settings, base = self.learner.settings, self.tasks.base
        assert isinstance(settings, LabelSettings) and base
        if settings.episode.varying or settings.episode.fixed_split:
            return 1
        images = max(settings.teacher.rows, settings.episode.way * settings.episode.shot)
        by_time = 16 * self.learner.encoder.batch_size // images
        by_memory = CHUNK_BASE_LOGITS // (settings.episode.way * len(base.features))
        return max(1, min(by_time, by_memory))

    def _run_batch(self, numbers: range, advance: Callable[[float], None]) -> Arrays:
        episodes, task = self.draw(numbers)
        head, settings = self.fit(task, advance), self.learner.settings
        assert isinstance(head, LinearHead) and isinstance(settings, LabelSettings) and task.base
        outcome = self.outcome(numbers, episodes, head.scores(self.tasks.samples(episodes.query)))
        teachers = teacher.to_arrays(head, task.base, settings.filter)
        return outcome | teachers | {"episode_classes": episodes.classes}
