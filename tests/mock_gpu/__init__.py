"""A mock GPU, on which fsl's real CUDA branches run on a CPU.

    with MockGpu() as gpu:
        fslcli.adapt(..., device="cuda")
    gpu.launches, gpu.syncs, gpu.replays, gpu.memory.peak

Its tensors are CPU tensors that say that they are on cuda:0. Like a GPU, it refuses to mix devices
and to synchronise during a capture. A graph replays the recorded operations on the recorded memory,
so a stale or freed input shows. It does not model kernels, the order of work on streams, the
allocator's fragmentation, NCCL or speed.
"""

from tests.mock_gpu.device import CUDA, MockGpu

__all__ = ["CUDA", "MockGpu"]
