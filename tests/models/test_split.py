import pytest
import torch
from torch import nn

from fslcli.engine.fine_tuning import early_modules, freeze, weight_layers
from fslcli.models.encoder import Encoder
from fslcli.models.split import split_before_trained_layers
from fslcli.settings.images import BackboneSpec
from tests.synthetic import CPU


def frozen(share, **spec):
    with CPU.seeded(0):
        encoder = Encoder(BackboneSpec(size=32, **spec), CPU, download=False)
    freeze(early_modules(encoder, share))
    return encoder


@pytest.mark.parametrize(
    ("name", "share", "cut"),
    [
        ("resnet12", 0.75, "layer4.0"),
        ("resnet12", 0.9, "layer4.0"),
        ("resnet12", 0.0, None),
        ("wrn28", 0.93, "block3.layer.3"),
        ("conv4", 0.75, "layer4.0"),
        ("test_vit", 0.84, "blocks.5"),
        ("test_vit2", 0.84, "blocks.6"),
        ("test_convnext", 0.85, "stages.3.blocks.0"),
        ("test_resnet", 0.8, "layer4.0"),
    ],
)
def test_the_two_parts_give_the_whole_networks_features_and_gradients(name, share, cut):
    encoder = frozen(share, name=name, width=0.1)
    split = split_before_trained_layers(encoder)
    assert split.cut is (cut and encoder.network.get_submodule(cut))
    pixels = torch.rand(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    trained = [parameter for parameter in encoder.parameters() if parameter.requires_grad]
    ours, expected = (
        (features, torch.autograd.grad(features.sin().sum(), trained))
        for features in (split.back(split.front(pixels)), encoder(pixels))
    )
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=1e-4)


def test_the_back_runs_no_frozen_layer():
    encoder = frozen(0.75, name="resnet12", width=0.1)
    split, calls = split_before_trained_layers(encoder), []
    activations = split.front(torch.rand(2, 3, 32, 32))
    for layer in weight_layers(encoder):
        layer.register_forward_hook(lambda layer, *_: calls.append(layer))
    split.back(activations)
    assert calls == weight_layers(encoder)[12:]


def test_a_network_is_not_cut_where_even_a_faint_connection_passes():
    class Bypassed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1))
            self.second = nn.Conv2d(4, 4, 1)

        def forward(self, pixels):
            early = self.first(pixels)
            return (self.second(early) + 1e-9 * early).mean((2, 3))

    encoder = frozen(0, name="conv4")
    encoder.network = Bypassed()
    freeze(encoder.network.first)
    assert split_before_trained_layers(encoder).cut is None
