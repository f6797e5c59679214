"""A quicker copy of one of our networks, for running many images through fixed weights."""

import copy
from itertools import pairwise

import torch
from torch import Tensor, nn

from fslcli.models.convolutions import FixedWinogradConv2d, WinogradConv2d
from fslcli.models.encoder import Encoder
from fslcli.models.staged import StagedNetwork


class _MaxPool(nn.Module):
    """`nn.MaxPool2d(2)` without its record of where each maximum was, which gradients need."""

    def forward(self, maps: Tensor) -> Tensor:
        rows = torch.maximum(maps[:, :, :-1:2], maps[:, :, 1::2])
        return torch.maximum(rows[..., :-1:2], rows[..., 1::2])


def _fold_batch_norms(block: nn.Module) -> None:
    """In our networks, a BatchNorm that is defined just after a convolution takes its output."""
    for (_, layer), (name, norm) in pairwise(list(block.named_children())):
        if isinstance(layer, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
            assert norm.running_mean is not None and norm.running_var is not None
            scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
            layer.weight.mul_(scale[:, None, None, None])
            layer.bias = nn.Parameter(norm.bias - norm.running_mean * scale)
            setattr(block, name, nn.Identity())


@torch.no_grad()
def for_inference(encoder: Encoder) -> Encoder:
    """An encoder that gives the features that this one gives now in evaluation mode.

    A GPU, or a network that is not ours, gets the encoder itself.
    """
    if encoder.runtime.device.type != "cpu" or not isinstance(encoder.network, StagedNetwork):
        return encoder
    fixed = copy.deepcopy(encoder)
    for block in list(fixed.network.modules()):
        _fold_batch_norms(block)
        for name, layer in block.named_children():
            if isinstance(layer, nn.Conv2d):
                layer.to(encoder.runtime.dtype)
            if isinstance(layer, WinogradConv2d):
                layer.__class__ = nn.Conv2d  # type: ignore[assignment]
                setattr(block, name, FixedWinogradConv2d(layer, encoder.batch_size))
            elif isinstance(layer, nn.MaxPool2d):
                setattr(block, name, _MaxPool())
    return fixed.eval().requires_grad_(False)
