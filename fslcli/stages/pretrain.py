"""`fsl pretrain`: a data set's base classes to a backbone file."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np

from fslcli.data.catalog import identify
from fslcli.errors import UserError
from fslcli.runtime import team
from fslcli.runtime.progress import note, progress
from fslcli.settings.base import Overrides, values_of, with_flags
from fslcli.settings.pretraining import PretrainSettings, resolve_pretraining
from fslcli.stages.datasets import images_for
from fslcli.stages.run import Job, PathLike, Run, RunOptions
from fslcli.store import backbones
from fslcli.store.atomic import replacing
from fslcli.store.hdf5 import Arrays, Content, File

if TYPE_CHECKING:
    from fslcli.models.encoder import Encoder

SECONDS_BETWEEN_SAVES = 30.0
VALIDATION_IMAGES_A_CLASS, VALIDATION_CLASSES = 50, 100


def pretrain_settings(
    dataset: PathLike = "glyphs",
    *,
    backbone: str | None = None,
    recipe: str | None = None,
    preset: str = "paper",
    epochs: int | None = None,
    seed: int | None = None,
    settings: Overrides | None = None,
) -> PretrainSettings:
    name, own = identify(dataset)
    flags = {"backbone.name": backbone, "recipe": recipe, "epochs": epochs, "seed": seed}
    return resolve_pretraining("" if own else name, preset, with_flags(settings, flags))


def pretrain(
    dataset: PathLike = "glyphs",
    *,
    data: PathLike | None = None,
    download: bool = False,
    backbone: str | None = None,
    recipe: str | None = None,
    preset: str = "paper",
    epochs: int | None = None,
    seed: int | None = None,
    settings: Overrides | None = None,
    **options: Unpack[RunOptions],
) -> Path:
    """Train a backbone on a data set's base classes, and return the path of its file."""
    run = Run.of(**options)
    run.check_output("backbone")
    chosen = pretrain_settings(
        dataset, backbone=backbone, recipe=recipe, preset=preset, epochs=epochs, seed=seed, settings=settings
    )
    images = images_for(run.workspace, dataset, chosen.backbone, data, download, split_seed=chosen.seed)
    name = images.about["dataset"]
    if "base" not in images.about["identity"]:
        raise UserError(f"{name} has no base classes to pretrain on. Evaluate on it with `fsl adapt --dataset`.")
    label = f"{name}-{chosen.backbone.name}-{chosen.recipe}-{chosen.epochs}ep"
    return run.produce(
        "backbone",
        label,
        lambda job: _train(run, job, images, chosen),
        settings=values_of(chosen),
        inputs={"images": images},
    ).path


def _train(run: Run, job: Job, images: File, settings: PretrainSettings) -> Content:
    import torch

    from fslcli.data.bank import ImageBank
    from fslcli.recipes.loop import Training

    runtime, checkpoint = run.runtime(), job.scratch / "training.pt"
    with runtime.seeded(settings.seed):
        training = Training(
            settings, ImageBank(images.map("base/images"), runtime.device), images.read("base/labels"), runtime
        )
        if team.share(checkpoint.exists()):
            training.load_state_dict(torch.load(checkpoint, "cpu", weights_only=True))
            note(f"Resuming in epoch {training.epoch + 1}, after step {training.step}.")
        shapes = [training.shape_of(epoch) for epoch in range(training.epochs)]
        sizes = [steps * batch for steps, batch in shapes]
        done = sum(sizes[: training.epoch]) + sum(training.step * batch for _, batch in shapes[training.epoch :][:1])
        saved_at = time.monotonic()

        def effort(position: float) -> float:
            """An image of half the side costs about a third."""
            a_generation = sum(sizes[: settings.epochs])
            generations, rest = divmod(position, a_generation)
            cheap = settings.half_size_share * a_generation
            return position - 2 / 3 * (generations * cheap + min(rest, cheap))

        with progress("Pretraining", sum(sizes), "image", done, effort) as advance:
            for count in training.run(_validator(images, settings)):
                advance(count, _status(training.curve, training.epochs))
                if team.leads() and time.monotonic() - saved_at >= SECONDS_BETWEEN_SAVES:
                    with replacing(checkpoint) as draft, draft.open("wb") as file:
                        torch.save(training.state_dict(), file)
                    saved_at = time.monotonic()

    curve = {f"curve/{name}": np.array([epoch[name] for epoch in training.curve]) for name in training.curve[-1]}
    more = {"generations": settings.distill.generations, "fill": settings.augment.fill}
    about = backbones.describe(settings.backbone, images.about["dataset"], settings.recipe, False, **more)
    arrays: Arrays = {
        **backbones.weight_arrays(training.encoder),
        **curve,
        "classes": images.read_names("base/classes"),
    }
    return Content(arrays, about, runtime.describe() | {"processes": team.size()})


def _status(curve: list[dict[str, float]], epochs: int) -> str:
    if not curve:
        return ""
    scores = "/".join(f"{value:.1f}" for name, value in curve[-1].items() if name.startswith("val"))
    return f"epoch {len(curve)}/{epochs}: loss {curve[-1]['loss']:.2f}" + (f", val {scores}%" if scores else "")


def _validator(images: File, settings: PretrainSettings) -> Callable[["Encoder"], dict[str, float]]:
    """Scores `ncm` at 1 and 5 shots, on a fixed part of the validation split."""
    import torch

    from fslcli.data.chance import Chance
    from fslcli.data.episodes import Sampler
    from fslcli.methods import ncm
    from fslcli.methods.task import Task
    from fslcli.settings.episodes import EpisodeSettings
    from fslcli.settings.methods import NcmSettings

    if not (settings.val_episodes and "val" in images.about["identity"] and team.leads()):
        return lambda encoder: {}
    labels, names = images.read("val/labels"), images.read_names("val/classes")
    place = np.arange(len(labels)) - np.searchsorted(labels, labels)
    rows = np.flatnonzero((place < VALIDATION_IMAGES_A_CLASS) & (labels < VALIDATION_CLASSES))
    labels, pictures = labels[rows], torch.from_numpy(images.map("val/images")[rows])
    sizes, numbers = np.bincount(labels), range(settings.val_episodes)
    samplers = [
        Sampler(labels, names, EpisodeSettings(way=min(5, len(sizes)), shot=shot, queries=min(15, sizes.min() - shot)))
        for shot in (1, 5)
        if shot < sizes.min() and len(sizes) > 1
    ]

    def validate(encoder: "Encoder") -> dict[str, float]:
        features, scores = encoder.embed(pictures).cpu(), {}
        for sampler in samplers:
            episodes = sampler.draw(numbers)
            head = ncm.fit(Task(features[episodes.support], sampler.support_classes, Chance(0, numbers)), NcmSettings())
            predicted = np.take_along_axis(episodes.classes, head(features[episodes.query]).argmax(2).numpy(), axis=1)
            scores[f"val_{sampler.settings.shot}shot"] = float(100 * (predicted == labels[episodes.query]).mean())
        return scores

    return validate
