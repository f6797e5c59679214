import json
import socket

import pytest

from fslcli.store.file import File
from tests.conftest import TINY, as_flags, quick
from tests.processes import SLOW, same_results, start, wait_for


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
    assert same_results(
        resumed.path, fsl("adapt", lab.features, *SLOW, "--workspace", "fresh").path
    )


@pytest.mark.parametrize("recipe", ["ier", "s2m2"])
def test_two_processes_pretrain_and_print_one_path(lab, loopback, recipe):
    settings = (
        TINY
        | {"distill.generations": 1, "epoch_images": 64, "augment.crop": "shift"}
        | ({"mixup_batch": 16} if recipe == "s2m2" else {})
    )
    out, err = start(
        *torchrun(
            "pretrain",
            "--dataset",
            lab.data,
            "--recipe",
            recipe,
            "--epochs",
            5,
            *as_flags(settings),
        )
    ).communicate()
    assert len(out.splitlines()) == 1, err
    backbone = File(out.strip())
    assert backbone.provenance["processes"] == 2
    assert backbone.read("curve/loss")[3] < backbone.read("curve/loss")[0]
