import numpy as np
import pytest
import torch

from fslcli.engine import teacher
from fslcli.settings.methods import EntropyFilter
from tests import oracles
from tests.synthetic import image_task, method_settings, random_encoder

SPEC = {"name": "resnet12", "width": 0.125, "size": 16, "dropout": False}


@pytest.fixture(scope="module")
def encoder():
    return random_encoder(**SPEC)


def test_the_filter_keeps_what_passes_and_never_less_than_a_batch():
    entropies = torch.tensor([1.6, 0.2, 1.55, 1.58, 1.0])
    assert teacher.kept(entropies, EntropyFilter(), least=1).tolist() == [
        False,
        True,
        True,
        False,
        True,
    ]
    assert teacher.kept(entropies, EntropyFilter(threshold=0), least=2).tolist() == [
        False,
        True,
        False,
        False,
        True,
    ]


def test_teacher_is_scikit_learn_on_the_repeated_support_set(encoder):
    settings = method_settings(
        "teacher", augment={"pad": 0, "jitter": 0, "flip": False}, teacher={"rows": 24}
    )
    task = image_task(encoder, 3, 2, 10)
    head = teacher.train(encoder, task, settings)
    oracle = oracles.logistic(
        oracles.l2_normalize(task.support[0].double().numpy()).repeat(4, 0),
        task.classes.repeat(4),
        tol=1e-9,
    )
    expected = oracle.predict_proba(oracles.l2_normalize(task.base.features.numpy()))
    np.testing.assert_allclose(
        teacher.pseudolabel(head, task.base)[0].softmax(0).T, expected, atol=2e-3
    )
