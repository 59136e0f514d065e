"""Which images make up each global batch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from selfsup.datasets.sources.base import ImageSource
from selfsup.errors import UserError, check_count, check_instance
from selfsup.ops.schedules import RunLength
from selfsup.registry import DATA_SAMPLERS

_IMAGENET_SIZE = 1_281_167


class Sampler(ABC):
    """Maps a step to its global batch. It has no state, so resuming needs none.

    Args:
        size: The number of images.
        epochs: The length of the run, which may be a fraction.

    Attributes:
        dataset: The images, with their `labels` and `path`, from `prepare` on.
        steps_per_epoch: The steps that count as one pass over the data.
        steps: The length of the run.
    """

    def __init__(self, size: int, batch_size: int, seed: int, epochs: float) -> None:
        self.size = size
        self.batch_size = batch_size
        self.seed = seed
        self.steps_per_epoch = size // batch_size
        self.steps = max(1, round(epochs * self.steps_per_epoch))
        self._shuffled = (-1, np.empty(0, int))

    def prepare(self, dataset: ImageSource) -> None:
        """Receive the data set before the first batch, to balance or group it."""
        self.dataset = dataset

    @abstractmethod
    def batch(self, step: int) -> np.ndarray:
        """Return the `batch_size` indices that all ranks together draw at `step`."""

    def describe(self) -> Iterator[str]:
        """Yield lines for the log about what was derived."""
        yield from ()

    def shuffled_batch(self, step: int, count: int) -> tuple[int, np.ndarray]:
        """Cut ever new shuffles of range(count) into whole batches.

        Return the number of the shuffle that `step` falls in, and its batch.
        """
        number, place = divmod(step, count // self.batch_size)
        if number != self._shuffled[0]:
            generator = np.random.default_rng([self.seed, number])
            self._shuffled = (number, generator.permutation(count))
        start = place * self.batch_size
        return number, self._shuffled[1][start : start + self.batch_size]


def build_sampler(
    cfg: Any, dataset: ImageSource, batch_size: int, seed: int, length: RunLength
) -> Sampler:
    """Build a config's `train_dataloader.sampler`. None gives an `EpochSampler`."""
    epochs = length.in_epochs(len(dataset) // batch_size)
    sampler = DATA_SAMPLERS.build(
        cfg or dict(type='EpochSampler'),
        default_args=dict(
            size=len(dataset), batch_size=batch_size, seed=seed, epochs=epochs
        ),
    )
    check_instance(sampler, Sampler, 'selfsup.datasets')
    sampler.prepare(dataset)
    sampler.steps = length.max_iters or sampler.steps
    return sampler


@DATA_SAMPLERS.register_module()
class EpochSampler(Sampler):
    """A new permutation for each epoch. Its last, partial batch is left out."""

    def batch(self, step: int) -> np.ndarray:
        return self.shuffled_batch(step, self.size)[1]


@DATA_SAMPLERS.register_module()
class SlidingWindowSampler(Sampler):
    """PIC's order: window k is π[kS : kS + W], shuffled, for one permutation π.

    Most images then come again after about W draws, not after N. For a set smaller
    than W, both W and S shrink to the share of it that they are of ImageNet. W is cut
    down to whole batches, and S grows if the run would otherwise miss images.
    """

    def __init__(
        self,
        size: int,
        batch_size: int,
        seed: int,
        epochs: float,
        window: int = 131072,
        stride: int = 16384,
    ) -> None:
        super().__init__(size, batch_size, seed, epochs)
        check_count('window', window)
        check_count('stride', stride)
        if stride > window:
            raise UserError(
                f'A stride of {stride} would skip images: window is {window}.'
            )
        wanted = min(size, window * size // _IMAGENET_SIZE) if size < window else window
        self.window = max(1, wanted // batch_size) * batch_size
        self.windows = math.ceil(round(epochs * size / self.window, 6))
        self.steps = self.windows * self.window // batch_size
        covering = math.ceil((size - self.window) / max(1, self.windows - 1))
        scaled = max(1, round(stride * self.window / window))
        self.stride = min(max(scaled, covering), self.window)
        self._stride_grew = self.stride > scaled
        self._order = np.random.default_rng([seed, 0, 1]).permutation(size)

    def batch(self, step: int) -> np.ndarray:
        number, offsets = self.shuffled_batch(step, self.window)
        return self._order[(number * self.stride + offsets) % self.size]

    def describe(self) -> Iterator[str]:
        line = f'{self.windows:,} windows of {self.window:,} at stride {self.stride:,}'
        reached = self.window + (self.windows - 1) * self.stride
        if reached < self.size:
            line += f'; the run is so short that it reaches only {reached:,} images'
        elif self._stride_grew:
            line += ' (raised, so that the run reaches every image)'
        yield line
