import pytest
import torch

from fslcli.models.losses import firth_loss
from tests import oracles


@pytest.mark.parametrize(
    ("strength", "loss", "gradient"),
    [
        (0, 0.169846, [-0.156205, 0.114195, 0.042010]),
        (1, 2.006359, [0.354256, -0.104943, -0.249313]),
        (-0.001, 0.168010, [-0.156716, 0.114414, 0.042301]),
    ],
)
@pytest.mark.parametrize("function", [firth_loss, oracles.firth_loss])
def test_firth_loss_has_the_worked_values(function, strength, loss, gradient):
    logits = torch.tensor([[2.0, 0, -1]], dtype=torch.float64, requires_grad=True)
    value = function(logits, torch.tensor([0]), strength)
    value.backward()
    assert value.item() == pytest.approx(loss, abs=1e-6)
    assert logits.grad[0].tolist() == pytest.approx(gradient, abs=1e-6)
