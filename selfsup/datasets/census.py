"""Reading as many of a set's images as some seconds allow."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from selfsup.datasets.base import ImageSource
from selfsup.datasets.faults import Faults, named
from selfsup.datasets.workers import map_in_workers
from selfsup.errors import Unfit, Unreadable

_MOST, _BATCH = 10**6, 8


@dataclass
class Census:
    """What a random sample holds, as its files store it."""

    sizes: list[tuple[int, ...]] = field(default_factory=list)  # height and width
    kinds: Counter[str] = field(default_factory=Counter)
    faults: Faults = field(default_factory=dict)

    @property
    def count(self) -> int:
        return len(self.sizes) + len(self.faults)


def take_census(
    images: ImageSource,
    conform: Callable[[np.ndarray], object],
    workers: int,
    seconds: float,
) -> Census:
    def look(indices: np.ndarray) -> Census:
        part = Census()
        for index in indices.tolist():
            try:
                conform(image := images.original(index))
            except (Unfit, Unreadable, OSError) as fault:
                part.faults[index] = str(named(images, index, fault))
                continue
            part.sizes.append(image.shape[:2])
            part.kinds[f'{image.shape[2]} channel(s) of {image.dtype}'] += 1
        return part

    order = np.random.default_rng(0).choice(len(images), min(len(images), _MOST), False)
    jobs = (order[first : first + _BATCH] for first in range(0, len(order), _BATCH))
    whole, end = Census(), time.monotonic() + seconds
    for part in map_in_workers(look, jobs, workers):
        whole.sizes += part.sizes
        whole.kinds += part.kinds
        whole.faults |= part.faults
        if time.monotonic() > end:
            break
    return whole
