"""The positions of a ViT's patches: fixed ones, and resizing learned ones."""

import torch
import torch.nn.functional as F
from torch import Tensor

from selfsup.errors import UserError
from selfsup.ops.precision import autocast


def resize_positions(
    positions: Tensor, old: tuple[int, int], new: tuple[int, int]
) -> Tensor:
    """Resize (rows·columns, D) positions bicubically, as `F.interpolate` does by size.

    It multiplies by the interpolation's weights, because the backward pass of
    `F.interpolate` itself is not repeatable on a GPU.
    """

    def weights(before: int, after: int) -> Tensor:
        eye = torch.eye(before, dtype=positions.dtype, device=positions.device)
        return F.interpolate(eye[None, None], (after, before), mode='bicubic')[0, 0]

    with autocast(positions.device, 'fp32'):
        rows, columns = map(weights, old, new)
        resized = rows @ positions.reshape(old[0], -1)
        return (columns @ resized.view(new[0], old[1], -1)).flatten(0, 1)


def sincos_positions(grid: tuple[int, int], width: int) -> Tensor:
    """Return MAE's fixed (rows·columns, width) positions: the column's half comes first."""
    from timm.layers import build_sincos2d_pos_embed  # slow to import

    if width % 4:
        raise UserError(
            f'Sine-cosine positions need a width that 4 divides, not {width}.'
        )
    positions = build_sincos2d_pos_embed(list(grid), width, interleave_sin_cos=True)
    return positions.roll(width // 2, 1).to(torch.get_default_dtype())
