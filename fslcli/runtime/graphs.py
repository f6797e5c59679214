"""Replay of a training step as a captured CUDA graph."""

import gc
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

EAGER_CALLS = 3
"""Calls of each signature that run before its capture, so that cuDNN has chosen and lazy state exists."""


class CudaGraphStep:
    """Calls `step`, through one graph for each signature: the tensors' shapes and the other arguments' values.

    The step must keep whatever outlives it in tensors that were made beforehand and are changed in place.
    That is also what lets all the graphs share one memory pool.
    """

    def __init__(self, step: Callable[..., None]) -> None:
        self.step = step
        self.calls: Counter[Hashable] = Counter()
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Any]]] = {}
        self.stream = torch.cuda.Stream()
        self.pool = torch.cuda.graph_pool_handle()

    def __call__(self, *arguments: Any) -> None:
        signature = tuple(each.shape if isinstance(each, Tensor) else each for each in arguments)
        if signature not in self.graphs:
            self.calls[signature] += 1
            if self.calls[signature] <= EAGER_CALLS:
                return self._warm_up(arguments)
            self.graphs[signature] = self._capture(arguments)
        graph, inputs = self.graphs[signature]
        for static, fresh in zip(inputs, arguments, strict=True):
            if isinstance(static, Tensor):
                static.copy_(fresh)
        return graph.replay()

    def _warm_up(self, arguments: tuple[Any, ...]) -> None:
        """A real step, on the side stream that capture requires."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            self.step(*arguments)
        torch.cuda.current_stream().wait_stream(self.stream)

    def _capture(self, arguments: tuple[Any, ...]) -> tuple[torch.cuda.CUDAGraph, list[Any]]:
        inputs = [each.clone() if isinstance(each, Tensor) else each for each in arguments]
        gc.collect()  # An earlier graph may lie in a dead cycle, and freeing it during a capture would end the capture.
        graph = torch.cuda.CUDAGraph()
        # The thread that prefetches images pins memory meanwhile, which the global mode forbids.
        with torch.cuda.graph(
            graph, pool=self.pool, stream=self.stream, capture_error_mode="thread_local"
        ):
            self.step(*inputs)
        return graph, inputs
