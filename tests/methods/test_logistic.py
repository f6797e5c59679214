import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fslcli.engine.head import Transform, fit_logistic, l2_normalize
from fslcli.engine.task import Task
from fslcli.methods import cosine, logistic
from fslcli.settings.methods import LinearProbing, LogisticSettings
from tests import oracles
from tests.synthetic import make_task


@given(
    st.lists(st.integers(1, 9), min_size=3, max_size=7),
    st.sampled_from([3, 20, 200]),
    st.integers(0, 99),
)
@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_logistic_is_scikit_learns(sizes, dimension, seed):
    task = make_task(3, sizes, dimension, seed)
    task.support[0, -1] = task.support[0, 0]  # A repeated image makes the Gram matrix singular.
    probabilities = logistic.fit(task, LogisticSettings())(task.query).softmax(2)
    for support, query, ours in zip(
        l2_normalize(task.support).double(),
        l2_normalize(task.query).double(),
        probabilities,
        strict=True,
    ):
        oracle = oracles.logistic(support.numpy(), task.classes, tol=1e-10)
        np.testing.assert_allclose(ours, oracle.predict_proba(query.numpy()), atol=1e-3)


def test_many_nearly_dependent_samples_still_give_the_oracles_probes():
    task = make_task(1, [100] * 3, 4)
    wide = task.support @ torch.randn(4, 400, generator=torch.Generator().manual_seed(0))
    task, settings = Task(wide, task.classes, task.rng), LinearProbing(epochs=2)
    oracle = oracles.logistic(l2_normalize(wide[0]).double().numpy(), task.classes, tol=1e-10)
    ours = logistic.fit(task, LogisticSettings())(wide).softmax(2)[0]
    np.testing.assert_allclose(ours, oracle.predict_proba(l2_normalize(wide[0]).numpy()), atol=2e-3)
    head = oracles.CosineHead(400, 3, cosine.initial_probe(task, settings).direction[0])
    oracles.linear_probe(
        head, wide[0], torch.tensor(task.classes), cosine.epoch_orders(task, settings), settings
    )
    torch.testing.assert_close(
        cosine.train(task, settings).head()(wide)[0], head(wide[0]), atol=2e-3, rtol=0
    )


def test_two_way_logistic_is_the_multinomial_one():
    """scikit-learn fits one weight vector for two classes, which halves the penalty."""
    task = make_task(1, [5, 3], 20)
    oracle = oracles.logistic(
        l2_normalize(task.support[0]).double().numpy(), task.classes, C=2, tol=1e-10
    )
    ours = logistic.fit(task, LogisticSettings())(task.query).softmax(2)[0]
    np.testing.assert_allclose(
        ours, oracle.predict_proba(l2_normalize(task.query[0]).numpy()), atol=1e-3
    )


@pytest.mark.parametrize(("strength", "scale"), [(0.3, 1), (10, 1), (-0.05, 1), (0, 30)])
def test_logistic_ends_where_autograds_gradient_vanishes(strength, scale):
    task = make_task(1, [30] * 4, 10)
    features = scale * l2_normalize(task.support)
    head = fit_logistic(features, task.one_hot, Transform(normalise=False), firth=strength)
    weight, bias = head.weight[0].double().requires_grad_(), head.bias[0].double().requires_grad_()
    loss = oracles.firth_loss(
        features[0].double() @ weight.T + bias, torch.tensor(task.classes), strength
    )
    (loss + weight.square().sum() / 2 / 120).backward()
    assert max(weight.grad.abs().max(), bias.grad.abs().max()) < 5e-4 * scale


@given(st.integers(2, 6), st.sampled_from([0.0, 1.0, 30.0]), st.integers(0, 99))
def test_preconditioned_logistic_is_scikit_learn_on_many_skewed_samples(ways, skew, seed):
    random = np.random.default_rng(seed)
    labels = np.arange(120) % ways
    features = random.normal(size=(120, 24)) + random.normal(size=(ways, 24))[labels] / 2
    features += skew * random.normal(size=(120, 1))
    features[:, :3] = 0  # The directions that the preconditioner's search starts from.
    inputs = torch.tensor(features, dtype=torch.float32)[None]
    head = fit_logistic(inputs, torch.eye(ways)[labels], Transform(normalise=False))
    oracle = oracles.logistic(
        features, labels, tol=1e-9, solver="newton-cholesky", C=2 if ways == 2 else 1
    )
    np.testing.assert_allclose(
        head(inputs)[0].softmax(1), oracle.predict_proba(features), atol=5e-3
    )
