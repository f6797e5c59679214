"""One episode's pseudolabels, computed again from its teacher: a labels file is too small to hold them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from fslcli.errors import UserError
from fslcli.methods import teacher
from fslcli.methods.task import Base
from fslcli.report.text import csv_line
from fslcli.runtime import team
from fslcli.stages.run import Run
from fslcli.store.documents import writing_document
from fslcli.store.features import FeatureSplit
from fslcli.store.hdf5 import File


@dataclass(frozen=True)
class SoftLabels:
    classes: list[str]
    probabilities: np.ndarray
    """[image, class]"""
    entropies: np.ndarray
    kept: np.ndarray
    base: FeatureSplit


def check_episode(file: File, episode: int) -> None:
    if not 0 <= episode < (count := file.settings.get("episode.count", 1)):
        raise UserError(f"{file.path} has the episodes 0 to {count - 1}, and no episode {episode}.")


def soft_labels(run: Run, labels: File, episode: int) -> SoftLabels:
    check_episode(labels, episode)
    base = FeatureSplit(run.workspace.input_of(labels, "features"), "base")
    head = teacher.from_arrays(labels.read, range(episode, episode + 1), "cpu")
    logits = teacher.pseudolabel(head, Base(torch.from_numpy(base.features), None))[0]
    names = labels.read_names("classes")
    return SoftLabels(
        [names[label] for label in labels.read("episode_classes", episode)],
        logits.softmax(0).T.numpy(),
        teacher.entropy(logits).numpy(),
        np.unpackbits(labels.read("kept", episode), count=len(base.features)).astype(bool),
        base,
    )


def write_soft_labels(run: Run, labels: File, episode: int, path: Path) -> None:
    if not team.leads():
        return
    soft = soft_labels(run, labels, episode)
    if "base/paths" in soft.base.file.shapes:
        origins: dict[str, Sequence[object]] = {"path": soft.base.file.read_names("base/paths")}
    else:
        origins = {"row": range(len(soft.kept)), "base_class": [soft.base.classes[each] for each in soft.base.labels]}
    with writing_document(run.workspace, path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        file.write(
            csv_line([*origins, "label", "probability", "entropy", "kept", *(f"p:{name}" for name in soft.classes)])
        )
        for *origin, shares, entropy, kept in zip(
            *origins.values(), soft.probabilities, soft.entropies, soft.kept, strict=True
        ):
            numbers = [round(value, 6) for value in shares.tolist()]
            best = int(shares.argmax())
            file.write(
                csv_line([*origin, soft.classes[best], numbers[best], round(float(entropy), 6), int(kept), *numbers])
            )
