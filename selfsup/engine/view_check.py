"""Noticing, before a run, views that are too alike to teach anything."""

import numpy as np

from selfsup.datasets.loader.samples import SampleMaker

_IMAGES = 12
# The shipped recipes give under 0.2 on photographs; flips or colour jitter alone, 1.
_TOO_ALIKE = 0.9


def views_too_alike(samples: SampleMaker) -> str | None:
    """Return a warning if two views of an image show the same detail in each place."""
    similarities, identical = [], True
    for index in samples.dataset.evenly_spaced(_IMAGES):
        first, second = (
            [
                crop['img']
                for crops in samples.seeded_sample(index, seed, {})[1].values()
                for crop in crops
            ]
            for seed in (2 * index, 2 * index + 1)
        )
        if any(crop.shape != first[0].shape for crop in second):
            return None  # Views of other sizes are a task in themselves.
        identical &= all(np.array_equal(first[0], crop) for crop in second)
        similarities.append(min(_similarity(first[0], crop) for crop in second))
    if not identical and np.median(similarities) < _TOO_ALIKE:
        return None
    how = 'identical' if identical else 'too alike: they differ only by flips or colour'
    return (
        f'The views of an image are {how}. The task is then too easy: the loss will '
        'look good, and the encoder will learn little. Add RandomResizedCrop to them.'
    )


def _similarity(one: np.ndarray, other: np.ndarray) -> float:
    """Return the best correlation of two crops' edges, over flips and turns."""
    ours = _edges(one)
    variants = (np.rot90(x, turns) for x in (other, other[::-1]) for turns in range(4))
    return max(
        abs(float(ours @ _edges(each))) for each in variants if each.shape == one.shape
    )


def _edges(crop: np.ndarray) -> np.ndarray:
    """Return second differences of unit length. A crop's shift changes them wholly."""
    grey = crop.mean(2, dtype=np.float32)
    edges = np.concatenate([np.diff(grey, 2, axis).ravel() for axis in (0, 1)])
    return edges / max(float(np.linalg.norm(edges)), 1e-12)
