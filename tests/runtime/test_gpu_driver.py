import sys
from types import SimpleNamespace

import pytest

from fslcli.runtime import gpu_driver
from tests.mock_gpu import MockGpu

NO_DEVICE = 100


def test_auto_leaves_the_cpu_for_a_gpu_that_torch_can_use():
    with MockGpu():
        assert [gpu_driver.runs_on_cpu(name) for name in ("auto", "cuda:0", "cpu")] == [0, 0, 1]


@pytest.mark.parametrize(("status", "on_cpu"), [(0, False), (NO_DEVICE, True)])
def test_torch_is_asked_only_if_the_driver_finds_a_gpu(monkeypatch, status, on_cpu):
    driver = SimpleNamespace(cuInit=lambda flags: status)
    monkeypatch.setattr("fslcli.runtime.device.has_usable_gpu", lambda: True)
    monkeypatch.setattr(gpu_driver.ctypes, "CDLL", lambda name: driver)
    monkeypatch.delitem(sys.modules, "torch")
    assert gpu_driver.runs_on_cpu("auto") == on_cpu
