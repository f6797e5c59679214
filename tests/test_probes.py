import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import RidgeClassifier
from sklearn.neighbors import NearestCentroid

from benchmarks import plain
from fslcli.data.chance import Chance
from fslcli.methods import auto, cosine, dc, logistic, ncm, tim
from fslcli.methods.task import Base, Task, Transform, unit
from fslcli.models.losses import firth_loss
from fslcli.settings.methods import AutoSettings, Calibration, LinearProbing, LogisticSettings, NcmSettings, TimSettings


def make_task(episodes, sizes, dimension, seed=0, **more):
    random = np.random.default_rng(seed)
    classes = np.repeat(np.arange(len(sizes)), sizes)
    centres = random.normal(0.5, 0.6, (episodes, len(sizes), dimension))
    support, query = (
        torch.tensor(centres[:, rows] + random.normal(size=(episodes, len(rows), dimension))).float()
        for rows in (classes, np.arange(12) % len(sizes))
    )
    return Task(support, classes, Chance(seed, range(episodes)), query=query, **more)


@pytest.mark.parametrize(
    ("strength", "loss", "gradient"),
    [
        (0, 0.169846, [-0.156205, 0.114195, 0.042010]),
        (1, 2.006359, [0.354256, -0.104943, -0.249313]),
        (-0.001, 0.168010, [-0.156716, 0.114414, 0.042301]),
    ],
)
@pytest.mark.parametrize("function", [firth_loss, plain.firth_loss])
def test_firth_loss_has_the_worked_values(function, strength, loss, gradient):
    logits = torch.tensor([[2.0, 0, -1]], dtype=torch.float64, requires_grad=True)
    value = function(logits, torch.tensor([0]), strength)
    value.backward()
    assert value.item() == pytest.approx(loss, abs=1e-6)
    assert logits.grad[0].tolist() == pytest.approx(gradient, abs=1e-6)


@pytest.mark.parametrize(
    ("episodes", "sizes", "dimension", "options"),
    [
        (40, [1] * 5, 64, {"epochs": 300, "firth": 1}),  # along the episodes
        (40, [5] * 5, 64, {"epochs": 20}),
        (2, [5] * 5, 64, {"epochs": 20, "firth": 3}),  # by matrix products
        (2, [7, 1, 4], 6, {"epochs": 20, "firth": -0.1, "lr": 0.1}),  # more samples than features
        (2, [2, 2], 16, {"epochs": 20, "momentum": 0}),
        (1, [1] * 201, 8, {"epochs": 1}),  # the larger scale
        (3, [2] * 3, 24, {"epochs": 40, "firth": 1, "head": "mlp", "weight_decay": 0.05}),
    ],
)
def test_cosine_probe_takes_autograds_steps(episodes, sizes, dimension, options):
    task, settings = make_task(episodes, sizes, dimension), LinearProbing(**options)
    start, logits = cosine.initial_probe(task, settings), cosine.train(task, settings).head()(task.query)
    for episode in {0, episodes - 1}:
        hidden = None if start.hidden is None else start.hidden[episode]
        head = plain.CosineHead(dimension, len(sizes), start.direction[episode], hidden)
        orders = cosine.epoch_orders(task, settings)
        plain.linear_probe(head, task.support[episode], torch.tensor(task.classes), orders, settings)
        torch.testing.assert_close(logits[episode], head(task.query[episode]), atol=2e-4, rtol=1e-3)


@given(st.lists(st.integers(1, 9), min_size=3, max_size=7), st.sampled_from([3, 20, 200]), st.integers(0, 99))
@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_logistic_is_scikit_learns(sizes, dimension, seed):
    task = make_task(3, sizes, dimension, seed)
    task.support[0, -1] = task.support[0, 0]  # A repeated image makes the Gram matrix singular.
    probabilities = logistic.fit(task, LogisticSettings())(task.query).softmax(2)
    for support, query, ours in zip(unit(task.support).double(), unit(task.query).double(), probabilities, strict=True):
        oracle = plain.logistic(support.numpy(), task.classes, tol=1e-10)
        np.testing.assert_allclose(ours, oracle.predict_proba(query.numpy()), atol=1e-3)


def test_many_nearly_dependent_samples_still_give_the_oracles_probes():
    task = make_task(1, [100] * 3, 4)
    wide = task.support @ torch.randn(4, 400, generator=torch.Generator().manual_seed(0))
    task, settings = Task(wide, task.classes, task.chance), LinearProbing(epochs=2)
    oracle = plain.logistic(unit(wide[0]).double().numpy(), task.classes, tol=1e-10)
    ours = logistic.fit(task, LogisticSettings())(wide).softmax(2)[0]
    np.testing.assert_allclose(ours, oracle.predict_proba(unit(wide[0]).numpy()), atol=2e-3)
    head = plain.CosineHead(400, 3, cosine.initial_probe(task, settings).direction[0])
    plain.linear_probe(head, wide[0], torch.tensor(task.classes), cosine.epoch_orders(task, settings), settings)
    torch.testing.assert_close(cosine.train(task, settings).head()(wide)[0], head(wide[0]), atol=2e-3, rtol=0)


def test_two_way_logistic_is_the_multinomial_one():
    """scikit-learn fits one weight vector for two classes, which halves the penalty."""
    task = make_task(1, [5, 3], 20)
    oracle = plain.logistic(unit(task.support[0]).double().numpy(), task.classes, C=2, tol=1e-10)
    ours = logistic.fit(task, LogisticSettings())(task.query).softmax(2)[0]
    np.testing.assert_allclose(ours, oracle.predict_proba(unit(task.query[0]).numpy()), atol=1e-3)


@pytest.mark.parametrize(("strength", "scale"), [(0.3, 1), (10, 1), (-0.05, 1), (0, 30)])
def test_logistic_ends_where_autograds_gradient_vanishes(strength, scale):
    task = make_task(1, [30] * 4, 10)
    features = scale * unit(task.support)
    head = logistic.regress(features, task.one_hot, Transform(normalise=False), firth=strength)
    weight, bias = head.weight[0].double().requires_grad_(), head.bias[0].double().requires_grad_()
    loss = plain.firth_loss(features[0].double() @ weight.T + bias, torch.tensor(task.classes), strength)
    (loss + weight.square().sum() / 2 / 120).backward()
    assert max(weight.grad.abs().max(), bias.grad.abs().max()) < 5e-4 * scale


@pytest.mark.parametrize("dimension", [5, 60])
def test_autos_candidates_are_ridge_regression_and_a_shrunken_discriminant(dimension):
    task = make_task(1, [6, 2, 4], dimension)
    support, query, classes = task.support[0], task.query[0], torch.tensor(task.classes)
    ridge, discriminant = (
        torch.nn.functional.linear(query, *auto._train(support, classes, auto.Candidate((), each, 0.5)))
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
    distances = torch.einsum("qcd,de,qce->qc", query[:, None] - means, precision, query[:, None] - means)
    torch.testing.assert_close(discriminant.log_softmax(1), (-distances / 2).log_softmax(1), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("telling", [0, 1])
def test_auto_leans_on_the_layer_that_tells_the_classes_apart(telling):
    signal = make_task(1, [8] * 4, 100)
    parts = [signal.support, torch.randn(1, 32, 100, generator=torch.Generator().manual_seed(0))]
    task = Task(torch.cat(parts[:: 1 - 2 * telling], dim=2), signal.classes, signal.chance, groups=[[100], [100]])
    norms = [part.norm() for part in auto.fit(task, AutoSettings()).weight.split(100, dim=2)]
    assert norms[telling] > 2 * norms[1 - telling]


def test_ncm_is_the_nearest_centroid_of_centred_unit_features():
    base = torch.randn(50, 20) + 0.5
    task = make_task(5, [3, 4, 2], 20, base=Base(base, None))
    predicted = ncm.fit(task, NcmSettings())(task.query).argmax(2)
    for support, query, ours in zip(task.support, task.query, predicted, strict=True):
        oracle = NearestCentroid().fit(plain.unit((support - base.mean(0)).numpy()), task.classes)
        assert ours.tolist() == oracle.predict(plain.unit((query - base.mean(0)).numpy())).tolist()


def test_tim_takes_autograds_steps():
    task, settings = make_task(3, [2] * 4, 16), TimSettings(steps=60, lr=0.003)
    logits = tim.fit(task, settings)(task.query)
    for support, query, ours in zip(task.support, task.query, logits, strict=True):
        torch.testing.assert_close(
            ours, plain.tim(support, torch.tensor(task.classes), query, settings), atol=5e-3, rtol=0
        )


@pytest.mark.parametrize("class_size", [3, 40], ids=["singular", "full rank"])
def test_dc_samples_have_the_calibrated_mean_and_covariance(class_size, monkeypatch):
    monkeypatch.setattr(dc, "BLOCK_COLUMNS", 2)
    random, settings = np.random.default_rng(0), Calibration()
    labels = random.permutation(np.arange(4 * class_size) % 4)
    features = (random.normal(size=(len(labels), 5)) @ random.normal(size=(5, 5)) / 2 + labels[:, None]).astype("f4")
    vector = np.full(5, 1.2, "f4")
    base, generator = Base(torch.tensor(features), labels), torch.Generator().manual_seed(0)
    samples = dc.draw(torch.tensor(vector)[None], np.array([200_000]), base, settings, generator).numpy()
    mean, covariance = plain.calibrated(vector, *plain.base_statistics(features, labels), settings)
    np.testing.assert_allclose(samples.mean(0), mean, atol=0.02)
    np.testing.assert_allclose(np.cov(samples.T), covariance, atol=0.04)


def test_dc_predicts_as_the_plain_procedure_does_on_negative_features():
    random, settings = np.random.default_rng(0), Calibration(samples=1500)
    features, labels = random.normal(size=(200, 12)).astype("f4"), np.arange(200) % 5
    task = make_task(4, [2] * 3, 12, base=Base(torch.tensor(features), labels))
    ours, statistics = dc.calibrate(task, settings)(task.query).argmax(2), plain.base_statistics(features, labels)
    theirs = [
        plain.distribution_calibration(support.numpy(), task.classes, query.numpy(), statistics, settings, random)
        for support, query in zip(task.support, task.query, strict=True)
    ]
    assert (ours.numpy() == theirs).mean() > 0.9


@given(st.integers(2, 6), st.sampled_from([0.0, 1.0, 30.0]), st.integers(0, 99))
def test_preconditioned_logistic_is_scikit_learn_on_many_skewed_samples(ways, skew, seed):
    random = np.random.default_rng(seed)
    labels = np.arange(120) % ways
    features = random.normal(size=(120, 24)) + random.normal(size=(ways, 24))[labels] / 2
    features += skew * random.normal(size=(120, 1))
    features[:, :3] = 0  # The directions that the preconditioner's search starts from.
    inputs = torch.tensor(features, dtype=torch.float32)[None]
    head = logistic.regress(inputs, torch.eye(ways)[labels], Transform(normalise=False))
    oracle = plain.logistic(features, labels, tol=1e-9, solver="newton-cholesky", C=2 if ways == 2 else 1)
    np.testing.assert_allclose(head(inputs)[0].softmax(1), oracle.predict_proba(features), atol=5e-3)
