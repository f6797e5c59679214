import torch

from fslcli.recipes.muon import Muon, orthogonalise
from fslcli.runtime.device import Runtime
from fslcli.runtime.train_step import TrainStep
from tests.synthetic import CPU


def test_muon_evens_out_the_singular_values():
    left, _, right = torch.linalg.svd(
        torch.randn(6, 20, generator=torch.Generator().manual_seed(0)), full_matrices=False
    )
    result = left.T @ orthogonalise(left @ torch.diag(torch.linspace(0.1, 1, 6)) @ right) @ right.T
    torch.testing.assert_close(result, torch.diag(result.diagonal()), atol=1e-4, rtol=0)
    assert 0.6 < result.diagonal().min() < result.diagonal().max() < 1.25


def test_muon_skips_a_step_that_overflowed_and_undoes_the_loss_scale():
    runtime, changes = Runtime(CPU.device, torch.float16), []
    for each, factors in ((CPU, [1.0]), (runtime, [torch.inf, 1.0])):
        weight = torch.nn.Parameter(torch.linspace(-1, 2, 72).view(4, 2, 3, 3))
        train_step = TrainStep(
            lambda factor, weight=weight: factor * weight.pow(3).sum(), [Muon([weight], 0.1)], each
        )
        weight.data *= 2 / weight.detach().norm()
        for factor in factors:
            train_step.step(factor)
        changes.append((weight.detach(), train_step.optimizers[0].state[weight]["momentum_buffer"]))
    torch.testing.assert_close(*changes)
