"""Pascal VOC average precision for boxes, in percent."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from selfsup.metrics.classification import eleven_point_mean

_THRESHOLDS = np.arange(50, 100, 5) / 100


class Boxes(NamedTuple):
    """The detections or the ground-truth objects of one image.

    Attributes:
        boxes: (N, 4) as x0, y0, x1, y1.
        labels: (N,) class indices.
        values: (N,) confidences for detections, or bool `difficult` flags for ground
            truth.
    """

    boxes: np.ndarray
    labels: np.ndarray
    values: np.ndarray


def voc_scores(
    found: Sequence[Boxes],
    truths: Sequence[Boxes],
    classes: Sequence[str],
    eleven_points: bool,
) -> dict[str, Any]:
    """Return AP50, AP75 and AP (IoU 0.5 to 0.95), averaged over present classes.

    Args:
        found: The detections of each image.
        truths: The ground truth of each image.
        classes: The class names.
        eleven_points: Use the 11-point interpolation of VOC 2007 instead of the area
            under the precision-recall curve.
    """
    outcomes = np.concatenate(
        [match(*pair) for pair in zip(found, truths, strict=True)]
    )
    labels, confidences = (np.concatenate([each[n] for each in found]) for n in (1, 2))
    order = np.argsort(-confidences, kind='stable')
    outcomes, labels = outcomes[order], labels[order]
    counted = np.concatenate([truth.labels[~truth.values] for truth in truths])
    table = {
        classes[label]: [
            100 * _average_precision(column, int(count), eleven_points)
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


def match(detections: Boxes, truth: Boxes) -> np.ndarray:
    """Match the N detections of one image to its ground truth.

    Returns:
        (N, thresholds): 1 for a true positive, 0 for a false positive, and −1 for a
            match with a difficult object, which is ignored.
    """
    from torchvision.ops import box_iou  # slow to import

    outcomes = np.zeros((len(detections.boxes), len(_THRESHOLDS)), np.int8)
    if not len(truth.boxes):
        return outcomes
    ious = box_iou(
        *(torch.tensor(each.boxes).double() for each in (detections, truth))
    ).numpy()
    ious[detections.labels[:, None] != truth.labels] = 0
    matched = np.zeros((len(truth.boxes), len(_THRESHOLDS)), bool)
    for row in np.argsort(-detections.values, kind='stable'):
        best = ious[row].argmax()
        overlaps = ious[row, best] > _THRESHOLDS
        outcomes[row, overlaps] = -1 if truth.values[best] else ~matched[best, overlaps]
        matched[best] |= overlaps
    return outcomes


def _average_precision(
    outcomes: np.ndarray, num_objects: int, eleven_points: bool
) -> float:
    hits = outcomes[outcomes >= 0] > 0
    true_positives = hits.cumsum()
    precision = true_positives / np.arange(1, len(hits) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    if not eleven_points:
        return float(envelope[hits].sum() / num_objects)
    return eleven_point_mean(precision, true_positives / num_objects)
