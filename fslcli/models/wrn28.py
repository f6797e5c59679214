"""WRN-28-10 as S2M2, FBR, DC and LP-FT-FB use it, under their checkpoints' names."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from fslcli.models.dropout import Dropout
from fslcli.models.staged import StagedNetwork, conv, scaled


class Block(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, stride: int, dropout: bool, project: bool
    ) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), conv(inputs, outputs, stride=stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(outputs), conv(outputs, outputs)
        self.convShortcut = conv(inputs, outputs, kernel=1, stride=stride) if project else None
        self.drop = Dropout(0.5) if dropout else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        activated = F.relu_(self.bn1(x))
        y = self.conv2(self.drop(F.relu_(self.bn2(self.conv1(activated)))))
        return y.add_(x if self.convShortcut is None else self.convShortcut(activated))


def _group(inputs: int, outputs: int, stride: int, dropout: bool) -> nn.Module:
    first = Block(inputs, outputs, stride, dropout, project=True)
    rest = (Block(outputs, outputs, 1, dropout, project=False) for _ in range(3))
    return nn.Sequential(OrderedDict(layer=nn.Sequential(first, *rest)))


class WideResNet28(StagedNetwork):
    def __init__(self, width: float, size: int, dropout: bool) -> None:
        super().__init__()
        first, second, self.num_features = scaled((160, 320, 640), width)
        self.conv1 = conv(3, 16)
        self.block1 = _group(16, first, 1, dropout)
        self.block2 = _group(first, second, 2, dropout)
        self.block3 = _group(second, self.num_features, 2, dropout)
        self.bn1 = nn.BatchNorm2d(self.num_features)

    def stages(self) -> Sequence[Callable[[Tensor], Tensor]]:
        return [lambda x: self.block1(self.conv1(x)), self.block2, self.block3]

    def pool(self, maps: Tensor) -> Tensor:
        return super().pool(F.relu_(self.bn1(maps)))
