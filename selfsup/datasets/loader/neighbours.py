"""Chooses an image that is similar to a given one."""

import random
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class NeighbourGraph:
    """Each image's nearest neighbours.

    Attributes:
        table: (N, K) indices into the dataset.
        hops: The length of a random walk over them.
    """

    table: np.ndarray
    hops: int

    def draw(self, index: int) -> int:
        """Return the end of a random walk from image `index`."""
        for _ in range(self.hops):
            index = int(random.choice(self.table[index]))
        return index
