"""A new probe is one file and one line in the registry."""

import tomllib
from pathlib import Path

import numpy as np
from sklearn.neighbors import KNeighborsClassifier

import fslcli
from fslcli.engine.method import Method
from fslcli.methods import METHODS
from fslcli.store.file import File

NEAREST_NEIGHBOUR = """
from dataclasses import dataclass
import torch
from fslcli.settings.base import setting
from fslcli.settings.methods import MethodSettings

class Settings(MethodSettings):
    p: float = setting(2.0, "The order of the norm.", ge=1)

@dataclass
class Nearest:
    task: object
    p: float

    def scores(self, queries):
        distances = torch.cdist(queries.features, self.task.support, self.p)
        return self.task.one_hot[distances.argmin(2)]

def fit(task, settings):
    return Nearest(task, settings.p)
"""
CLASS_MEANS = """
from fslcli.engine.head import LinearHead, l2_normalize

def fit(task, settings):
    assert task.class_names.shape == (len(task.support), task.ways)
    means = l2_normalize(task.class_means(l2_normalize(task.support)))
    return LinearHead(means, 0 * means[..., 0])
"""


def test_a_probe_with_its_own_settings_and_predictor_runs_in_a_table(lab, fsl, monkeypatch):
    Path("nearest.py").write_text(NEAREST_NEIGHBOUR)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(METHODS, "1-nn", Method("nearest:fit", "nearest:Settings"))

    assert tomllib.loads(fsl("adapt", "--method", "1NN", "--show-config").out)["p"] == 2
    table = fslcli.benchmark(lab.features, method=["1-nn", "ncm"], grid={"p": [1, 2]}, episodes=3)
    assert len(table.differences) == 3
    results, features = File(table.rows[0].file), File(lab.features)
    vectors, labels = features.read("novel/features"), features.read("novel/labels")
    for support, query, predicted in zip(
        *map(results.read, ("support", "query", "predicted")), strict=True
    ):
        oracle = KNeighborsClassifier(1, p=1).fit(vectors[support], labels[support])
        assert np.array_equal(predicted, oracle.predict(vectors[query]))


def test_a_linear_probe_also_makes_a_classifier(lab, photos, monkeypatch):
    Path("class_means.py").write_text(CLASS_MEANS)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(METHODS, "means", Method("class_means:fit"))

    assert fslcli.benchmark(lab.features, method="means", episodes=5).rows[0].accuracy > 50
    classifier = fslcli.adapt(lab.backbone, support=photos, method="means")
    right = [row.label == Path(row.path).parent.name for row in fslcli.predict(classifier, "new")]
    assert np.mean(right) > 0.8
