import numpy as np
import pytest
import torch
from sklearn.linear_model import RidgeClassifier

from fslcli.engine.task import Task
from fslcli.methods import auto
from fslcli.settings.methods import AutoSettings
from tests.synthetic import make_task


@pytest.mark.parametrize("dimension", [5, 60])
def test_autos_candidates_are_ridge_regression_and_a_shrunken_discriminant(dimension):
    task = make_task(1, [6, 2, 4], dimension)
    support, query, classes = task.support[0], task.query[0], torch.tensor(task.classes)
    ridge, discriminant = (
        torch.nn.functional.linear(
            query, *auto._train(support, classes, auto.Candidate((), each, 0.5))
        )
        for each in (False, True)
    )
    oracle = (
        RidgeClassifier(0.5, class_weight="balanced")
        .fit(support.numpy(), task.classes)
        .decision_function(query.numpy())
    )
    np.testing.assert_allclose(ridge, (oracle - oracle.mean(1, keepdims=True)) / 2, atol=1e-3)

    means = task.class_means(support)
    scatter = (support - means[classes]).T @ (support - means[classes])
    precision = torch.linalg.inv(torch.eye(dimension) + scatter / (0.5 * scatter.trace() / 9))
    distances = torch.einsum(
        "qcd,de,qce->qc", query[:, None] - means, precision, query[:, None] - means
    )
    torch.testing.assert_close(
        discriminant.log_softmax(1), (-distances / 2).log_softmax(1), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("telling", [0, 1])
def test_auto_leans_on_the_layer_that_tells_the_classes_apart(telling):
    signal = make_task(1, [8] * 4, 100)
    parts = [signal.support, torch.randn(1, 32, 100, generator=torch.Generator().manual_seed(0))]
    task = Task(
        torch.cat(parts[:: 1 - 2 * telling], dim=2),
        signal.classes,
        signal.rng,
        groups=[[100], [100]],
    )
    norms = [part.norm() for part in auto.fit(task, AutoSettings()).weight.split(100, dim=2)]
    assert norms[telling] > 2 * norms[1 - telling]
