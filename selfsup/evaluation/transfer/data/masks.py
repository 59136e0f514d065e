"""Compact instance masks: about the memory of one mask, for any number of objects."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class LayeredMasks:
    """N possibly overlapping masks, stored as one map of disjoint regions.

    A nearest-neighbour transform of `regions` is equivalent to the same transform of
    each mask. Indexing returns uint8 masks, each of shape (H, W).

    Attributes:
        regions: The (H, W) region index of each pixel. Region 0 is outside all masks.
        members: (N, regions) flags for whether each mask contains each region.
    """

    regions: np.ndarray
    members: np.ndarray

    @classmethod
    def of(cls, masks: Iterable[np.ndarray], size: tuple[int, ...]) -> 'LayeredMasks':
        """Combine binary (H, W) masks, where `size` is (H, W)."""
        regions = np.zeros(size, np.int32)
        owners: list[tuple[int, ...]] = [()]
        count = 0
        for count, mask in enumerate(masks, 1):
            columns, rows = np.nonzero(mask.T)  # COCO masks are column-major.
            old, inverse = np.unique(regions[rows, columns], return_inverse=True)
            regions[rows, columns] = len(owners) + inverse
            owners += [(*owners[region], count - 1) for region in old]
        members = np.zeros((count, len(owners)), np.uint8)
        for region, inside in enumerate(owners):
            members[list(inside), region] = 1
        return cls(regions, members)

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.members[index].take(self.regions, axis=-1)
