"""Pretraining within a GPU's memory, on the mock."""

import pytest

import fslcli
from fslcli.errors import UserError
from fslcli.store.file import File
from tests.conftest import TINY
from tests.mock_gpu import MockGpu

SETTINGS = TINY | {"batch": 4, "epoch_images": 128, "mixup_share": 0.75, "val_episodes": 0}


def pretrain(lab, mixup_batch, epochs=4, **options):
    settings = SETTINGS | {"mixup_batch": mixup_batch} | options.pop("settings", {})
    return fslcli.pretrain(lab.data, recipe="s2m2", epochs=epochs, settings=settings, **options)


def test_mixup_with_graphs_fits_where_it_does_without(lab, monkeypatch):
    peaks = []
    for switch in "01":
        monkeypatch.setenv("FSL_CUDA_GRAPHS", switch)
        with MockGpu() as gpu:
            pretrain(lab, 32, 8, settings={"mixup_share": 1}, device="cuda", force=True)
        peaks.append(gpu.memory.peak)
    assert gpu.captures > 1 and peaks[1] < 1.1 * peaks[0]


def test_a_lower_mixup_batch_keeps_the_first_phase(lab, capsys, workspace):
    short = {"settings": {"epoch_images": 32, "mixup_share": 0.5}, "epochs": 2, "device": "cuda"}
    with MockGpu() as gpu:
        expected = File(pretrain(lab, 8, workspace="fresh", **short))
    capacity = 1.1 * gpu.memory.peak
    with MockGpu(capacity), pytest.raises(UserError, match=r"Lower mixup_batch from 32.*are kept"):
        pretrain(lab, 32, **short)
    with MockGpu(capacity):
        resumed = File(pretrain(lab, 8, **short))
    assert "Resuming in epoch 2, after step 0" in capsys.readouterr().err
    assert resumed.fingerprint == expected.fingerprint
    assert len(list((workspace / ".unfinished").glob("*/training.pt"))) == 0


def test_the_first_phase_names_its_own_batch(lab):
    with MockGpu(2**18), pytest.raises(UserError, match="Lower batch from 4") as raised:
        pretrain(lab, 8, device="cuda")
    assert "kept" not in str(raised.value)
