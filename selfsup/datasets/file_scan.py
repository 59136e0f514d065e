"""Check a random sample of a dataset's files within a time limit."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from selfsup.datasets.loader.workers import map_in_workers
from selfsup.datasets.sources.base import ImageSource
from selfsup.datasets.sources.skip_unreadable import ReadErrors, as_unreadable
from selfsup.errors import InvalidPixels, Unreadable

_MAX_IMAGES, _BATCH_SIZE = 10**6, 8


@dataclass
class FileScan:
    """The sizes, formats and read errors found in a random sample of files.

    Attributes:
        sizes: The stored (height, width) of each usable image.
        kinds: The number of images for each description of channels and dtype.
        errors: The error message of each unusable image, by index.
    """

    sizes: list[tuple[int, ...]] = field(default_factory=list)
    kinds: Counter[str] = field(default_factory=Counter)
    errors: ReadErrors = field(default_factory=dict)

    @property
    def count(self) -> int:
        """The number of files scanned, including the unusable ones."""
        return len(self.sizes) + len(self.errors)


def scan_files(
    images: ImageSource,
    conform: Callable[[np.ndarray], object],
    workers: int,
    seconds: float,
) -> FileScan:
    """Read images in a fixed random order, for about `seconds` at most.

    Args:
        conform: Called on each image. It raises `InvalidPixels` for an unusable one.
        workers: The number of worker processes.
    """

    def scan_batch(indices: np.ndarray) -> FileScan:
        part = FileScan()
        for index in indices.tolist():
            try:
                conform(image := images.original(index))
            except (InvalidPixels, Unreadable, OSError) as error:
                part.errors[index] = str(as_unreadable(images, index, error))
                continue
            part.sizes.append(image.shape[:2])
            part.kinds[f'{image.shape[2]} channel(s) of {image.dtype}'] += 1
        return part

    order = np.random.default_rng(0).choice(
        len(images), min(len(images), _MAX_IMAGES), False
    )
    jobs = (
        order[first : first + _BATCH_SIZE]
        for first in range(0, len(order), _BATCH_SIZE)
    )
    total, deadline = FileScan(), time.monotonic() + seconds
    for part in map_in_workers(scan_batch, jobs, workers):
        total.sizes += part.sizes
        total.kinds += part.kinds
        total.errors |= part.errors
        if time.monotonic() > deadline:
            break
    return total
