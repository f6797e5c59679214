"""The processes that torchrun started. Alone, every call is trivial and torch is not imported."""

import atexit
import os
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


def _from_torchrun(name: str, alone: int) -> int:
    # Clusters also set RANK and WORLD_SIZE for jobs that are not a team; only torchrun sets the run id.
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

    # Followers wait here while the leader converts a data set or waits for another command's lock.
    distributed.init_process_group("gloo", timeout=timedelta(days=7))
    atexit.register(distributed.destroy_process_group)
    return distributed


@cache
def tensor_group(device_type: str) -> Any:
    """The group that carries tensors of this kind of device."""
    return init_process_group().new_group(backend="nccl" if device_type == "cuda" else "gloo")


def broadcast(value: T) -> T:
    """The leader's value, in every process."""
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
