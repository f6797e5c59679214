"""Checks each CUDA path against the CPU, and each graph against eager mode; then times them. Needs no download.

`--rehearse` runs the same checks with the CPU in the GPU's place, which tests this script and nothing else.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

import fslcli
from benchmarks import speed
from benchmarks.cases import cases
from fslcli.data.bank import ImageBank
from fslcli.engine import teacher
from fslcli.engine.fine_tuning import FineTuner
from fslcli.methods import METHODS
from fslcli.recipes.loop import Training
from fslcli.runtime.device import Runtime, choose_runtime
from fslcli.settings.pretraining import resolve_pretraining
from tests.synthetic import CPU, image_task, method_settings, random_encoder, random_images

# Dropout is drawn on the device, and so differs between devices.
SPEC = {"name": "resnet12", "width": 0.125, "size": 16, "dropout": False}
Check = tuple[str, Callable[[Runtime], torch.Tensor], Runtime, Runtime, float]


def features(runtime: Runtime, name: str) -> torch.Tensor:
    return random_encoder(runtime, **SPEC | {"name": name}).embed(
        torch.from_numpy(random_images(16, 16)), views=4
    )


def probe(runtime: Runtime, method: str, changes: dict) -> torch.Tensor:
    task = image_task(random_encoder(runtime, **SPEC), 5, 2, 40)
    support = torch.stack([task.support[0].roll(shift, 1) for shift in range(40)])
    query = task.base.features.expand(40, -1, -1)
    many = replace(task, support=support, query=query, rng=replace(task.rng, episodes=range(40)))
    if (
        method == "dc"
    ):  # Its samples are drawn on the device, so only many of them give the same head.
        many, query = replace(task, query=query[:1]), task.support
    with torch.no_grad():
        return (
            METHODS[method].load()(many, method_settings(method, 5, 2, **changes))(query).softmax(2)
        )


def teaching(runtime: Runtime) -> torch.Tensor:
    encoder = random_encoder(runtime, **SPEC)
    task = image_task(encoder, 5, 2, 40)
    return teacher.pseudolabel(
        teacher.train(encoder, task, method_settings("teacher")),
        task.base,
    )


def weight_change(after: torch.nn.Module, before: dict[str, np.ndarray]) -> torch.Tensor:
    return torch.cat(
        [
            (each.detach().cpu() - torch.from_numpy(before[name])).flatten()
            for name, each in after.named_parameters()
        ]
    )


def fine_tuning(
    runtime: Runtime, method: str, resident: bool = True, dropout: bool = False
) -> torch.Tensor:
    """The weights' change in a third episode, by when every step is a replay."""
    student = {"steps": 5, "base_batch": 16, "support_batch": 10, "lr": 0.002, "decay": True}
    short = (
        {"student": student}
        if METHODS[method].needs_teacher
        else {"lp": {"epochs": 5}, "ft": {"epochs": 2}}
    )
    encoder = random_encoder(runtime, **SPEC | {"dropout": dropout})
    tuner = FineTuner(
        METHODS[method].load(), encoder, 5, method_settings(method, 5, 2, 16, **short)
    )
    for episode in range(3):
        tuner.fit(image_task(encoder, 5, 2, 40, episode, resident))
    return weight_change(tuner.student.network, encoder.weights())


def pretraining(runtime: Runtime, recipe: str, optimizer: str) -> torch.Tensor:
    given = {
        "recipe": recipe,
        "optimizer": optimizer,
        "epochs": 2,
        "batch": 8,
        "lr": 1e-4,
        "muon_lr": 1e-3,
        "schedule": "triangle",
    }
    given |= {"backbone": SPEC | {"zoom": 1}} | (
        {"mixup_batch": 8, "mixup_share": 1} if recipe == "s2m2" else {}
    )
    given |= {"turn_share": 0.5} if optimizer == "muon" else {}
    images = ImageBank(random_images(80, 16), runtime.device)
    training = Training(resolve_pretraining("", "paper", given), images, np.arange(80) % 4, runtime)
    before = training.encoder.weights()
    list(training.run(lambda encoder: {}))
    return weight_change(training.encoder.network, before)


def pipeline(runtime: Runtime) -> torch.Tensor:
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "workspace": Path(folder),
            "device": str(runtime.device),
            "precision": runtime.provenance()["precision"],
        }
        backbone = fslcli.pretrain(epochs=1, settings={"backbone.width": 0.25}, **options)
        table = fslcli.benchmark(
            backbone,
            method=["ncm", "firth", "lpftfb", "felmi"],
            episodes=4,
            preset="fast",
            **options,
        )
        return torch.tensor([row.accuracy for row in table.rows])


def checks(gpu: Runtime) -> Iterator[Check]:
    """Each is a name, a computation, the runtime under test, its reference, and the relative error allowed."""
    exact, eager = (
        replace(gpu, dtype=torch.float32),
        replace(gpu, dtype=torch.float32, graphs=False),
    )
    for name in ("resnet12", "wrn28", "conv4"):
        yield f"features of {name}", partial(features, name=name), exact, CPU, 1e-3
    probes = [(name, {}) for name in ("auto", "ncm", "logistic", "firth")] + [
        ("tim", {"steps": 50}),
        ("firth", {"lp.head": "mlp", "lp.epochs": 10}),
    ]
    for name, changes in [*probes, ("dc", {"dc.samples": 4000})]:
        yield (
            f"{name} {changes or ''}",
            partial(probe, method=name, changes=changes),
            exact,
            CPU,
            0.1 if name == "dc" else 5e-3,
        )
    yield "teacher", teaching, exact, CPU, 1e-2
    for name in ("lpftfb", "labelhalluc", "felmi"):
        work = partial(fine_tuning, method=name)
        yield f"{name}, eager", work, eager, CPU, 0.05
        yield f"{name}, graph against eager", work, exact, eager, 0.05
        for dtype in {gpu.dtype, torch.float16} - {torch.float32}:
            yield f"{name}, graph in {dtype}", work, replace(gpu, dtype=dtype), eager, 0.6
    yield (
        "felmi, images on the host",
        partial(fine_tuning, method="felmi", resident=False),
        exact,
        CPU,
        0.05,
    )
    yield (
        "felmi with dropout, graph against eager",
        partial(fine_tuning, method="felmi", dropout=True),
        exact,
        eager,
        0.05,
    )
    for recipe, optimizer in (
        ("ce", "sgd"),
        ("ce", "muon"),
        ("skd", "sgd"),
        ("ier", "sgd"),
        ("s2m2", "adam"),
    ):
        work = partial(pretraining, recipe=recipe, optimizer=optimizer)
        yield f"pretrain {recipe} with {optimizer}, eager", work, eager, CPU, 0.15
        yield f"pretrain {recipe} with {optimizer}, graph against eager", work, exact, eager, 0.15
    yield "five stages on glyphs, accuracies", pipeline, gpu, CPU, 0.1


def main() -> None:
    rehearsal = "--rehearse" in sys.argv
    if not (rehearsal or torch.cuda.is_available()):
        sys.exit("torch sees no GPU, so there is nothing to check.")
    failures = 0
    for name, compute, tested, reference, allowed in checks(
        CPU if rehearsal else choose_runtime("cuda")
    ):
        try:
            ours, expected = compute(tested).cpu(), compute(reference).cpu()
            error = float((ours - expected).norm() / expected.norm())
            outcome, passed = f"relative error {error:.1e}, allowed {allowed:g}", error <= allowed
        except Exception as problem:  # One broken path should not hide the others.
            outcome, passed = repr(problem), False
        failures += not passed
        print(f"{'ok    ' if passed else 'FAILED'} {name}: {outcome}", flush=True)
    if not rehearsal:
        print()
        speed.report(
            [
                case
                for case in cases(gpu=True)
                if case.baseline != "EasyFSL" or find_spec("easyfsl")
            ],
            rounds=1,
        )
    sys.exit(f"{failures} checks failed." if failures else 0)


if __name__ == "__main__":
    main()
