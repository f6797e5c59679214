import numpy as np
import pytest
import torch

from fslcli.engine.task import Base
from fslcli.methods import dc
from fslcli.settings.methods import Calibration
from tests import oracles
from tests.synthetic import make_task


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
