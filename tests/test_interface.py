"""What users rely on from one version to the next: names, stored files and the documented commands."""

import re
import shutil

import numpy as np
import pytest

import fslcli
from fslcli.store.hdf5 import KINDS, File
from tests.conftest import ROOT, shell
from tests.test_cli import COMMANDS

RUN = "--output -o --workspace --force --device --precision"
SETTINGS = "--set --config --show-config"
DATA = "--dataset --data --download --backbone"
EPISODES = "--way --shot --queries --episodes --split --seed"
FLAGS = {
    "pretrain": f"{RUN} {SETTINGS} {DATA} --recipe --epochs --preset --seed",
    "extract-features": f"{RUN} {SETTINGS} {DATA}",
    "pseudolabel": f"{RUN} {SETTINGS} {DATA} {EPISODES} --support --unlabeled --csv --csv-episode --preset",
    "adapt": f"{RUN} {SETTINGS} {DATA} {EPISODES} --support --unlabeled --method --preset",
    "benchmark": f"{RUN} {SETTINGS} {DATA} {EPISODES} --method --preset --suite --grid --tune --against --format",
    "predict": "--output -o --workspace --device --precision --format --top-k --reject --threshold --evaluate",
    "import": f"--output -o --workspace --force {SETTINGS} --dataset --base --val --novel",
    "export": "--output -o --workspace --format",
    "inspect": "--workspace --clean",
    "plot": "--output -o --workspace --device --precision --kind --episode",
}


def test_command_and_flag_names_hold_still():
    actual = {
        name: {flag for each in command.params for flag in each.opts if flag[0] == "-"}
        for name, command in COMMANDS.items()
    }
    assert actual == {name: set(flags.split()) for name, flags in FLAGS.items()}


def test_files_of_format_version_1_open_and_work(tmp_path):
    """The files in tests/format-1 hold generated patterns. They must never be made again."""
    folder = shutil.copytree(ROOT / "tests" / "format-1", tmp_path / "old")
    paths = {kind: folder / f"{kind}.h5" for kind in KINDS}
    for kind, path in paths.items():
        assert File(path, kind).intact and kind in fslcli.inspect(path)
    features = File(fslcli.extract_features(paths["backbone"], precision="float32"))
    np.testing.assert_allclose(
        features.read("novel/features"), File(paths["features"]).read("novel/features"), atol=1e-4
    )
    again = fslcli.adapt(paths["labels"], method="teacher")
    assert [each.difference for each in fslcli.benchmark([paths["results"], again]).differences] == [0]
    assert File(fslcli.adapt(paths["labels"], settings={"student": {"steps": 1}})).about["method"] == "felmi"
    [prediction] = fslcli.predict(paths["classifier"], folder / "pattern.png", precision="float32")
    assert (prediction.label, prediction.probability) == ("test-0", pytest.approx(0.8130, abs=1e-3))


@pytest.fixture(scope="module")
def glyphs(tmp_path_factory):
    workspace = tmp_path_factory.mktemp("glyphs")
    fslcli.pretrain(workspace=workspace)
    return workspace


def documented(language):
    """Blocks fenced as sh or python need no outside data. Those that do are indented instead."""
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    return [
        pytest.param(block, id=f"{page.name} {index}")
        for page in pages
        for index, block in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M))
    ]


@pytest.mark.parametrize("block", documented("sh"))
def test_documented_commands_run(glyphs, monkeypatch, block):
    monkeypatch.setenv("FSL_WORKSPACE", str(glyphs))
    ran = shell(f"set -e\n{block}")
    assert ran.code == 0 and ran.out, ran.err


@pytest.mark.parametrize("block", documented("python"))
def test_documented_python_runs(glyphs, monkeypatch, capsys, block):
    monkeypatch.setenv("FSL_WORKSPACE", str(glyphs))
    exec(block, {})
    assert capsys.readouterr().out


@pytest.mark.parametrize(
    ("script", "word"), [("demo.sh", "felmi"), ("across-domains.sh", "digits"), ("tune-firth.sh", "firth.html")]
)
def test_examples_run(glyphs, monkeypatch, script, word):
    monkeypatch.setenv("FSL_WORKSPACE", str(glyphs))
    ran = shell(f"EPISODES=1 bash {ROOT / 'examples' / script}")
    assert ran.code == 0 and word in ran.out, ran.err


def test_the_gpu_checks_own_code_runs():
    from benchmarks import gpu_check
    from benchmarks.fixtures import CPU

    for name, compute, tested, *_ in gpu_check.checks(CPU):
        if "against" not in name and "glyphs" not in name:
            assert compute(tested).abs().sum() > 0, name


def test_shell_completion_offers_the_commands():
    ran = shell("COMP_WORDS='fsl pre' COMP_CWORD=1 _FSL_COMPLETE=complete_bash fsl")
    assert ran.out.split() == ["pretrain", "predict"]
