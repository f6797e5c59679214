"""A backbone's features, followed by the mean and the deviation over the image of some middle layers."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from fslcli.models.encoder import Encoder
from fslcli.models.staged import StagedNetwork

DEPTHS = (1 / 2, 2 / 3, 5 / 6, 1)
"""Where a transformer is tapped, as shares of its blocks."""


class Describer(nn.Module):
    """uint8 images to [image, value]: the blocks of `sizes`, side by side. The first is the usual feature vector."""

    def __init__(self, encoder: Encoder, middle: bool = True) -> None:
        super().__init__()
        self.encoder, self.middle = encoder, middle

    def _maps(self, inputs: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        network: Any = self.encoder.network
        if self.middle and isinstance(network, StagedNetwork):
            maps = [inputs]
            for stage in network.stages():
                maps.append(stage(maps[-1]))
            return network.pool(maps[-1]), maps[1:-1]
        if self.middle and hasattr(network, "forward_intermediates"):
            taps = None
            if hasattr(network, "num_prefix_tokens"):
                taps = sorted({max(0, round(share * len(network.blocks)) - 1) for share in DEPTHS})
            last, maps = network.forward_intermediates(inputs, indices=taps, norm=True)
            return network.forward_head(last), maps[-len(DEPTHS) :]
        return network(inputs), []

    def blocks(self, images: Tensor) -> list[Tensor]:
        with self.encoder.runtime.autocast():
            features, maps = self._maps(self.encoder.normalise(self.encoder.clean(images)))
        summaries = [features.float()]
        for each in maps:
            places = each.float().flatten(2)
            mean = places.mean(2, keepdim=True)
            summaries += [mean[..., 0], (places - mean).square().mean(2).sqrt()]
        return summaries

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat(self.blocks(images), dim=1)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        side = self.encoder.spec.side
        with torch.no_grad():
            blank = torch.zeros(1, side, side, 3, dtype=torch.uint8, device=self.encoder.runtime.device)
            return tuple(block.shape[1] for block in self.blocks(blank))
