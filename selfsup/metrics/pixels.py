"""Scores over pixels: sums for each image, then ratios. Negative truths are void."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from selfsup.errors import UserError

_NEAREST = 1e-3  # metres; a prediction at or below 0 has no ratio


def class_counts(predicted: np.ndarray, truth: np.ndarray, classes: int) -> np.ndarray:
    """Return (3, classes): the right, the predicted and the true pixels of each."""
    predicted, truth = predicted[truth >= 0], truth[truth >= 0]
    sets = (truth[predicted == truth], predicted, truth)
    return np.stack([np.bincount(each, minlength=classes) for each in sets])


def iou_scores(counts: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    """Return percentages. A class that is neither present nor predicted is left out."""
    right, predicted, true = counts
    _check_any(true.sum())
    unions = predicted + true - right
    ious = {
        n: 100 * float(r / u)
        for n, r, u in zip(classes, right, unions, strict=True)
        if u
    }
    return dict(
        mIoU=float(np.mean(list(ious.values()))),
        pixel_accuracy=100 * float(right.sum() / true.sum()),
        IoU_by_class=ious,
    )


def depth_sums(predicted: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return the number of pixels, then the sums behind each of `depth_scores`."""
    ours = predicted[truth > 0].astype(float).clip(_NEAREST)
    true = truth[truth > 0].astype(float)
    ratio, error = np.maximum(ours / true, true / ours), np.abs(ours - true)
    within = [(ratio < 1.25**n).sum() for n in (1, 2, 3)]
    return np.array([len(true), *within, (error**2).sum(), (error / true).sum()])


def depth_scores(sums: np.ndarray) -> dict[str, float]:
    """Return the δ shares in percent, `rms` in metres, and `rel`."""
    _check_any(sums[0])
    *within, square, relative = (sums[1:] / sums[0]).tolist()
    shares = {f'delta{n}': 100 * share for n, share in enumerate(within, 1)}
    return dict(shares, rms=square**0.5, rel=relative)


def _check_any(count: float) -> None:
    if not count:
        raise UserError('Every pixel of the scored maps is void.')
