"""3×3 convolutions by Winograd's F(4×4, 3×3), as in Lavin and Gray (2016).

It needs a quarter of the multiplications. cuDNN does this by itself, but oneDNN does
not. The rounding error is about ten times that of a direct convolution, so it is only
for fp32. The stride and the padding are 1.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_TILE, _PATCH = 4, 6  # An output tile, and the input patch that it needs.
_B = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_G = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
_A = [
    [1, 1, 1, 1, 1, 0],
    [0, 1, -1, 2, -2, 0],
    [0, 1, 1, 4, 4, 0],
    [0, 1, -1, 8, -8, 1],
]
_CHUNK_VALUES = 2**15  # tiles × channels, so that a chunk stays in the cache
_MIN_CHUNK_TILES = 256


def _both_axes(rows: list[list[int]], like: Tensor, divisor: int = 1) -> Tensor:
    matrix = like.new_tensor(rows)
    return torch.kron(matrix, matrix) / divisor**2


def count_tiles(images: Tensor) -> int:
    """Return the number of output tiles for (N, C, H, W) images."""
    return len(images) * math.prod(math.ceil(side / _TILE) for side in images.shape[2:])


def transform_weight(weight: Tensor) -> Tensor:
    """Map an (O, C, 3, 3) weight to the (36, O, C) form that `convolve` takes."""
    taps = weight.permute(2, 3, 0, 1).reshape(9, -1)
    return (_both_axes(_G, weight, 24) @ taps).view(-1, *weight.shape[:2])


def _tiles(images: Tensor, margin: int) -> Tensor:
    """Cut (N, C, H, W) into tiles with a margin, as (pixels of a tile, tiles · C)."""
    bottom, right = (margin + -side % _TILE for side in images.shape[2:])
    padded = F.pad(images.permute(0, 2, 3, 1), (0, 0, margin, right, margin, bottom))
    side = _TILE + 2 * margin
    tiles = padded.unfold(1, side, _TILE).unfold(2, side, _TILE)
    return tiles.permute(4, 5, 0, 1, 2, 3).reshape(side**2, -1)


def _transform_input(images: Tensor) -> Tensor:
    return (_both_axes(_B, images) @ _tiles(images, 1)).view(
        _PATCH**2, -1, images.shape[1]
    )


def _images_per_chunk(images: Tensor) -> int:
    tiles = max(_MIN_CHUNK_TILES, _CHUNK_VALUES // images.shape[1])
    return math.ceil(tiles / count_tiles(images[:1]))


def convolve(images: Tensor, transformed: Tensor) -> Tensor:
    """Convolve (N, C, H, W) images with a transformed weight, into channels-last."""
    count, _, height, width = images.shape
    rows, columns = math.ceil(height / _TILE), math.ceil(width / _TILE)
    output = images.new_empty(count, rows, _TILE, columns, _TILE, transformed.shape[1])
    size, inverse = _images_per_chunk(images), _both_axes(_A, images)
    for part, target in zip(images.split(size), output.split(size), strict=True):
        products = _transform_input(part) @ transformed.mT
        tiles = (inverse @ products.flatten(1)).view(
            _TILE, _TILE, len(part), rows, columns, -1
        )
        target.copy_(tiles.permute(2, 3, 0, 4, 1, 5))
    output = output.view(count, rows * _TILE, columns * _TILE, -1)[:, :height, :width]
    return output.contiguous().permute(0, 3, 1, 2)


def _weight_gradient(images: Tensor, gradient: Tensor) -> Tensor:
    sizes = gradient.shape[1], images.shape[1]
    total, size = images.new_zeros(_PATCH**2, *sizes), _images_per_chunk(images)
    for part, outer in zip(images.split(size), gradient.split(size), strict=True):
        products = (_both_axes(_A, images).T @ _tiles(outer, 0)).view(
            _PATCH**2, -1, sizes[0]
        )
        total.baddbmm_(products.mT, _transform_input(part))
    taps = _both_axes(_G, images, 24).T @ total.flatten(1)
    return taps.view(3, 3, *sizes).permute(2, 3, 0, 1)


class _Convolution(torch.autograd.Function):
    """Saves only the input and the weight, as a direct convolution does."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(images, weight)
        # A view could not be changed in place, as ReLU does.
        return convolve(images, transform_weight(weight)).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:  # type: ignore[override]
        images, weight = ctx.saved_tensors
        for_images = for_weight = None
        if ctx.needs_input_grad[0]:
            for_images = convolve(gradient, transform_weight(weight.flip(2, 3)).mT)
        if ctx.needs_input_grad[1]:
            for_weight = _weight_gradient(images, gradient)
        return for_images, for_weight


def conv3x3(images: Tensor, weight: Tensor) -> Tensor:
    """Return `F.conv2d(images, weight, padding=1)`, with gradients."""
    return _Convolution.apply(images, weight)
