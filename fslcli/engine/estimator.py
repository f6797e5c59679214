"""Running the user's own code as a method, and checking that it is inductive."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fslcli.engine.head import LinearHead
from fslcli.engine.samples import Predictor, Samples
from fslcli.engine.task import Task
from fslcli.errors import UserError


@dataclass(frozen=True)
class FittedEstimators:
    """One object with scikit-learn's `predict` for each episode."""

    estimators: list[Any]
    ways: int

    def scores(self, queries: Samples) -> Tensor:
        features = queries.features.cpu().numpy()
        answers = [
            np.asarray(estimator.predict(rows))
            for estimator, rows in zip(self.estimators, features, strict=True)
        ]
        for answer in answers:
            if answer.shape != features.shape[1:2] or not np.isin(answer, range(self.ways)).all():
                raise UserError(
                    f"{type(self.estimators[0]).__name__}.predict(X) should return one of the "
                    f"labels 0 to {self.ways - 1} for each row of X. It returned {answer.dtype} of "
                    f"the shape {answer.shape}."
                )
        return torch.eye(self.ways)[np.array(answers).astype(int)]


def fit_estimator(estimator: Any, task: Task, settings: Any) -> FittedEstimators:
    """Fit a fresh copy of `estimator`, a class or an object, to each episode's raw features."""
    fitted = []
    for position, features in enumerate(task.support.cpu().numpy()):
        arguments = settings.arguments()
        for name, value in arguments.items():
            if name.endswith("random_state") and value is None:  # So that results repeat.
                arguments[name] = task.rng.integer("estimator", position) % 2**32
        fresh: Any
        if inspect.isclass(estimator):
            fresh = estimator(**arguments)
        else:
            fresh = copy.deepcopy(estimator)
            if arguments:
                fresh.set_params(**arguments)
        with torch.enable_grad():
            fresh.fit(features, task.classes.copy())
        fitted.append(fresh)
    return FittedEstimators(fitted, task.ways)


@dataclass(frozen=True)
class InductivePredictor:
    """Refuses a predictor whose answer for a query depends on the other queries."""

    predictor: Predictor
    name: str

    def scores(self, queries: Samples) -> Tensor:
        scores = self.predictor.scores(queries)
        # As many rows as before, so that an inductive predictor's arithmetic is the very same.
        kept = max(1, queries.rows.shape[1] // 3)
        others = Samples(queries.bank, queries.rows[:, np.arange(queries.rows.shape[1]) % kept])
        among_others = self.predictor.scores(others)[:, :kept]
        if not torch.allclose(among_others, scores[:, :kept], rtol=1e-3, atol=1e-4, equal_nan=True):
            raise UserError(
                f"{self.name}'s answer for a query changes with the other queries, or by chance. "
                "If it uses them on purpose, give it the attribute `transductive = True`, and "
                "tables will say so."
            )
        return scores


def fit_inductive(
    fit: Callable[[Task, Any], Predictor], name: str, task: Task, settings: Any
) -> Predictor:
    predictor = fit(task, settings)
    if not hasattr(predictor, "scores"):
        raise UserError(f"{name} should return a LinearHead, or an object with scores(queries).")
    # A linear head scores each query alone, by construction.
    return predictor if type(predictor) is LinearHead else InductivePredictor(predictor, name)
