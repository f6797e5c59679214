"""What labels and results share: episodes that are computed in resumable chunks."""

import time
from collections.abc import Callable
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any

import numpy as np

from fslcli.pipeline.run import Run
from fslcli.runtime import distributed
from fslcli.runtime.progress import progress
from fslcli.settings.episodes import PADDING
from fslcli.settings.methods import MethodSettings
from fslcli.store import cache
from fslcli.store.cache import Entry
from fslcli.store.chunks import Chunk, ChunkStore
from fslcli.store.kinds import FeaturesFile, FeatureSplit, FileT
from fslcli.store.writing import Blocks

if TYPE_CHECKING:
    from fslcli.engine.evaluation import Evaluation

CONFIDENCE = "confidence"
"""Episodes that a release up to 1.1.0 computed lack this array."""


def evaluated_split(features: FeaturesFile, settings: MethodSettings) -> FeatureSplit:
    remedy = (
        "Extract or import it, or choose the other with --split. A folder without splits "
        "is all novel."
    )
    return features.split(settings.episode.classes, remedy)


def run_episodes(
    run: Run,
    entry: Entry[FileT],
    scratch: Path,
    title: str,
    names: list[str],
    load_evaluation: Callable[[], tuple["Evaluation", np.ndarray]],
    shortcut: str = "",
) -> tuple[dict[str, Blocks], dict[str, Any]]:
    """The arrays `names` and "seconds" of the entry's episodes, and the file's provenance.

    Only new episodes are computed. `load_evaluation` also returns the seconds that each episode
    has already cost, for its teacher.
    """
    store, count, names = ChunkStore(scratch), entry.settings["episode.count"], [*names, "seconds"]
    may_reuse = distributed.is_main() and not run.force
    if may_reuse and (earlier := cache.longest_in_series(run.workspace, entry)):
        reused = min(count, earlier.settings["episode.count"])
        kept = [name for name in names if name in earlier.shapes]
        store.save(range(reused), {name: earlier.read(name, slice(reused)) for name in kept})
    if store.missing(count, count):
        evaluation, earlier_seconds = load_evaluation()
        processes = distributed.world_size()
        chunks = store.missing(count, min(evaluation.chunk_size, -(-count // processes)))
        workers = evaluation.start_workers(len(chunks) // processes)
        accuracy = _RunningAccuracy(store, count) if "predicted" in names else None
        done = count - sum(map(len, chunks))
        with progress(title, count, "episode", done, shortcut=shortcut) as advance:
            lock = Lock()

            def report(episodes: float) -> None:
                with lock:
                    advance(episodes * processes, str(accuracy or ""))

            def compute(numbers: range) -> Chunk:
                start = time.perf_counter()
                chunk = evaluation.run(numbers, report)
                seconds = (time.perf_counter() - start) / len(numbers) / workers
                if accuracy:
                    with lock:
                        accuracy.add(chunk["predicted"], chunk["truth"])
                    report(0)
                return chunk | {"seconds": earlier_seconds[numbers.start : numbers.stop] + seconds}

            store.fill(chunks, compute, workers)
    # The episodes' own times also cover those that earlier or interrupted runs computed.
    seconds = round(float(store.read("seconds", count).sum()), 3)
    provenance = {**run.runtime().provenance(), "seconds": seconds}
    if CONFIDENCE in names and not store.has(CONFIDENCE, count):
        names.remove(CONFIDENCE)
    return {name: store.array(name, count) for name in names}, provenance


class _RunningAccuracy:
    """The accuracy of all episodes so far, including those of an earlier run."""

    def __init__(self, store: ChunkStore, count: int) -> None:
        self.correct, self.episodes = 0.0, 0
        saved = zip(store.pieces("predicted", count), store.pieces("truth", count), strict=False)
        for (_, predicted), (_, truth) in saved:
            self.add(predicted, truth)
        distributed.barrier()  # No process may save a chunk while another still reads the list.

    def add(self, predicted: np.ndarray, truth: np.ndarray) -> None:
        self.correct += float((predicted == truth).mean(1, where=truth != PADDING).sum())
        self.episodes += len(truth)

    def __str__(self) -> str:
        if not self.episodes:
            return ""
        scope = " in the first process" if distributed.world_size() > 1 else ""
        return f"accuracy {100 * self.correct / self.episodes:.2f}%{scope}"
