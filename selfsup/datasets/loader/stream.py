"""The training stream: stacked views as a pure function of the seed and the step."""

import math
import random
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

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
from selfsup.datasets.loader.workers import (
    resolve_workers,
)
from selfsup.datasets.sources.build import open_dataset
from selfsup.datasets.sources.skip_unreadable import (
    MAX_UNREADABLE,
    ReadErrors,
    UnreadableLimit,
    check_listing,
    read_as,
    read_samples,
)
from selfsup.distributed.host_group import gather_objects
from selfsup.errors import Unreadable, UserError, check_count, check_range
from selfsup.ops import seeds
from selfsup.registry import DATA_SAMPLERS
from selfsup.structures import Targets, ViewShape

if TYPE_CHECKING:
    from selfsup.transforms import Preprocess

_ATTEMPTS = 50
_CPU = torch.device('cpu')


class RawBatch(Targets):
    """A `Batch` as it is loaded: `images` are (V, B, H, W, C), not yet normalised.

    Its `faults` are the images that others took the place of.
    """

    images: dict[str, Tensor]
    seeds: dict[str, Tensor]
    index: Tensor
    label: Tensor
    faults: ReadErrors


class TrainStream:
    """Gives each rank every R-th image of each global batch. All ranks construct it.

    Args:
        make_views: Turns an image into lists of crops, by the views' names.
        preprocess: Gives the images the encoder's channels and range.
        batch_size: The global batch.
        num_workers: Processes for each rank; 'auto' shares out the node's cores.
        cache_gb: Keep the decoded set in memory if it fits in this, for each node.
        max_unreadable: The share of unusable images past which the run stops.
    """

    fixed_size = True

    def __init__(
        self,
        make_views: Any,
        preprocess: 'Preprocess',
        seed: int,
        epochs: float,
        dataset: Any,
        batch_size: int,
        sampler: Any = None,
        num_workers: int | str = 'auto',
        cache_gb: float = 4.0,
        max_unreadable: float = MAX_UNREADABLE,
    ) -> None:
        check_count('batch_size', batch_size)
        check_range('cache_gb', cache_gb, 0, math.inf)
        if batch_size % get_world_size():
            raise UserError(
                f'{get_world_size()} ranks cannot share a global batch of {batch_size}. '
                f'Pass a --batch-size that is a multiple of {get_world_size()}.'
            )
        self.make_views, self.preprocess = make_views, preprocess
        self.seed = seed
        self.batch_size = batch_size
        self.workers = resolve_workers(num_workers)
        self.dataset = open_dataset(dataset)
        self.dataset.expect_channels(len(preprocess.mean))
        self.skipped = check_listing(self.dataset, max_unreadable)
        self.fingerprint = self.dataset.fingerprint()
        self.decoded_bytes = estimate_decoded_bytes(self.dataset)
        size = len(self.dataset)
        self.tolerance = UnreadableLimit(size, max_unreadable)
        if batch_size > size:
            raise UserError(
                f'The batch of {batch_size} is larger than the data set of {size} '
                f'image(s). Pass --batch-size {size // get_world_size() * get_world_size()} or '
                'less, or more images with --data.'
            )
        self.sampler = DATA_SAMPLERS.build(
            sampler or dict(type='EpochSampler'),
            default_args=dict(
                size=size, batch_size=batch_size, seed=seed, epochs=epochs
            ),
        )
        budget = min(gather_objects(cache_budget(cache_gb)))
        needed = max(gather_objects(self.decoded_bytes))
        self.cached = needed <= budget
        self.reader = self.dataset
        if self.cached:
            self.reader = DecodedCache(self.dataset, cache_size(needed, size, budget))

        # One image now shows a faulty transform before anything is written.
        example = self.collate([next(read_samples(self.dataset, 16, self.sample))])[
            'images'
        ]
        self.views = {n: ViewShape(len(v), *v.shape[2:4]) for n, v in example.items()}
        if not example:
            raise UserError('The config has no view with a count above 0.')
        self.view_bytes = sum(view.nbytes for view in example.values())
        self.loader = self._plan_loader()

    def _plan_loader(self) -> LoaderPlan:
        images = self.batch_size // get_world_size()
        return plan_loader(images, self.view_bytes, self.workers, self.fixed_size)

    def shorten_batches(self, images: int) -> None:
        """From now on, give only the first `images` of each rank's batch: a trial."""
        self.batch_size = images * get_world_size()
        self.loader = self._plan_loader()

    def batches(self, steps: range, device: torch.device = _CPU) -> Iterator[RawBatch]:
        """Yield this rank's part of each step's batch, with `images` on `device`."""
        slices = self.loader.slices(self.batch_size // get_world_size())
        draws = map(self._draws, steps)
        jobs = (each[:, rows] for each in draws for rows in slices)
        batches = map(_join_all_but_images, self.loader.map(self._load, jobs))
        return map(
            lambda batch: RawBatch(images=batch[0], **batch[1]),  # type: ignore[typeddict-item]
            joined_on_device(batches, device),
        )

    def first_images(self, count: int) -> RawBatch:
        """Load, in this process, up to `count` of this rank's images of step 0."""
        return self._load(self._draws(0)[:, :count])

    def sample_again(self, index: int, seed: int) -> Any:
        """Return an image's views for any seed, or those of one in its place."""
        return self._usable(index, seed, {})[1]

    def _draws(self, step: int) -> np.ndarray:
        """Return (2, B): this rank's images, and their positions in the stream."""
        drawn = self.sampler.batch(step)[: self.batch_size]
        positions = step * self.batch_size + np.arange(len(drawn))
        return np.stack([drawn, positions])[:, get_rank() :: get_world_size()]

    def _load(self, draws: np.ndarray) -> RawBatch:
        drawn, positions = torch.tensor(draws, dtype=torch.int64)
        image_seeds = seeds.derive(torch.tensor(self.seed), seeds.SAMPLE, positions)
        faults: ReadErrors = {}
        pairs = zip(drawn.tolist(), image_seeds.tolist(), strict=True)
        used, samples = zip(
            *(self._usable(*pair, faults) for pair in pairs), strict=True
        )
        indices, collated = torch.tensor(used), self.collate(samples)
        images = collated['images']
        counts = [len(view) for view in images.values()]
        crop_seeds = seeds.random_bits(image_seeds, seeds.VIEW, sum(counts)).T
        return RawBatch(
            **collated,  # type: ignore[typeddict-item]
            seeds=dict(zip(images, crop_seeds.contiguous().split(counts), strict=True)),
            index=indices,
            label=torch.from_numpy(self.dataset.labels[indices.numpy()]),
            faults=faults,
        )

    def _usable(self, index: int, seed: int, faults: ReadErrors) -> tuple[int, Any]:
        """Sample an image, or another that the seed picks, and say which it was."""
        for attempt in range(_ATTEMPTS):
            # The global generators, so that other libraries' transforms follow too.
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed >> 32)
            try:
                return index, self.sample(index)
            except Unreadable as fault:
                faults[index] = last = str(fault)
            index = random.Random(f'{seed} {attempt}').randrange(len(self.dataset))
        raise UserError(
            f'{_ATTEMPTS} images in a row could not be used. Is the data still there? '
            f'The last: {last}'
        )

    def sample(self, index: int) -> Any:
        boxes: dict[str, Any] = {}
        max_downscale = partial(self.make_views.draw_boxes, boxes)
        image = read_as(self.reader, index, self.preprocess.conform, max_downscale)
        image.flags.writeable = False  # All views start from it.
        return self.make_views(image, self.preprocess.view_range, boxes)

    def collate(self, samples: Sequence[Any]) -> dict[str, Any]:
        """Return the batch's `images`, and any `targets`."""
        crops = {name: [sample[name] for sample in samples] for name in samples[0]}
        return dict(images={name: _stack(name, each) for name, each in crops.items()})


def _join_all_but_images(pieces: list[RawBatch]) -> tuple[Pieces, dict[str, Any]]:
    names = pieces[0]['images']
    rest: dict[str, Any] = dict(
        seeds={n: torch.cat([piece['seeds'][n] for piece in pieces], 1) for n in names},
        index=torch.cat([piece['index'] for piece in pieces]),
        label=torch.cat([piece['label'] for piece in pieces]),
        faults={i: fault for piece in pieces for i, fault in piece['faults'].items()},
    )
    if 'targets' in pieces[0]:
        rest['targets'] = [each for piece in pieces for each in piece['targets']]
    return {name: [piece['images'][name] for piece in pieces] for name in names}, rest


def _stack(name: str, crops_by_image: list[list[np.ndarray]]) -> Tensor:
    crops = [crop for same in zip(*crops_by_image, strict=True) for crop in same]
    if len({crop.shape for crop in crops}) > 1:
        raise UserError(
            f'The crops of views.{name} differ in size. Give it a transform that sets '
            'one, such as RandomResizedCrop.'
        )
    return torch.from_numpy(stack_images(crops)).unflatten(0, (-1, len(crops_by_image)))


def stack_images(images: Sequence[np.ndarray]) -> np.ndarray:
    """Stack into C order, whatever the strides of the images."""
    stacked = np.empty((len(images), *images[0].shape), images[0].dtype)
    return np.stack(images, out=stacked)
