from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from fslcli.models import winograd
from tests import oracles
from tests.synthetic import random_encoder, random_images


@given(
    st.integers(1, 5),
    st.integers(1, 11),
    st.integers(1, 11),
    st.integers(1, 6),
    st.sampled_from([1, 1024]),
    st.sampled_from(winograd.TILE_SIDES),
)
def test_winograd_is_the_direct_convolution_in_value_and_gradients(
    images, height, width, channels, chunk, side
):
    generator = torch.Generator().manual_seed(0)
    shapes = (images, channels, height, width), (4, channels, 3, 3), (images, 4, height, width)
    maps, weight, pull = (
        torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes
    )
    with mock.patch.object(winograd, "TILES_PER_THREAD", chunk):
        results = (
            winograd.convolve(maps, weight, side).mul_(2),
            2 * torch.nn.functional.conv2d(maps, weight, padding=1),
        )
    torch.testing.assert_close(
        *((output, *torch.autograd.grad(output, (maps, weight), pull)) for output in results),
        atol=6e-4,
        rtol=1e-4,
    )


def test_a_wide_network_gives_the_plain_features_for_under_half_the_arithmetic():
    encoder, images = random_encoder(size=32, width=0.5), torch.from_numpy(random_images(32, 32))
    plain = oracles.network(encoder.spec, encoder.weights())
    with FlopCounterMode(display=False) as ours:
        features = encoder.embed(images)
    with FlopCounterMode(display=False) as direct:
        expected = plain(encoder.normalise(encoder.clean(images)))
    torch.testing.assert_close(features, expected, atol=1e-4, rtol=1e-4)
    assert 0 < ours.get_total_flops() < direct.get_total_flops() / 2


def test_only_plain_3x3_convolutions_are_replaced():
    changes = [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding": 0}, {"bias": True}]
    changes += [{"padding_mode": "reflect"}, {"kernel_size": 5}, {}]
    plain = {"kernel_size": 3, "padding": 1, "bias": False}
    network = torch.nn.ModuleList(torch.nn.Conv2d(4, 4, **plain | change) for change in changes)
    winograd.accelerate(network)
    assert [type(layer) is winograd.WinogradConv2d for layer in network] == [False] * 7 + [True]
