import pytest
import torch

from fslcli.engine.head import l2_normalize
from fslcli.solvers.logistic import logistic_regression
from tests.mock_gpu import CUDA, MockGpu
from tests.synthetic import make_task


@pytest.mark.parametrize(("shots", "dimension", "scale"), [(5, 640, 1), (60, 32, 1), (60, 32, 30)])
def test_the_solver_stops_when_rounding_keeps_it_from_its_tolerance(shots, dimension, scale):
    task = make_task(8, [shots] * 5, dimension)
    features, launches, probabilities = scale * l2_normalize(task.support), [], []
    for tf32 in (False, True):
        with MockGpu(tf32=tf32) as gpu:
            weight, bias = logistic_regression(features.to(CUDA), task.one_hot.to(CUDA), 1.0, 0.0)
        launches.append(gpu.launches)
        probabilities.append((features @ weight.mT + bias[:, None]).softmax(2))
    assert launches[1] < 5 * launches[0]
    torch.testing.assert_close(*probabilities, atol=0.02, rtol=0)
