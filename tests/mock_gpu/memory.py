"""Which storages are on the mock GPU, and how many bytes it needs for them."""

import weakref
from dataclasses import dataclass, field

import torch


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


@dataclass(eq=False)
class Pool:
    """Memory that graphs share. As on a GPU, it never shrinks while one of its graphs lives."""

    used: int = 0
    reserved: int = 0
    graphs: weakref.WeakSet = field(default_factory=weakref.WeakSet)


class Memory:
    def __init__(self, capacity):
        self.capacity, self.peak = capacity, 0
        self.eager, self.pools = Pool(), []
        self._storages = weakref.WeakSet()

    def holds(self, tensor):
        return storage_of(tensor) in self._storages

    @property
    def total(self):
        return self.eager.used + sum(pool.reserved for pool in self.pools if pool.graphs)

    def new_pool(self):
        self.pools.append(Pool())
        return self.pools[-1]

    def allocate(self, tensor, pool=None):
        """Put a tensor's storage on the device, until Python frees it."""
        storage, pool = storage_of(tensor), pool or self.eager
        size = storage.nbytes()
        self._storages.add(storage)
        pool.used += size
        pool.reserved = max(pool.reserved, pool.used)
        weakref.finalize(storage, self._free, pool, size)
        if self.total > self.capacity:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        self.peak = max(self.peak, self.total)

    @staticmethod
    def _free(pool, size):
        pool.used -= size
