"""Settings of the few-shot methods, and their published values."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from fslcli.settings.base import Settings, group, setting
from fslcli.settings.episodes import EpisodeSettings
from fslcli.settings.images import Augmentation, published_augmentation

MAX_SUPPORT_TEACHER_ROWS = 250
LAST_BLOCK_OF_TWELVE = 0.92
"""The frozen share that leaves a transformer of twelve blocks its last one."""
LAST_FOUR_OF_TWELVE = 0.675
FIRTH_GRID = (0, 0.1, 0.3, 1, 3, 10, 30, 100)


@dataclass(frozen=True)
class Context:
    """What the default settings depend on."""

    dataset: str
    pretrained_on: str
    """Empty for a timm model, and for the user's own network."""
    size: int
    way: int
    shot: int
    preset: str = "paper"
    fill: str | None = None
    """How pretraining filled the border of a shifted image, if that is known."""
    is_support: bool = False
    """The task is a user's support set, and not a data set's episodes."""
    has_images: bool = True
    """False for imported features."""
    has_even_queries: bool = True
    is_small_network: bool = False
    """The backbone is a ResNet-12, WRN-28 or Conv-4, in whichever form it was given."""
    is_demo: bool = False
    """The backbone was pretrained on glyphs, so an episode should take seconds on a CPU."""

    @property
    def fast_small_network(self) -> bool:
        """Any other network has its own fast schedule, with fewer and more careful steps."""
        return self.preset == "fast" and self.is_small_network


def firth_setting(default: float) -> Any:
    return setting(
        default, "Firth's lambda: above 0 softens predictions, below 0 sharpens them.", gt=-1
    )


def frozen_setting() -> Any:
    return setting(
        0.0,
        "Share of the backbone's layers that are frozen, counted from the input.",
        ge=0,
        lt=1,
    )


class MethodSettings(Settings):
    episode: EpisodeSettings = group(EpisodeSettings)
    default_preset: ClassVar[str] = "paper"
    """The preset for a data set's episodes, where the user names none."""
    queries_in_task: ClassVar[bool] = True
    """For a method that needs "queries": false if its `scores` gathers them, and `fit` does not."""

    @classmethod
    def defaults(cls, context: Context) -> dict[str, Any]:
        """The values that depend on the data, by dotted key."""
        return {}

    @property
    def transductive(self) -> bool:
        """Whether these settings make a query's prediction depend on the other queries."""
        return False

    @property
    def uses_middle_layers(self) -> bool:
        """For a method that needs "layers": whether it takes them under these settings."""
        return True

    def cost(self, dimension: int) -> tuple[int, int]:
        """An episode's estimated memory, in values, and operations. They size a chunk."""
        way, samples = self.episode.way, self.episode.way * self.episode.shot
        return (samples + way) * dimension, 100 * way * samples * min(samples, dimension)


class NcmSettings(MethodSettings):
    centre: bool = setting(
        True, "Subtract the base split's mean feature, where there is a base split."
    )


class LogisticSettings(MethodSettings):
    l2: float = setting(
        1.0, "Weight of |W|^2 / 2 against the summed loss: 1 / C in scikit-learn.", gt=0
    )
    firth: float = firth_setting(0.0)


class TimSettings(MethodSettings):
    steps: int = setting(1000, "Steps of Adam.", ge=0)
    lr: float = setting(1e-4, "Learning rate.", gt=0)
    temperature: float = setting(15.0, "Multiplies the logits.", gt=0)
    support_weight: float = setting(0.1, "Weight of the support set's cross-entropy.", ge=0)
    marginal_weight: float = setting(
        1.0, "Weight of the entropy of the mean prediction, which is raised.", ge=0
    )
    conditional_weight: float = setting(
        0.1, "Weight of the queries' own entropies, which are lowered.", ge=0
    )

    def cost(self, dimension: int) -> tuple[int, int]:
        values = self.episode.way * (self.episode.shot + self.episode.queries) * dimension
        return values, self.steps * self.episode.way * values


class Calibration(Settings):
    power: float = setting(0.5, "Signed power applied to support and query features.", gt=0)
    normalise: bool = setting(
        False, "Then normalise them, and take the base statistics from features treated alike."
    )
    neighbours: int = setting(
        2, "The number of nearest base classes whose statistics calibrate a support image.", ge=1
    )
    base_weight: float = setting(
        1.0, "Weight of each of those classes' means, where the support image has 1.", ge=0
    )
    spread: float = setting(0.21, "Added to every entry of the borrowed covariance.", ge=0)
    samples: int = setting(750, "Features sampled per class.", ge=0, le=100_000)
    l2: float = setting(1.0, "The logistic regression's penalty: 1 / C in scikit-learn.", gt=0)
    firth: float = firth_setting(0.0)


_TUNED_CALIBRATION = {
    "power": 1.0,
    "normalise": True,
    "base_weight": 0.25,
    "spread": 0.0,
    "samples": 300,
    "l2": 3.0,
}
"""Chosen on validation classes. The published values compare the square roots of support features
with raw base means, which costs several points on features of another scale or sign."""


def _calibration_defaults(context: Context) -> dict[str, Any]:
    values = dict(_TUNED_CALIBRATION) if context.preset == "fast" else {}
    if context.is_support:
        # There are no base classes, so each class is sampled from its own statistics.
        samples = min(values.get("samples", 750), 30_000 // context.way)
        values |= {"neighbours": 1, "power": 1.0, "samples": samples}
    return {"dc": values}


class DcSettings(MethodSettings):
    dc: Calibration = group(Calibration)
    default_preset: ClassVar[str] = "fast"

    @classmethod
    def defaults(cls, context: Context) -> dict[str, Any]:
        return _calibration_defaults(context)

    def cost(self, dimension: int) -> tuple[int, int]:
        return super().cost(dimension)[0], self.episode.way * self.dc.samples * dimension * 4000


class LinearProbing(Settings):
    head: Literal["cosine", "mlp"] = setting(
        "cosine", "mlp puts a square layer and a ReLU before the cosine layer."
    )
    epochs: int = setting(300, "Passes over the support set.", ge=0, le=100_000)
    batch: int = setting(4, "Support images per step.", ge=1)
    lr: float = setting(0.01, "Learning rate.", gt=0)
    momentum: float = setting(0.9, "Momentum.", ge=0, lt=1)
    dampening: float = setting(
        0.9, "Share of a gradient that is withheld from the momentum.", ge=0, lt=1
    )
    weight_decay: float = setting(0.001, "Weight decay.", ge=0)
    firth: float = firth_setting(0.0)


class CosineSettings(MethodSettings):
    lp: LinearProbing = group(LinearProbing)

    @classmethod
    def defaults(cls, context: Context) -> dict[str, Any]:
        return {"lp.epochs": 300 if context.shot == 1 else 100}

    def cost(self, dimension: int) -> tuple[int, int]:
        values, work = super().cost(dimension)
        if self.lp.head == "mlp":
            return values + dimension**2, work * self.lp.epochs * dimension // 100
        return values, work * self.lp.epochs // 10


class FirthSettings(CosineSettings):
    @classmethod
    def defaults(cls, context: Context) -> dict[str, Any]:
        few = 0.3 if context.dataset == "cifar-fs" else 1.0
        by_least_ways = {100: 30.0, 40: 10.0, 10: 3.0}
        strength = next((value for way, value in by_least_ways.items() if context.way >= way), few)
        return super().defaults(context) | {"lp.firth": strength}


class FineTuning(Settings):
    epochs: int = setting(300, "Passes over the support set.", ge=0, le=100_000)
    batch: int = setting(4, "Support images per step.", ge=1)
    lr: float = setting(0.001, "Learning rate of the backbone and the head.", gt=0)
    momentum: float = setting(0.0, "Momentum.", ge=0, lt=1)
    firth: float = firth_setting(0.0)
    frozen_share: float = frozen_setting()
    from_means: bool = setting(False, "Start the head from the class means, not from the probe.")
    batch_statistics: bool = setting(
        False,
        "As in the authors' scripts, keep dropout on and normalise queries by their own batch: "
        "transductive.",
    )


class FastRates(NamedTuple):
    small: float
    large: float


class LpftSettings(MethodSettings):
    fast_rates: ClassVar[FastRates] = FastRates(small=0.1, large=0.02)
    lp: LinearProbing = group(LinearProbing)
    ft: FineTuning = group(FineTuning)
    calibrate: bool = setting(False, "End with Distribution Calibration on the tuned features.")
    dc: Calibration = group(Calibration)

    @classmethod
    def defaults(cls, context: Context) -> dict[str, Any]:
        schedule: dict[str, Any] = {}
        # A larger support set takes more steps in an epoch, so each one is smaller.
        rate_share = min(1, max(0.1, 25 / (context.way * context.shot)))
        if context.fast_small_network:
            schedule = {"epochs": 8, "batch": 25, "momentum": 0.9, "frozen_share": 0.75}
            schedule["lr"] = round(cls.fast_rates.small * rate_share, 5)
        elif context.preset == "fast":
            schedule = {"epochs": 5, "batch": 8, "frozen_share": LAST_BLOCK_OF_TWELVE}
            schedule["lr"] = round(cls.fast_rates.large * max(rate_share, 0.25), 5)
        elif context.is_demo:
            schedule = {"epochs": 50}
        return {"ft": schedule} | _calibration_defaults(context)

    @property
    def transductive(self) -> bool:
        return self.ft.batch_statistics

    def cost(self, dimension: int) -> tuple[int, int]:
        """That of the probe."""
        return CosineSettings(episode=self.episode, lp=self.lp).cost(dimension)


class FinetuneSettings(LpftSettings):
    fast_rates: ClassVar[FastRates] = FastRates(small=0.03, large=0.005)
    """Its head starts with larger logits than a probe has, and so with larger gradients."""

    @classmethod
    def defaults(cls, context: Context) -> dict[str, Any]:
        # A short schedule ends before a random head has learnt the classes.
        from_means = context.preset == "fast"
        return super().defaults(context) | {"lp.epochs": 0, "ft.from_means": from_means}


class LpftfbSettings(LpftSettings):
    @classmethod
    def defaults(cls, context: Context) -> dict[str, Any]:
        return super().defaults(context) | {"lp.firth": 1.0, "ft.firth": -0.001}


class LowRankTuning(Settings):
    rank: int = setting(4, "Rank of each layer's adapter.", ge=1, le=1024)
    epochs: int = setting(10, "Passes over the support set.", ge=0, le=100_000)
    batch: int = setting(8, "Support images per step.", ge=1)
    lr: float = setting(0.003, "Adam's first learning rate. It falls to 0 along a cosine.", gt=0)
    frozen_share: float = frozen_setting()


class CosineProbing(LinearProbing):
    head: Literal["cosine"] = setting("cosine", "The probe's head.")


class LoraSettings(FirthSettings):
    lp: CosineProbing = group(CosineProbing)
    ft: LowRankTuning = group(LowRankTuning)

    @classmethod
    def defaults(cls, context: Context) -> dict[str, Any]:
        """There is no paper to follow, so both presets are the same."""
        epochs = 10 if context.shot < 10 else 5  # More shots give more steps in an epoch.
        schedule = {"ft.epochs": epochs, "ft.frozen_share": LAST_FOUR_OF_TWELVE}
        return super().defaults(context) | schedule


class Teaching(Settings):
    rows: int = setting(
        125,
        "The support set is repeated to about this many rows. More make a sharper teacher.",
        ge=1,
    )
    firth: float = firth_setting(0.0)


class EntropyFilter(Settings):
    enabled: bool = setting(True, "Distil only the base images that the teacher is surest of.")
    threshold: float = setting(1.55, "Largest entropy kept, in nats.", ge=0)


class TeacherSettings(MethodSettings):
    teacher: Teaching = group(Teaching)
    augment: Augmentation = group(Augmentation)

    @classmethod
    def defaults(cls, context: Context) -> dict[str, Any]:
        augmentation = published_augmentation(context.pretrained_on, context.size)
        # Black borders that the backbone has never seen cost the teacher several points.
        if context.fill:
            augmentation["fill"] = context.fill
        if context.fast_small_network:
            augmentation |= {"pad": context.size // 16, "jitter": 0.0}
        rows_per_class = 25
        if context.preset == "fast" and not context.is_support:
            # On a large network, more than 10 would cost more than the student does.
            rows_per_class = 50 if context.is_small_network else 10
        rows = rows_per_class * max(context.way, 5)
        if context.is_support:
            rows = min(rows, MAX_SUPPORT_TEACHER_ROWS)
        return {"teacher.rows": rows, "augment": augmentation}


def _threshold(way: int) -> dict[str, Any]:
    return {"filter.threshold": 1.55 if way == 5 else round(0.963 * math.log(way), 4)}


class LabelSettings(TeacherSettings):
    filter: EntropyFilter = group(EntropyFilter)

    @classmethod
    def defaults(cls, context: Context) -> dict[str, Any]:
        return super().defaults(context) | _threshold(context.way)


class Student(Settings):
    steps: int = setting(200, "Optimiser steps.", ge=0, le=100_000)
    base_batch: int = setting(125, "Base images per step.", ge=1)
    support_batch: int = setting(
        125, "Support images per step. A smaller support set is repeated to fill it.", ge=1
    )
    optimizer: Literal["sgd", "adam"] = setting(
        "sgd", "adam gets further in few steps, and needs rates about a hundredth of SGD's."
    )
    lr: float = setting(0.025, "Learning rate of the backbone.", gt=0)
    head_lr: float = setting(0.05, "Learning rate of the head.", gt=0)
    momentum: float = setting(0.9, "Momentum, or Adam's beta 1.", ge=0, lt=1)
    weight_decay: float = setting(5e-4, "Weight decay of SGD.", ge=0)
    decay: bool = setting(False, "Lower the rates linearly to 0.")
    temperature: float = setting(4.0, "Temperature of the distillation.", gt=0)
    support_weight: float = setting(
        1.0, "Weight of the support images' cross-entropy (FeLMi's beta).", ge=0
    )
    from_teacher: bool = setting(False, "Start the head from the teacher, not at random.")
    batch_statistics: bool = setting(
        True, "Train with dropout, and with BatchNorm on batch statistics, which replace its own."
    )
    frozen_share: float = frozen_setting()
    cache: bool = setting(
        False, "Run the frozen layers once for each of a fixed set of images, not at every step."
    )
    cached_base: int = setting(
        512,
        "With cache: the base images that are distilled. They are not augmented.",
        ge=1,
        le=50_000,
    )
    cached_support: int = setting(
        125,
        "With cache: augmented support images an episode. With too few, they are not augmented.",
        ge=0,
    )


_STEPS = {"mini": (151, 307), "cifar-fs": (921, 307), "fc100": (1440, 288), "tiered": (201, 201)}
_SHORT = {"steps": 40, "base_batch": 50, "support_batch": 25, "from_teacher": True, "decay": True}
_FAST_SMALL = _SHORT | {
    "steps": 30,
    "base_batch": 25,
    "optimizer": "adam",
    "lr": 2.7e-4,
    "head_lr": 0.005,
    "momentum": 0.8,
    "support_weight": 2.0,
}
_FAST_SMALL_ON_SUPPORT = _FAST_SMALL | {
    "cache": True,
    "frozen_share": 0.5,
    "steps": 34,
    "base_batch": 8,
    "lr": 1.5e-4,
    "batch_statistics": False,
}
"""A user's pool may have only a few dozen images, which give poor statistics."""
_FAST_LARGE = _SHORT | {
    "cache": True,
    "cached_base": 192,
    "cached_support": 0,
    "frozen_share": LAST_BLOCK_OF_TWELVE,
    "steps": 12,
    "base_batch": 16,
    "lr": 0.01,
    "support_weight": 3.0,
    # The teacher's head fits features under the pretrained statistics. So few steps cannot refit it
    # to those of the user's images.
    "batch_statistics": False,
}


class HallucinationSettings(TeacherSettings):
    student: Student = group(Student)

    @classmethod
    def defaults(cls, context: Context) -> dict[str, Any]:
        student: dict[str, Any] = {
            "steps": _STEPS.get(context.dataset, (200, 200))[context.shot > 1]
        }
        if context.fast_small_network:
            student = _FAST_SMALL_ON_SUPPORT if context.is_support else _FAST_SMALL
        elif context.preset == "fast":
            student = _FAST_LARGE
        elif context.is_demo:
            student = _SHORT
        return super().defaults(context) | {"student": student}


class Mixup(Settings):
    kinds: Literal["both", "novel", "base", "none"] = setting(
        "both", "Novel-novel mixes, base-novel ones, both or none."
    )
    count: int = setting(
        1000, "The number of mixes kept (FeLMi's k). Twice as many are drawn.", ge=1, le=100_000
    )
    weight: float = setting(0.1, "Weight of the mixes' cross-entropy (FeLMi's gamma).", ge=0)
    hard: bool = setting(True, "Keep the mixes of smallest margin, not random ones.")
    pairing: Literal["across", "within", "random"] = setting(
        "across", "Whether a novel-novel mix pairs different classes, the same, or any."
    )
    alpha: float = setting(0.5, "A novel-novel weight is Beta(alpha, alpha).", gt=0)
    base_weight: Literal["uniform", "beta"] = setting(
        "uniform", "The distribution of the base image's weight."
    )
    base_high: float = setting(
        0.2, "With base_weight=uniform, the weight's upper bound.", ge=0, le=1
    )
    base_alpha: float = setting(
        1.0, "With base_weight=beta, both parameters of the distribution.", gt=0
    )
    anchors: int = setting(20, "Base images of lowest entropy that take part in mixes.", ge=1)
    features: Literal["batch", "live", "frozen"] = setting(
        "batch",
        "batch draws new mixes of each step's own images. The others choose them once, under the "
        "teacher, and mix the student's features (live) or the pretrained ones (frozen).",
    )


class FelmiSettings(HallucinationSettings):
    filter: EntropyFilter = group(EntropyFilter)
    mixup: Mixup = group(Mixup)

    @classmethod
    def defaults(cls, context: Context) -> dict[str, Any]:
        if context.shot == 1:
            beta, alpha, count = 1.0, 1.0, 125
            gamma = {"fc100": 16.0, "cifar-fs": 0.1}.get(context.dataset, 1.0)
        elif context.dataset == "fc100":
            beta, gamma, alpha, count = 1.0, 1.0, 1.0, 1000
        else:
            beta, gamma, alpha, count = 0.5, 0.1, 0.5, 1000
        mixup: dict[str, Any] = {"weight": gamma, "alpha": alpha, "count": count}
        defaults = super().defaults(context) | _threshold(context.way)
        if context.preset != "fast":
            return defaults | {"student.support_weight": beta, "mixup": mixup}
        mixup["anchors"] = 2 if context.is_small_network and context.is_support else 4
        if context.is_small_network:
            mixup["weight"] = 1.0
        # These schedules have too few base images in a batch to find good anchors there.
        if defaults["student"].get("cache"):
            mixup["features"] = "live"
        return defaults | {"mixup": mixup}
