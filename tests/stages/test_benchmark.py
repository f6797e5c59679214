import json
import shutil
from pathlib import Path

import h5py
import pytest
from scipy import stats

import fslcli
from fslcli.settings import pretraining
from fslcli.settings.base import flatten
from fslcli.settings.suites import builtin_suites, load_suite, suite_path
from fslcli.store.file import File
from tests.conftest import TINY, as_flags, quick


def accuracies(results, features):
    with h5py.File(results) as file, h5py.File(features) as source:
        return 100 * (source["novel/labels"][:][file["query"][:]] == file["predicted"][:]).mean(1)


def test_rows_and_differences_are_scipys(lab, fsl):
    table = json.loads(
        fsl(
            "benchmark",
            lab.features,
            "--method",
            "ncm",
            "--method",
            "logistic",
            "--method",
            "firth",
            "--shot",
            1,
            "--episodes",
            40,
            "--format",
            "json",
        ).out
    )
    scores = {row["method"]: accuracies(row["file"], lab.features) for row in table["rows"]}
    for row in table["rows"]:
        own = scores[row["method"]]
        assert (row["dataset"], row["way"], row["shot"], row["episodes"]) == ("patterns", 5, 1, 40)
        assert (row["accuracy"], row["ci95"]) == pytest.approx(
            (own.mean(), stats.t.ppf(0.975, 39) * stats.sem(own))
        )
        assert row["seconds"] > 0 and row["transductive"] is False and row["outside_data"] is False
    assert len(table["differences"]) == 3
    for each in table["differences"]:
        test = stats.ttest_rel(scores[each["method"]], scores[each["baseline"]])
        assert (each["difference"] + each["ci95"], each["p"]) == pytest.approx(
            (test.confidence_interval().high, test.pvalue)
        )
    smallest = min(table["differences"], key=lambda each: each["p"])
    assert smallest["p_holm"] == pytest.approx(min(1, 3 * smallest["p"]))


def test_only_the_same_episodes_are_paired(lab):
    def results(method, **options):
        return fslcli.adapt(lab.features, method=method, **{"episodes": 10} | options)

    for change in (
        {"seed": 1},
        {"queries": 5},
        {"split": "val"},
        {"settings": {"episode.imbalance": 2}},
    ):
        table = fslcli.benchmark([results("ncm"), results("logistic", **change)])
        assert table.differences == [] and "different episodes" in table.notes[0]
    [shared] = fslcli.benchmark([results("ncm"), results("logistic", episodes=25)]).differences
    assert shared.episodes == 10


def test_rows_that_differ_only_in_precision_say_so(lab):
    results = [
        fslcli.adapt(lab.features, episodes=2, precision=each) for each in ("float32", "bfloat16")
    ]
    assert [row.label for row in fslcli.benchmark(results).rows] == [
        "logistic precision=float32",
        "logistic precision=bfloat16",
    ]


def test_a_grid_applies_to_the_methods_that_have_the_setting_and_is_cached(lab, fsl, workspace):
    command = (
        "benchmark",
        lab.features,
        "--method",
        "ncm",
        "--method",
        "logistic",
        "--way",
        2,
        "--way",
        3,
        "--episodes",
        5,
        "--format",
        "json",
    )
    rows = json.loads(fsl(*command, "--grid", "l2=0.1,10").out)["rows"]
    assert [(row["label"], row["way"]) for row in rows] == [
        (label, way) for way in (2, 3) for label in ("ncm", "logistic l2=0.1", "logistic l2=10.0")
    ]
    assert fsl(*command, "--grid", "l2=10,0.1,1").err.count("episodes in") == 2
    fsl(*command, "--grid", "lp.lr=1,2").refused("lp.lr")
    fsl(*command, "--grid", "l2=1,-1").refused("l2", "greater than 0")


def test_tuning_chooses_on_validation_and_evaluates_once_on_novel(lab, workspace):
    table = fslcli.benchmark(
        lab.features,
        method="firth",
        shot=1,
        episodes=20,
        tune={"firth": []},
        settings={"lp.epochs": 20},
    )
    tried = [
        (
            file.settings["episode.split"],
            file.settings["lp.firth"],
            fslcli.benchmark(file.path).rows[0].accuracy,
        )
        for file in map(File, workspace.glob("results*"))
    ]
    validation = {strength: score for split, strength, score in tried if split == "val"}
    [chosen] = [strength for split, strength, _ in tried if split == "novel"]
    assert sorted(validation) == [0, 0.1, 0.3, 1, 3, 10, 30, 100]
    assert (
        validation[chosen] == max(validation.values())
        and table.rows[0].settings["lp.firth"] == chosen
    )


@pytest.mark.parametrize("name", builtin_suites())
def test_every_suite_runs_and_marks_what_differs_from_the_paper(lab, name):
    suite = load_suite(name)
    settings = quick("felmi" if name.startswith("felmi") else "lpftfb")
    table = fslcli.benchmark(lab.features, suite=name, episodes=1, settings=settings)
    assert [row.label for row in table.rows] == [row.label for row in suite.rows] * len(suite.shots)
    assert len({row.file for row in table.rows}) == len(table.rows)
    assert {row.differs for row in table.rows if row.published} == {
        ("backbone", "data", "settings")
    }
    assert "differs in: backbone, data, settings" in " ".join(str(table).split())


def test_a_suites_unknown_pairing_is_refused_before_any_row_runs(lab, fsl, tmp_path, workspace):
    suite = tmp_path / "mine.toml"
    suite.write_text('title = "Mine"\nagainst = "frist"\n[[rows]]\nmethod = "ncm"\n')
    fsl("benchmark", lab.features, "--suite", suite).refused("'frist'", "first")
    assert not workspace.exists()


def test_a_copied_suite_is_the_users_own(lab, fsl, tmp_path):
    shutil.copy(suite_path("lpftfb-ablation"), mine := tmp_path / "mine.toml")
    mine.write_text(
        mine.read_text().replace("{ mini = { 1 = 65.17 }", "{ patterns = { 1 = 12.34 }")
    )
    assert (
        "12.34*"
        in fsl(
            "benchmark", lab.features, "--suite", mine, "--episodes", 1, *as_flags(quick("lpftfb"))
        ).out
    )
    mine.write_text("title = 'x'\n[[rows]]\nmethd = 'ncm'")
    fsl("benchmark", lab.features, "--suite", mine).refused("mine.toml", "method")
    assert "felmi-table10" in fsl("benchmark", "--suite", "list").out


def test_output_takes_its_format_from_the_suffix_and_never_replaces_a_strangers_file(
    lab, fsl, tmp_path
):
    command = ("benchmark", lab.features, "--method", "ncm", "-o", "table.tex", "--episodes")
    for episodes in (2, 3):
        assert f"{episodes} episodes" in fsl(*command, episodes).path.read_text()
    (tmp_path / "table.tex").write_text("edited by hand")
    fsl(*command, 4, "--force").refused("table.tex")
    assert (tmp_path / "table.tex").read_text() == "edited by hand"


def test_tuning_is_not_reported_on_the_classes_that_chose(lab, fsl, workspace):
    command = "benchmark", lab.features, "--method", "logistic", "--tune", "l2=1,2", "--episodes", 2
    fsl(*command, "--split", "val").refused("--tune", "--grid")
    fsl(*command, "--grid", "episode.split=novel,val").refused("--tune")
    assert not list(workspace.glob("results*"))


def test_the_mark_for_differing_from_the_paper_sees_the_backbones_training_and_the_teachers(
    lab, monkeypatch
):
    # A recipe whose published schedule is short enough to run.
    short = flatten(TINY) | {"epochs": 2, "augment.pad": 4}
    monkeypatch.setattr(pretraining, "_published", lambda recipe, dataset: short)
    Path("suite.toml").write_text(
        'title = "t"\nbackbone = "conv4x0.25"\nrecipe = "ce"\n'
        '[[rows]]\nmethod = "teacher"\npublished = { patterns = { 5 = 50 } }\n'
    )

    def differs(source):
        [row] = fslcli.benchmark(source, suite="suite.toml", episodes=1).rows
        return set(row.differs) - {"data"}

    backbone = fslcli.pretrain(lab.data, seed=5)
    assert differs(backbone) == differs(fslcli.pseudolabel(backbone, episodes=1)) == set()
    assert differs(fslcli.pretrain(lab.data, epochs=1)) == {"backbone"}
    assert differs(fslcli.pseudolabel(backbone, episodes=1, preset="fast")) == {"settings"}
