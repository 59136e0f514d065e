"""How well two pictures agree after one is shifted and scaled onto the other."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Coarse to fine: the side in pixels, the Gauss-Newton steps, and the correlation
# below which a pair is dropped.
_LEVELS = ((12, 4, 0.8), (24, 3, 0.85))
_MAX_CHANGE = 0.3  # of a scale from 1, and of a shift in half sides
_FINE, _COARSE = 1.0, 3.0  # the Gaussian widths in pixels between which details lie
_EPS = 1e-6


def detail_correlation(first: Tensor, second: Tensor) -> Tensor:
    """Align (P, S, S) pairs of grey pictures, and return (P,) correlations.

    Only details count, because the light and layout of unrelated pictures often agree.
    A pair that cannot be aligned gets 0.
    """
    first, second = first[:, None].float(), second[:, None].float()
    result, rows = torch.zeros(len(first)), torch.arange(len(first))
    warps = torch.tensor([1.0, 0, 1, 0]).repeat(len(first), 1)
    for side, steps, floor in _LEVELS:
        fixed, moving = (F.adaptive_avg_pool2d(x[rows], side) for x in (first, second))
        warps = _align(fixed, moving, warps, steps)
        kept = _correlation(fixed, *_warp(moving, warps)) > floor
        if not kept.any():
            return result
        rows, warps = rows[kept], warps[kept]
    first, second = first[rows], second[rows]
    warps = _align(_blur(first, _FINE), _blur(second, _FINE), warps, 2)
    warped, inside = _warp(second, warps)
    result[rows] = _correlation(
        _details(first, inside), _details(warped, inside), inside
    )
    return result


def _centres(side: int) -> Tensor:
    return (2 * torch.arange(side) + 1) / side - 1


def _warp(images: Tensor, warps: Tensor) -> tuple[Tensor, Tensor]:
    """Resample (P, 1, S, S) images, and return them with a 0/1 mask of valid pixels.

    Args:
        warps: (P, 4) as the scale and shift of x, then those of y.
    """
    centres = _centres(images.shape[-1])
    x, y = (warps[:, n, None] * centres + warps[:, n + 1, None] for n in (0, 2))
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), -1)
    inside = (x.abs() < 1)[:, None, None] & (y.abs() < 1)[:, None, :, None]
    warped = F.grid_sample(images, grid, padding_mode='border', align_corners=False)
    return warped, inside.float()


def _standardise(images: Tensor, inside: Tensor) -> Tensor:
    """Give the valid pixels of each image a mean of 0 and a length of 1."""
    axes = (1, 2, 3)
    mean = (images * inside).sum(axes, True) / inside.sum(axes, True)
    centred = (images - mean) * inside
    return centred / (centred.square().sum(axes, True).sqrt() + _EPS)


def _correlation(first: Tensor, second: Tensor, inside: Tensor) -> Tensor:
    return (_standardise(first, inside) * _standardise(second, inside)).sum((1, 2, 3))


def _align(fixed: Tensor, moving: Tensor, warps: Tensor, steps: int) -> Tensor:
    """Improve `warps` by Lucas and Kanade's method, on the gradients of `fixed`."""
    centres, identity = _centres(side := fixed.shape[-1]), torch.tensor([1.0, 0, 1, 0])
    unit = _standardise(fixed, torch.ones_like(fixed))
    dy, dx = torch.gradient(unit, spacing=2 / side, dim=(2, 3))
    slopes = torch.cat([dx * centres, dx, dy * centres[:, None], dy], 1).flatten(2)
    inverse = torch.linalg.inv(slopes @ slopes.mT + 0.01 * torch.eye(4))
    for _ in range(steps):
        warped, inside = _warp(moving, warps)
        errors = _standardise(warped, inside) - _standardise(fixed, inside)
        warps = warps - (inverse @ (slopes * errors.flatten(2)).sum(2, True))[..., 0]
        warps = warps.clamp(identity - _MAX_CHANGE, identity + _MAX_CHANGE)
    return warps


def _blur(images: Tensor, sigma: float) -> Tensor:
    positions = torch.arange(images.shape[-1]).float()
    kernel = (-((positions[:, None] - positions) ** 2) / (2 * sigma**2)).softmax(1)
    kernel[kernel < _EPS] = 0  # Subnormal numbers are slow.
    return kernel @ images @ kernel.T


def _details(images: Tensor, inside: Tensor) -> Tensor:
    """Return the difference of two blurs, each of which uses only the valid pixels."""
    fine, coarse = (
        _blur(images * inside, sigma) / (_blur(inside, sigma) + _EPS)
        for sigma in (_FINE, _COARSE)
    )
    return fine - coarse
