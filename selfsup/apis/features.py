"""Running an encoder over a set of images."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor
from torch.utils.data import default_collate

from selfsup.apis.load import Encoder
from selfsup.datasets import ImageSource
from selfsup.datasets.workers import (
    check_shared_memory,
    map_in_workers,
    resolve_workers,
)
from selfsup.environment import out_of_memory_means, pick_device
from selfsup.errors import UserError, check_choice, check_count, construct
from selfsup.ops.precision import autocast, full_fp32, resolve_precision
from selfsup.transforms import Preprocess

EXTRACTION_OPTIONS = (
    'batch_size',
    'num_workers',
    'preprocess.resize',
    'preprocess.crop',
    'preprocess.interpolation',
)
# A default batch holds this many pixels: activations then stay in a CPU's caches.
_BATCH_PIXELS = {'cpu': 16 * 224**2, 'cuda': 128 * 224**2}


class FeatureExtractor:
    """Gives the features of each image's test view, in the set's order.

    Args:
        options: Any of `EXTRACTION_OPTIONS`.
    """

    def __init__(
        self, encoder: Encoder, precision: str, options: Mapping[str, Any]
    ) -> None:
        fields = asdict(encoder.preprocessing)
        for key, value in options.items():
            check_choice('option', key, EXTRACTION_OPTIONS)
            if key.startswith('preprocess.'):
                fields[key.removeprefix('preprocess.')] = value
        self.preprocess = construct(Preprocess, fields, 'preprocess')
        encoder.backbone.check_size(self.preprocess.crop, self.preprocess.crop)
        self.device = pick_device()
        self.precision = resolve_precision(precision, self.device)
        self.encoder = encoder.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        fitting = max(1, _BATCH_PIXELS[self.device.type] // self.preprocess.crop**2)
        self.batch_size = options.get('batch_size', fitting)
        check_count('batch_size', self.batch_size)
        self.workers = resolve_workers(options.get('num_workers', 'auto'))

    def settings(self) -> dict[str, Any]:
        """Describe how the features are made, for a result file."""
        return dict(
            weights=self.encoder.source,
            branch=self.encoder.branch,
            feature='after the final norm',
            precision=self.precision,
            preprocess=asdict(self.preprocess),
        )

    @torch.no_grad()
    def __call__(self, images: ImageSource) -> Tensor:
        """Return (N, D) float32 features on the CPU."""
        features = torch.empty(len(images), self.encoder.out_channels)
        everything = range(len(images))
        jobs = [
            everything[i : i + self.batch_size] for i in everything[:: self.batch_size]
        ]

        def load(job: range) -> Tensor:
            views = [self.preprocess.test_view(images.read(index)) for index in job]
            return default_collate([torch.from_numpy(view.copy()) for view in views])

        workers = min(self.workers, len(jobs) - 1)
        check_shared_memory(workers, load(range(1)).nbytes * self.batch_size)
        batches = map_in_workers(load, jobs, workers, self.device.type == 'cuda')
        console = Console(stderr=True)
        for job, raw in track(
            zip(jobs, batches, strict=True),
            f'Embedding {len(images):,} images',
            len(jobs),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        ):
            inputs = self.preprocess.normalize(raw.to(self.device, non_blocking=True))
            with (
                out_of_memory_means(f'--cfg-options batch_size={-(-len(job) // 2)}'),
                full_fp32(self.precision),
                autocast(self.device, self.precision),
            ):
                features[job.start : job.stop] = self.encoder(inputs)
            if not (finite := features[job.start : job.stop].isfinite().all(1)).all():
                path = images.path(job[int(finite.byte().argmin())])
                raise UserError(
                    f'The feature of {path} is not finite in {self.precision}. Try '
                    '--precision fp32; if that fails too, the weights are broken.'
                )
        return features
