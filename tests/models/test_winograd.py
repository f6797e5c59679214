from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st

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
        *((each, *torch.autograd.grad(each, (maps, weight), pull)) for each in results),
        atol=6e-4,
        rtol=1e-4,
    )


def test_a_wide_network_takes_winograd_and_gives_the_plain_features():
    encoder, images = random_encoder(size=32, width=0.5), torch.from_numpy(random_images(32, 32))
    with mock.patch.object(winograd, "convolve", wraps=winograd.convolve) as convolve:
        ours = encoder.embed(images)
    assert convolve.call_count == 11
    expected = oracles.network(encoder.spec, encoder.weights())(
        encoder.normalise(encoder.clean(images))
    )
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
