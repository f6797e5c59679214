"""Conv-4 (Vinyals et al. 2016), ending in a global average so that it takes any input size."""

from collections.abc import Sequence

from torch import nn

from fslcli.models.staged import StagedNetwork, conv, scaled


class Conv4(StagedNetwork):
    def __init__(self, width: float, size: int, dropout: bool) -> None:
        super().__init__()
        [self.num_features] = scaled([64], width)
        for index in range(4):
            layers = (
                conv(self.num_features if index else 3, self.num_features),
                nn.BatchNorm2d(self.num_features),
            )
            self.add_module(
                f"layer{index + 1}", nn.Sequential(*layers, nn.MaxPool2d(2), nn.ReLU(inplace=True))
            )

    def stages(self) -> Sequence[nn.Module]:
        return list(self.children())
