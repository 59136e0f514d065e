"""Time PIC's steps with 100,000 and with 10 million images. It needs 11 GB of memory.

    python tools/benchmarks/pic_scale.py

It uses the small `pic/tiny` network, so that the class table takes a large fraction of
each step.
"""

import argparse
import io
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout, suppress
from typing import Any

import numpy as np
import torch
from mmengine.hooks import Hook

import selfsup
from selfsup.datasets import ImageSource
from selfsup.registry import DATASETS, HOOKS

WARMUP_STEPS, TIMED_STEPS = 40, 40  # The warm-up fills the list of recent images.


@DATASETS.register_module()
class NoiseImages(ImageSource):
    """An unlabelled dataset of `size` images that repeats 64 random 32×32 images."""

    def __init__(self, size: int) -> None:
        self.classes, self.labels = [], np.full(size, -1, np.int8)
        self.images = np.random.default_rng(0).integers(
            0, 256, (64, 32, 32, 3), np.uint8
        )

    def read(self, index: int) -> np.ndarray:
        return self.images[index % 64]

    def path(self, index: int) -> str:
        return f'noise {index}'

    def fingerprint(self) -> str:
        return 'noise'


class _Measured(Exception):
    pass


def measure(size: int) -> tuple[float, int]:
    """Return the median seconds per step, and the bytes that one step allocates."""
    ends: list[float] = []
    profile = torch.profiler.profile(profile_memory=True)

    @HOOKS.register_module(force=True)
    class StepHook(Hook):
        def after_train_iter(self, runner: Any, **step: Any) -> None:
            if len(ends) == WARMUP_STEPS + TIMED_STEPS:
                profile.stop()
                raise _Measured
            ends.append(time.perf_counter())
            if len(ends) == WARMUP_STEPS + TIMED_STEPS:
                profile.start()

    options = {
        'custom_hooks': [dict(type='StepHook')],
        'model.head.negatives': 4096,
        'model.neck.out_channels': 128,
        'train_dataloader.cache_gb': 0,
        'train_dataloader.dataset': dict(type='NoiseImages', size=size),
        'train_dataloader.sampler': dict(window=65536, stride=8192),
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        suppress(_Measured),
        redirect_stdout(io.StringIO()),
    ):
        selfsup.train('pic/tiny', work_dir=folder, epochs=8, cfg_options=options)
    allocated = (
        e.self_cpu_memory_usage + e.self_device_memory_usage for e in profile.events()
    )
    return float(np.median(np.diff(ends[WARMUP_STEPS:]))), sum(
        max(0, n) for n in allocated
    )


def main() -> None:
    """Print the median step time and allocation for each dataset size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--sizes', type=int, nargs='+', default=[100_000, 10_000_000])
    parser.add_argument('--rounds', type=int, default=2)
    args = parser.parse_args()
    results: dict[int, list[tuple[float, int]]] = {size: [] for size in args.sizes}
    for _ in range(args.rounds):
        for size, runs in results.items():
            with ProcessPoolExecutor(1) as process:  # Its exit frees the class table.
                runs.append(process.submit(measure, size).result())
    for size, runs in results.items():
        seconds, allocated = map(statistics.median, zip(*runs, strict=True))
        print(f'{size:>12,} images: {seconds * 1e3:.1f} ms, {allocated / 1e6:.1f} MB')


if __name__ == '__main__':
    main()
