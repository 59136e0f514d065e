"""Running a backbone over a set of images, on all ranks together."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from mmengine.dist import get_rank, get_world_size
from torch import Tensor

from selfsup.datasets import ImageSource
from selfsup.datasets.loader.device_copy import Pieces, joined_on_device
from selfsup.datasets.loader.pieces import plan_loader
from selfsup.datasets.loader.samples import stack_images
from selfsup.datasets.loader.workers import (
    resolve_workers,
)
from selfsup.datasets.screening import Screened, screen
from selfsup.datasets.sources.skip_unreadable import (
    MAX_UNREADABLE,
    ReadErrors,
    check_usable,
    gather_read_errors,
    read_test_view,
)
from selfsup.distributed.allocator import reuse_host_memory
from selfsup.distributed.console import progress_bar
from selfsup.distributed.devices import explain_out_of_memory
from selfsup.distributed.host_group import collect_rows_, gather_objects, with_heartbeat
from selfsup.errors import Diverged, Unreadable, UserError, check_count
from selfsup.metrics.saliency import saliency
from selfsup.models.backbones import Backbone
from selfsup.models.encoder import Encoder
from selfsup.ops import seeds
from selfsup.ops.precision import (
    at_least_fp32,
    autocast,
    full_fp32,
    resolve_precision,
)
from selfsup.transforms import Preprocess, RandomMask

# A default batch holds this many pixels: activations then stay in a CPU's caches.
_BATCH_PIXELS = {'cpu': 16 * 224**2, 'cuda': 128 * 224**2}
_MOVED_ROWS = 4096


class FeatureExtractor:
    """Maps each image's test view to one row, in the set's order.

    All ranks call its methods. Each takes a run of whole batches, so the batches are
    the same on any number of ranks. Rank 0 gets all rows, on the CPU; others get none.
    """

    shows_progress = True

    def __init__(
        self,
        backbone: Backbone,
        preprocess: Preprocess,
        device: torch.device,
        precision: str,
        batch_size: int | None = None,
        num_workers: int | str = 'auto',
    ) -> None:
        self.backbone = backbone.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        backbone.check_size(preprocess.crop, preprocess.crop)
        backbone.check_channels(len(preprocess.mean))
        self.preprocess, self.device = preprocess, device
        self.precision = resolve_precision(precision, device)
        fitting = max(1, _BATCH_PIXELS[device.type] // preprocess.crop**2)
        self.batch_size = fitting if batch_size is None else batch_size
        check_count('batch_size', self.batch_size)
        self.workers = resolve_workers(num_workers)

    def __call__(
        self,
        images: ImageSource,
        before_norm: bool = False,
        then: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Return (N, D) float32 features, or what `then` makes of each batch."""
        with self.backbone.skip_final_norm() if before_norm else nullcontext():
            return self._map(images, lambda x, _: self.backbone(x), then)

    def of_usable(
        self, images: ImageSource, max_unreadable: float
    ) -> tuple[Tensor, ReadErrors]:
        """Return the features of all but the faulty images, and those."""
        faults: ReadErrors = {}
        rows = self._map(images, lambda x, _: self.backbone(x), None, faults)
        check_usable(images, faults, max_unreadable)
        # In place, since a copy would double the memory.
        bounds = [*faults, len(images)] if get_rank() == 0 else []
        for gone, (first, end) in enumerate(pairwise(bounds), 1):
            for start in range(first + 1, end, _MOVED_ROWS):
                part = rows[start : min(start + _MOVED_ROWS, end)].clone()
                rows[start - gone : start - gone + len(part)] = part
        return rows[: len(images) - len(faults)], faults

    def check_mask(self, ratio: float) -> tuple[int, int]:
        """Refuse a mask that the backbone cannot take, and return a view's grid."""
        self.backbone.check_maskable()
        grid = self.backbone.patch_grid(self.preprocess.crop, self.preprocess.crop)
        RandomMask(ratio).count_kept(grid)
        return grid

    def masked(
        self, images: ImageSource, ratio: float, seed: int, before_norm: bool = False
    ) -> Tensor:
        """Return the features of views that each lose a fraction of their patches."""
        grid = self.check_mask(ratio)

        def encode(inputs: Tensor, job: range) -> Tensor:
            own = seeds.derive(torch.tensor(seed), seeds.SAMPLE, torch.tensor(job))
            mask = RandomMask(ratio)(own.to(self.device), grid)
            return self.backbone.extract(inputs, ['pooled'], mask)['pooled']

        with self.backbone.skip_final_norm() if before_norm else nullcontext():
            return self._map(images, encode, None)

    def saliency(self, images: ImageSource) -> Tensor:
        """Return (N, rows, columns) maps that each sum to 1."""

        def encode(inputs: Tensor, job: range) -> Tensor:
            maps = self.backbone.feature_maps(inputs)
            if (last := maps[max(maps)])[0, 0].numel() == 1:
                raise UserError(
                    'The last feature map is one place at this size, so it shows no '
                    'saliency. Raise preprocess.resize and preprocess.crop.'
                )
            return last

        with self.backbone.skip_final_norm():  # which would even the lengths out
            return self._map(images, encode, saliency)

    def _map(
        self,
        images: ImageSource,
        encode: Callable[[Tensor, range], Tensor],
        then: Callable[[Tensor], Tensor] | None,
        faults: ReadErrors | None = None,
    ) -> Tensor:
        """Unless `faults` is there to note them, all ranks raise `Unreadable`."""
        images.expect_channels(len(self.preprocess.mean))
        batches = -(-len(images) // self.batch_size)
        firsts = (
            -(-batches * r // get_world_size()) for r in range(get_world_size() + 1)
        )
        bounds = [min(first * self.batch_size, len(images)) for first in firsts]
        own = range(bounds[get_rank()], bounds[get_rank() + 1])
        rows, broken, met = torch.empty(0), None, ReadErrors()
        with (
            with_heartbeat(),
            torch.no_grad(),
            self.backbone.evaluating(),
            reuse_host_memory(self.device),
            full_fp32(self.precision),
        ):
            for job, inputs in self._batches(images, own, met):
                if met and faults is None:
                    break
                with (
                    explain_out_of_memory(
                        f'--cfg-options batch_size={-(-len(job) // 2)}'
                    ),
                    autocast(self.device, self.precision),
                ):
                    outputs = at_least_fp32(encode(inputs, job))
                if not (finite := outputs.flatten(1).isfinite().all(1)).all():
                    broken = images.path(job[int(finite.byte().argmin())])
                    break
                outputs = then(outputs) if then else outputs
                if job.start == own.start:
                    count = len(own) if get_rank() else len(images)
                    rows = outputs.new_empty(count, *outputs.shape[1:], device='cpu')
                rows[job.start - own.start : job.stop - own.start] = outputs
        if met := gather_read_errors(met):
            if faults is None:
                raise Unreadable(met[min(met)])
            faults |= met
        for path in filter(None, gather_objects(broken)):
            raise Diverged(
                f'The feature of {path} is not finite in {self.precision}. Try '
                '--precision fp32; if that fails too, the weights are broken.'
            )
        collect_rows_(rows, bounds)
        return rows if get_rank() == 0 else torch.empty(0)

    def _batches(
        self, images: ImageSource, own: range, met: ReadErrors
    ) -> Iterator[tuple[range, Tensor]]:
        view = self.preprocess
        # It holds a faulty image's place in the batch. Its row is never given out.
        blank = view.test_view(np.zeros((1, 1, len(view.mean)), np.uint8))

        def load(job: range) -> tuple[Tensor, ReadErrors]:
            views, faults = [], {}
            for index in job:
                try:
                    views.append(read_test_view(images, index, view))
                except Unreadable as fault:
                    views.append(blank)
                    faults[index] = str(fault)
            return torch.from_numpy(stack_images(views)), faults

        def regroup(
            pieces: list[tuple[Tensor, ReadErrors]],
        ) -> tuple[Pieces, ReadErrors]:
            views, faults = zip(*pieces, strict=True)
            return {'image': views}, {i: f for each in faults for i, f in each.items()}

        if not own:
            return
        starts = range(0, len(own), self.batch_size)
        jobs = [own[start : start + self.batch_size] for start in starts]
        workers = min(self.workers, len(jobs) - 1)
        loader = plan_loader(self.batch_size, blank.nbytes, workers)
        pieces = (job[rows] for job in jobs for rows in loader.slices(len(job)))
        batches = joined_on_device(map(regroup, loader.map(load, pieces)), self.device)
        pairs: Iterable[tuple[range, Any]] = zip(jobs, batches, strict=True)
        if self.shows_progress:
            pairs = progress_bar(pairs, f'Embedding {len(images):,} images', len(jobs))
        for job, (views, faults) in pairs:
            met |= faults
            yield job, self.preprocess.normalize(views['image'])


@dataclass
class ExtractionOptions:
    """The options of `embed`, which every protocol has too.

    Attributes:
        batch_size: By default what suits the device and the view's size.
        preprocess: Changes to the test view that the weights carry.
        max_unreadable: The fraction of unusable images past which the work stops.
    """

    batch_size: int | None = None
    num_workers: int | str = 'auto'
    preprocess: Mapping[str, Any] = field(default_factory=dict)
    max_unreadable: float = MAX_UNREADABLE

    def test_view(self, encoder: Encoder) -> Preprocess:
        return encoder.preprocessing.changed(self.preprocess)

    def screened(
        self,
        images: ImageSource,
        encoder: Encoder,
        needed: Callable[[ImageSource], np.ndarray] | None = None,
    ) -> Screened:
        """Return the distinct images that `encoder` can take. All ranks call it."""
        view, workers = self.test_view(encoder), resolve_workers(self.num_workers)
        images.expect_channels(len(view.mean))
        return screen(images, view.conform, workers, self.max_unreadable, needed)

    def extractor(
        self, encoder: Encoder, device: torch.device, precision: str
    ) -> FeatureExtractor:
        return FeatureExtractor(
            encoder.backbone,
            self.test_view(encoder),
            device,
            precision,
            self.batch_size,
            self.num_workers,
        )
