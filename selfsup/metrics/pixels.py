"""Pixel-level metrics for segmentation and depth.

Counts are computed per image, summed, and then converted to ratios. Pixels with a
negative ground truth are void and are ignored.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from selfsup.errors import UserError

_MIN_DEPTH = 1e-3  # metres; the ratio is undefined for a prediction at or below 0


def class_counts(predicted: np.ndarray, truth: np.ndarray, classes: int) -> np.ndarray:
    """Return (3, classes) counts of correct, predicted and ground-truth pixels."""
    predicted, truth = predicted[truth >= 0], truth[truth >= 0]
    sets = (truth[predicted == truth], predicted, truth)
    return np.stack([np.bincount(each, minlength=classes) for each in sets])


def iou_scores(counts: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    """Return mIoU, pixel accuracy and per-class IoU from summed `class_counts`.

    All are in percent. A class that is neither present nor predicted is excluded.
    """
    correct, predicted, true = counts
    _check_has_valid_pixels(true.sum())
    unions = predicted + true - correct
    ious = {
        n: 100 * float(r / u)
        for n, r, u in zip(classes, correct, unions, strict=True)
        if u
    }
    return dict(
        mIoU=float(np.mean(list(ious.values()))),
        pixel_accuracy=100 * float(correct.sum() / true.sum()),
        IoU_by_class=ious,
    )


def depth_sums(predicted: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return the (6,) sums that `depth_scores` needs, over pixels with truth > 0.

    These are the pixel count, the counts within each of the three δ thresholds, the
    squared error and the relative error.
    """
    estimate = predicted[truth > 0].astype(float).clip(_MIN_DEPTH)
    true = truth[truth > 0].astype(float)
    ratio, error = np.maximum(estimate / true, true / estimate), np.abs(estimate - true)
    within = [(ratio < 1.25**n).sum() for n in (1, 2, 3)]
    return np.array([len(true), *within, (error**2).sum(), (error / true).sum()])


def depth_scores(sums: np.ndarray) -> dict[str, float]:
    """Return δ1 to δ3 in percent, `rms` in metres and `rel`, from `depth_sums`."""
    _check_has_valid_pixels(sums[0])
    *within, square, relative = (sums[1:] / sums[0]).tolist()
    deltas = {f'delta{n}': 100 * fraction for n, fraction in enumerate(within, 1)}
    return dict(deltas, rms=square**0.5, rel=relative)


def _check_has_valid_pixels(count: float) -> None:
    if not count:
        raise UserError(
            'Every pixel of the ground-truth maps is void, so there is nothing to '
            'score.'
        )
