"""What `pseudolabel` and `adapt` share: settings from the data, and episodes in resumable chunks."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from threading import Lock
from typing import TypeVar

import numpy as np

from fslcli.errors import unknown
from fslcli.runtime import team
from fslcli.runtime.progress import progress
from fslcli.settings.base import Overrides, build, flatten
from fslcli.settings.images import published_input
from fslcli.settings.methods import Context, MethodSettings
from fslcli.settings.pretraining import PRESETS
from fslcli.stages.chunks import Chunk, Journal
from fslcli.stages.run import Job, Run
from fslcli.store import backbones
from fslcli.store.features import FeatureSplit, dataset_of
from fslcli.store.hdf5 import Blocks, File

M = TypeVar("M", bound=MethodSettings)
Compute = Callable[[range, Callable[[float], None]], Chunk]
"""Computes some episodes, and reports the number done as it goes."""


@dataclass(frozen=True)
class Plan:
    compute: Compute
    chunk_size: int = 1
    lanes: int = 1
    """The most chunks to have in flight."""


def resolve(model: type[M], owner: str, source: File | None, preset: str, overrides: Overrides, dataset: str = "") -> M:
    """A method's settings: its defaults for this data, shape and preset, under the user's."""
    if preset not in PRESETS:
        raise unknown("preset", preset, PRESETS)
    given = flatten(overrides)
    episode = build(MethodSettings, {key: value for key, value in given.items() if key.startswith("episode.")}).episode
    backbone = backbones.description(source) if source else {}
    context = Context(
        dataset=dataset or (dataset_of(source) if source else ""),
        pretrained_on=backbone.get("dataset", dataset),
        size=backbone.get("spec", published_input(dataset, s2m2=False) if dataset else {"size": 224})["size"],
        way=episode.way,
        shot=episode.shot,
        preset=preset,
        fill=backbone.get("fill"),
    )
    return build(model, model.defaults(context), given, owner=owner)


def evaluated_split(features: File, settings: MethodSettings) -> FeatureSplit:
    return FeatureSplit(features, settings.episode.split).require(
        "Extract or import it, or choose the other with --split. A folder without splits is all novel."
    )


def run_episodes(
    run: Run,
    job: Job,
    kind: str,
    title: str,
    count: int,
    names: list[str],
    prepare: Callable[[], Plan],
) -> dict[str, Blocks]:
    """The arrays `names` of the first `count` episodes, computing only those that no earlier run has.

    A chunk must hold "correct", its episodes' accuracies.
    """
    journal, names = Journal(job.scratch, count), [*names, "seconds"]
    if team.leads() and not run.force:
        journal.adopt([file for file in run.workspace.files(kind) if file.series == job.series], names)
    if journal.missing(count):
        plan = prepare()
        chunks = journal.missing(min(plan.chunk_size, -(-count // team.size())))
        lanes = max(1, min(plan.lanes, len(chunks) // team.size()))
        correct, scored, status, reporting = 0.0, 0, "", Lock()
        with progress(title, count, "episode", count - sum(map(len, chunks))) as advance:

            def report(done: float) -> None:
                with reporting:
                    advance(done * team.size(), status)

            def timed(numbers: range) -> Chunk:
                nonlocal correct, scored, status
                start = time.perf_counter()
                chunk = plan.compute(numbers, report)
                seconds = np.full(len(numbers), (time.perf_counter() - start) / len(numbers) / lanes)
                with reporting:
                    correct, scored = correct + float(chunk.pop("correct").sum()), scored + len(numbers)
                    status = f"accuracy {100 * correct / scored:.2f}%"
                report(0)
                return chunk | {"seconds": chunk.get("seconds", 0) + seconds}

            journal.fill(chunks, timed, lanes)
    return {name: journal.array(name) for name in names}
