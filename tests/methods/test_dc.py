import numpy as np
import pytest
import torch

from fslcli.engine.task import Base
from fslcli.methods import dc
from fslcli.settings.methods import Calibration
from tests import oracles
from tests.synthetic import make_task, method_settings


@pytest.mark.parametrize("class_size", [3, 40], ids=["singular", "full rank"])
def test_dc_samples_have_the_calibrated_mean_and_covariance(class_size, monkeypatch):
    monkeypatch.setattr(dc, "BLOCK_COLUMNS", 2)
    random, settings = np.random.default_rng(0), Calibration()
    labels = random.permutation(np.arange(4 * class_size) % 4)
    features = (
        random.normal(size=(len(labels), 5)) @ random.normal(size=(5, 5)) / 2 + labels[:, None]
    ).astype("f4")
    vector = np.full(5, 1.2, "f4")
    base, generator = Base(torch.tensor(features), labels), torch.Generator().manual_seed(0)
    support, counts = torch.tensor(vector)[None, None], np.array([200_000])
    samples = dc.with_samples(support, counts, base, settings, [generator])[0, 1:].numpy()
    mean, covariance = oracles.calibrated(
        vector, *oracles.base_statistics(features, labels), settings
    )
    np.testing.assert_allclose(samples.mean(0), mean, atol=0.02)
    np.testing.assert_allclose(np.cov(samples.T), covariance, atol=0.04)


def test_dc_predicts_as_the_plain_procedure_does_on_negative_features():
    random, settings = np.random.default_rng(0), Calibration(samples=1500)
    features, labels = random.normal(size=(200, 12)).astype("f4"), np.arange(200) % 5
    task = make_task(4, [2] * 3, 12, base=Base(torch.tensor(features), labels))
    ours, statistics = (
        dc.calibrate(task, settings)(task.query).argmax(2),
        oracles.base_statistics(features, labels),
    )
    theirs = [
        oracles.distribution_calibration(
            support.numpy(), task.classes, query.numpy(), statistics, settings, random
        )
        for support, query in zip(task.support, task.query, strict=True)
    ]
    assert (ours.numpy() == theirs).mean() > 0.9


def test_tuned_dc_predicts_as_a_plain_procedure_in_the_normalised_space():
    random, settings = np.random.default_rng(0), method_settings("dc", preset="fast").dc
    labels = np.arange(200) % 5
    features = (9 * random.normal(size=(5, 12))[labels] + 6 * random.normal(size=(200, 12))).astype(
        "f4"
    )
    task = make_task(3, [2] * 3, 12, base=Base(torch.tensor(features), labels))
    settings = settings.model_copy(update={"samples": 6000, "l2": 60.0})
    answers = dc.calibrate(task, settings)(task.query).softmax(2)
    means, covariances = oracles.base_statistics(oracles.l2_normalize(features), labels)
    for support, query, ours in zip(task.support.numpy(), task.query.numpy(), answers, strict=True):
        rows = [support := oracles.l2_normalize(support)]
        for vector in support:
            nearest = np.linalg.norm(means - vector, axis=1).argsort()[:2]
            mean = 2 / 3 * vector + 1 / 3 * means[nearest].mean(0)
            rows.append(random.multivariate_normal(mean, covariances[nearest].mean(0), 3000))
        classes = np.concatenate([task.classes, task.classes.repeat(3000)])
        theirs = oracles.logistic(np.concatenate(rows), classes, C=1 / 60)
        # Each side draws its own samples.
        np.testing.assert_allclose(
            ours, theirs.predict_proba(oracles.l2_normalize(query)), atol=0.04
        )


def test_the_paper_preset_keeps_dcs_published_values():
    settings = method_settings("dc", preset="paper").dc
    assert (settings.power, settings.spread, settings.samples) == (0.5, 0.21, 750)
    assert (settings.normalise, settings.base_weight, settings.l2) == (False, 1, 1)
