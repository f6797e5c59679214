"""The processes that torchrun started. Alone, every call is trivial and torch is not imported."""

import atexit
import os
import sys
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")

WAIT_TIMEOUT = timedelta(days=7)
"""For `barrier` and `broadcast`: the main process may be converting a data set or validating."""
STEP_TIMEOUT = timedelta(minutes=10)
"""For gradients and other tensors of a step. No process may do long work alone before one."""


def _from_torchrun(name: str, alone: int) -> int:
    # Clusters set RANK and WORLD_SIZE for independent jobs too. Only torchrun sets the run id.
    return int(os.environ[name]) if "TORCHELASTIC_RUN_ID" in os.environ else alone


def rank() -> int:
    return _from_torchrun("RANK", 0)


def local_rank() -> int:
    return _from_torchrun("LOCAL_RANK", 0)


def world_size() -> int:
    return _from_torchrun("WORLD_SIZE", 1)


def is_main() -> bool:
    return rank() == 0


@cache
def init_process_group() -> Any:
    """`torch.distributed`, with the default group on gloo."""
    import torch.distributed as distributed

    distributed.init_process_group("gloo", timeout=WAIT_TIMEOUT)
    atexit.register(_shut_down, distributed)
    return distributed


def _shut_down(distributed: Any) -> None:
    if hasattr(sys, "last_value"):  # Python sets this when an exception ends the program.
        exit_with_error(1)
    distributed.destroy_process_group()


def exit_with_error(code: int) -> NoReturn:
    """End this process, so that torchrun ends the others.

    An orderly shutdown of NCCL can wait for processes that are waiting for this one.
    """
    if world_size() == 1:
        sys.exit(code)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


@cache
def tensor_group(device_type: str) -> Any:
    """The group that carries tensors of this kind of device."""
    backend = "nccl" if device_type == "cuda" else "gloo"
    return init_process_group().new_group(backend=backend, timeout=STEP_TIMEOUT)


def broadcast(value: T) -> T:
    """The main process's value, in every process."""
    if world_size() == 1:
        return value
    box = [value]
    init_process_group().broadcast_object_list(box)
    return box[0]


def barrier() -> None:
    if world_size() > 1:
        init_process_group().barrier()


def all_gather(rows: "Tensor") -> "Tensor":
    """Every process's rows, in the order of their ranks."""
    if world_size() == 1:
        return rows
    gathered = rows.new_empty((world_size() * len(rows), *rows.shape[1:]))
    init_process_group().all_gather(
        list(gathered.chunk(world_size())), rows.contiguous(), group=tensor_group(rows.device.type)
    )
    return gathered
