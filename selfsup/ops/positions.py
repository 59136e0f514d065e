"""ViT positions: resized learned embeddings, sine-cosine ones, and rotary ones."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from selfsup.errors import UserError
from selfsup.ops.precision import autocast

RESIZE_MODES = ('bicubic', 'antialias', 'offset')


def resize_positions(
    positions: Tensor, old: tuple[int, int], new: tuple[int, int], mode: str = 'bicubic'
) -> Tensor:
    """Resize position embeddings, like bicubic `F.interpolate`.

    It multiplies by the interpolation weights. The backward pass of `F.interpolate` is
    not deterministic on a GPU, and ONNX cannot express all modes for a dynamic size.

    Args:
        positions: (rows·columns, D) embeddings for the `old` grid.
        old: The current patch grid, as (rows, columns).
        new: The target patch grid, as (rows, columns).
        mode: 'bicubic' is `size=new`, and 'antialias' adds `antialias=True`. 'offset'
            is `scale_factor=(new + 0.1) / old` unless the grids are equal, as in DINO.

    Returns:
        (rows·columns, D) embeddings for the `new` grid.
    """
    # Tensors, so that an exported graph does not branch on the size.
    ratios = [positions.new_full((), n) / o for n, o in zip(new, old, strict=True)]
    if mode == 'offset':
        resized = ((ratios[0] != 1) | (ratios[1] != 1)).to(positions.dtype)
        ratios = [r + 0.1 * resized / o for r, o in zip(ratios, old, strict=True)]
    rows, columns = (
        _bicubic_weights(*axis, antialias=mode == 'antialias')
        for axis in zip(old, new, ratios, strict=True)
    )
    with autocast(positions.device, 'fp32'):
        resized = rows @ positions.reshape(old[0], -1)
        return (columns @ resized.unflatten(1, (old[1], -1))).flatten(0, 1)


def _bicubic_weights(old: int, new: int, ratio: Tensor, antialias: bool) -> Tensor:
    """Return the (new, old) weights that magnify one axis by `ratio`."""

    def arange(*bounds: int) -> Tensor:
        return torch.arange(*bounds, dtype=ratio.dtype, device=ratio.device)

    centres = (arange(new)[:, None] + 0.5) / ratio - 0.5
    if antialias:  # The kernel widens when shrinking, and is cut off at the borders.
        weights = _cubic((arange(old) - centres) * ratio.clamp(max=1), a=-0.5)
        return weights / weights.sum(1, keepdim=True)
    weights = _cubic(arange(-2, old + 2) - centres, a=-0.75)
    # The two taps beyond each border read the border's value.
    before, after = (w.sum(1, True) for w in (weights[:, :2], weights[:, -2:]))
    return weights[:, 2:-2] + F.pad(before, (0, old - 1)) + F.pad(after, (old - 1, 0))


def _cubic(distance: Tensor, a: float) -> Tensor:
    """Evaluate Keys's cubic convolution kernel."""
    x = distance.abs().clamp(max=2)
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, a * (x - 1) * (x - 2) * (x - 2)
    return torch.where(x <= 1, near, far)


def sincos_positions(grid: tuple[int, int], width: int) -> Tensor:
    """Return MAE's fixed sine-cosine embeddings, of shape (rows·columns, width).

    `grid` is (rows, columns). The first half of the channels encodes the column, and
    the second half the row.
    """
    from timm.layers import build_sincos2d_pos_embed  # slow to import

    if width % 4:
        raise UserError(
            f'Sine-cosine positions need a width divisible by 4, not {width}.'
        )
    positions = build_sincos2d_pos_embed(list(grid), width, interleave_sin_cos=True)
    return positions.roll(width // 2, 1).to(torch.get_default_dtype())


def rotary_angles(grid: tuple[int, int], periods: Tensor) -> Tensor:
    """Return DINOv3's (rows·columns, 2·P) angles: those of the row, then the column.

    Patch centres span (−1, 1) on each axis, and the (P,) `periods` have the same unit.
    """
    centres = [
        (2 * torch.arange(size, device=periods.device) + 1).to(periods.dtype) / size - 1
        for size in grid
    ]
    coordinates = torch.stack(torch.meshgrid(*centres, indexing='ij'), dim=2)
    return (2 * math.pi * coordinates[..., None] / periods).flatten(2).flatten(0, 1)


def rotation_of(angles: Tensor) -> Tensor:
    """Convert (..., L, d/2) angles to the (..., 2, L, d) factors for `rotate`."""
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)], dim=-3)


def rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    """Rotate channel i with channel i + d/2 of (N, heads, L, d) queries or keys.

    Args:
        rotation: (N, 2, L, d) factors from `rotation_of`.
    """
    swapped = torch.cat(heads.chunk(2, -1)[::-1], -1)
    rotated = torch.addcmul(heads * rotation[:, :1], swapped, rotation[:, 1:])
    return rotated.to(heads.dtype)
