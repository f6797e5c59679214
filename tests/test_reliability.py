"""Nothing is lost and nothing is silently wrong."""

import json
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

import fslcli
from fslcli.methods import METHODS
from fslcli.runtime.threads import side_by_side
from fslcli.settings.base import build, values_of
from fslcli.settings.images import ExtractSettings
from fslcli.settings.methods import LabelSettings
from fslcli.settings.pretraining import MODELS
from fslcli.stages import evaluation, run
from fslcli.store import hdf5
from fslcli.store.hdf5 import Content, File
from fslcli.store.workspace import Workspace
from tests.conftest import TINY, as_flags, quick, shell

SLOW = ["--method", "lpftfb", "--episodes", "12", "--set", "lp.epochs=3", "--set", "ft.epochs=3"]


def start(*arguments, **options):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(list(map(str, arguments)), **streams, **options)


def wait_for(process, folder, pattern):
    while not list(folder.glob(pattern)):
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)


def same_results(one, other):
    return all(
        np.array_equal(File(one).read(name), File(other).read(name)) for name in ("support", "query", "predicted")
    )


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGKILL, -9), (signal.SIGTERM, -15), (signal.SIGINT, 130)])
def test_an_interrupted_run_goes_on_to_the_same_result(lab, fsl, workspace, sent, code):
    process = start(
        "fsl", "adapt", lab.features, *SLOW, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler)
    )
    wait_for(process, workspace, ".unfinished/*/1-2.npz")
    process.send_signal(sent)
    out, err = process.communicate()
    assert (process.returncode, out) == (code, "") and "Traceback" not in err
    assert not list(workspace.glob("*.h5"))
    saved = len(list(workspace.glob(".unfinished/*/[0-9]*.npz")))
    resumed = fsl("adapt", lab.features, *SLOW)
    assert f"{12 - saved} episodes in" in resumed.err
    assert same_results(resumed.path, fsl("adapt", lab.features, *SLOW, "--workspace", "fresh").path)
    assert not list(workspace.glob(".unfinished/*"))


def test_killed_pretraining_resumes_to_the_same_weights(lab, fsl, workspace):
    command = ["pretrain", "--dataset", lab.data, "--epochs", 8, *as_flags(TINY)]
    saving_often = "import fslcli.cli, fslcli.stages.pretrain as p; p.SECONDS_BETWEEN_SAVES = 0.05; fslcli.cli.main()"
    process = start("python", "-c", saving_often, *command)
    wait_for(process, workspace, ".unfinished/*/training.pt")
    process.kill()
    process.communicate()
    resumed = fsl(*command)
    assert "Resuming" in resumed.err
    assert File(resumed.path).fingerprint == File(fsl(*command, "--workspace", "fresh").path).fingerprint


@pytest.mark.parametrize("method", ["logistic", "teacher"])
def test_more_episodes_compute_only_the_new_ones_and_fewer_none(lab, fsl, workspace, method):
    command = ("adapt", lab.features, "--method", method, *as_flags(quick(method)), "--episodes")
    fsl(*command, 6)
    longer = fsl(*command, 10)
    assert longer.err.count(": 4 episodes in") == longer.err.count("episodes in") > 0
    assert same_results(longer.path, fsl(*command, 10, "--workspace", "fresh").path)
    assert fsl(*command, 3).err == ""
    assert "Freed" in fsl("inspect", "--clean").out
    assert list(workspace.glob("results*")) == [longer.path]


def test_clean_leaves_work_that_is_running(fsl):
    space = Workspace()
    for key in ("running", "abandoned"):
        space.scratch(key).mkdir(parents=True)
    with space.lock("running"):
        fsl("inspect", "--clean")
    assert [path.name for path in space.unfinished.iterdir()] == ["running"]


def test_eight_commands_at_once_make_each_file_once(lab, workspace):
    processes = [
        start("fsl", "adapt", lab.backbone, "--method", method, "--episodes", 50) for method in ["ncm", "logistic"] * 4
    ]
    outs, errs = zip(*(process.communicate() for process in processes), strict=True)
    assert [process.returncode for process in processes] == [0] * 8, errs
    assert len(set(outs[::2])) == len(set(outs[1::2])) == 1
    assert ["".join(errs).count(each) for each in ("Extracting novel", "ncm: 50", "logistic: 50")] == [1, 1, 1]
    assert same_results(outs[0].strip(), fslcli.adapt(lab.features, method="ncm", episodes=50, workspace="fresh"))


def test_a_failed_write_ends_clearly_and_keeps_the_earlier_file(lab, tmp_path, workspace):
    command = f"fsl extract-features '{lab.backbone}' -o kept.h5"
    earlier = shell(command).path.read_bytes()
    shell(f"ulimit -f 24; {command} --force").refused("File too large", "intact")
    assert (tmp_path / "kept.h5").read_bytes() == earlier
    assert all(file.intact for file in Workspace().files("features"))


def test_a_full_or_read_only_disk_is_named(lab, fsl, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: type("Usage", (), {"free": 1000}))
        fsl("adapt", lab.features, "--episodes", 2).refused("MB free", "again")
    assert fsl("adapt", lab.features, "--episodes", 2).err == ""  # The episodes were kept.

    def refuse(path, *_, **__):
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr(Path, "mkdir", refuse)  # Permission bits do not bind root, who may be running this.
    assert fsl("adapt", lab.features, "--episodes", 2).code == 0
    fsl("adapt", lab.features, "--episodes", 3).refused("Permission denied", "--workspace")


def test_a_closed_pipe_ends_quietly(lab):
    process = start("fsl", "inspect", lab.features)
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 1)


def test_output_replaces_only_our_own_files_of_that_kind(lab, fsl, tmp_path):
    (tmp_path / "thesis.h5").write_text("years of work")
    shutil.copy(lab.features, tmp_path / "input.h5")
    for target in ("thesis.h5", "input.h5", lab.backbone, tmp_path):
        before = Path(target).stat().st_mtime_ns
        fsl("adapt", "input.h5", "--episodes", 2, "-o", target, "--force", "--workspace", lab.workspace).refused(
            "-o", "another name"
        )
        assert Path(target).stat().st_mtime_ns == before
    for episodes in (2, 3):
        assert (
            File(fsl("adapt", lab.features, "--episodes", episodes, "-o", "out.h5").path).shapes["query"][0] == episodes
        )


def other_values(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [value + 1, value / 2 or 0.5]
    if isinstance(value, list):
        return [value[:-1], [each / 2 for each in value if isinstance(each, float)]]
    return [
        "val",
        "mlp",
        "resized",
        "border",
        "novel",
        "within",
        "beta",
        "frozen",
        "drop",
        "skd",
        "adam",
        "triangle",
        "conv4",
        "crop",
    ]


@pytest.mark.parametrize(
    "model", [*(method.settings for method in METHODS.values()), *MODELS.values(), LabelSettings, ExtractSettings]
)
def test_every_settings_field_changes_the_files_name(model):
    def name(settings):
        return (
            run.Run.of()
            .produce("results", "x", lambda job: Content({}, {}), settings=values_of(settings), inputs={})
            .path
        )

    names = {name(model())}
    for key, value in values_of(model()).items():
        for other in other_values(value):
            try:
                names.add(name(build(model, {key: other})))
                break
            except fslcli.UserError:
                continue
    assert len(names) == len(values_of(model())) + 1


def test_precision_algorithm_and_content_change_the_file(lab, monkeypatch, tmp_path):
    assert fslcli.extract_features(lab.backbone) == fslcli.extract_features(lab.backbone, precision="float32")
    monkeypatch.delenv("FSL_PRECISION")
    names = {fslcli.extract_features(lab.backbone, precision=each) for each in ("auto", "float32", "bfloat16")}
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


def test_a_moved_or_changed_input_is_found_or_named(lab, fsl, workspace):
    backbone = fslcli.pretrain(lab.data, epochs=1, settings=TINY)
    command = (
        "adapt",
        fslcli.extract_features(backbone),
        "--method",
        "lpft",
        "--episodes",
        1,
        "--force",
        *as_flags(quick("lpft")),
    )
    renamed = backbone.rename(workspace / "renamed.h5")
    assert fsl(*command).code == 0
    renamed.unlink()
    fsl(*command).refused(backbone.name, "gone")
    shutil.copy(lab.backbone, backbone)
    fsl(*command).refused(backbone.name, "another backbone")


def test_nan_is_never_a_score(lab, fsl, tmp_path):
    fsl("adapt", lab.features, "--method", "firth", "--set", "lp.lr=1e30", "--episodes", 2).refused(
        "Episode 0", "learning rate"
    )
    fsl("adapt", lab.features, "--method", "lpftfb", "--set", "ft.lr=1e6", "--set", "ft.epochs=2").refused(
        "episode 0", "ft.lr"
    )
    shutil.copy(lab.features, "nan.h5")
    with h5py.File("nan.h5", "r+") as file:
        file["novel/features"][17, 3] = np.nan
    fsl("adapt", "nan.h5").refused("nan.h5", "row 17", "NaN")


def test_exhausted_memory_shrinks_a_chunk_or_names_the_setting(lab, fsl, monkeypatch):
    expected, compute = fslcli.adapt(lab.features, episodes=20, workspace="fresh"), evaluation.Probing.compute

    def tight(self, fit, numbers, advance):
        if len(numbers) > 3:
            raise MemoryError
        return compute(self, fit, numbers, advance)

    monkeypatch.setattr(evaluation.Probing, "compute", tight)
    assert same_results(fsl("adapt", lab.features, "--episodes", 20).path, expected)
    monkeypatch.setattr(evaluation.FineTuner, "train", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    fsl("adapt", lab.features, "--method", "lpftfb").refused("Out of memory", "ft.batch")


def test_strangers_files_are_refused_by_name(lab, fsl, tmp_path):
    def edited(name, edit):
        shutil.copy(lab.features, name)
        with h5py.File(name, "r+") as file:
            edit(file)
        return name

    def replaced(make):
        def edit(file):
            del file["novel/features"]
            make(file)

        return edit

    (tmp_path / "empty.h5").touch()
    (tmp_path / "cut.h5").write_bytes(lab.features.read_bytes()[:-5000])
    (tmp_path / "secret").write_bytes(os.urandom(10_000))
    link = h5py.ExternalLink(str(lab.features), "/novel/features")
    cases = {
        "empty.h5": "empty",
        "cut.h5": "not a whole",
        "absent.h5": "does not exist",
        edited("newer.h5", lambda file: file.attrs.update(format_version=2)): "Upgrade",
        edited("foreign.h5", lambda file: file.attrs.clear()): "fsl import",
        edited("damaged.h5", lambda file: file.attrs.update(about="[")): "damaged",
        edited("link.h5", replaced(lambda file: file.update({"novel/features": link}))): "not followed",
        edited(
            "raw.h5", replaced(lambda file: file.create_dataset("novel/features", (144, 16), "f4", external="secret"))
        ): "stored in the file",
        edited(
            "huge.h5", replaced(lambda file: file.create_dataset("novel/features", (10**9, 640), "f4", chunks=True))
        ): "far more",
    }
    for name, words in cases.items():
        fsl("adapt", name).refused(name, words)
    fsl("extract-features", lab.features).refused(lab.features.name, "backbone is needed")


@given(
    st.sampled_from(hdf5.KINDS),
    numpy_strategies.arrays(
        st.sampled_from(["u1", "i4", "i8", "f4"]), numpy_strategies.array_shapes(min_dims=0, max_side=30, max_dims=2)
    ),
    st.lists(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0")), min_size=1),
)
def test_any_content_survives_a_round_trip(tmp_path_factory, kind, array, names):
    path = tmp_path_factory.mktemp("trip") / "file.h5"
    hdf5.write(path, kind, Content({"group/array": array, "classes": names}, {"names": names}), settings={"a.b": 1})
    os.utime(path)
    file = File(path, kind)
    assert file.intact and file.read_names("classes") == file.about["names"] == names and file.settings == {"a.b": 1}
    assert file.read("group/array").tobytes() == file.map("group/array").tobytes() == array.tobytes()


def torchrun(*arguments):
    return [
        "torchrun",
        "--nproc-per-node",
        "2",
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        free_port(),
        "-m",
        "fslcli",
        *arguments,
        "--device",
        "cpu",
    ]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def test_two_processes_give_one_processs_results(lab, fsl, loopback):
    flags = [
        "--method",
        "felmi",
        "--method",
        "firth",
        "--episodes",
        4,
        "--format",
        "json",
        "--device",
        "cpu",
        *as_flags(quick("felmi")),
    ]
    out, err = start(*torchrun("benchmark", lab.backbone, *flags)).communicate()
    alone = json.loads(fsl("benchmark", lab.backbone, *flags, "--workspace", "fresh").out)["rows"]
    assert out, err
    for two, one in zip(json.loads(out)["rows"], alone, strict=True):
        assert same_results(two["file"], one["file"])


def test_a_job_stopped_with_two_processes_resumes_with_one(lab, fsl, workspace, loopback):
    process = start(*torchrun("adapt", lab.features, *SLOW))
    wait_for(process, workspace, ".unfinished/*/3-4.npz")
    process.terminate()
    process.communicate()
    resumed = fsl("adapt", lab.features, *SLOW, "--device", "cpu")
    assert "episodes in" in resumed.err and "12 episodes in" not in resumed.err
    assert same_results(resumed.path, fsl("adapt", lab.features, *SLOW, "--workspace", "fresh").path)


@pytest.mark.parametrize("recipe", ["ier", "s2m2"])
def test_two_processes_pretrain_and_print_one_path(lab, loopback, recipe):
    settings = (
        TINY
        | {"distill.generations": 1, "epoch_images": 64, "augment.crop": "shift"}
        | ({"mixup_batch": 16} if recipe == "s2m2" else {})
    )
    out, err = start(
        *torchrun("pretrain", "--dataset", lab.data, "--recipe", recipe, "--epochs", 5, *as_flags(settings))
    ).communicate()
    assert len(out.splitlines()) == 1, err
    backbone = File(out.strip())
    assert backbone.provenance["processes"] == 2
    assert backbone.read("curve/loss")[3] < backbone.read("curve/loss")[0]


def test_chunks_in_flight_give_the_same_results_and_restore_torchs_threads(lab, monkeypatch):
    monkeypatch.setattr(evaluation, "CHUNK_VALUES", 5000)
    before, runs = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            runs.append(File(fslcli.adapt(lab.features, episodes=60, workspace=f"on-{threads}")))
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert all(np.array_equal(*(run.read(name) for run in runs)) for name in ("query", "predicted"))


def test_a_failure_in_one_lane_stops_the_rest():
    started = []

    def work(item):
        started.append(item)
        if item == 0:
            raise fslcli.UserError("the first")
        time.sleep(0.05)

    with pytest.raises(fslcli.UserError, match="the first"):
        side_by_side(work, range(1000), 2)
    assert len(started) < 1000
