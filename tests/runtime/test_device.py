import warnings

import pytest
import torch

from fslcli.errors import UserError
from fslcli.runtime.device import choose_runtime, why_no_gpu
from tests.mock_gpu import CUDA, MockGpu


@pytest.fixture
def driver(monkeypatch):
    """A machine with NVIDIA's driver, and a torch that was built for CUDA but finds no GPU."""
    monkeypatch.setattr("fslcli.runtime.device.shutil.which", lambda name: name)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_a_command_names_its_device_once_and_a_cached_one_not_at_all(lab, fsl):
    command = "benchmark", lab.backbone, "--method", "ncm", "--method", "logistic", "--episodes", 2
    assert fsl(*command).err.count("Running on the CPU in float32.") == 1
    assert "Running on" not in fsl(*command).err


def test_auto_takes_a_gpu_in_bfloat16():
    with MockGpu():
        assert str(choose_runtime()) == "cuda:0 (mock GPU) in bfloat16"
        with pytest.raises(UserError, match="There is no cuda:1"):
            choose_runtime("cuda:1")


def test_a_command_says_why_it_leaves_a_gpu_unused(lab, fsl, driver, monkeypatch):
    monkeypatch.delenv("FSL_DEVICE")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    command = "adapt", lab.features, "--episodes", 2
    assert fsl(*command).err.count("built without CUDA") == 1
    assert "GPU" not in fsl(*command, "--device", "cpu").err
    fsl(*command, "--device", "cuda").refused("built without CUDA", "--device cpu")


def test_an_old_driver_and_hidden_gpus_are_named(driver, monkeypatch):
    def is_available():
        warnings.warn("The NVIDIA driver is too old. (Triggered internally at a.cpp)", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    assert why_no_gpu() == "The NVIDIA driver is too old."
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "hides every GPU" in why_no_gpu()


def test_a_gpu_too_old_for_this_torch_is_passed_over(driver):
    with MockGpu(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
        assert not choose_runtime().cuda
        assert "compute capability 7.0" in why_no_gpu() and "7.5 or more" in why_no_gpu()


def test_float32_products_are_exact_even_if_tf32_was_on():
    with MockGpu(tf32=True):
        matrix = torch.full((1, 1), 1 + 2**-15, device=CUDA)
        assert (matrix @ matrix).item() == 1
        choose_runtime("cuda")
        assert (matrix @ matrix).item() > 1
