"""A classifier for a user's support set, scored and calibrated on held-out images."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fslcli.engine import calibration, teacher
from fslcli.engine.fine_tuning import FineTunedNetwork
from fslcli.engine.head import LinearHead
from fslcli.engine.learner import Learner
from fslcli.engine.task import Base, Task
from fslcli.engine.task_builder import TaskBuilder
from fslcli.errors import UserError
from fslcli.settings.methods import LabelSettings


@dataclass(frozen=True)
class Fit:
    head: LinearHead
    prototypes: Tensor
    """[class, feature]: the class means that familiarity is measured against."""
    features: Tensor
    """[image, feature] of the whole support set, from the backbone that this head belongs to."""
    tuned_weights: Callable[[], dict[str, np.ndarray]] | None
    """Reads that backbone's weights, if it was fine-tuned."""


@dataclass(frozen=True)
class ValidatedFit:
    fit: Fit
    inverse_temperature: float
    """The factor that calibrates the head's logits."""
    threshold: float
    """Images less familiar than this are rejected."""
    held_out_rows: np.ndarray
    probabilities: np.ndarray
    """[held-out image, class], calibrated, each from a classifier that did not see the image."""


def support_task(tasks: TaskBuilder, rows: np.ndarray) -> Task:
    """Some rows of a support set, as a task of one episode."""
    labels = np.arange(len(tasks.split.class_names))
    return tasks.task(range(1), rows[None], tasks.split.labels[rows], labels[None])


@torch.no_grad()
def fit_support_teacher(learner: Learner, tasks: TaskBuilder) -> dict[str, np.ndarray]:
    """The teacher of a whole support set, as the arrays of a labels file with one episode."""
    rows = np.arange(len(tasks.split.labels))
    head = learner.fit(support_task(tasks, rows))
    assert (
        isinstance(head, LinearHead) and isinstance(learner.settings, LabelSettings) and tasks.base
    )
    episode = {
        "support": rows[None],
        "episode_classes": np.arange(len(tasks.split.class_names))[None],
    }
    return episode | teacher.to_arrays(head, tasks.base, learner.settings.filter)


class CrossValidation:
    def __init__(
        self,
        learner: Learner,
        tasks: TaskBuilder,
        duplicates: np.ndarray,
        teachers: teacher.StoredTeachers | None = None,
    ) -> None:
        """`duplicates` [image] is equal for copies of one image.

        `teachers` holds one that was fitted on the whole support set, so no fold may use it.
        """
        self.learner, self.tasks = learner, tasks
        self.duplicates, self.teachers = duplicates, teachers
        self.labels = tasks.split.labels

    def run(
        self, rows: np.ndarray, folds: int, advance: Callable[[float], None] = lambda share: None
    ) -> ValidatedFit:
        """Fit the whole method, its own choices included, without each fold and then on `rows`."""
        held_out_folds = self._split_into_folds(rows, folds)

        def advance_one_fit(share: float) -> None:
            advance(share / (len(held_out_folds) + 1))

        features = self.tasks.bank.features
        fold_logits = [features.new_zeros(0, len(self.tasks.split.class_names))]
        familiarities = [features.new_zeros(0)]
        for held_out in held_out_folds:
            fit = self._fit(np.setdiff1d(rows, held_out), advance_one_fit)
            fold_logits.append(fit.head(fit.features[held_out][None])[0])
            familiarities.append(calibration.familiarity(fit.features[held_out], fit.prototypes))
        fit = self._fit(rows, advance_one_fit)

        held_out_rows, logits = np.concatenate([*held_out_folds, rows[:0]]), torch.cat(fold_logits)
        inverse_temperature = 1.0
        if held_out_folds:
            truth = self._label_tensor(held_out_rows)
            inverse_temperature = calibration.fit_inverse_temperature(logits, truth)
        threshold = calibration.rejection_threshold(torch.cat(familiarities), fit.prototypes)
        probabilities = (inverse_temperature * logits).softmax(1).cpu().numpy()
        return ValidatedFit(fit, inverse_temperature, threshold, held_out_rows, probabilities)

    def _split_into_folds(self, rows: np.ndarray, folds: int) -> list[np.ndarray]:
        # An image that is filed under two classes would be tested against its own copy.
        _, image, copies = np.unique(self.duplicates[rows], return_inverse=True, return_counts=True)
        random = self.tasks.rng(range(1)).shared("folds")
        fold_of = calibration.assign_folds(self.labels[rows], copies[image] == 1, folds, random)
        return [rows[fold_of == fold] for fold in np.unique(fold_of[fold_of != calibration.NEVER])]

    def _label_tensor(self, rows: np.ndarray) -> Tensor:
        return torch.as_tensor(self.labels[rows], device=self.tasks.device)

    @torch.no_grad()
    def _fit(self, rows: np.ndarray, advance: Callable[[float], None]) -> Fit:
        task = support_task(self.tasks, rows)
        if "base_classes" in self.learner.method.needs:
            task = replace(task, base=Base(task.support[0], task.classes))
        if self.teachers and len(rows) == len(self.labels):
            stored = teacher.from_arrays(self.teachers, range(1), self.tasks.device)
            task = replace(task, teacher=stored)

        predictor = self.learner.fit(task, advance)
        if isinstance(predictor, FineTunedNetwork):
            every_image = self.tasks.samples(np.arange(len(self.labels))[None])
            head, features = predictor.head, predictor.features(every_image)[0]
            tuned_weights = predictor.objective.student.weights
        elif isinstance(predictor, LinearHead):
            head, features, tuned_weights = predictor, self.tasks.bank.features, None
        else:
            raise UserError("A classifier file holds a linear head, and this method returns none.")
        if not (head.weight.isfinite().all() and features[rows].isfinite().all()):
            raise UserError(
                "The method gave weights that are NaN or infinite. Lower its learning rate with --set."
            )
        groups = self.tasks.split.groups
        usual_features = features[rows, : groups[0][0] if groups else None]
        prototypes = calibration.prototypes(usual_features, self._label_tensor(rows))
        return Fit(head, prototypes, features, tuned_weights)
