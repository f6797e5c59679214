"""The user's own methods."""

import json
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import fslcli
from fslcli.store.file import File
from tests.conftest import quick

MINE = """
import numpy as np
from distance import ORDER

class Mine:
    def __init__(self, shrink=0.0, kind=None):
        self.shrink = shrink

    def fit(self, X, y):
        assert not hasattr(self, "means"), "Each episode must get a fresh copy."
        self.means = np.stack([X[y == label].mean(0) for label in np.unique(y)])
        self.means -= self.shrink * (self.means - X[0])

    def predict(self, X):
        return np.linalg.norm(X[:, None] - self.means, ORDER, axis=2).argmin(1)

class Peeking(Mine):
    def predict(self, X):
        return super().predict(X - X.mean(0) + self.means.mean(0))

class Declared(Peeking):
    transductive = True

class Broken(Mine):
    def fit(self, X, y):
        return 1 / 0

class Scores(Mine):
    def predict(self, X):
        return X @ self.means.T
"""
BATCHED = """
from fslcli.engine.head import LinearHead
from fslcli.engine.method import Method
from fslcli.methods.lpftfb import Lpftfb
from fslcli.settings.base import setting
from fslcli.settings.methods import LpftSettings, MethodSettings

class Settings(MethodSettings):
    sign: int = setting(1, "Multiplies the weights.")

def means(task, settings: Settings):
    weight = settings.sign * task.class_means(task.support)
    return LinearHead(weight / weight.norm(dim=2, keepdim=True), 0 * weight[..., 0])

class Same(Lpftfb):
    pass

tuner = Method(Same, LpftSettings, {"images", "base_classes"})
"""


@pytest.fixture(autouse=True)
def code(monkeypatch):
    Path("mine.py").write_text(MINE)
    Path("batched.py").write_text(BATCHED)
    Path("distance.py").write_text("ORDER = 2")
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("distance", None)


def predicted(results):
    return File(results).read("predicted")


def test_an_estimator_joins_a_paired_table_with_its_arguments_as_settings(lab, fsl):
    methods = "--method", "protonet", "--method", "mine.py:Mine"
    ran = fsl(
        "benchmark",
        lab.features,
        *methods,
        "--grid",
        "shrink=0,0.9",
        "--episodes",
        20,
        "--format",
        "json",
    )
    table = json.loads(ran.out)
    assert [row["label"] for row in table["rows"]] == [
        "protonet",
        "Mine shrink=0",
        "Mine shrink=0.9",
    ]
    assert [pair["difference"] == 0 for pair in table["differences"]] == [True, False, False]
    Path("all.toml").write_text(
        shown := fsl("adapt", "--method", "mine.py:Mine", "--show-config").out
    )
    assert (
        fsl("adapt", "--method", "mine.py:Mine", "--config", "all.toml", "--show-config").out
        == shown
    )


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("sklearn.svm:LinearSVC", {"C": "0.1"}),
        (make_pipeline(StandardScaler(), LinearSVC()), {"linearsvc__C": 0.1}),
    ],
    ids=["class", "object"],
)
def test_scikit_learn_gives_what_a_plain_loop_does(lab, method, settings):
    results, features = (
        File(fslcli.adapt(lab.features, method=method, episodes=3, settings=settings)),
        File(lab.features),
    )
    vectors, labels = features.read("novel/features"), features.read("novel/labels")
    for support, query, ours in zip(
        *map(results.read, ("support", "query", "predicted")), strict=True
    ):
        oracle = (
            LinearSVC(C=0.1)
            if isinstance(method, str)
            else make_pipeline(StandardScaler(), LinearSVC(C=0.1))
        )
        assert np.array_equal(
            ours, oracle.fit(vectors[support], labels[support]).predict(vectors[query])
        )


def test_editing_the_code_or_a_module_that_it_imports_changes_the_key(lab):
    def run():
        return fslcli.adapt(lab.features, method="mine.py:Mine", episodes=1)

    first = run()
    assert run() == first
    Path("mine.py").write_text(MINE.replace("argmin", "argmax"))
    second = run()
    assert second != first and not np.array_equal(predicted(first), predicted(second))
    Path("distance.py").write_text("ORDER = 1")
    assert run() not in (first, second)


def test_a_method_that_looks_at_the_other_queries_must_say_so(lab, fsl):
    fsl("adapt", lab.features, "--method", "mine.py:Peeking", "--episodes", 5).refused(
        "transductive = True"
    )
    assert (
        fslcli.benchmark(lab.features, method="mine.py:Declared", episodes=5).rows[0].transductive
    )


def test_mistakes_are_named_and_the_users_own_error_keeps_its_traceback(lab, fsl):
    for method, word in {
        "mine.py:Min": "Did you mean Mine",
        "absent.py:Mine": "does not exist",
        "absent:Mine": "no module absent",
        "mine.py:ORDER": "not a method",
        "mine.py:Scores": "one of the labels",
    }.items():
        fsl("adapt", lab.features, "--method", method, "--episodes", 1).refused(word)
    with pytest.raises(ZeroDivisionError) as raised:
        fsl("adapt", lab.features, "--method", "mine.py:Broken", "--episodes", 1)
    assert raised.traceback[-1].path.name == "mine.py"


def test_a_batched_function_and_a_fine_tuning_objective_run(lab, photos):
    rows = fslcli.benchmark(
        lab.features, method="batched.py:means", grid={"sign": [1, -1]}, episodes=5
    ).rows
    assert rows[0].accuracy > 50 and rows[1].accuracy < 10
    assert (
        File(fslcli.adapt(lab.backbone, support=photos, method="batched.py:means")).about["method"]
        == "means"
    )
    options = {"episodes": 1, "settings": quick("lpft")}
    own, built_in = (
        fslcli.adapt(lab.features, method=name, **options) for name in ("batched.py:tuner", "lpft")
    )
    assert own != built_in and np.array_equal(predicted(own), predicted(built_in))


def test_a_package_can_register_a_method(lab, monkeypatch):
    (package := Path("theirs-1.0.dist-info")).mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: theirs\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[fslcli.methods]\nsvm = sklearn.svm:LinearSVC\n")
    monkeypatch.syspath_prepend(Path.cwd())
    assert fslcli.benchmark(lab.features, method="svm", episodes=2).rows[0].label == "svm"


def test_no_file_makes_fsl_run_the_code_that_it_names(lab, fsl):
    Path("trap.py").write_text("open('ran', 'w')\nMine = None")
    Path("suite.toml").write_text('title = "t"\n[[rows]]\nmethod = "trap.py:Mine"\n')
    fsl("benchmark", lab.features, "--suite", "suite.toml").refused("Unknown method")
    results = shutil.copy(fslcli.adapt(lab.features, episodes=1), "results.h5")
    with h5py.File(results, "r+") as file:
        file.attrs["about"] = file.attrs["about"].replace("logistic", "trap.py:Mine")
    for command in (["plot", "--kind", "tsne"], ["benchmark"], ["inspect"]):
        fsl(*command, results)
    assert not Path("ran").exists()
