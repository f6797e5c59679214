"""3x3 convolutions by Winograd's method (Lavin and Gray 2016). On tiles of 4x4 it takes a quarter of the products.

cuDNN has this built in. On a CPU, torch has only the direct method. Here each transform of the maps or the filters is
one sparse matrix, which also does the padding, the tiling and the overlaps. The results differ from the direct ones by
about 1e-5 of their size.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

POINTS, TILE_SIDES = (0, 1, -1, 2, -2, 0.5), (2, 3, 4, 5)
"""Larger tiles would round worse, and their transforms would cost what their products save."""
TILES_PER_THREAD = 256
"""Their spectra stay in cache."""
MAX_THREADS, MAX_PIXELS = 16, 256**2
"""These bound the size of a sparse matrix."""
PRODUCT_COST, TRANSFORM_COST, FILTER_COST, CALL_COST = 1.2, 3.0, 45, 1e7
"""Measured, in multiplications of the direct method: a product, a sparse entry, a transformed weight and a call."""
DIRECT_FILTER_COST, DIRECT_TRAINING_COST = 20, 1.25
"""The direct method reorders each weight, and its gradients take longer than its forward pass."""


@cache
def _toom_cook(side: int) -> dict[str, np.ndarray]:
    """In one dimension, the matrices from a tile's inputs, filter and outputs to its `side + 2` frequencies."""
    points = np.array(POINTS[: side + 1], float)
    full, filters, outputs = (
        np.vstack([np.vander(points, size, increasing=True), np.eye(size)[-1]])
        for size in (side + 2, 3, side)
    )
    inputs = np.linalg.inv(full).T
    scale = np.abs(inputs).max(1, keepdims=True)
    return {"inputs": (inputs / scale).round(12), "filters": filters * scale, "outputs": outputs}


def _band(kind: str, side: int, length: int) -> np.ndarray:
    """[tile, frequency, pixel] along one axis."""
    matrix = _toom_cook(side)[kind]
    if kind == "filters":
        return matrix[None]
    band = np.zeros((-(-length // side), side + 2, length + side + 2))
    for tile, part in enumerate(band):
        part[:, tile * side :][:, : matrix.shape[1]] = matrix
    return band[..., int(kind == "inputs") :][..., :length]


@lru_cache(maxsize=128)
def _transform(
    kind: str, side: int, images: int, height: int, width: int, back: bool
) -> Callable[[Tensor], Tensor]:
    """From rows (image, y, x) to rows (image, tile, frequency); or, transposed, from rows (frequency, image, tile)."""
    down, across = _band(kind, side, height), _band(kind, side, width)
    (row, i, y), (column, j, x) = (each[:, None] for each in down.nonzero()), across.nonzero()
    tile, frequency, pixel = (
        (row * len(across) + column).ravel(),
        (i * (side + 2) + j).ravel(),
        (y * width + x).ravel(),
    )
    tiles, values = len(down) * len(across), (down[row, i, y] * across[column, j, x]).ravel()
    if back:
        targets, count, sources, stride = (
            pixel,
            height * width,
            frequency * images * tiles + tile,
            tiles,
        )
    else:
        targets, count, sources, stride = (
            tile * (side + 2) ** 2 + frequency,
            tiles * (side + 2) ** 2,
            pixel,
            height * width,
        )
    order, sizes = (
        targets.argsort(kind="stable"),
        np.tile(np.bincount(targets, minlength=count), images),
    )
    rows = torch.from_numpy(sources[order] + stride * np.arange(images)[:, None]).flatten().int()
    starts, weights = (
        torch.from_numpy(sizes.cumsum() - sizes).int(),
        torch.from_numpy(values[order]).float().repeat(images),
    )
    # Of torch's kernels for a sparse matrix times a dense one, this is the fastest.
    return lambda planes: F.embedding_bag(
        rows, planes, starts, mode="sum", per_sample_weights=weights
    )


def _spectrum(kind: str, side: int, maps: Tensor) -> Tensor:
    """[image, channel, height, width] to [frequency, tile, channel]."""
    images, channels, height, width = maps.shape
    rows = maps.detach().permute(0, 2, 3, 1).contiguous().view(-1, channels)
    return (
        _transform(kind, side, images, height, width, False)(rows)
        .view(-1, (side + 2) ** 2, channels)
        .transpose(0, 1)
    )


def _maps(kind: str, side: int, spectrum: Tensor, like: Tensor) -> Tensor:
    """The transpose of `_spectrum`: as many maps as `like` has, of its height and width."""
    images, _, height, width = like.shape
    rows = _transform(kind, side, images, height, width, True)(spectrum.flatten(0, 1))
    return rows.view(images, height, width, -1).permute(0, 3, 1, 2)


def _tiles(side: int, height: int, width: int) -> int:
    return -(-height // side) * -(-width // side)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor, side: int) -> Tensor:
        filters = _spectrum("filters", side, weight)
        tiles = TILES_PER_THREAD * min(torch.get_num_threads(), MAX_THREADS)
        context.side, context.parts = (
            side,
            max(1, len(maps) // -(-tiles // _tiles(side, *maps.shape[2:]))),
        )
        context.save_for_backward(maps, weight, filters)
        result = torch.empty(
            len(maps), len(weight), *maps.shape[2:], memory_format=torch.channels_last
        )
        for part, target in zip(
            maps.tensor_split(context.parts), result.tensor_split(context.parts), strict=True
        ):
            target.copy_(_maps("outputs", side, _spectrum("inputs", side, part) @ filters.mT, part))
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (maps, weight, filters), side = context.saved_tensors, context.side
        to_maps, to_weight, _ = context.needs_input_grad
        for_maps, for_filters = torch.empty_like(maps), None
        for part, pull, target in zip(
            *(each.tensor_split(context.parts) for each in (maps, gradient, for_maps)), strict=True
        ):
            spectrum = _spectrum("outputs", side, pull)
            if to_maps:
                target.copy_(_maps("inputs", side, spectrum @ filters, part))
            if to_weight:
                factors = (
                    spectrum.mT,
                    _spectrum("inputs", side, part),
                )  # As quick to redo as to fetch from memory.
                for_filters = (
                    torch.bmm(*factors) if for_filters is None else for_filters.baddbmm_(*factors)
                )
        for_weight = None if for_filters is None else _maps("filters", side, for_filters, weight)
        return for_maps if to_maps else None, for_weight, None


def convolve(maps: Tensor, weight: Tensor, side: int) -> Tensor:
    return _Convolution.apply(maps, weight, side)


@cache
def cheapest_side(
    images: int, channels: int, height: int, width: int, outputs: int, training: bool
) -> int | None:
    """The side of the tiles, or None for the direct method."""
    direct = 9 * channels * outputs * (images * height * width + DIRECT_FILTER_COST)
    costs: dict[int | None, float] = {None: direct * DIRECT_TRAINING_COST if training else direct}
    for side in TILE_SIDES if height * width <= MAX_PIXELS else ():
        entries = {kind: np.count_nonzero(matrix) ** 2 for kind, matrix in _toom_cook(side).items()}
        products = (side + 2) ** 2 * channels * outputs
        a_tile = PRODUCT_COST * products + TRANSFORM_COST * (
            entries["inputs"] * channels + entries["outputs"] * outputs
        )
        costs[side] = (
            images * _tiles(side, height, width) * a_tile + FILTER_COST * products + CALL_COST
        )
    return min(costs, key=costs.__getitem__)


class WinogradConv2d(nn.Conv2d):
    def forward(self, maps: Tensor) -> Tensor:
        training = torch.is_grad_enabled() and self.weight.requires_grad
        side = (
            None
            if torch.compiler.is_exporting()
            else cheapest_side(*maps.shape, self.out_channels, training)
        )
        return convolve(maps, self.weight, side) if side else super().forward(maps)


def accelerate(network: nn.Module) -> None:
    """Have every plain 3x3 convolution choose its method by the shape of its input. For float32 on a CPU."""
    for module in network.modules():
        if type(module) is nn.Conv2d and module.bias is None and module.padding_mode == "zeros":
            shape = (
                module.kernel_size,
                module.stride,
                module.padding,
                module.dilation,
                module.groups,
            )
            if shape == ((3, 3), (1, 1), (1, 1), (1, 1), 1):
                module.__class__ = WinogradConv2d
