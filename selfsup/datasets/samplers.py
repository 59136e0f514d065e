"""Which images make up each global batch."""

from abc import ABC, abstractmethod

import numpy as np

from selfsup.registry import DATA_SAMPLERS


class Sampler(ABC):
    """A pure function from a step to its global batch, so it has no state to save.

    Attributes:
        steps_per_epoch: The steps that count as one pass over the data.
    """

    def __init__(self, size: int, batch_size: int, seed: int) -> None:
        self.size = size
        self.batch_size = batch_size
        self.seed = seed
        self.steps_per_epoch = size // batch_size

    @abstractmethod
    def batch(self, step: int) -> np.ndarray:
        """Return the `batch_size` indices that all ranks together draw at `step`."""


@DATA_SAMPLERS.register_module()
class EpochSampler(Sampler):
    """A new permutation for each epoch. Its last, partial batch is left out."""

    _epoch = -1
    _order: np.ndarray

    def batch(self, step: int) -> np.ndarray:
        epoch, place = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch = epoch
            generator = np.random.default_rng([self.seed, epoch])
            self._order = generator.permutation(self.size)
        return self._order[place * self.batch_size : (place + 1) * self.batch_size]
