"""Whether there is a GPU, found out without the seconds that importing torch takes."""

import ctypes
import os
import sys
from pathlib import Path


def runs_on_cpu(device: str) -> bool:
    """Whether `device.choose_runtime` would take the CPU. torch is asked only about a real GPU."""
    if device != "auto":
        return device == "cpu"
    if "torch" not in sys.modules and not _driver_finds_a_gpu():
        return True
    from fslcli.runtime.device import has_usable_gpu

    return not has_usable_gpu()


def _driver_finds_a_gpu() -> bool:
    if Path("/dev/kfd").exists():  # AMD's driver. torch calls its GPUs `cuda` too.
        return True
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    # This fails without a GPU, and if CUDA_VISIBLE_DEVICES hides them all.
    return bool(driver.cuInit(0) == 0)
