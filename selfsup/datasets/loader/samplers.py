"""Samplers, which choose the images of each global batch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from selfsup.datasets.sources.base import ImageSource
from selfsup.datasets.sources.concat import ConcatDataset
from selfsup.errors import UserError, check_count, check_instance
from selfsup.ops.schedules import RunLength
from selfsup.registry import DATA_SAMPLERS

_IMAGENET_SIZE = 1_281_167


class Sampler(ABC):
    """Base class for samplers, which map a step to the indices of its global batch.

    A batch depends only on the step, so there is no state to save for resuming.

    Args:
        size: The number of images.
        batch_size: The global batch size.
        seed: The seed of the run.
        epochs: The length of the run in epochs, which may be fractional.

    Attributes:
        dataset: The images, with their `labels` and `path`. Set by `prepare`.
        steps_per_epoch: The number of steps that count as one pass over the data.
        steps: The length of the run in steps.
    """

    def __init__(self, size: int, batch_size: int, seed: int, epochs: float) -> None:
        self.size = size
        self.batch_size = batch_size
        self.seed = seed
        self.steps_per_epoch = size // batch_size
        self.steps = max(1, round(epochs * self.steps_per_epoch))
        self._shuffled = (-1, np.empty(0, int))

    def prepare(self, dataset: ImageSource) -> None:
        """Receive the dataset before the first batch, to balance or group images."""
        self.dataset = dataset

    @abstractmethod
    def batch(self, step: int) -> np.ndarray:
        """Return the `batch_size` indices of the global batch at `step`."""

    def describe(self) -> Iterator[str]:
        """Yield log lines that describe the sampler's derived settings."""
        yield from ()

    def shuffled_batch(self, step: int, count: int) -> tuple[int, np.ndarray]:
        """Return the batch at `step` from repeated shuffles of range(count).

        Each shuffle is split into full batches, and its remainder is dropped.

        Returns:
            The index of the shuffle that contains `step`, and the (batch_size,) batch.
        """
        shuffle_index, batch_index = divmod(step, count // self.batch_size)
        if shuffle_index != self._shuffled[0]:
            generator = np.random.default_rng([self.seed, shuffle_index])
            self._shuffled = (shuffle_index, generator.permutation(count))
        start = batch_index * self.batch_size
        return shuffle_index, self._shuffled[1][start : start + self.batch_size]


def _is_weighted(dataset: ImageSource) -> bool:
    return isinstance(dataset, ConcatDataset) and dataset.weights is not None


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
    if _is_weighted(dataset) and not isinstance(sampler, EpochSampler):
        raise UserError(
            f"{type(sampler).__name__} ignores the datasets' weights. Remove them, or "
            'set train_dataloader.sampler=None.'
        )
    sampler.prepare(dataset)
    sampler.steps = length.max_iters or sampler.steps
    return sampler


@DATA_SAMPLERS.register_module()
class EpochSampler(Sampler):
    """Reshuffles the dataset in every epoch, and drops the last incomplete batch.

    If the dataset has weighted sources, each fills its fraction of every epoch. A
    source repeats an image only after all its other images.
    """

    _counts: np.ndarray | None = None
    _epoch = (-1, np.empty(0, int))

    def prepare(self, dataset: Any) -> None:
        super().prepare(dataset)
        if _is_weighted(dataset):
            ends = np.cumsum([0, *dataset.weights]) / sum(dataset.weights) * self.size
            self._counts, self._starts = (
                np.diff(ends.round()).astype(int),
                dataset.starts,
            )
            if not self._counts.all():
                raise UserError(
                    f'With the weights {list(dataset.weights)}, one of the datasets '
                    'would never be used. Raise its weight.'
                )

    def batch(self, step: int) -> np.ndarray:
        epoch, slots = self.shuffled_batch(step, self.size)
        if self._counts is None:
            return slots
        if epoch != self._epoch[0]:
            parts = [
                self._draw(n, epoch, c) for n, c in enumerate(self._counts.tolist())
            ]
            self._epoch = epoch, np.concatenate(parts)
        return self._epoch[1][slots]

    def _draw(self, source: int, epoch: int, count: int) -> np.ndarray:
        """Return an epoch's `count` images of a source, from its repeated shuffles."""
        start, end = self._starts[source : source + 2].tolist()
        first, offset = divmod(epoch * count, end - start)
        shuffles = [
            np.random.default_rng([self.seed, n, source, 2]).permutation(end - start)
            for n in range(first, first + math.ceil((offset + count) / (end - start)))
        ]
        return start + np.concatenate(shuffles)[offset : offset + count]

    def describe(self) -> Iterator[str]:
        if self._counts is not None:
            pairs = zip(self._counts, np.diff(self._starts), strict=True)
            draws = (f'{count:,} from {size:,} images' for count, size in pairs)
            yield f'Each epoch draws {", ".join(draws)}'


@DATA_SAMPLERS.register_module()
class SlidingWindowSampler(Sampler):
    """PIC's sliding window data scheduler.

    For one fixed permutation π of the N images, window k is π[kS : kS + W], shuffled.
    Most images are then seen again after about W samples instead of N.

    If the dataset is smaller than W, both W and S are scaled down to the same fraction
    of the dataset that they are of ImageNet. W is rounded down to a multiple of the
    batch size, and S is increased if the run would otherwise miss images.

    Args:
        window: The window size W, in images.
        stride: The stride S between windows, in images.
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
                f'A stride of {stride} would skip images. It must not be larger than '
                f'window, which is {window}.'
            )
        target_window = (
            min(size, window * size // _IMAGENET_SIZE) if size < window else window
        )
        self.window = max(1, target_window // batch_size) * batch_size
        self.windows = math.ceil(round(epochs * size / self.window, 6))
        self.steps = self.windows * self.window // batch_size
        covering_stride = math.ceil((size - self.window) / max(1, self.windows - 1))
        scaled_stride = max(1, round(stride * self.window / window))
        self.stride = min(max(scaled_stride, covering_stride), self.window)
        self._stride_grew = self.stride > scaled_stride
        self._order = np.random.default_rng([seed, 0, 1]).permutation(size)

    def batch(self, step: int) -> np.ndarray:
        window_index, offsets = self.shuffled_batch(step, self.window)
        return self._order[(window_index * self.stride + offsets) % self.size]

    def describe(self) -> Iterator[str]:
        line = f'{self.windows:,} windows of {self.window:,} at stride {self.stride:,}'
        reached = self.window + (self.windows - 1) * self.stride
        if reached < self.size:
            line += f'; the run is so short that it reaches only {reached:,} images'
        elif self._stride_grew:
            line += ' (raised, so that the run reaches every image)'
        yield line
