"""3x3 convolutions by Winograd's F(4x4, 3x3) (Lavin and Gray 2016), which takes a quarter of the multiplications.

cuDNN has this built in. On a CPU, torch has only the direct method, so wide float32 layers gain from doing it here
with matrix products. The results differ from the direct ones by about 1e-5 of their size.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# fmt: off
_INPUT, _FILTER, _OUTPUT = (torch.kron(each, each) for each in map(torch.tensor, (
    [[4., 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0],
     [0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1]],
    [[1 / 4, 0, 0], [-1 / 6, -1 / 6, -1 / 6], [-1 / 6, 1 / 6, -1 / 6],
     [1 / 24, 1 / 12, 1 / 6], [1 / 24, -1 / 12, 1 / 6], [0, 0, 1]],
    [[1., 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
)))
# fmt: on
CHUNK_TILES = 1024
LEAST_CHANNELS, LEAST_CHANNELS_TO_TRAIN, LEAST_TILES = 256, 128, 32
"""Below these, transforming the maps or the filters costs more than the products save."""


def _mix(matrix: Tensor, planes: Tensor) -> Tensor:
    """[out, in] times [in, tile, channel]."""
    return (matrix @ planes.flatten(1)).view(len(matrix), *planes.shape[1:])


def _tiles(maps: Tensor, size: int) -> Tensor:
    """A view of [image, height, width, channel] as [size, size, image, row, column, channel], at steps of 4."""
    return maps.unfold(1, size, 4).unfold(2, size, 4).permute(4, 5, 0, 1, 2, 3)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, maps: Tensor, filters: Tensor) -> Tensor:
        """[image, height, width, channel], and transformed filters [36, channel, output]."""
        images, height, width, channels = maps.shape
        rows, columns = -(-height // 4), -(-width // 4)
        context.step = step = max(1, CHUNK_TILES // (rows * columns))
        result = maps.new_empty(images, 4 * rows, 4 * columns, filters.shape[2])
        padded, spectra = maps.new_zeros(min(step, images), 4 * rows + 2, 4 * columns + 2, channels), []
        for part, target in zip(maps.split(step), result.split(step), strict=True):
            padded[: len(part), 1 : height + 1, 1 : width + 1] = part
            spectrum = _mix(_INPUT, _tiles(padded[: len(part)], 6).reshape(36, -1, channels))
            tiles = _tiles(target, 4)
            tiles.copy_(_mix(_OUTPUT, spectrum @ filters).view(tiles.shape))
            spectra += [spectrum] * context.needs_input_grad[1]
        context.save_for_backward(filters, *spectra)
        # Never a view, which autograd would not let a later layer change in place.
        return result[:, :height, :width].clone() if height % 4 or width % 4 else result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        filters, *spectra = context.saved_tensors
        images, height, width, outputs = gradient.shape
        if height % 4 or width % 4:
            gradient = F.pad(gradient, (0, 0, 0, -width % 4, 0, -height % 4))
        for_maps = gradient.new_empty(images, height, width, filters.shape[1]) if context.needs_input_grad[0] else None
        for_filters = torch.zeros_like(filters) if spectra else None
        for index, part in enumerate(gradient.split(context.step)):
            spectrum = _mix(_OUTPUT.T, _tiles(part, 4).reshape(16, -1, outputs))
            if for_filters is not None:
                for_filters.baddbmm_(spectra[index].mT, spectrum)
            if for_maps is not None:
                padded = part.new_zeros(len(part), part.shape[1] + 2, part.shape[2] + 2, filters.shape[1])
                tiles = _tiles(padded, 6)
                pieces = _mix(_INPUT.T, spectrum @ filters.mT).view(tiles.shape)
                # Neighbouring tiles overlap, but not within any one of these four parts.
                for corner in (
                    (rows, columns) for rows in (slice(4), slice(4, 6)) for columns in (slice(4), slice(4, 6))
                ):
                    tiles[corner].add_(pieces[corner])
                for_maps[index * context.step :][: len(part)] = padded[:, 1 : height + 1, 1 : width + 1]
        return for_maps, for_filters


def convolve(maps: Tensor, weight: Tensor) -> Tensor:
    filters = _mix(_FILTER, weight.permute(2, 3, 0, 1).flatten(0, 1)).mT
    return _Convolution.apply(maps.permute(0, 2, 3, 1), filters).permute(0, 3, 1, 2)


class WinogradConv2d(nn.Conv2d):
    def forward(self, maps: Tensor) -> Tensor:
        narrowest = LEAST_CHANNELS_TO_TRAIN if torch.is_grad_enabled() and self.weight.requires_grad else LEAST_CHANNELS
        tiles = len(maps) * (maps.shape[2] // 4) * (maps.shape[3] // 4)
        if torch.compiler.is_exporting() or self.in_channels < narrowest or tiles < LEAST_TILES:
            return super().forward(maps)
        return convolve(maps, self.weight)


def accelerate(network: nn.Module) -> None:
    """Have every plain 3x3 convolution choose its method by the shape of its input. For float32 on a CPU."""
    for module in network.modules():
        if type(module) is nn.Conv2d and module.bias is None and module.padding_mode == "zeros":
            shape = module.kernel_size, module.stride, module.padding, module.dilation, module.groups
            if shape == ((3, 3), (1, 1), (1, 1), (1, 1), 1):
                module.__class__ = WinogradConv2d
