from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import RidgeClassifier
from torch.utils._python_dispatch import TorchDispatchMode

from fslcli.engine.task import Task
from fslcli.methods import auto
from fslcli.settings.auto import AutoSettings
from tests.synthetic import make_task


def candidate_logits(task, is_discriminant):
    support, query = task.support[0], task.query[0]
    candidate = auto.Candidates.of(task, [np.zeros(0)], [(is_discriminant, 0.5)])
    coefficients, bias = auto._fit_kernels(
        (support @ support.T)[None], task.classes, task, candidate
    )
    return query @ (coefficients[0] @ support).T + bias[0]


@pytest.mark.parametrize("dimension", [5, 60])
def test_the_ridge_candidate_is_scikit_learns(dimension):
    task = make_task(1, [4] * 3, dimension)
    oracle = (
        RidgeClassifier(0.5)
        .fit(task.support[0].numpy(), task.classes)
        .decision_function(task.query[0].numpy())
    )
    expected = (oracle - oracle.mean(1, keepdims=True)) / 2
    np.testing.assert_allclose(candidate_logits(task, False), expected, atol=1e-3)


@pytest.mark.parametrize("sizes", [[4, 4, 4], [6, 2, 4]])
@pytest.mark.parametrize("dimension", [5, 60])
def test_the_discriminant_is_mahalanobis_distance_less_the_noise_of_each_mean(dimension, sizes):
    task = make_task(1, sizes, dimension)
    support, query, classes = task.support[0].double().numpy(), task.query[0].numpy(), task.classes

    def means_and_scatter(rows):
        means = np.stack([support[rows & (classes == label)].mean(0) for label in range(3)])
        residuals = (support - means[classes])[rows]
        return means, residuals.T @ residuals

    means, scatter = means_and_scatter(classes >= 0)
    rho = 0.5 * scatter.trace() / 9
    offsets = query[:, None] - means
    distances = np.einsum(
        "qcd,de,qce->qc", offsets, np.linalg.inv(np.eye(dimension) + scatter / rho), offsets
    )
    if len(set(sizes)) > 1:
        errors = []
        for row, label in enumerate(classes):
            other_means, other_scatter = means_and_scatter(np.arange(len(classes)) != row)
            offset = support[row] - other_means[label]
            distance = offset @ np.linalg.solve(np.eye(dimension) + other_scatter / rho, offset)
            errors.append(distance * (sizes[label] - 1) / sizes[label])
        own, freedom = np.bincount(classes, errors) / sizes, np.subtract(sizes, 1)
        distances -= (freedom * own + 2 * own.mean()) / (freedom + 2) / sizes
    expected = torch.tensor(-distances / 2).log_softmax(1)
    np.testing.assert_allclose(
        candidate_logits(task, True).log_softmax(1), expected, atol=2e-3, rtol=1e-3
    )


@pytest.mark.parametrize("sizes", [[10] * 3, [20, 3, 7]])
def test_large_support_sets_get_the_same_classifier_from_the_scatter_matrix(monkeypatch, sizes):
    task = replace(make_task(1, sizes, 24), groups=[[8], [4, 4], [8]])
    by_kernels = auto.fit(task, AutoSettings())(task.query)
    monkeypatch.setattr(auto, "_average_by_kernels", auto._average_by_scatter)
    monkeypatch.setattr(auto, "ROWS_PER_BLOCK", 7)
    monkeypatch.setattr(auto, "COLUMNS_PER_BLOCK", 5)
    torch.testing.assert_close(
        auto.fit(task, AutoSettings())(task.query), by_kernels, atol=5e-3, rtol=1e-3
    )


@pytest.mark.parametrize("size", [150, 300], ids=["kernels", "scatter"])
def test_hundreds_of_images_are_all_used(size):
    task = make_task(1, [size] * 3, 500)
    predicted = auto.fit(task, AutoSettings())(task.query).argmax(2)[0]
    assert predicted.tolist() == [0, 1, 2] * 4


@pytest.mark.parametrize("telling", [0, 1])
def test_it_leans_on_the_layer_that_tells_the_classes_apart(telling):
    signal = make_task(1, [8] * 4, 100)
    parts = [signal.support, torch.randn(1, 32, 100, generator=torch.Generator().manual_seed(0))]
    features = torch.cat(parts[::-1] if telling else parts, dim=2)
    task = Task(features, signal.classes, signal.rng, groups=[[100], [100]])
    norms = [part.norm() for part in auto.fit(task, AutoSettings()).weight.split(100, dim=2)]
    assert norms[telling] > 2 * norms[1 - telling]


def test_it_never_reads_a_value_back_from_the_device():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            operations.add(operation.name())
            return operation(*arguments, **options or {})

    operations, task = set(), replace(make_task(2, [6, 2, 4], 24), groups=[[8], [8], [8]])
    with Recorder():
        auto.fit(task, AutoSettings())
    waiting = {
        "aten::_local_scalar_dense",
        "aten::nonzero",
        "aten::_linalg_check_errors",
        "aten::masked_select",
    }
    assert "aten::linalg_cholesky_ex" in operations and not operations & waiting
