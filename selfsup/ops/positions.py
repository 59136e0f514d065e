"""Carrying learned positions to another grid of patches."""

import torch
import torch.nn.functional as F
from torch import Tensor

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
