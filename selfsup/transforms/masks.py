"""Mask generators, which choose the patches that a backbone must not see.

A mask depends only on its crop's seed, so ranks, chunks and resuming do not change it.
It is drawn on the seeds' device, with no read from that device.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from selfsup.errors import UserError, check_count, check_range
from selfsup.ops import seeds as random_seeds
from selfsup.registry import MASK_GENERATORS
from selfsup.structures import Mask

Grid = tuple[int, int]  # rows and columns of patches

_MAX_BLOCKS = 24  # in one mask; the usual number is below ten
_TRIES = 10  # for each block


class MaskGenerator(ABC):
    """The base class of mask generators."""

    @abstractmethod
    def __call__(self, seeds: Tensor, grid: Grid) -> Mask:
        """Return a mask of shape (..., rows·columns) for `seeds` of shape (...)."""


@MASK_GENERATORS.register_module()
class RandomMask(MaskGenerator):
    """Hides random patches, the same number in every crop, as MSN and MAE do.

    Args:
        ratio: The fraction to hide. Of L patches, ⌊L·(1 − ratio)⌋ are kept.
    """

    def __init__(self, ratio: float) -> None:
        check_range('The mask ratio', ratio, 0, 0.99)
        self.ratio = ratio

    def count_kept(self, grid: Grid) -> int:
        """Return the number of visible patches, and refuse a ratio that leaves none."""
        patches = math.prod(grid)
        # Rounded first, because 100 · (1 − 0.9) is 9.999… in binary.
        if not (kept := int(round(patches * (1 - self.ratio), 6))):
            raise UserError(
                f'A mask ratio of {self.ratio} leaves none of {patches} patches.'
            )
        return kept

    def __call__(self, seeds: Tensor, grid: Grid) -> Mask:
        noise = random_seeds.random_bits(seeds, random_seeds.MASK, math.prod(grid))
        kept = noise.topk(self.count_kept(grid)).indices
        hidden = torch.ones_like(noise, dtype=torch.bool).scatter_(-1, kept, False)
        return Mask(hidden, kept)


@MASK_GENERATORS.register_module()
class BlockMask(MaskGenerator):
    """Hides random rectangles of patches, as BEiT, iBOT and DINOv2 do.

    Rectangles are added until the crop's budget is used, or until ten tries in a row
    would exceed it. Crops therefore hide different numbers of patches, so the mask
    needs a token: see `Mask.with_token`.

    Args:
        ratio: The budget as a fraction of the patches, or a range to draw it from.
        prob: The probability that a crop is masked at all.
        min_patches: A rectangle's area is drawn between this and the remaining budget.
        max_aspect: Its aspect ratio is drawn log-uniformly from 1/max_aspect to this.
    """

    def __init__(
        self,
        ratio: float | Sequence[float] = (0.1, 0.5),
        prob: float = 1.0,
        min_patches: int = 4,
        max_aspect: float = 1 / 0.3,
    ) -> None:
        self.low, self.high = ratio if isinstance(ratio, Sequence) else (ratio, ratio)
        check_range('ratio', self.low, 0, 1)
        check_range('ratio', self.high, self.low, 1)
        check_range('prob', prob, 0, 1)
        check_count('min_patches', min_patches)
        check_range('max_aspect', max_aspect, 1, math.inf)
        self.prob, self.min_patches, self.max_aspect = prob, min_patches, max_aspect

    def __call__(self, seeds: Tensor, grid: Grid) -> Mask:
        count = 2 + _MAX_BLOCKS * 4 * _TRIES
        noise = random_seeds.uniform(seeds.flatten(), random_seeds.MASK, count)
        ratio = self.low + (self.high - self.low) * noise[:, 0]
        budget = (ratio * math.prod(grid)).floor() * (noise[:, 1] < self.prob)
        hidden = seeds.new_zeros(len(noise), *grid, dtype=torch.bool)
        for draws in noise[:, 2:].T.reshape(_MAX_BLOCKS, 4, _TRIES, -1):
            blocks = self._draw_blocks(draws, budget, grid)
            added = (blocks & ~hidden).sum((2, 3))
            fits = (added > 0) & (added <= budget)
            first = fits & (fits.cumsum(0) == 1)
            hidden |= (blocks & first[..., None, None]).any(0)
            budget = (budget - (added * first).sum(0)) * fits.any(0)
        return Mask(hidden.view(*seeds.shape, -1))

    def _draw_blocks(self, draws: Tensor, budget: Tensor, grid: Grid) -> Tensor:
        """Turn (4, tries, N) uniform numbers into (tries, N, rows, columns) blocks."""
        area = self.min_patches + (budget - self.min_patches) * draws[0]
        aspect = self.max_aspect ** (2 * draws[1] - 1)
        rows = _interval((area * aspect).sqrt().round(), draws[2], grid[0])
        columns = _interval((area / aspect).sqrt().round(), draws[3], grid[1])
        return rows[..., None] & columns[..., None, :]


def _interval(length: Tensor, draw: Tensor, size: int) -> Tensor:
    """Return (..., size) bool intervals. One that would span the axis is empty."""
    start = (draw * (size - length + 1)).floor()
    offsets = torch.arange(size, device=draw.device) - start[..., None]
    return (offsets >= 0) & (offsets < (length * (length < size))[..., None])
