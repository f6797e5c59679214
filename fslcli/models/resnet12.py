"""ResNet-12 as RFS, SKD, IER and Label Hallucination use it, under their checkpoints' names."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from fslcli.models.dropout import DropBlock, Dropout
from fslcli.models.staged import StagedNetwork, conv, scaled

DROP_RATE, SLOPE = 0.1, 0.1


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, drop: nn.Module) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv(inputs, outputs), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = conv(outputs, outputs), nn.BatchNorm2d(outputs)
        self.conv3, self.bn3 = conv(outputs, outputs), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(conv(inputs, outputs, kernel=1), nn.BatchNorm2d(outputs))
        self.pool, self.drop = nn.MaxPool2d(2), drop

    def forward(self, x: Tensor) -> Tensor:
        y = F.leaky_relu_(self.bn1(self.conv1(x)), SLOPE)
        y = F.leaky_relu_(self.bn2(self.conv2(y)), SLOPE)
        y = self.bn3(self.conv3(y)).add_(self.downsample(x))
        # Pooling commutes with the activation, which then has a quarter of the work.
        return self.drop(F.leaky_relu_(self.pool(y), SLOPE))


class ResNet12(StagedNetwork):
    def __init__(self, width: float, size: int, dropout: bool) -> None:
        super().__init__()
        channels = [3, *scaled((64, 160, 320, 640), width)]
        for index in range(4):
            drop = Dropout(DROP_RATE) if index < 2 else DropBlock(DROP_RATE, 5 if size >= 80 else 2)
            block = Block(channels[index], channels[index + 1], drop if dropout else nn.Identity())
            self.add_module(f"layer{index + 1}", nn.Sequential(block))
        self.num_features = channels[-1]

    def stages(self) -> Sequence[nn.Module]:
        return list(self.children())
