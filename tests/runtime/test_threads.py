import time

import numpy as np
import pytest
import torch

import fslcli
from fslcli.engine import evaluation
from fslcli.runtime.threads import run_in_parallel
from fslcli.store.file import File


def test_chunks_in_flight_give_the_same_results_and_restore_torchs_threads(lab, monkeypatch):
    monkeypatch.setattr(evaluation, "CHUNK_VALUES", 5000)
    before, runs = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            runs.append(File(fslcli.adapt(lab.features, episodes=60, workspace=f"on-{threads}")))
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert all(np.array_equal(*(run.read(name) for run in runs)) for name in ("query", "predicted"))


def test_a_failure_in_one_worker_stops_the_rest():
    started = []

    def work(item):
        started.append(item)
        if item == 0:
            raise fslcli.UserError("the first")
        time.sleep(0.05)

    with pytest.raises(fslcli.UserError, match="the first"):
        run_in_parallel(work, range(1000), 2)
    assert len(started) < 1000
