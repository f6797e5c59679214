"""How long episodes and feature extraction will take, from a trial of a few steps."""

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch

from fslcli.engine.evaluation import Arrays, Evaluation
from fslcli.engine.extraction import Extractor
from fslcli.engine.fine_tuning import Schedule
from fslcli.engine.split import SplitImages
from fslcli.engine.task import Task
from fslcli.engine.teacher import StoredTeachers
from fslcli.runtime import timing
from fslcli.runtime.device import Runtime
from fslcli.runtime.threads import run_in_parallel

SAMPLED_EPISODES = 50


def warm_up_steps(device: torch.device) -> int:
    return timing.CUDA_WARM_UP_STEPS if device.type == "cuda" else timing.CPU_WARM_UP_STEPS


def seconds_per_image(extractor: Extractor, images: SplitImages) -> float:
    rows = range(min(len(images), extractor.encoder.batch_size))
    return timing.seconds_per_call(lambda: extractor(images, rows), warm_up=1) / len(rows)


def random_teachers(evaluation: Evaluation) -> StoredTeachers:
    """A student's steps cost the same whatever its teacher says."""

    def read(episodes: range) -> tuple[np.ndarray, np.ndarray]:
        ways = evaluation.sampler.draw(episodes[:1]).classes.shape[1]
        dimension = evaluation.tasks.split.features.shape[1]
        weight = np.random.default_rng(0).standard_normal((len(episodes), ways, dimension))
        return weight.astype(np.float32), np.zeros((len(episodes), ways), np.float32)

    return read


def seconds_for_episodes(
    evaluation: Evaluation, count: int, save: Callable[[Arrays], None]
) -> float:
    """The time of `count` episodes, with what only the first one costs.

    `save` does what the real run does with a chunk's arrays. Do not use `evaluation` afterwards.
    """
    if evaluation.learner.method.fine_tunes:
        return _fine_tuning_seconds(evaluation, count)

    def run(episodes: int) -> None:
        save(evaluation.run(range(episodes), lambda done: None))

    def run_on_all_workers(episodes: int) -> None:
        run_in_parallel(run, [episodes] * workers, workers)

    one_off = max(0.0, timing.timed(lambda: run(1)) - timing.timed(lambda: run(1)))
    chunk = min(count, evaluation.chunk_size)
    workers = evaluation.start_workers(-(-count // chunk))
    rounds = max(1.0, count / (chunk * workers))
    return one_off + rounds * timing.seconds_for_size(run_on_all_workers, chunk)


def _fine_tuning_seconds(evaluation: Evaluation, count: int) -> float:
    """Run two episodes on each worker, with most of their steps left out. The first warms up."""
    learner, is_warm = evaluation.learner, False
    schedules: list[_ShortSchedule] = []

    class Shortened(learner.method.load()):  # type: ignore[misc]
        def start(self, task: Task) -> Schedule:
            schedules.append(short := _ShortSchedule(self.student.runtime, is_warm))
            return short.shorten(super().start(task))

    def run(number: int) -> None:
        evaluation.run(range(number, number + 1), lambda done: None)

    learner.method = replace(learner.method, code=Shortened)
    typical = _typical_episodes(evaluation, count)
    start = timing.clock()
    workers = evaluation.start_workers(count)
    run_in_parallel(run, islice(typical, workers), workers)
    first, left_out_of_first = timing.clock() - start, schedules[-1].steps_left_out
    is_warm = True
    second = timing.timed(lambda: run_in_parallel(run, islice(typical, workers), workers))
    step = statistics.fmean(schedules[-1].step_seconds or [0.0])
    later = second + step * schedules[-1].steps_left_out
    return first + step * left_out_of_first + later * (math.ceil(count / workers) - 1)


def _typical_episodes(evaluation: Evaluation, count: int) -> Iterator[int]:
    """Where episodes vary in shape, those whose support sets are closest to the mean size.

    They are different ones, since a repeated episode would find all its images cached.
    """
    episodes = [range(number, number + 1) for number in range(min(count, SAMPLED_EPISODES))]
    sizes = np.array([evaluation.sampler.draw(episode).support.size for episode in episodes])
    return cycle(np.abs(sizes - sizes.mean()).argsort(kind="stable").tolist())


class _ShortSchedule:
    """Ends an episode's training early, and times the steps that it lets through."""

    def __init__(self, runtime: Runtime, is_warm: bool) -> None:
        self.runtime, self.is_warm = runtime, is_warm
        self.steps_left_out = 0
        self.step_seconds: list[float] = []

    def shorten(self, schedule: Schedule) -> Schedule:
        self.steps_left_out = schedule.steps
        return schedule._replace(batches=self._timed_batches(schedule))

    def _timed_batches(self, schedule: Schedule) -> Iterator[Any]:
        start = None
        for batch in schedule.batches:
            if start is None:  # What precedes the first batch is done once an episode.
                self.runtime.wait()
                start = timing.clock()
            yield batch
            self.runtime.wait()
            self.steps_left_out -= 1
            self.step_seconds.append(timing.clock() - start)
            start += self.step_seconds[-1]
            if self._has_enough_steps():
                return

    def _has_enough_steps(self) -> bool:
        if self.is_warm:
            return sum(self.step_seconds) >= timing.TRIAL_SECONDS
        return len(self.step_seconds) >= warm_up_steps(self.runtime.device)
