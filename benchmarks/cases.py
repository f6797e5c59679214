"""The shapes that are timed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.sides import (
    Bench,
    Sides,
    extraction,
    hallucination,
    lpftfb,
    prediction,
    pretraining,
    probe,
    pseudolabelling,
)
from fslcli.settings.backbones import DINOV2_S


@dataclass(frozen=True)
class Case:
    name: str
    baseline: str
    unit: str
    make: Callable[[Bench], Sides]


def cases(gpu: bool) -> list[Case]:
    """The papers' shapes. A CPU times a part of each long loop."""

    def episodes(name: str, baseline: str, *arguments: object, **changes: object) -> Case:
        return Case(name, baseline, "episode", partial(probe, *arguments, **changes))

    made = [
        episodes("firth, 1-shot", "plain loop", "firth", 1, 10_000, 6),
        episodes("firth, 5-shot", "plain loop", "firth", 5, 10_000, 6),
        episodes("cosine, 1-shot", "plain loop", "cosine", 1, 10_000, 6),
        episodes("cosine, 5-shot", "plain loop", "cosine", 5, 10_000, 6),
        episodes("logistic, 1-shot", "scikit-learn", "logistic", 1, 10_000, 200),
        episodes("logistic, 5-shot", "scikit-learn", "logistic", 5, 10_000, 200),
        episodes("dc, 1-shot", "NumPy, scikit-learn", "dc", 1, 200, 2),
        episodes("ncm, 5-shot", "EasyFSL", "ncm", 5, 10_000, 2000),
        episodes("tim, 5-shot", "EasyFSL", "tim", 5, 4096 if gpu else 64, 3),
        Case(
            "pseudolabel",
            "extraction in every episode",
            "episode",
            partial(pseudolabelling, *((150, 9600) if gpu else (2, 256))),
        ),
    ]
    for size in (32, 84) if gpu else (32,):
        made += [
            Case(
                f"lpftfb, WRN-28-10, {size} px",
                "plain loop",
                "epoch",
                partial(lpftfb, "wrn28", size, 300 if gpu else 3),
            ),
            *(
                Case(
                    f"{name}, ResNet-12, {size} px",
                    "plain loop",
                    "step",
                    partial(hallucination, name, size, 40 if gpu else 1),
                )
                for name in ("labelhalluc", "felmi")
            ),
            Case(
                f"pretrain, ResNet-12, {size} px",
                "plain loop",
                "image",
                partial(pretraining, size, 100 if gpu else 3),
            ),
        ]
    return [
        *made,
        Case(
            "extract-features, 500x375 JPEG to 84 px",
            "plain loop",
            "image",
            partial(extraction, 84, 2000 if gpu else 96, (500, 375)),
        ),
    ]


def wide_cases() -> list[Case]:
    """Shapes that nothing was tuned to, and the cases that need a download."""
    short = {"lp.epochs": 3}
    shapes = [
        ("1 episode", "firth", 1, 1, 1, {}),
        ("20-way", "firth", 1, 200, 1, {"way": 20}),
        ("160-way, 3 epochs", "firth", 5, 4, 2, {"way": 160, **short}),
        ("100-shot, 3 epochs", "firth", 100, 50, 4, short),
        ("2,048-d", "firth", 5, 1000, 2, {"size": 2048}),
        ("100,000 episodes, 384-d", "logistic", 1, 100_000, 200, {"size": 384}),
        ("160-way", "logistic", 5, 8, 4, {"way": 160}),
        ("20-way 20-shot", "logistic", 20, 100, 20, {"way": 20}),
        ("100-shot, 2,048-d", "logistic", 100, 30, 20, {"size": 2048}),
        ("160-way", "ncm", 5, 600, 100, {"way": 160}),
    ]
    peers = {"firth": "plain loop", "logistic": "scikit-learn", "ncm": "EasyFSL"}
    return [
        *(
            Case(
                f"{method}, {name}",
                peers[method],
                "episode",
                partial(probe, method, *counts, **more),
            )
            for name, method, *counts, more in shapes
        ),
        Case(
            "extract-features, 12 MP JPEG to 84 px",
            "plain loop",
            "image",
            partial(extraction, 84, 16, (4000, 3000)),
        ),
        Case(
            "lpftfb, DINOv2-S, 224 px",
            "plain loop",
            "epoch",
            partial(lpftfb, DINOV2_S, 224, 1),
        ),
        Case("predict, 500x375 JPEG", "timm loop", "image", partial(prediction, 32, (500, 375))),
        Case("predict, 12 MP JPEG", "timm loop", "image", partial(prediction, 16, (4000, 3000))),
    ]
