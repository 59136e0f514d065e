"""Reading as many of a set's images as some seconds allow."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from selfsup.datasets.loader.workers import map_in_workers
from selfsup.datasets.sources.base import ImageSource
from selfsup.datasets.sources.skip_unreadable import ReadErrors, as_unreadable
from selfsup.errors import InvalidPixels, Unreadable

_MOST, _BATCH = 10**6, 8


@dataclass
class FileScan:
    """What a random sample holds, as its files store it."""

    sizes: list[tuple[int, ...]] = field(default_factory=list)  # height and width
    kinds: Counter[str] = field(default_factory=Counter)
    faults: ReadErrors = field(default_factory=dict)

    @property
    def count(self) -> int:
        return len(self.sizes) + len(self.faults)


def scan_files(
    images: ImageSource,
    conform: Callable[[np.ndarray], object],
    workers: int,
    seconds: float,
) -> FileScan:
    def look(indices: np.ndarray) -> FileScan:
        part = FileScan()
        for index in indices.tolist():
            try:
                conform(image := images.original(index))
            except (InvalidPixels, Unreadable, OSError) as fault:
                part.faults[index] = str(as_unreadable(images, index, fault))
                continue
            part.sizes.append(image.shape[:2])
            part.kinds[f'{image.shape[2]} channel(s) of {image.dtype}'] += 1
        return part

    order = np.random.default_rng(0).choice(len(images), min(len(images), _MOST), False)
    jobs = (order[first : first + _BATCH] for first in range(0, len(order), _BATCH))
    whole, end = FileScan(), time.monotonic() + seconds
    for part in map_in_workers(look, jobs, workers):
        whole.sizes += part.sizes
        whole.kinds += part.kinds
        whole.faults |= part.faults
        if time.monotonic() > end:
            break
    return whole
