"""The mock GPU catches the mistakes that a real one would show. If not, its tests prove nothing."""

import pytest
import torch

from tests.mock_gpu import CUDA, MockGpu


@pytest.fixture
def gpu():
    with MockGpu() as gpu:
        yield gpu


def capture(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph


def test_devices_do_not_mix(gpu):
    on_device = torch.ones(2).to(CUDA) * 2
    assert on_device.is_cuda and on_device.device == CUDA and not on_device.cpu().is_cuda
    with pytest.raises(RuntimeError, match="same device"):
        on_device + torch.ones(2)
    with pytest.raises(TypeError, match="numpy"):
        on_device.numpy()


def test_a_capture_runs_nothing_and_a_replay_reads_the_same_memory(gpu):
    total, addend = torch.zeros(1, device=CUDA), torch.ones(1, device=CUDA)
    graph = capture(lambda: total.add_(2 * addend))
    assert total.item() == 0
    graph.replay()
    addend.fill_(10)
    graph.replay()
    assert total.item() == 22


def test_a_replaced_input_is_stale(gpu):
    total, old = torch.zeros(1, device=CUDA), torch.ones(1, device=CUDA)
    inputs = {"addend": old}
    graph = capture(lambda: total.add_(inputs["addend"]))
    inputs["addend"] = torch.full((1,), 5.0, device=CUDA)
    graph.replay()
    assert total.item() == 1


def test_a_freed_input_is_an_error(gpu):
    total, inputs = torch.zeros(1, device=CUDA), [torch.ones(1, device=CUDA)]
    graph = capture(lambda: total.add_(inputs[0]))
    inputs.clear()
    with pytest.raises(RuntimeError, match="freed memory"):
        graph.replay()


SYNCHRONISATIONS = {
    "item": lambda tensor: tensor.sum().item(),
    "truth": lambda tensor: bool(tensor.any()),
    "list": lambda tensor: tensor.tolist(),
    "to the host": lambda tensor: tensor.cpu(),
    "from the host": lambda tensor: torch.tensor([1.0], device=tensor.device),
    "mask": lambda tensor: tensor[tensor > 0],
    "host index": lambda tensor: tensor[torch.arange(1)],
    "nonzero": lambda tensor: tensor.nonzero(),
}


@pytest.mark.parametrize("name", SYNCHRONISATIONS)
def test_a_synchronisation_is_counted_and_ends_a_capture(gpu, name):
    tensor = torch.ones(2, device=CUDA)
    SYNCHRONISATIONS[name](tensor)
    assert gpu.syncs == 1
    with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
        capture(lambda: SYNCHRONISATIONS[name](tensor))


def test_a_graph_holds_its_memory_until_it_is_dropped():
    with MockGpu(capacity=6000) as gpu:
        graph = capture(lambda: torch.ones(1000, device=CUDA))
        assert gpu.memory.total == 4000
        with pytest.raises(torch.OutOfMemoryError):
            torch.ones(1000, device=CUDA)
        del graph
        assert torch.ones(1000, device=CUDA).is_cuda
