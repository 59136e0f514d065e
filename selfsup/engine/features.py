"""Extracts a backbone's features for a dataset, split over all ranks."""

import math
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
from selfsup.models.layers.fast_kernels import inference_kernels
from selfsup.ops import seeds
from selfsup.ops.precision import (
    at_least_fp32,
    autocast,
    full_fp32,
    resolve_precision,
)
from selfsup.transforms import Preprocess, RandomMask

# Pixels per default batch. On a CPU, this keeps the activations in the cache.
_BATCH_PIXELS = {'cpu': 16 * 224**2, 'cuda': 128 * 224**2}
_ROWS_PER_COPY = 4096


class FeatureExtractor:
    """Computes one output row for each image's test view, in dataset order.

    All ranks must call its methods. Each rank takes a contiguous range of complete
    batches, so the batches are the same for any number of ranks. Rank 0 gets all rows,
    on the CPU. The other ranks get an empty tensor.

    Args:
        batch_size: By default it is chosen from the device type and the crop size.

    Attributes:
        shows_progress: Whether to show a progress bar.
        action: The first word of its text.
    """

    shows_progress = True
    action = 'Embedding'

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
        backbone.check_size(*preprocess.shape)
        backbone.check_channels(len(preprocess.mean))
        self.preprocess, self.device = preprocess, device
        self.precision = resolve_precision(precision, device)
        default_size = max(1, _BATCH_PIXELS[device.type] // math.prod(preprocess.shape))
        self.batch_size = default_size if batch_size is None else batch_size
        check_count('batch_size', self.batch_size)
        self.workers = resolve_workers(num_workers)

    def __call__(
        self,
        images: ImageSource,
        before_norm: bool = False,
        then: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Return (N, D) float32 features. An unreadable image raises `Unreadable`.

        Args:
            before_norm: Skip the backbone's final norm layer.
            then: A function applied to each batch of features. Its outputs are returned
                instead of the features.
        """
        with self.backbone.skip_final_norm() if before_norm else nullcontext():
            return self._map(images, lambda x, _: self.backbone(x), then)

    def extract_readable(
        self,
        images: ImageSource,
        max_unreadable: float,
        then: Callable[[Tensor], Tensor] | None = None,
    ) -> tuple[Tensor, ReadErrors]:
        """Return the (N, D) features of the readable images, and the others' errors.

        Args:
            max_unreadable: The largest allowed fraction of unreadable images.
            then: As for calling the extractor.
        """
        errors: ReadErrors = {}
        rows = self._map(images, lambda x, _: self.backbone(x), then, errors)
        check_usable(images, errors, max_unreadable)
        # Remove the unreadable rows in place, because a copy would double the memory.
        bounds = [*errors, len(images)] if get_rank() == 0 else []
        for removed, (first, end) in enumerate(pairwise(bounds), 1):
            for start in range(first + 1, end, _ROWS_PER_COPY):
                part = rows[start : min(start + _ROWS_PER_COPY, end)].clone()
                rows[start - removed : start - removed + len(part)] = part
        return rows[: len(images) - len(errors)], errors

    def check_mask(self, ratio: float) -> tuple[int, int]:
        """Check that the backbone supports this mask ratio. Return the patch grid."""
        self.backbone.check_maskable()
        grid = self.backbone.patch_grid(*self.preprocess.shape)
        RandomMask(ratio).count_kept(grid)
        return grid

    def masked(
        self, images: ImageSource, ratio: float, seed: int, before_norm: bool = False
    ) -> Tensor:
        """Return (N, D) features, with a fraction `ratio` of the patches masked."""
        grid = self.check_mask(ratio)

        def encode(inputs: Tensor, indices: range) -> Tensor:
            image_seeds = seeds.derive(
                torch.tensor(seed), seeds.SAMPLE, torch.tensor(indices)
            )
            mask = RandomMask(ratio)(image_seeds.to(self.device), grid)
            return self.backbone.extract(inputs, ['pooled'], mask)['pooled']

        with self.backbone.skip_final_norm() if before_norm else nullcontext():
            return self._map(images, encode, None)

    def saliency(self, images: ImageSource) -> Tensor:
        """Return (N, rows, columns) saliency maps that each sum to 1."""
        # The final norm would give the features at all positions similar lengths.
        with self.backbone.skip_final_norm():
            return self.last_maps(images, saliency)

    def last_maps(
        self, images: ImageSource, then: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """Return the (N, C, rows, columns) last feature maps, after `then`."""

        def encode(inputs: Tensor, indices: range) -> Tensor:
            maps = self.backbone.feature_maps(inputs)
            if (last := maps[max(maps)])[0, 0].numel() == 1:
                raise UserError(
                    'The last feature map is 1×1 at this image size, so it shows no '
                    'saliency. Pass a larger --image-size.'
                )
            return last

        return self._map(images, encode, then)

    def _map(
        self,
        images: ImageSource,
        encode: Callable[[Tensor, range], Tensor],
        then: Callable[[Tensor], Tensor] | None,
        errors: ReadErrors | None = None,
    ) -> Tensor:
        """Apply `encode` and then `then` to all batches, and gather the rows.

        Read errors are added to `errors`. If that is None, all ranks raise `Unreadable`
        instead.
        """
        images.expect_channels(len(self.preprocess.mean))
        batches, ranks = math.ceil(len(images) / self.batch_size), get_world_size()
        first_batches = (math.ceil(batches * rank / ranks) for rank in range(ranks + 1))
        bounds = [min(first * self.batch_size, len(images)) for first in first_batches]
        shard = range(bounds[get_rank()], bounds[get_rank() + 1])
        rows, non_finite_path, new_errors = torch.empty(0), None, ReadErrors()
        with (
            with_heartbeat(),
            torch.no_grad(),
            self.backbone.evaluating(),
            reuse_host_memory(self.device),
            full_fp32(self.precision),
            inference_kernels(self.backbone, self.device, self.precision),
        ):
            for indices, inputs in self._batches(images, shard, new_errors):
                if new_errors and errors is None:
                    break
                with (
                    explain_out_of_memory(
                        f'--cfg-options batch_size={math.ceil(len(indices) / 2)}'
                    ),
                    autocast(self.device, self.precision),
                ):
                    outputs = at_least_fp32(encode(inputs, indices))
                if not (finite := outputs.flatten(1).isfinite().all(1)).all():
                    non_finite_path = images.path(indices[int(finite.byte().argmin())])
                    break
                outputs = then(outputs) if then else outputs
                if indices.start == shard.start:
                    count = len(shard) if get_rank() else len(images)
                    rows = outputs.new_empty(count, *outputs.shape[1:], device='cpu')
                rows[indices.start - shard.start : indices.stop - shard.start] = outputs
        if new_errors := gather_read_errors(new_errors):
            if errors is None:
                raise Unreadable(new_errors[min(new_errors)])
            errors |= new_errors
        if path := next(filter(None, gather_objects(non_finite_path)), None):
            raise Diverged(
                f'The feature of {path} is not finite in {self.precision}. Try '
                '--precision fp32; if that fails too, the weights are broken.'
            )
        collect_rows_(rows, bounds)
        return rows if get_rank() == 0 else torch.empty(0)

    def _batches(
        self, images: ImageSource, shard: range, all_errors: ReadErrors
    ) -> Iterator[tuple[range, Tensor]]:
        """Yield the image indices and normalised inputs of each batch in `shard`."""
        view = self.preprocess
        # A placeholder for unreadable images. Its output row is never returned.
        blank = view.test_view(np.zeros((1, 1, len(view.mean)), np.uint8))

        def load(indices: range) -> tuple[Tensor, ReadErrors]:
            views, errors = [], {}
            for index in indices:
                try:
                    views.append(read_test_view(images, index, view))
                except Unreadable as error:
                    views.append(blank)
                    errors[index] = str(error)
            return torch.from_numpy(stack_images(views)), errors

        def regroup(
            pieces: list[tuple[Tensor, ReadErrors]],
        ) -> tuple[Pieces, ReadErrors]:
            views, errors = zip(*pieces, strict=True)
            return {'image': views}, {i: e for each in errors for i, e in each.items()}

        if not shard:
            return
        starts = range(0, len(shard), self.batch_size)
        batch_indices = [shard[start : start + self.batch_size] for start in starts]
        workers = min(self.workers, len(batch_indices) - 1)
        loader = plan_loader(self.batch_size, blank.nbytes, workers)
        pieces = (
            indices[rows]
            for indices in batch_indices
            for rows in loader.slices(len(indices))
        )
        batches = joined_on_device(map(regroup, loader.map(load, pieces)), self.device)
        pairs: Iterable[tuple[range, Any]] = zip(batch_indices, batches, strict=True)
        if self.shows_progress:
            pairs = progress_bar(
                pairs, f'{self.action} {len(images):,} images', len(batch_indices)
            )
        for indices, (views, errors) in pairs:
            all_errors |= errors
            yield indices, self.preprocess.normalize(views['image'])


@dataclass
class ExtractionOptions:
    """The feature extraction options of `embed` and of every evaluation protocol.

    Attributes:
        batch_size: By default it is chosen from the device type and the crop size.
        num_workers: The loader workers per rank, or 'auto'.
        preprocess: Overrides for the test-time preprocessing stored with the weights.
        max_unreadable: Stop with an error if a larger fraction of images is unusable.
    """

    batch_size: int | None = None
    num_workers: int | str = 'auto'
    preprocess: Mapping[str, Any] = field(default_factory=dict)
    max_unreadable: float = MAX_UNREADABLE

    def test_view(self, encoder: Encoder) -> Preprocess:
        """Return the encoder's preprocessing, with the `preprocess` overrides."""
        return encoder.preprocessing.changed(self.preprocess)

    def screened(
        self,
        images: ImageSource,
        encoder: Encoder,
        needed: Callable[[ImageSource], np.ndarray] | None = None,
    ) -> Screened:
        """Return the images that `encoder` can use, without duplicates.

        All ranks must call it. `needed` is passed on to `screen`.
        """
        view, workers = self.test_view(encoder), resolve_workers(self.num_workers)
        images.expect_channels(len(view.mean))
        return screen(images, view.conform, workers, self.max_unreadable, needed)

    def extractor(
        self, encoder: Encoder, device: torch.device, precision: str
    ) -> FeatureExtractor:
        """Build a `FeatureExtractor` for the encoder's backbone with these options."""
        return FeatureExtractor(
            encoder.backbone,
            self.test_view(encoder),
            device,
            precision,
            self.batch_size,
            self.num_workers,
        )
