"""The training loader, whose batches depend only on the seed and the step."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from mmengine.dist import get_rank, get_world_size
from torch import Tensor

from selfsup.datasets.loader.cache import (
    DecodedCache,
    cache_budget,
    cache_size,
    estimate_decoded_bytes,
)
from selfsup.datasets.loader.device_copy import Pieces, joined_on_device
from selfsup.datasets.loader.pieces import LoaderPlan, plan_loader
from selfsup.datasets.loader.samplers import build_sampler
from selfsup.datasets.loader.samples import SampleMaker
from selfsup.datasets.loader.workers import resolve_workers
from selfsup.datasets.sources.skip_unreadable import (
    MAX_UNREADABLE,
    ReadErrors,
    UnreadableLimit,
    check_listing,
)
from selfsup.distributed.host_group import gather_objects
from selfsup.errors import UserError, check_count, check_range
from selfsup.ops import seeds
from selfsup.ops.schedules import RunLength

_CPU = torch.device('cpu')


@dataclass
class RawBatch:
    """A `Batch` as loaded, before normalisation.

    Attributes:
        images: A (V, B, H, W, C) tensor for each view.
        seeds: The (V, B) `View.seeds` of each view.
        index: (B,) dataset indices.
        label: The dataset labels of these images.
        errors: The errors of unusable images that were replaced by other images.
        extras: The `View.extras` of each view.
        targets: Per-image targets, if the `SampleMaker` provides them.
    """

    images: dict[str, Tensor]
    seeds: dict[str, Tensor]
    index: Tensor
    label: Tensor
    errors: ReadErrors
    extras: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    targets: list[Any] = field(default_factory=list)


class TrainStream:
    """The training data loader. It must be constructed on all ranks.

    With R ranks, each rank loads every R-th image of the global batch. The arguments
    after `length` are the options of a config's `train_dataloader`.

    Args:
        samples: Generates the views of the dataset's images.
        seed: The seed for the data order and the augmentations.
        length: The length of the run.
        batch_size: The global batch size.
        sampler: The config of a `Sampler`. The default reshuffles in every epoch.
        num_workers: Worker processes per rank. 'auto' divides the node's cores among
            its ranks.
        cache_gb: Cache the decoded images in memory if they fit in this many GB per
            node. The outputs of frozen layers for fixed views may use the rest.
        max_unreadable: The fraction of unusable images above which the run stops.
    """

    def __init__(
        self,
        samples: SampleMaker,
        seed: int,
        length: RunLength,
        batch_size: int,
        sampler: Any = None,
        num_workers: int | str = 'auto',
        cache_gb: float = 4.0,
        max_unreadable: float = MAX_UNREADABLE,
    ) -> None:
        self.samples, self.dataset = samples, samples.dataset
        self.seed, self.batch_size = seed, batch_size
        self.workers = resolve_workers(num_workers)
        self.skipped = check_listing(self.dataset, max_unreadable)
        self.unreadable_limit = UnreadableLimit(len(self.dataset), max_unreadable)
        _check_batch_size(batch_size, len(self.dataset))
        self.sampler = build_sampler(sampler, self.dataset, batch_size, seed, length)
        self.epochs = length.in_epochs(self.sampler.steps_per_epoch)

        check_range('cache_gb', cache_gb, 0, math.inf)
        self.decoded_bytes = estimate_decoded_bytes(self.dataset)
        budget = min(gather_objects(cache_budget(cache_gb)))
        needed = max(gather_objects(self.decoded_bytes))
        self.cached = needed <= budget
        self.spare_cache_bytes = budget - needed if self.cached else budget
        if self.cached:
            size = cache_size(needed, len(self.dataset), budget)
            samples.reader = DecodedCache(self.dataset, size)
        self.loader = self._plan_loader()

    def __len__(self) -> int:
        """Return the number of batches per epoch, like a DataLoader."""
        return self.sampler.steps_per_epoch

    def _plan_loader(self) -> LoaderPlan:
        images, samples = self.batch_size // get_world_size(), self.samples
        return plan_loader(images, samples.view_bytes, self.workers, samples.fixed_size)

    def shorten_batches(self, images: int) -> None:
        """Load only the first `images` of each rank's batch from now on.

        This is meant for trial steps.
        """
        self.batch_size = images * get_world_size()
        self.loader = self._plan_loader()

    def batches(self, steps: range, device: torch.device = _CPU) -> Iterator[RawBatch]:
        """Yield this rank's part of each step's batch, with `images` on `device`."""
        slices = self.loader.slices(self.batch_size // get_world_size())
        draws = map(self._draws, steps)
        jobs = (each[:, rows] for each in draws for rows in slices)
        batches = map(_join_all_but_images, self.loader.map(self._load, jobs))
        return map(
            lambda batch: RawBatch(images=batch[0], **batch[1]),
            joined_on_device(batches, device),
        )

    def first_images(self, count: int) -> RawBatch:
        """Load up to `count` images of this rank's first batch, without workers."""
        return self._load(self._draws(0)[:, :count])

    def _draws(self, step: int) -> np.ndarray:
        """Return (2, B): this rank's image indices and their positions in the run."""
        drawn = self.sampler.batch(step)[: self.batch_size]
        positions = step * self.batch_size + np.arange(len(drawn))
        return np.stack([drawn, positions])[:, get_rank() :: get_world_size()]

    def _load(self, draws: np.ndarray) -> RawBatch:
        drawn, positions = torch.tensor(draws, dtype=torch.int64)
        image_seeds = seeds.derive(torch.tensor(self.seed), seeds.SAMPLE, positions)
        errors: ReadErrors = {}
        pairs = zip(drawn.tolist(), image_seeds.tolist(), strict=True)
        used, samples = zip(
            *(self.samples.seeded_sample(*pair, errors) for pair in pairs), strict=True
        )
        indices, collated = torch.tensor(used), self.samples.collate(samples)
        images = collated['images']
        counts = [len(view) for view in images.values()]
        crop_seeds = seeds.random_bits(image_seeds, seeds.VIEW, sum(counts)).T
        return RawBatch(
            **collated,
            seeds=dict(zip(images, crop_seeds.contiguous().split(counts), strict=True)),
            index=indices,
            label=torch.from_numpy(self.dataset.labels[indices.numpy()]),
            errors=errors,
        )


def _check_batch_size(batch_size: int, images: int) -> None:
    check_count('batch_size', batch_size)
    ranks = get_world_size()
    if batch_size % ranks:
        raise UserError(
            f'A global batch of {batch_size} cannot be split evenly over {ranks} '
            f'ranks. Pass a --batch-size that is a multiple of {ranks}.'
        )
    if batch_size > images:
        raise UserError(
            f'The batch of {batch_size} is larger than the dataset of {images} '
            f'image(s). Pass --batch-size {images // ranks * ranks} or less, or more '
            'images with --data.'
        )


def _join_all_but_images(pieces: list[RawBatch]) -> tuple[Pieces, dict[str, Any]]:
    """Concatenate a batch's pieces, except the images, which are joined on device."""
    names = pieces[0].images
    rest: dict[str, Any] = dict(
        seeds={n: torch.cat([piece.seeds[n] for piece in pieces], 1) for n in names},
        index=torch.cat([piece.index for piece in pieces]),
        label=torch.cat([piece.label for piece in pieces]),
        errors={i: error for piece in pieces for i, error in piece.errors.items()},
        extras={
            name: _join_extras([piece.extras[name] for piece in pieces])
            for name in pieces[0].extras
        },
        targets=[each for piece in pieces for each in piece.targets],
    )
    return {name: [piece.images[name] for piece in pieces] for name in names}, rest


def _join_extras(pieces: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {
        key: torch.cat([piece[key] for piece in pieces], 1)
        for key, first in pieces[0].items()
        if all(
            key in each and each[key].shape[2:] == first.shape[2:] for each in pieces
        )
    }
