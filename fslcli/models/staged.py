"""What our own architectures share."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn


def conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    return layer


def scaled(channels: Sequence[int], width: float) -> list[int]:
    return [max(1, round(count * width)) for count in channels]


class StagedNetwork(nn.Module):
    """A network whose stages can be run apart, as manifold mixup needs."""

    num_features: int

    def stages(self) -> Sequence[Callable[[Tensor], Tensor]]:
        raise NotImplementedError

    def pool(self, maps: Tensor) -> Tensor:
        return maps.mean((2, 3))

    def forward(self, x: Tensor) -> Tensor:
        for stage in self.stages():
            x = stage(x)
        return self.pool(x)
