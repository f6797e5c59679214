"""FSL_COMPILE. Steps are traced as on a GPU. Generating their kernels would take minutes."""

import logging
from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks import gpu_cases
from fslcli.engine.learner import Learner
from fslcli.errors import UserError
from fslcli.methods import METHODS
from fslcli.models import pretrained
from fslcli.models.encoder import Encoder
from fslcli.runtime.device import choose_runtime
from fslcli.runtime.train_step import MIN_STEPS_TO_COMPILE, MIN_STEPS_TO_SEARCH, TrainStep
from tests.conftest import quick
from tests.fine_tuning import CACHED_STUDENT
from tests.mock_gpu import MockGpu
from tests.synthetic import CPU, image_task, method_settings, random_encoder

COMPILED = replace(CPU, compilation="always")


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that were traced. A step that is more than one graph fails to compile."""
    traced = []

    def backend(graph, inputs):
        traced.append(graph)
        return graph

    monkeypatch.setenv("FSL_WINOGRAD", "0")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    torch.compiler.reset()
    return traced


def tuned_scores(runtime, method, preset, name):
    """Of two episodes on one worker and a third on another."""
    if name == "test_vit":
        with CPU.seeded(0):
            encoder = Encoder(pretrained.spec_for(name, 32), runtime, download=False)
    else:
        encoder = random_encoder(runtime, name=name, width=0.05, size=16)
    changes = quick(method) | ({"ft.batch": 5} if method in ("lpftfb", "lora") else {})
    changes |= CACHED_STUDENT if method == "labelhalluc" else {}
    learner = Learner(
        METHODS[method], method_settings(method, 5, 2, 16, preset, **changes), lambda: encoder
    )
    scores = []
    for episode, worker in enumerate([learner, learner, learner.sibling()]):
        task = image_task(encoder, 5, 2, 40, episode)
        fitted = worker.fit(task)
        scores.append(fitted.head(fitted.objective.embed(task.images[0])[None]))
    return torch.cat(scores)


@pytest.mark.parametrize(
    ("method", "preset", "name"),
    [
        ("felmi", "paper", "resnet12"),
        ("labelhalluc", "fast", "resnet12"),
        ("lpftfb", "paper", "wrn28"),
        ("lpftfb", "fast", "test_vit"),
        ("lora", "fast", "test_vit"),
    ],
)
def test_a_step_is_one_graph_for_all_episodes_and_workers(graphs, method, preset, name):
    compiled = tuned_scores(COMPILED, method, preset, name)
    assert len(graphs) == 1
    torch.testing.assert_close(compiled, tuned_scores(CPU, method, preset, name))


@pytest.mark.parametrize(("recipe", "variants"), [("ce", 1), ("skd", 1), ("ier", 1), ("s2m2", 5)])
def test_a_recipes_step_is_one_graph_for_each_of_its_variants(
    graphs, monkeypatch, recipe, variants
):
    monkeypatch.setitem(gpu_cases.SPEC, "name", "conv4")
    compiled = gpu_cases.pretraining(COMPILED, recipe, "sgd")
    assert 1 <= len(graphs) <= variants
    torch.testing.assert_close(compiled, gpu_cases.pretraining(CPU, recipe, "sgd"))


def square_step(runtime, loss=torch.square):
    weight = torch.ones((), device=runtime.device, requires_grad=True)
    return weight, TrainStep(lambda: loss(weight), [torch.optim.SGD([weight], 0.25)], runtime)


def test_a_step_that_cannot_be_compiled_runs_eagerly_and_says_so_once(monkeypatch, caplog):
    def backend(graph, inputs):
        raise RuntimeError("There is no C++ compiler.")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    with caplog.at_level(logging.WARNING, "fslcli"):
        for _ in range(2):
            weight, step = square_step(COMPILED)
            step.step(), step.step()
            assert weight.item() == 0.25
    assert caplog.text.count("runs eagerly") == 1
    with pytest.raises(ZeroDivisionError):
        square_step(COMPILED, lambda weight: weight * (1 // 0))[1].step()


@pytest.mark.parametrize(
    ("value", "steps", "compiles", "searches"),
    [
        ("", MIN_STEPS_TO_COMPILE, False, True),
        ("auto", MIN_STEPS_TO_COMPILE, True, True),
        ("auto", MIN_STEPS_TO_SEARCH - 1, False, False),
        ("1", 1, True, False),
    ],
)
def test_a_gpu_compiles_and_searches_only_for_long_runs(
    monkeypatch, value, steps, compiles, searches
):
    monkeypatch.setenv("FSL_COMPILE", value)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", not searches)
    monkeypatch.setattr(torch, "compile", lambda loss, **options: loss)
    with MockGpu():
        _, step = square_step(choose_runtime("cuda"))
        step.plan_for(steps)
    assert (bool(step.compiled), torch.backends.cudnn.benchmark) == (compiles, searches)


def test_an_unknown_value_is_refused(monkeypatch):
    monkeypatch.setenv("FSL_COMPILE", "yes")
    with pytest.raises(UserError, match="FSL_COMPILE 'yes'"):
        choose_runtime("cpu")
