"""3x3 convolutions by Winograd's method (Lavin and Gray 2016), for float32 on a CPU.

cuDNN has this built in, but on a CPU torch has only the direct method. An m x m tile Y of the
output comes from an (m + 2) x (m + 2) tile d of the input and a filter g as

    Y = A^T [(G g G^T) * (B^T d B)] A,

where * multiplies elementwise. That takes (m + 2)^2 products in place of 9 m^2: a quarter at m = 4.
Each of those entries is called a frequency here. Summed over the input channels, the products of a
frequency are one matrix product. With U = G g G^T, V = B^T d B and E = A (dL/dY) A^T,

    dL/dd = B [U * E] B^T,    dL/dg = G^T [V * E] G.

Each transform is one sparse matrix, which also pads the maps, cuts the tiles and adds up their
overlaps. The results differ from the direct ones by about 1e-5 of their size.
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
"""How many tiles are transformed at once. So many stay in cache."""
MAX_THREADS, MAX_PIXELS = 16, 256**2
"""These bound the size of a sparse matrix."""
PRODUCT_COST, TRANSFORM_COST, FILTER_COST, CALL_COST = 1.2, 3.0, 45, 1e7
"""The measured cost of a product, a sparse entry, a transformed weight and a call.

The unit is one multiplication of the direct method.
"""
DIRECT_FILTER_COST, DIRECT_TRAINING_COST = 20, 1.25
"""The direct method reorders each weight, and its gradients take longer than its forward pass."""


@cache
def _toom_cook(side: int) -> dict[str, np.ndarray]:
    """B^T ("inputs"), G ("filters") and A ("outputs") for tiles of this side.

    With V_n the matrix that evaluates a polynomial of n coefficients at `side + 1` points and at
    infinity, A = V_side, G = V_3, and B is the inverse of V_(side + 2). Rows of B^T are scaled to
    at most 1, and those of G make up for it.
    """
    points = np.array(POINTS[: side + 1], float)
    full, filters, outputs = (
        np.vstack([np.vander(points, size, increasing=True), np.eye(size)[-1]])
        for size in (side + 2, 3, side)
    )
    inputs = np.linalg.inv(full).T
    scale = np.abs(inputs).max(1, keepdims=True)
    return {"inputs": (inputs / scale).round(12), "filters": filters * scale, "outputs": outputs}


def _band(kind: str, side: int, length: int) -> np.ndarray:
    """A transform of every tile along one axis of this length: [tile, frequency, pixel]."""
    matrix = _toom_cook(side)[kind]
    if kind == "filters":
        return matrix[None]
    band = np.zeros((-(-length // side), side + 2, length + side + 2))
    for tile, part in enumerate(band):
        part[:, tile * side :][:, : matrix.shape[1]] = matrix
    padding = 1 if kind == "inputs" else 0
    return band[..., padding : padding + length]


@lru_cache(maxsize=128)
def _transform(
    kind: str, side: int, images: int, height: int, width: int, transposed: bool
) -> Callable[[Tensor], Tensor]:
    """The sparse matrix from rows (image, y, x) to rows (image, tile, frequency).

    Transposed, it goes from rows (frequency, image, tile) to rows (image, y, x).
    """
    down, across = _band(kind, side, height), _band(kind, side, width)
    # The entries for one image: each entry along y times each entry along x.
    tile_y, frequency_y, y = (indices[:, None] for indices in down.nonzero())
    tile_x, frequency_x, x = across.nonzero()
    values = (down[tile_y, frequency_y, y] * across[tile_x, frequency_x, x]).ravel()
    tile = (tile_y * len(across) + tile_x).ravel()
    frequency = (frequency_y * (side + 2) + frequency_x).ravel()
    pixel = (y * width + x).ravel()

    tiles, frequencies = len(down) * len(across), (side + 2) ** 2
    if transposed:
        targets, targets_per_image = pixel, height * width
        sources, image_stride = frequency * images * tiles + tile, tiles
    else:
        targets, targets_per_image = tile * frequencies + frequency, tiles * frequencies
        sources, image_stride = pixel, height * width
    # In compressed-row form, repeated for each image.
    order = targets.argsort(kind="stable")
    sizes = np.tile(np.bincount(targets, minlength=targets_per_image), images)
    all_sources = sources[order] + image_stride * np.arange(images)[:, None]
    rows = torch.from_numpy(all_sources).flatten().int()
    starts = torch.from_numpy(sizes.cumsum() - sizes).int()
    weights = torch.from_numpy(values[order]).float().repeat(images)
    # Of torch's kernels for a sparse matrix times a dense one, this is the fastest.
    return lambda planes: F.embedding_bag(
        rows, planes, starts, mode="sum", per_sample_weights=weights
    )


def _spectrum(kind: str, side: int, maps: Tensor) -> Tensor:
    """[image, channel, height, width] to [frequency, tile, channel]."""
    images, channels, height, width = maps.shape
    rows = maps.detach().permute(0, 2, 3, 1).contiguous().view(-1, channels)
    transformed = _transform(kind, side, images, height, width, False)(rows)
    return transformed.view(-1, (side + 2) ** 2, channels).transpose(0, 1)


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
        images_per_part = -(-tiles // _tiles(side, *maps.shape[2:]))
        context.side, context.parts = side, max(1, len(maps) // images_per_part)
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
        maps_need_gradient, weight_needs_gradient, _ = context.needs_input_grad
        maps_gradient, filters_gradient = torch.empty_like(maps), None
        parts = (tensor.tensor_split(context.parts) for tensor in (maps, gradient, maps_gradient))
        for part, output_gradient, target in zip(*parts, strict=True):
            spectrum = _spectrum("outputs", side, output_gradient)
            if maps_need_gradient:
                target.copy_(_maps("inputs", side, spectrum @ filters, part))
            if weight_needs_gradient:
                # Transforming the inputs again is as quick as fetching a saved copy from memory.
                inputs = _spectrum("inputs", side, part)
                if filters_gradient is None:
                    filters_gradient = torch.bmm(spectrum.mT, inputs)
                else:
                    filters_gradient.baddbmm_(spectrum.mT, inputs)
        weight_gradient = None
        if filters_gradient is not None:
            weight_gradient = _maps("filters", side, filters_gradient, weight)
        return maps_gradient if maps_need_gradient else None, weight_gradient, None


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
        tile_cost = PRODUCT_COST * products + TRANSFORM_COST * (
            entries["inputs"] * channels + entries["outputs"] * outputs
        )
        costs[side] = (
            images * _tiles(side, height, width) * tile_cost + FILTER_COST * products + CALL_COST
        )
    return min(costs, key=costs.__getitem__)


class WinogradConv2d(nn.Conv2d):
    def forward(self, maps: Tensor) -> Tensor:
        training = torch.is_grad_enabled() and self.weight.requires_grad
        side = None
        if not torch.compiler.is_exporting():
            side = cheapest_side(*maps.shape, self.out_channels, training)
        return convolve(maps, self.weight, side) if side else super().forward(maps)


def accelerate(network: nn.Module) -> None:
    """Have every plain 3x3 convolution choose its method by the shape of its input."""
    for module in network.modules():
        if type(module) is nn.Conv2d and module.bias is None and module.padding_mode == "zeros":
            is_dense = module.stride == module.dilation == (1, 1) and module.groups == 1
            if is_dense and module.kernel_size == (3, 3) and module.padding == (1, 1):
                module.__class__ = WinogradConv2d
