"""Mask generators, which choose the patches to hide from the backbone.

A mask depends only on the seed of its crop, so it does not change with the number of
ranks, with chunking, or after resuming. Masks are generated on the device of the seeds,
without a device-to-host sync.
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

_MAX_BLOCKS = 24  # per mask; most masks need fewer than ten
_TRIES = 10  # placement attempts per block


class MaskGenerator(ABC):
    """Base class for mask generators."""

    @abstractmethod
    def __call__(self, seeds: Tensor, grid: Grid) -> Mask:
        """Return a mask of shape (..., rows·columns) for `seeds` of shape (...)."""


@MASK_GENERATORS.register_module()
class RandomMask(MaskGenerator):
    """Masks the same number of random patches in every crop, as in MSN and MAE.

    Args:
        ratio: The fraction of patches to mask. Of L patches, ⌊L·(1 − ratio)⌋ are kept.
    """

    def __init__(self, ratio: float) -> None:
        check_range('The mask ratio', ratio, 0, 0.99)
        self.ratio = ratio

    def count_kept(self, grid: Grid) -> int:
        """Return the number of visible patches. Raise `UserError` if it is zero."""
        patches = math.prod(grid)
        # Round first, because 100 · (1 − 0.9) is 9.999… in floating point.
        if not (kept := int(round(patches * (1 - self.ratio), 6))):
            raise UserError(
                f'A mask ratio of {self.ratio} leaves none of {patches} patches '
                'visible. Use a lower ratio.'
            )
        return kept

    def __call__(self, seeds: Tensor, grid: Grid) -> Mask:
        noise = random_seeds.random_bits(seeds, random_seeds.MASK, math.prod(grid))
        kept = noise.topk(self.count_kept(grid)).indices
        hidden = torch.ones_like(noise, dtype=torch.bool).scatter_(-1, kept, False)
        return Mask(hidden, kept)


@MASK_GENERATORS.register_module()
class BlockMask(MaskGenerator):
    """Masks random rectangles of patches, as in BEiT, iBOT and DINOv2.

    Each crop has a budget of patches to mask. Rectangles are added until the budget is
    used up, or until ten attempts in a row would exceed it. The number of masked
    patches therefore differs between crops, so the mask needs a mask token: see
    `Mask.with_token`.

    Args:
        ratio: The budget as a fraction of all patches, or a (low, high) range to sample
            it from.
        prob: The probability that a crop is masked at all.
        min_patches: The area of a rectangle is sampled between this value and the
            remaining budget.
        max_aspect: The aspect ratio of a rectangle is sampled log-uniformly from [1 /
            max_aspect, max_aspect].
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
        # Each block masks at least one patch.
        num_blocks = min(_MAX_BLOCKS, math.ceil(self.high * math.prod(grid)))
        count = 2 + num_blocks * 4 * _TRIES
        noise = random_seeds.uniform(seeds.flatten(), random_seeds.MASK, count)
        ratio = self.low + (self.high - self.low) * noise[:, 0]
        budget = (ratio * math.prod(grid)).floor() * (noise[:, 1] < self.prob)
        hidden = seeds.new_zeros(len(noise), *grid, dtype=torch.bool)
        for draws in noise[:, 2:].T.reshape(num_blocks, 4, _TRIES, len(noise)):
            blocks = self._draw_blocks(draws, budget, grid)
            added = (blocks & ~hidden).sum((2, 3))
            fits = (added > 0) & (added <= budget)
            first = fits & (fits.cumsum(0) == 1)
            hidden |= (blocks & first[..., None, None]).any(0)
            budget = (budget - (added * first).sum(0)) * fits.any(0)
        return Mask(hidden.view(*seeds.shape, -1))

    def _draw_blocks(self, draws: Tensor, budget: Tensor, grid: Grid) -> Tensor:
        """Convert (4, tries, N) uniform samples to (tries, N, rows, columns) masks."""
        area = self.min_patches + (budget - self.min_patches) * draws[0]
        aspect = self.max_aspect ** (2 * draws[1] - 1)
        rows = _interval((area * aspect).sqrt().round(), draws[2], grid[0])
        columns = _interval((area / aspect).sqrt().round(), draws[3], grid[1])
        return rows[..., None] & columns[..., None, :]


def _interval(length: Tensor, draw: Tensor, size: int) -> Tensor:
    """Return (..., size) bool masks of random intervals of the given lengths.

    An interval that would cover the full axis is returned empty.
    """
    start = (draw * (size - length + 1)).floor()
    offsets = torch.arange(size, device=draw.device) - start[..., None]
    return (offsets >= 0) & (offsets < (length * (length < size))[..., None])
