"""Detects, before training, views that are too similar to learn from."""

from itertools import chain

import numpy as np

from selfsup.datasets.loader.samples import SampleMaker
from selfsup.structures import CROP_ID

_IMAGES = 12
# On photographs, the shipped recipes score below 0.2. Flips or colour jitter alone
# score 1.
_MAX_SIMILARITY = 0.9


def views_too_alike(samples: SampleMaker) -> str | None:
    """Return a warning if an image's views are nearly the same crop, or else None."""
    similarities, identical = [], True
    for index in samples.dataset.evenly_spaced(_IMAGES):
        (start, *_), others = (
            list(chain(*samples.seeded_sample(index, seed, {})[1].values()))
            for seed in (2 * index, 2 * index + 1)
        )
        # A fixed view draws the same crop again by chance.
        first = start['img']
        second = [x['img'] for x in others if x.get(CROP_ID, 0) != start.get(CROP_ID)]
        if not second:
            continue
        if any(crop.shape != first.shape for crop in second):
            return None  # Views of different sizes are different enough.
        identical &= all(np.array_equal(first, crop) for crop in second)
        similarities.append(min(_similarity(first, crop) for crop in second))
    if not identical and np.median(similarities) < _MAX_SIMILARITY:
        return None
    how = 'identical' if identical else 'too alike: they differ only by flips or colour'
    return (
        f'The views of an image are {how}. The task is then too easy: the loss will '
        'look good, and the encoder will learn little. Add RandomResizedCrop to the '
        'views.'
    )


def _similarity(one: np.ndarray, other: np.ndarray) -> float:
    """Return the highest edge correlation of two crops, over flips and rotations."""
    edges = _edges(one)
    variants = (np.rot90(x, turns) for x in (other, other[::-1]) for turns in range(4))
    return max(
        abs(float(edges @ _edges(each))) for each in variants if each.shape == one.shape
    )


def _edges(crop: np.ndarray) -> np.ndarray:
    """Return the second differences of an (H, W, C) crop, as a unit vector.

    Shifting the crop changes them completely.
    """
    grey = crop.mean(2, dtype=np.float32)
    edges = np.concatenate([np.diff(grey, 2, axis).ravel() for axis in (0, 1)])
    return edges / max(float(np.linalg.norm(edges)), 1e-12)
