from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge, RidgeClassifier
from torch.utils._python_dispatch import TorchDispatchMode

from fslcli.engine.task import Names, Task
from fslcli.methods import auto
from fslcli.methods.auto import discriminants, features, pool
from fslcli.settings.auto import AutoSettings
from tests.synthetic import make_task


def candidate_logits(task, is_discriminant):
    support, query = task.support[0], task.query[0]
    candidate = discriminants.Candidates.of(task, [np.ones(1)], [(is_discriminant, 0.5)])
    coefficients, bias = discriminants.fit_kernels(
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
    monkeypatch.setattr(discriminants, "_average_by_kernels", discriminants._average_by_scatter)
    monkeypatch.setattr(features, "ROWS_PER_BLOCK", 7)
    monkeypatch.setattr(discriminants, "COLUMNS_PER_BLOCK", 5)
    torch.testing.assert_close(
        auto.fit(task, AutoSettings())(task.query), by_kernels, atol=5e-3, rtol=1e-3
    )


@pytest.mark.parametrize("size", [150, 300], ids=["kernels", "scatter"])
def test_hundreds_of_images_are_all_used(size):
    task = make_task(1, [size] * 3, 500)
    predicted = auto.fit(task, AutoSettings())(task.query).argmax(2)[0]
    assert predicted.tolist() == [0, 1, 2] * 4


@pytest.mark.parametrize("groups", [[[100], [100]], [[100, 100]]], ids=["layers", "networks"])
@pytest.mark.parametrize("telling", [0, 1])
def test_it_leans_on_the_features_that_tell_the_classes_apart(telling, groups):
    signal = make_task(1, [8] * 4, 100)
    parts = [signal.support, torch.randn(1, 32, 100, generator=torch.Generator().manual_seed(0))]
    joined = torch.cat(parts[::-1] if telling else parts, dim=2)
    task = Task(joined, signal.classes, signal.rng, groups=groups)
    norms = [part.norm() for part in auto.fit(task, AutoSettings()).weight.split(100, dim=2)]
    assert norms[telling] > 1.5 * norms[1 - telling]


def clusters(shot, episodes=20, ways=6, noise=1.6, seed=0):
    """Episodes over the same classes, with 30 queries a class, and the classes' directions."""
    random = np.random.default_rng(seed)
    centres, truth = random.normal(size=(ways, 32)), np.arange(ways).repeat(30)

    def sample(classes, *shape):
        return torch.tensor(
            centres[classes] + noise * random.normal(size=(*shape, len(classes), 32))
        )

    classes, rng = np.arange(ways).repeat(shot), make_task(episodes, [1], 1).rng
    task = Task(
        sample(classes, episodes).float(), classes, rng, query=sample(truth, episodes).float()
    )
    return task, truth, F.normalize(torch.tensor(centres).float()), sample


def accuracy(task, truth, **more):
    head = auto.fit(replace(task, **more), AutoSettings())
    return 100 * (head(task.query).argmax(2).numpy() == truth).mean()


@pytest.mark.parametrize("shot", [1, 3])
def test_true_names_help_and_shuffled_or_missing_ones_do_no_harm(shot):
    task, truth, directions, _ = clusters(shot)

    def with_names(embeddings):
        return accuracy(task, truth, names=Names(embeddings.expand(20, 6, 32), slice(32), 20.0))

    plain = accuracy(task, truth)
    assert with_names(directions) > plain + 5
    assert with_names(directions.roll(1, 0)) > plain - 0.5
    assert with_names(0 * directions) == pytest.approx(plain, abs=0.5)
    assert with_names(directions * (torch.arange(6) < 3)[:, None]) > plain


@pytest.mark.parametrize("shot", [1, 2])
def test_true_names_help_with_hundreds_of_classes(shot):
    task, truth, directions, _ = clusters(shot, episodes=1, ways=300, noise=1.0)
    names = Names(directions[None], slice(32), 20.0)
    assert accuracy(task, truth, names=names) > accuracy(task, truth) + 1


def test_a_pool_beside_identical_support_images_gives_finite_weights():
    task, truth, _, sample = clusters(2, episodes=5, ways=2)
    pool = sample(truth.repeat(3)).float()
    blank = replace(task, support=1 + 1e-6 * task.support, pool=pool)
    head = auto.fit(blank, AutoSettings())
    assert head.weight.isfinite().all() and head.bias.isfinite().all()


def test_a_pool_helps_even_with_strangers_and_uneven_classes():
    task, truth, _, sample = clusters(1, episodes=10, noise=1.3)
    strangers = clusters(1, episodes=1, noise=1.3, seed=1)[0].query[0, :40]
    uneven = sample(np.arange(6).repeat([30, 19, 12, 8, 5, 3])).float()
    plain = accuracy(task, truth)
    assert accuracy(task, truth, pool=sample(truth).float()) > plain + 8
    assert accuracy(task, truth, pool=torch.cat([uneven, strangers])) > plain
    assert accuracy(task, truth, pool=uneven[:1]) > plain - 2


def test_the_pools_ridge_regression_is_scikit_learns():
    random = np.random.default_rng(0)
    images, weights = random.normal(1, size=(12, 7)), random.uniform(0.2, 1, 12)
    targets = random.dirichlet(np.ones(3), 12)
    arguments = (torch.tensor(array) for array in (images @ images.T, targets, weights))
    coefficients, bias = (tensor.numpy() for tensor in pool._ridge(*arguments))

    mass = weights @ targets
    oracle = Ridge(pool.RIDGE).fit(images, targets, weights * (targets @ (mass.mean() / mass)))
    np.testing.assert_allclose(coefficients.T @ images, oracle.coef_, atol=1e-8)
    centred = images - np.average(images, 0, weights * (targets @ (1 / mass)))
    np.testing.assert_allclose(images @ oracle.coef_.T + bias, centred @ oracle.coef_.T, atol=1e-8)


def test_labels_spread_along_a_chain_and_not_to_a_cluster_of_strangers():
    angles = np.concatenate(
        [np.linspace(0, 1.2, 20), np.linspace(2, 2.3, 20), np.linspace(4, 4.3, 20)]
    )
    points = torch.tensor(np.stack([np.cos(angles), np.sin(angles)], 1)).float()
    points = points[[0, 20, *range(1, 20), *range(21, 60)]]
    received = pool._propagate(points @ points.T, torch.eye(2))[2:]
    assert received[:38].argmax(1).tolist() == [0] * 19 + [1] * 19
    assert received[38:].max() == 0


def test_it_never_reads_a_value_back_from_the_device():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            operations.add(operation.name())
            return operation(*arguments, **options or {})

    operations, task = set(), replace(make_task(2, [6, 2, 4], 24), groups=[[8], [8], [8]])
    names = Names(torch.eye(8)[:3].expand(2, 3, 8), slice(8), 10.0)
    task = replace(task, names=names, pool=task.query[0])
    with Recorder():
        auto.fit(task, AutoSettings())
    waiting = {
        "aten::_local_scalar_dense",
        "aten::nonzero",
        "aten::_linalg_check_errors",
        "aten::masked_select",
    }
    assert "aten::linalg_cholesky_ex" in operations and not operations & waiting
