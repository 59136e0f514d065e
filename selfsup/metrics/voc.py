"""Pascal VOC's average precision for boxes, in percent."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from selfsup.metrics.classification import eleven_point_mean

_THRESHOLDS = np.arange(50, 100, 5) / 100


class Boxes(NamedTuple):
    """An image's (N, 4) boxes. `values` are confidences, or say which are difficult."""

    boxes: np.ndarray
    labels: np.ndarray
    values: np.ndarray


def voc_scores(
    found: Sequence[Boxes],
    truths: Sequence[Boxes],
    classes: Sequence[str],
    eleven_points: bool,
) -> dict[str, Any]:
    """Return AP50, AP75 and AP (IoUs of 0.5 to 0.95), over the present classes."""
    outcomes = np.concatenate(
        [_match(*pair) for pair in zip(found, truths, strict=True)]
    )
    labels, confidences = (np.concatenate([each[n] for each in found]) for n in (1, 2))
    order = np.argsort(-confidences, kind='stable')
    outcomes, labels = outcomes[order], labels[order]
    counted = np.concatenate([truth.labels[~truth.values] for truth in truths])
    table = {
        classes[label]: [
            100 * _average_precision(column, count, eleven_points)
            for column in outcomes[labels == label].T
        ]
        for label, count in zip(*np.unique(counted, return_counts=True), strict=True)
    }
    means = np.mean(list(table.values()) or [[0.0] * len(_THRESHOLDS)], 0)
    return dict(
        AP50=float(means[0]),
        AP=float(means.mean()),
        AP75=float(means[5]),
        AP50_by_class={name: row[0] for name, row in table.items()},
        unscored_classes=[name for name in classes if name not in table],
    )


def _match(found: Boxes, truth: Boxes) -> np.ndarray:
    """Return (N, thresholds): 1 for a hit, 0 for a miss, −1 on a difficult object."""
    from torchvision.ops import box_iou  # slow to import

    outcomes = np.zeros((len(found.boxes), len(_THRESHOLDS)), np.int8)
    if not len(truth.boxes):
        return outcomes
    ious = box_iou(
        *(torch.tensor(each.boxes).double() for each in (found, truth))
    ).numpy()
    ious[found.labels[:, None] != truth.labels] = 0
    taken = np.zeros((len(truth.boxes), len(_THRESHOLDS)), bool)
    for row in np.argsort(-found.values, kind='stable'):
        best = ious[row].argmax()
        close = ious[row, best] > _THRESHOLDS
        outcomes[row, close] = -1 if truth.values[best] else ~taken[best, close]
        taken[best] |= close
    return outcomes


def _average_precision(
    outcomes: np.ndarray, objects: int, eleven_points: bool
) -> float:
    hits = outcomes[outcomes >= 0] > 0
    found = hits.cumsum()
    precision = found / np.arange(1, len(hits) + 1)
    best_later = np.maximum.accumulate(precision[::-1])[::-1]
    if not eleven_points:
        return float(best_later[hits].sum() / objects)
    return eleven_point_mean(precision, found / objects)
