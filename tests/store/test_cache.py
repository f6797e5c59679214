import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import fslcli
from fslcli.pipeline import run
from fslcli.store.file import File
from fslcli.store.kinds import FeaturesFile
from fslcli.store.workspace import Workspace
from tests.conftest import shell
from tests.processes import same_results, start


def test_eight_commands_at_once_make_each_file_once(lab, workspace):
    processes = [
        start("fsl", "adapt", lab.backbone, "--method", method, "--episodes", 50)
        for method in ["ncm", "logistic"] * 4
    ]
    outs, errs = zip(*(process.communicate() for process in processes), strict=True)
    assert [process.returncode for process in processes] == [0] * 8, errs
    assert len(set(outs[::2])) == len(set(outs[1::2])) == 1
    assert [
        "".join(errs).count(each) for each in ("Extracting novel", "ncm: 50", "logistic: 50")
    ] == [1, 1, 1]
    assert same_results(
        outs[0].strip(), fslcli.adapt(lab.features, method="ncm", episodes=50, workspace="fresh")
    )


def test_a_failed_write_ends_clearly_and_keeps_the_earlier_file(lab, tmp_path, workspace):
    command = f"fsl extract-features '{lab.backbone}' -o kept.h5"
    earlier = shell(command).path.read_bytes()
    shell(f"ulimit -f 24; {command} --force").refused("File too large", "intact")
    assert (tmp_path / "kept.h5").read_bytes() == earlier
    assert all(file.intact for file in Workspace().files(FeaturesFile))


def test_a_full_or_read_only_disk_is_named(lab, fsl, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: type("Usage", (), {"free": 1000}))
        fsl("adapt", lab.features, "--episodes", 2).refused("MB free", "again")
    assert fsl("adapt", lab.features, "--episodes", 2).err == ""  # The episodes were kept.

    def refuse(path, *_, **__):
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr(
        Path, "mkdir", refuse
    )  # Permission bits do not bind root, who may be running this.
    assert fsl("adapt", lab.features, "--episodes", 2).code == 0
    fsl("adapt", lab.features, "--episodes", 3).refused("Permission denied", "--workspace")


def test_output_replaces_only_our_own_files_of_that_kind(lab, fsl, tmp_path):
    (tmp_path / "thesis.h5").write_text("years of work")
    shutil.copy(lab.features, tmp_path / "input.h5")
    for target in ("thesis.h5", "input.h5", lab.backbone, tmp_path):
        before = Path(target).stat().st_mtime_ns
        fsl(
            "adapt",
            "input.h5",
            "--episodes",
            2,
            "-o",
            target,
            "--force",
            "--workspace",
            lab.workspace,
        ).refused("-o", "another name")
        assert Path(target).stat().st_mtime_ns == before
    for episodes in (2, 3):
        assert (
            File(fsl("adapt", lab.features, "--episodes", episodes, "-o", "out.h5").path).shapes[
                "query"
            ][0]
            == episodes
        )


def test_precision_algorithm_and_content_change_the_file(lab, monkeypatch, tmp_path):
    assert fslcli.extract_features(lab.backbone) == fslcli.extract_features(
        lab.backbone, precision="float32"
    )
    monkeypatch.delenv("FSL_PRECISION")
    names = {
        fslcli.extract_features(lab.backbone, precision=each)
        for each in ("auto", "float32", "bfloat16")
    }
    monkeypatch.setitem(run.REVISIONS, "features", 0)
    names.add(fslcli.extract_features(lab.backbone))
    assert len(names) == 4

    shutil.copy(lab.features, copy := tmp_path / "copy.h5")
    original = fslcli.adapt(lab.features, episodes=2)
    assert fslcli.adapt(copy, episodes=2) == original
    with h5py.File(copy, "r+") as file:
        file["novel/features"][0] += 1
    assert fslcli.adapt(copy, episodes=2) != original


def test_a_damaged_cached_file_is_made_again(lab):
    path = fslcli.adapt(lab.features, episodes=2)
    expected = File(path).read("predicted")
    with h5py.File(path, "r+") as file:
        file["predicted"][:] = 0
    with pytest.raises(fslcli.UserError, match="changed"):
        fslcli.benchmark(path)
    assert np.array_equal(File(fslcli.adapt(lab.features, episodes=2)).read("predicted"), expected)
    path.write_bytes(path.read_bytes()[:999])
    assert np.array_equal(File(fslcli.adapt(lab.features, episodes=2)).read("predicted"), expected)
