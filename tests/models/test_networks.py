import pytest
import torch

from fslcli.models.dropout import RAMP_STEPS, DropBlock
from fslcli.settings.images import BackboneSpec
from tests import oracles


@pytest.mark.parametrize(
    ("name", "parameters", "entries"), [("resnet12", 12_424_320, 96), ("wrn28", 36_472_784, 153)]
)
def test_networks_have_the_published_sizes(name, parameters, entries):
    with torch.device("meta"):
        network = oracles.network(BackboneSpec(name=name))
    assert sum(parameter.numel() for parameter in network.parameters()) == parameters
    assert len(network.state_dict()) == entries
    assert network(torch.zeros(2, 3, 84, 84, device="meta")).shape == (2, 640)


def test_dropblock_drops_whole_blocks_at_the_ramped_rate():
    torch.manual_seed(0)
    layer = DropBlock(0.1, 5)
    assert (layer(torch.ones(16, 64, 10, 10)) == 0).float().mean() < 0.001
    layer.steps.fill_(RAMP_STEPS)
    output = layer(torch.ones(64, 64, 10, 10))
    dropped = (output == 0).sum((2, 3))
    assert dropped.sum() / output.numel() == pytest.approx(0.095, abs=0.012)
    assert dropped[dropped > 0].min() == 25
    assert output.mean() == pytest.approx(1)
