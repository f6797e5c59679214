import signal
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fslcli
from fslcli.engine import evaluation
from fslcli.engine.fine_tuning import FineTuner
from fslcli.store.chunks import ChunkStore
from tests.conftest import as_flags, quick
from tests.processes import SLOW, same_results, start, wait_for


@pytest.mark.parametrize(
    ("sent", "code"), [(signal.SIGKILL, -9), (signal.SIGTERM, -15), (signal.SIGINT, 130)]
)
def test_an_interrupted_run_goes_on_to_the_same_result(lab, fsl, workspace, sent, code):
    process = start(
        "fsl",
        "adapt",
        lab.features,
        *SLOW,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    wait_for(process, workspace, ".unfinished/*/1-2.npy")
    process.send_signal(sent)
    out, err = process.communicate()
    assert (process.returncode, out.strip()) == (code, "") and "Traceback" not in err
    assert ("work is kept" in err) == (sent == signal.SIGINT)
    assert not list(workspace.glob("*.h5"))
    saved = len(list(workspace.glob(".unfinished/*/[0-9]*.npy")))
    resumed = fsl("adapt", lab.features, *SLOW)
    assert f"{12 - saved} episodes in" in resumed.err
    assert same_results(
        resumed.path, fsl("adapt", lab.features, *SLOW, "--workspace", "fresh").path
    )
    assert not list(workspace.glob(".unfinished/*"))


@pytest.mark.parametrize("method", ["logistic", "teacher"])
def test_more_episodes_compute_only_the_new_ones_and_fewer_none(lab, fsl, workspace, method):
    command = ("adapt", lab.features, "--method", method, *as_flags(quick(method)), "--episodes")
    fsl(*command, 6)
    longer = fsl(*command, 10)
    assert longer.err.count(": 4 episodes in") == longer.err.count("episodes in") > 0
    assert same_results(longer.path, fsl(*command, 10, "--workspace", "fresh").path)
    assert fsl(*command, 3).err == "Running on the CPU in float32.\n"
    assert "Freed" in fsl("inspect", "--clean").out
    assert list(workspace.glob("results*")) == [longer.path]


def test_exhausted_memory_shrinks_a_chunk_or_names_the_setting(lab, fsl, monkeypatch):
    expected, compute = (
        fslcli.adapt(lab.features, episodes=20, workspace="fresh"),
        evaluation.Evaluation.run,
    )

    def tight(self, numbers, advance):
        if len(numbers) > 3:
            raise MemoryError
        return compute(self, numbers, advance)

    monkeypatch.setattr(evaluation.Evaluation, "run", tight)
    assert same_results(fsl("adapt", lab.features, "--episodes", 20).path, expected)
    monkeypatch.setattr(FineTuner, "train", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    fsl("adapt", lab.features, "--method", "lpftfb").refused("Out of memory", "ft.batch")


def test_progress_gives_the_accuracy_of_all_episodes_so_far(lab, fsl):
    fsl("adapt", lab.features, "--episodes", 9)
    longer = fsl("adapt", lab.features, "--episodes", 10)
    assert f"accuracy {fslcli.benchmark(longer.path).rows[0].accuracy:.2f}%" in longer.err


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(0, 99))
def test_any_rows_can_be_taken_from_the_chunks(tmp_path_factory, sizes, seed):
    store, random = ChunkStore(tmp_path_factory.mktemp("chunks")), np.random.default_rng(seed)
    array = np.asfortranarray(random.random((sum(sizes), 3, 2), np.float32))
    for first, stop in pairwise(np.cumsum([0, *sizes])):
        store.save(
            range(first, stop), {"other": np.arange(first, stop), "array": array[first:stop]}
        )
    rows = random.integers(len(array), size=20)
    assert np.array_equal(np.concatenate(list(store.take("array", rows).blocks)), array[rows])
    assert np.array_equal(store.read("array", store.end), array)


def test_an_array_counts_only_if_every_chunk_up_to_the_total_has_it(tmp_path):
    store, two = ChunkStore(tmp_path), np.zeros(2)
    store.save(range(2), {"old": two, "new": two})
    np.savez(tmp_path / "2-4.npz", old=two)  # As release 1.1.0 saved it.
    assert store.has("new", 2) and store.has("old", 4) and not store.has("new", 3)
