"""A backbone's features, followed by summaries of some middle layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fslcli.models.encoder import Encoder
from fslcli.models.staged import StagedNetwork

DEPTHS = (1 / 2, 2 / 3, 5 / 6, 1)
"""Where a transformer is tapped, as shares of its blocks."""


class MultiLayerFeatures(nn.Module):
    """uint8 images to [image, value]: the blocks of `groups`, side by side."""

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

    def groups(self, pixels: Tensor) -> list[list[Tensor]]:
        """The usual features; then summaries of the whole image, of its centre, and of the centre's four quarters."""
        with self.encoder.runtime.autocast():
            features, maps = self._maps(self.encoder.normalise(pixels))
        if not maps:
            return [[features.float()]]
        whole, centres = [], []
        for each in (each.float() for each in maps):
            mean, margin = each.mean((2, 3), keepdim=True), each.shape[2] // 4
            whole += [mean.flatten(1), (each - mean).square().mean((2, 3)).sqrt()]
            centres.append(
                each[..., margin : each.shape[2] - margin, margin : each.shape[3] - margin]
            )
        late = centres[-2:][0]
        halves = slice((late.shape[2] + 1) // 2), slice(late.shape[2] // 2, None)
        layout = torch.cat(
            [late[..., rows, columns].mean((2, 3)) for rows in halves for columns in halves], dim=1
        )
        return [[features.float()], whole, [each.mean((2, 3)) for each in centres], [layout]]

    def forward(self, images: Tensor) -> Tensor:
        return self.from_pixels(self.encoder.clean(images))

    def from_pixels(self, pixels: Tensor) -> Tensor:
        return torch.cat([block for group in self.groups(pixels) for block in group], dim=1)

    def sizes(self) -> list[list[int]]:
        side = self.encoder.spec.side
        with torch.no_grad():
            blank = torch.zeros(
                1, side, side, 3, dtype=torch.uint8, device=self.encoder.runtime.device
            )
            return [
                [block.shape[1] for block in group]
                for group in self.groups(self.encoder.clean(blank))
            ]
