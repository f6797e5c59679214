"""A file's recorded seconds cover every sitting that went into it."""

import os
from types import SimpleNamespace

import pytest

import fslcli
from fslcli.engine.evaluation import Evaluation
from fslcli.pipeline import pretraining
from fslcli.store import cache
from fslcli.store.file import File
from fslcli.store.timesheet import TIMESHEET
from tests.conftest import TINY, quick


def interrupt_at(monkeypatch, episode):
    run = Evaluation.run

    def interrupted(self, numbers, advance):
        if numbers.start == episode:
            raise KeyboardInterrupt
        return run(self, numbers, advance)

    monkeypatch.setattr(Evaluation, "run", interrupted)


def test_results_count_each_sitting_up_to_its_last_save_and_not_the_pauses(
    lab, workspace, monkeypatch
):
    monkeypatch.setattr(cache, "time", SimpleNamespace(monotonic=lambda: 0.0))

    def seconds(episodes, **options):
        path = fslcli.adapt(
            lab.features, method="lpftfb", episodes=episodes, settings=quick("lpftfb"), **options
        )
        return File(path).provenance["seconds"]

    for episode, (began, saved) in enumerate([(1000, 1300), (50_000, 50_500)]):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            interrupt_at(patch, episode + 1)
            seconds(4)
        [scratch] = (workspace / ".unfinished").iterdir()
        os.utime(scratch / TIMESHEET, (began, began))
        os.utime(scratch / f"{episode}-{episode + 1}.npz", (saved, saved))
    assert seconds(4) == 800
    assert (seconds(1), seconds(5), seconds(5, force=True)) == (200, 800, 0)


def test_a_shorter_run_leaves_an_interrupted_one_its_episodes_and_their_seconds(
    lab, workspace, monkeypatch, capsys
):
    monkeypatch.setattr(cache, "time", SimpleNamespace(monotonic=lambda: 0.0))
    monkeypatch.setattr(Evaluation, "chunk_size", property(lambda self: 1), raising=False)

    def seconds(episodes):
        return File(fslcli.adapt(lab.features, episodes=episodes)).provenance["seconds"]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, 4)
        seconds(5)
    [scratch] = (workspace / ".unfinished").iterdir()
    for path in scratch.iterdir():
        os.utime(path, (1000, 1000) if path.name == TIMESHEET else (1400, 1400))
    assert (seconds(1), seconds(5)) == (100, 400)
    assert "logistic: 1 episode in" in capsys.readouterr().err
    assert not scratch.exists()


def test_a_resumed_pretraining_records_what_an_unbroken_one_does(lab, monkeypatch):
    clock, status = SimpleNamespace(now=0, stop_at=25), pretraining._status

    def tick(training):
        """Every step takes ten seconds."""
        clock.now += 10
        if clock.now == 10 * clock.stop_at:
            raise KeyboardInterrupt
        return status(training)

    monkeypatch.setattr(pretraining, "_status", tick)
    monkeypatch.setattr(pretraining, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with pytest.raises(KeyboardInterrupt):
        fslcli.pretrain(lab.data, epochs=3, settings=TINY)
    resumed, unbroken = (
        File(fslcli.pretrain(lab.data, epochs=3, settings=TINY, workspace=folder))
        for folder in (None, "fresh")
    )
    assert unbroken.provenance["seconds"] == 290
    assert resumed.provenance["seconds"] == pytest.approx(290, abs=10)
