from dataclasses import replace

import numpy as np
import pytest
import torch

from fslcli.engine import workers
from fslcli.engine.evaluation import Evaluation
from fslcli.engine.learner import Learner
from fslcli.engine.split import Split, SplitImages
from fslcli.engine.task_builder import TaskBuilder
from fslcli.methods import METHODS
from fslcli.methods.lpftfb import Lpftfb
from fslcli.runtime.threads import run_in_parallel
from tests.fine_tuning import CACHED_STUDENT, SPEC
from tests.synthetic import CPU, method_settings, random_encoder, random_images

SHORT = {
    "lpftfb": {"lp.epochs": 2, "ft.epochs": 2},
    "felmi": {"student.steps": 3, "student.base_batch": 6, "student.support_batch": 6},
}


@pytest.fixture(autouse=True)
def restored_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


class Recording(Evaluation):
    def outcome(self, numbers, episodes, logits):
        return {"logits": logits.numpy()}


def evaluation(name, preset="paper", **method_changes):
    encoder, images = random_encoder(**SPEC | {"dropout": True}), random_images(60, 16)
    features = encoder.embed(torch.from_numpy(images)).numpy()
    split = Split(features, np.arange(60) % 3, list("abc"), SplitImages(images))
    cached = CACHED_STUDENT if (name, preset) == ("felmi", "fast") else {}
    settings = method_settings(name, 3, 2, 16, preset, **SHORT[name] | cached)
    learner = Learner(replace(METHODS[name], **method_changes), settings, lambda: encoder)
    return Recording(learner, TaskBuilder(split, split, 0, CPU.device))


def logits_on(cores, name, preset):
    torch.set_num_threads(1)
    chosen, logits = evaluation(name, preset), {}
    torch.set_num_threads(cores)
    assert chosen.start_workers(5) == cores

    def run(number):
        logits[number] = chosen.run(range(number, number + 1), lambda done: None)["logits"]

    run_in_parallel(run, range(5), cores)
    return np.concatenate([logits[number] for number in range(5)])


@pytest.mark.parametrize(
    ("name", "preset"), [("felmi", "paper"), ("felmi", "fast"), ("lpftfb", "fast")]
)
def test_episodes_at_once_give_what_one_at_a_time_gives(name, preset):
    state = torch.get_rng_state()
    np.testing.assert_allclose(logits_on(3, name, preset), logits_on(1, name, preset), atol=1e-3)
    assert torch.equal(state, torch.get_rng_state())


def test_a_step_that_draws_from_the_global_generator_runs_alone():
    class Noisy(Lpftfb):
        def forward(self, *batch):
            return super().forward(*batch) * torch.rand(())

    torch.set_num_threads(2)
    assert evaluation("lpftfb", code=Noisy).start_workers(5) == 1


def test_workers_are_limited_by_their_memory(monkeypatch):
    torch.set_num_threads(4)
    chosen = evaluation("lpftfb")
    needs = chosen.learner.tuner.trial(chosen.draw(range(1))[1])
    monkeypatch.setattr(workers, "BYTES_PER_CORE", needs.memory * 5 // 8)
    assert chosen.start_workers(100) == 2


def test_workers_keep_to_a_containers_memory(monkeypatch):
    torch.set_num_threads(4)
    chosen = evaluation("lpftfb")
    needs = chosen.learner.tuner.trial(chosen.draw(range(1))[1])
    monkeypatch.setattr(workers, "memory_limit", lambda: 7 * needs.memory)
    assert chosen.start_workers(100) == 2


def test_an_error_in_one_episode_stops_the_others_at_their_next_step():
    torch.set_num_threads(2)
    chosen, steps = evaluation("lpftfb"), []
    long = chosen.learner.settings.ft.model_copy(update={"epochs": 2000})
    chosen.learner.settings = chosen.learner.settings.model_copy(update={"ft": long})

    def run(number):
        def advance(done):
            steps.append(done)
            if number == 0 and len(steps) > 5:
                raise KeyboardInterrupt

        chosen.run(range(number, number + 1), advance)

    with pytest.raises(KeyboardInterrupt):
        run_in_parallel(run, range(2), chosen.start_workers(2))
    assert len(steps) < 1000
