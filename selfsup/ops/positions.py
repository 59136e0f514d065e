"""ViT position embeddings: fixed sine-cosine ones, and resizing of learned ones."""

import torch
import torch.nn.functional as F
from torch import Tensor

from selfsup.errors import UserError
from selfsup.ops.precision import autocast


def resize_positions(
    positions: Tensor, old: tuple[int, int], new: tuple[int, int]
) -> Tensor:
    """Resize position embeddings, like bicubic `F.interpolate` with `size=new`.

    It multiplies by the interpolation weights, because the backward pass of
    `F.interpolate` is not deterministic on a GPU.

    Args:
        positions: (rows·columns, D) embeddings for the `old` grid.
        old: The current patch grid, as (rows, columns).
        new: The target patch grid, as (rows, columns).

    Returns:
        (rows·columns, D) embeddings for the `new` grid.
    """

    def weights(old_size: int, new_size: int) -> Tensor:
        eye = torch.eye(old_size, dtype=positions.dtype, device=positions.device)
        return F.interpolate(eye[None, None], (new_size, old_size), mode='bicubic')[
            0, 0
        ]

    with autocast(positions.device, 'fp32'):
        rows, columns = map(weights, old, new)
        resized = rows @ positions.reshape(old[0], -1)
        return (columns @ resized.view(new[0], old[1], -1)).flatten(0, 1)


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
