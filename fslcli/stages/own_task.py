"""A method on the user's own support set: its teacher, and the classifier with its held-out checks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fslcli.data.bank import ImageBank
from fslcli.data.chance import Chance
from fslcli.errors import UserError
from fslcli.methods import METHODS, held_out, teacher
from fslcli.methods.classifier import head_content
from fslcli.methods.fine_tuning import FineTuner
from fslcli.methods.task import Base, Head, Task
from fslcli.models.encoder import Encoder
from fslcli.report.quality import assess
from fslcli.runtime.progress import progress
from fslcli.settings.methods import AutoSettings, LabelSettings, MethodSettings, TeacherSettings
from fslcli.stages.run import Run
from fslcli.store import backbones
from fslcli.store.features import FeatureSplit
from fslcli.store.hdf5 import Content, File

MOST_EVENED_ROWS = 20_000


@dataclass(frozen=True)
class Fitted:
    head: Head
    prototypes: Tensor
    features: Tensor
    """Of every support image, as this head takes them."""


@dataclass(frozen=True)
class Checked:
    fitted: Fitted
    sharpness: float
    """The factor that calibrates the head's logits."""
    threshold: float
    rows: np.ndarray
    """The support images that were held out."""
    probabilities: np.ndarray
    """Theirs [image, class], calibrated."""


class OwnTask:
    def __init__(
        self, run: Run, features: File, settings: MethodSettings, method: str, labels: File | None = None
    ) -> None:
        self.method, self.labels = method, labels
        self.run, self.file, self.settings, self.runtime = run, features, settings, run.runtime()
        self.support, self.pool = FeatureSplit(features, "novel"), FeatureSplit(features, "base")
        self.chance = Chance(settings.episode.seed, range(1))
        self.groups: Sequence[Sequence[int]] = ()
        self.features = self.tensor(self.support.features)
        if isinstance(settings, AutoSettings):
            self.groups = features.about["groups"]
            self.features = torch.cat([self.features, self.tensor(features.read("novel/middle"))], dim=1)

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.runtime.device)

    @cached_property
    def backbone(self) -> File:
        return self.run.workspace.input_of(self.file, "backbone")

    @cached_property
    def encoder(self) -> Encoder:
        return backbones.load_encoder(self.backbone, self.runtime)

    @cached_property
    def images(self) -> Tensor:
        return self.tensor(self.support.images(self.run.workspace).stored)

    @cached_property
    def base(self) -> Base | None:
        if not self.pool.exists:
            return None
        bank = ImageBank(self.pool.images(self.run.workspace).stored, self.runtime.device)
        return Base(self.tensor(self.pool.features), None, bank)

    def evened(self, rows: np.ndarray) -> np.ndarray:
        """`rows`, with small classes repeated. The papers' methods expect equal classes, and favour a larger one."""
        members = [rows[self.support.labels[rows] == each] for each in range(len(self.support.classes))]
        size = min(max(map(len, members)), MOST_EVENED_ROWS // len(members))
        return np.concatenate([np.resize(each, max(size, len(each))) for each in members])

    def teacher_of(self, rows: np.ndarray) -> Head:
        assert isinstance(self.settings, TeacherSettings)
        rows = self.evened(rows)
        return teacher.train(
            self.encoder, self.images[rows][None], self.support.labels[rows], self.chance, self.settings
        )

    def labels_content(self) -> Content:
        assert self.base and isinstance(self.settings, LabelSettings)
        rows = np.arange(len(self.features))
        head = self.teacher_of(rows)
        kept = teacher.kept(teacher.entropy(teacher.pseudolabel(head, self.base)), self.settings.filter)
        arrays = {"support": rows[None], "episode_classes": np.arange(len(self.support.classes))[None]}
        about = {key: self.file.about[key] for key in ("dataset", "backbone", "own")}
        return Content(
            {**arrays, **teacher.as_arrays(head, kept), "classes": self.support.classes}, about, self.runtime.describe()
        )

    @cached_property
    def tuner(self) -> FineTuner | None:
        method = METHODS[self.method]
        return (
            FineTuner(method.load(), self.encoder, len(self.support.classes), self.settings)
            if method.fine_tunes
            else None
        )

    @torch.no_grad()
    def fit(self, rows: np.ndarray, advance: Callable[[float], None]) -> Fitted:
        method, classes = METHODS[self.method], self.support.labels[rows]
        # With no base classes to borrow from, Distribution Calibration takes each class's own statistics.
        base = Base(self.features[rows], classes) if hasattr(self.settings, "dc") else self.base
        shown = rows if self.groups else self.evened(rows)  # `auto` weighs classes itself, and holds images out.
        task = Task(self.features[shown][None], self.support.labels[shown], self.chance, base, groups=self.groups)
        if self.labels and len(rows) == len(self.features):
            task = replace(task, teacher=teacher.from_arrays(self.labels.read, range(1), self.runtime.device))
        elif method.taught:
            task = replace(task, teacher=self.teacher_of(rows))
        if self.tuner:
            head = self.tuner.fit(replace(task, images=self.images[shown]), advance)
            features = self.tuner.objective.embed(self.images)
        else:
            head, features = method.load()(task, self.settings), self.features
            advance(1)
        if not (head.weight.isfinite().all() and features[rows].isfinite().all()):
            raise UserError(f"{self.method} gave weights that are NaN or infinite. Lower its learning rate with --set.")
        usual = features[rows, : self.support.features.shape[1]]
        return Fitted(head, held_out.prototypes(usual, self.tensor(classes).long()), features)

    def checked_fit(
        self, rows: np.ndarray, folds: int, advance: Callable[[float], None] = lambda share: None
    ) -> Checked:
        """Run the whole method, its own choices included, on each fold's complement, and last on all of `rows`."""
        classes, hashes = self.support.labels, np.array(self.file.read_names("novel/hashes"))[rows]
        # An image that stands under two classes would be tested against its own copy.
        _, kinds, copies = np.unique(hashes, return_inverse=True, return_counts=True)
        fold_of = held_out.assign_folds(classes[rows], copies[kinds] == 1, folds, self.chance.shared("folds"))
        parts = [rows[fold_of == fold] for fold in np.unique(fold_of[fold_of != held_out.NEVER])]
        logits, familiar = [self.features.new_zeros(0, len(self.support.classes))], [self.features.new_zeros(0)]

        def advance_one(share: float) -> None:
            advance(share / (len(parts) + 1))

        for part in parts:
            fitted = self.fit(np.setdiff1d(rows, part), advance_one)
            logits.append(fitted.head(fitted.features[part][None])[0])
            familiar.append(
                held_out.familiarity(fitted.features[part, : fitted.prototypes.shape[1]], fitted.prototypes)
            )
        held, fitted = np.concatenate([*parts, rows[:0]]), self.fit(rows, advance_one)
        sharpness = held_out.best_sharpness(torch.cat(logits), self.tensor(classes[held]).long()) if parts else 1.0
        probabilities = (sharpness * torch.cat(logits)).softmax(1).cpu().numpy()
        return Checked(
            fitted, sharpness, held_out.rejection_threshold(torch.cat(familiar), fitted.prototypes), held, probabilities
        )

    def classifier_content(self, folds: int) -> Content:
        classes, names = self.support.labels, self.file.read_names("novel/paths")
        with progress(f"Fitting and checking {self.method}", 1, "classifier") as advance:
            checked = self.checked_fit(np.arange(len(classes)), folds, advance)
        said = np.full(len(classes), held_out.NEVER)
        said[checked.rows] = checked.probabilities.argmax(1)
        arrays, transform = head_content(checked.fitted.head, checked.sharpness, checked.fitted.prototypes)
        weights = self.tuner.student.weights() if self.tuner else self.backbone.read_group("weights")
        hashes = self.file.read_names("novel/hashes")
        about = {
            "method": self.method,
            "backbone": self.backbone.about,
            "transform": transform,
            "threshold": checked.threshold,
            "report": assess(self.support.classes, names, hashes, classes, checked.rows, checked.probabilities),
        }
        content: dict[str, Any] = {
            **{f"weights/{key}": array for key, array in weights.items()},
            **{f"head/{key}": array for key, array in arrays.items()},
            **{"support/names": names, "support/labels": classes, "support/held_out": said},
        }
        return Content({**content, "classes": self.support.classes}, about, self.runtime.describe())
