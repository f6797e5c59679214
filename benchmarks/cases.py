"""The shapes that are timed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.network_sides import extraction, hallucination, lpftfb, pretraining, pseudolabelling
from benchmarks.probe_sides import PEERS, Counts, probe
from benchmarks.sides import Bench, Sides
from fslcli.settings.backbones import DINOV2_S


@dataclass(frozen=True)
class Case:
    name: str
    unit: str
    make: Callable[[Bench], Sides]
    baseline: str = "plain loop"
    """What stands for the authors' way."""


def _probe(method: str, title: str, shot: int, *counts: int, **shape: object) -> Case:
    make = partial(probe, method, shot, Counts(*counts), **shape)
    return Case(f"{method}, {title}", "episode", make, PEERS[method].baseline)


def _probes(gpu: bool) -> list[Case]:
    # The method, its shots, and its `Counts` on a CPU and on a GPU.
    table = [
        ("firth", 1, (10_000, 2, 256, 256), (10_000, 1, 10_000, 10_000)),
        ("firth", 5, (10_000, 2, 256, 256), (10_000, 1, 10_000, 10_000)),
        ("cosine", 1, (10_000, 2, 256, 256), (10_000, 1, 10_000, 10_000)),
        ("cosine", 5, (10_000, 2, 256, 256), (10_000, 1, 10_000, 10_000)),
        ("logistic", 1, (10_000, 100, 10_000, 512), (10_000, 50, 10_000, 10_000)),
        ("logistic", 5, (10_000, 100, 10_000, 256), (10_000, 50, 10_000, 10_000)),
        ("dc", 1, (64, 1, 64, 1), (200, 1, 200, 50)),
        ("ncm", 5, (10_000, 2000, 10_000, 16), (10_000, 1000, 10_000, 10_000)),
        ("tim", 5, (128, 32, 32, 32), (2048, 2048, 2048, 2048)),
        ("protonet", 5, (10_000, 2000, 10_000, 16), (10_000, 1000, 10_000, 10_000)),
        ("ptmap", 5, (2000, 64, 1024, 32), (10_000, 64, 10_000, 2048)),
    ]
    return [
        _probe(method, f"{shot}-shot", shot, *(on_gpu if gpu else on_cpu))
        for method, shot, on_cpu, on_gpu in table
    ]


def _networks(gpu: bool) -> list[Case]:
    """A CPU times a part of each long loop."""
    labelling = partial(pseudolabelling, *((150, 9600) if gpu else (4, 512)))
    made = [Case("pseudolabel", "episode", labelling)]
    for size in (32, 84) if gpu else (32,):
        tuning = partial(lpftfb, "wrn28", size, 300 if gpu else 3)
        made.append(Case(f"lpftfb, WRN-28-10, {size} px", "epoch", tuning))
        for name in ("labelhalluc", "felmi"):
            student = partial(hallucination, name, size, 40 if gpu else 1)
            made.append(Case(f"{name}, ResNet-12, {size} px", "step", student))
        training = partial(pretraining, size, 100 if gpu else 3)
        made.append(Case(f"pretrain, ResNet-12, {size} px", "image", training))
    extracting = partial(extraction, 84, 2000 if gpu else 296, (500, 375))
    return [*made, Case("extract-features, 500x375 JPEG to 84 px", "image", extracting)]


def cases(gpu: bool) -> list[Case]:
    """The papers' shapes. They need neither a download nor EasyFSL."""
    return _probes(gpu) + _networks(gpu)


def wide_cases() -> list[Case]:
    """More methods and other shapes, with counts that suit a CPU."""
    short = {"lp.epochs": 3}
    extracting = partial(extraction, 84, 16, (4000, 3000))
    return [
        _probe("bdcspn", "5-shot", 5, 10_000, 500, 10_000, 32),
        _probe("laplacianshot", "5-shot", 5, 10_000, 200, 4096, 32),
        _probe("alpha-tim", "5-shot", 5, 128, 32, 32, 32),
        _probe("firth", "1 episode", 1, 1, 1, 1, 1),
        _probe("firth", "20-way", 1, 200, 1, 64, 64, way=20),
        _probe("firth", "160-way, 3 epochs", 5, 16, 1, 16, 8, way=160, **short),
        _probe("firth", "100-shot, 3 epochs", 100, 128, 4, 128, 128, **short),
        _probe("firth", "2,048-d", 5, 1000, 2, 64, 64, size=2048),
        _probe("logistic", "100,000 episodes, 384-d", 1, 100_000, 200, 20_000, 512, size=384),
        _probe("logistic", "160-way", 5, 16, 4, 16, 4, way=160),
        _probe("logistic", "20-way 20-shot", 20, 100, 10, 100, 2, way=20),
        _probe("logistic", "100-shot, 2,048-d", 100, 64, 4, 64, 4, size=2048),
        _probe("ncm", "160-way", 5, 200, 100, 200, 1, way=160),
        Case("extract-features, 12 MP JPEG to 84 px", "image", extracting),
        Case("lpftfb, DINOv2-S, 224 px", "epoch", partial(lpftfb, DINOV2_S, 224, 1)),
    ]
