"""The conventions that every command keeps."""

import json
import os
import pty
import shutil
import subprocess
import tomllib

import h5py
import numpy as np
import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st

import fslcli
from fslcli.cli import app
from fslcli.methods import METHODS
from fslcli.settings.base import as_toml, build, flatten, values_of
from fslcli.settings.methods import FelmiSettings
from fslcli.store.hdf5 import File
from tests.conftest import TINY, as_flags, quick, shell

COMMANDS = typer.main.get_command(app).commands


def test_five_stages_chain_in_a_pipe_and_then_return_from_the_cache_without_torch(lab, tmp_path, monkeypatch):
    monkeypatch.setenv("FSL_WORKSPACE", str(tmp_path / "a work space"))
    flags = {
        name: " ".join(as_flags(values))
        for name, values in {"pretrain": TINY, "labels": quick("teacher"), "adapt": quick("felmi")}.items()
    }
    pipeline = (
        f"fsl pretrain --dataset {lab.data} --epochs 1 {flags['pretrain']} | fsl extract-features"
        f" | fsl pseudolabel --way 3 --shot 2 --episodes 2 {flags['labels']}"
        f" | fsl adapt --method felmi {flags['adapt']} | python -m fslcli benchmark --format json"
    )
    first = shell(pipeline)
    [row] = json.loads(first.out)["rows"]
    assert (row["method"], row["way"], row["shot"], row["episodes"]) == ("felmi", 3, 2, 2)
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    assert shell(pipeline, env=os.environ | {"PYTHONPATH": str(tmp_path)}) == type(first)(0, first.out, "")


def test_help_imports_nothing_heavy():
    imported = shell("python -X importtime -m fslcli --help").err
    assert "typer" in imported and not any(f" {name}\n" in imported for name in ("torch", "numpy", "h5py", "pydantic"))


@pytest.mark.parametrize("name", COMMANDS)
def test_every_help_has_an_example(fsl, name):
    assert "Example: fsl " in fsl(name, "--help").out


def test_an_empty_pipe_is_an_error_even_where_the_workspace_would_do(lab, fsl):
    fsl("adapt", "--workspace", lab.workspace, stdin="").refused("stage before")
    fsl("adapt", "--workspace", lab.workspace, "--backbone", "conv4", stdin="").refused("stage before")
    ran = shell(f"fsl pretrain --dataset nowhere | fsl adapt --workspace '{lab.workspace}'")
    ran.refused("nowhere", "stage before")
    assert "Traceback" not in ran.err


def test_the_workspaces_one_lineage_is_used_and_several_are_listed(lab, fsl):
    fsl("adapt").refused("fsl pretrain")
    first = fslcli.pretrain(lab.data, epochs=1, settings=TINY)
    ran = fsl("adapt", "--episodes", 2)
    assert str(first) in ran.err and File(ran.path).kind == "results"
    assert "logistic" in fsl("benchmark").out
    second = fslcli.pretrain(lab.data, epochs=1, backbone="resnet12", settings=TINY | {"backbone.width": 0.05})
    fsl("adapt", "--episodes", 2).refused(first, second, "--backbone")
    assert fsl("adapt", "--episodes", 2, "--backbone", "conv4").path == ran.path
    assert fsl("adapt", "--episodes", 2, "--backbone", first).path == ran.path
    fsl("adapt", "--backbone", "wrn28").refused("no wrn28")


def test_labels_in_the_workspace_set_the_episodes(lab, fsl):
    fslcli.pretrain(lab.data, epochs=1, settings=TINY)
    labels = File(fsl("pseudolabel", "--shot", 1, "--episodes", 2).path)
    results = File(fsl("adapt", "--method", "felmi", "--set", "student.steps=1").path)
    assert np.array_equal(results.read("support"), labels.read("support"))
    fsl("adapt", labels.path, "--shot", 5).refused("episode.shot = 1")


def test_labels_from_another_backbone_are_refused(lab, fsl):
    labels = fslcli.pseudolabel(lab.features, episodes=1, settings=quick("teacher"))
    other = fslcli.pretrain(lab.data, epochs=1, settings=TINY)
    fsl("adapt", labels, "--backbone", other).refused("another backbone")
    fsl("adapt", other, labels).refused("another backbone", "fsl pseudolabel")
    assert fsl("adapt", lab.backbone, labels, "--method", "teacher").code == 0


def test_a_workspace_can_be_moved_and_an_output_used_elsewhere(lab, fsl, tmp_path, workspace):
    fsl("pretrain", "--dataset", lab.data, "--epochs", 1, *as_flags(TINY), "-o", "out/net.h5")
    command = ("adapt", "--method", "lpftfb", "--episodes", 1, *as_flags(quick("lpftfb")))
    elsewhere = File(fsl(*command, "out/net.h5", "--workspace", "other").path)
    name = fsl(*command).path.name
    shutil.move(workspace, tmp_path / "moved")
    assert fsl(*command, "--workspace", "moved", "--force").path == tmp_path / "moved" / name
    assert np.array_equal(File(tmp_path / "moved" / name).read("predicted"), elsewhere.read("predicted"))


def test_results_have_the_documented_layout(lab):
    with h5py.File(fslcli.adapt(lab.features, method="ncm", way=3, shot=2, queries=4, episodes=7)) as file:
        assert (file.attrs["kind"], file.attrs["format_version"]) == ("results", 1)
        assert (file["support"].shape, file["query"].shape, file["predicted"].shape) == ((7, 6), (7, 12), (7, 12))
        assert json.loads(file.attrs["inputs"])["features"]["fingerprint"] == File(lab.features).fingerprint
        assert json.loads(file.attrs["settings"])["episode.way"] == 3
        assert {"device", "precision", "torch", "fslcli"} <= json.loads(file.attrs["provenance"]).keys()


def test_flags_win_over_set_and_set_over_config(fsl, tmp_path):
    (tmp_path / "my.toml").write_bytes(b"\xef\xbb\xbf[ft]\r\nlr = 0.5\r\nbatch = 2\r\n[episode]\r\nway = 3\r\n")
    shown = fsl(
        "adapt",
        "--method",
        "LP-FT-FB",
        "--config",
        "my.toml",
        "--set",
        "ft.batch=8",
        "--set",
        "episode.way=4",
        "--way",
        7,
        "--show-config",
    ).out
    values = tomllib.loads(shown)
    assert (values["ft"]["lr"], values["ft"]["batch"], values["episode"]["way"], values["ft"]["firth"]) == (
        0.5,
        8,
        7,
        -0.001,
    )
    assert "# Learning rate of the backbone and the head.\nft.lr" in shown


@pytest.mark.parametrize(
    "command",
    [
        *(["adapt", "--method", name] for name in METHODS),
        *(["pretrain", "--recipe", name] for name in ("ce", "skd", "ier", "s2m2")),
        *([name] for name in ("extract-features", "pseudolabel", "import")),
    ],
    ids=" ".join,
)
def test_show_config_is_a_config(fsl, tmp_path, workspace, command):
    (tmp_path / "all.toml").write_text(shown := fsl(*command, "--show-config").out)
    assert fsl(*command, "--config", "all.toml", "--show-config").out == shown != ""
    assert not workspace.exists()


@given(st.floats(1e-9, 1e9), st.integers(2, 160), st.booleans(), st.sampled_from(["across", "within"]))
def test_settings_survive_text_and_toml(rate, way, hard, pairing):
    values = {"student.lr": rate, "episode.way": way, "mixup.hard": hard, "mixup.pairing": pairing}
    settings = build(FelmiSettings, {key: str(value) for key, value in values.items()})
    assert values.items() <= values_of(settings).items()
    assert build(FelmiSettings, tomllib.loads(as_toml(settings))) == settings


@pytest.mark.parametrize(
    ("dataset", "shot", "expected"),
    [
        ("fc100", 5, (288, 1, 1, 1, 1000)),
        ("fc100", 1, (1440, 1, 16, 1, 125)),
        ("cifar-fs", 5, (307, 0.5, 0.1, 0.5, 1000)),
        ("cifar-fs", 1, (921, 1, 0.1, 1, 125)),
        ("mini", 1, (151, 1, 1, 1, 125)),
        ("tiered", 5, (201, 0.5, 0.1, 0.5, 1000)),
        ("cub", 10, (200, 0.5, 0.1, 0.5, 1000)),
    ],
)
def test_felmis_published_settings_follow_the_data_set_and_shot(fsl, dataset, shot, expected):
    values = flatten(
        tomllib.loads(fsl("adapt", "--method", "felmi", "--dataset", dataset, "--shot", shot, "--show-config").out)
    )
    assert (
        tuple(
            values[key]
            for key in ("student.steps", "student.support_weight", "mixup.weight", "mixup.alpha", "mixup.count")
        )
        == expected
    )
    assert values["filter.threshold"] == 1.55


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--method", "felmy"], ["Did you mean felmi"]),
        (["--method", "lpftfb", "--set", "ft.lrr=1"], ["Did you mean ft.lr"]),
        (["--method", "ncm", "--set", "ft.lr=1"], ["Unknown ncm setting 'ft.lr'"]),
        (["--method", "firth", "--set", "lp.firth=-1"], ["lp.firth", "greater than -1"]),
        (["--set", "l2=nan"], ["l2", "finite"]),
        (["--set", "l2"], ["KEY=VALUE"]),
        (["--way", 7], ["7 ways", "has 6", "--way"]),
        (["--shot", 10], ["'test-0' has 24", "--shot"]),
        (["--episodes", 0], ["episode.count"]),
        (["--split", "base"], ["'val' or 'novel'"]),
        (["--device", "gpu"], ["Unknown device"]),
        (["--device", "cuda:99"], ["no cuda:99"]),
        (["--preset", "quick"], ["Unknown preset"]),
        (["--config", "absent.toml"], ["absent.toml"]),
    ],
    ids=str,
)
def test_a_mistake_gets_its_cause_and_remedy(lab, fsl, arguments, words):
    fsl("adapt", lab.features, *arguments).refused(*words)


def test_inspect_shows_lineage_and_sizes(lab, fsl):
    results = fsl("adapt", lab.features, "--episodes", 2).path
    described = fsl("inspect", stdin=f"{results}\n").out
    assert all(
        part in described
        for part in (lab.backbone.name, "images-patterns", "/predicted [2, 75]", "episode.way = 5", "kB")
    )
    listing = fsl("inspect", "--workspace", lab.workspace).out.splitlines()
    assert [line.index("─") for line in listing[1:4]] == [1, 4, 7]


def test_a_terminal_gets_a_bar_and_standard_output_only_the_path(lab):
    ours, theirs = pty.openpty()
    command = ["fsl", "adapt", lab.features, "--method", "lpftfb", "--episodes", "4", "--set", "ft.epochs=10"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    ) as process:
        os.close(theirs)
        screen = b""
        with pytest.raises(OSError):
            while True:
                screen += os.read(ours, 65536)
        assert File(process.stdout.read().decode().strip()).kind == "results"
    assert all(part in screen.decode() for part in ("━", "/4 episodes", " left", "accuracy"))
