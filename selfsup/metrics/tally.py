"""Counts of right and wrong predictions, by class and by confidence."""

from collections import Counter
from typing import Any

import numpy as np
import torch

from selfsup.metrics.classification import pick_best
from selfsup.metrics.voc import Boxes, match

NOTHING = -1  # in `Tally.confusions`: no object, or no prediction
_THRESHOLDS = np.arange(100) / 100
_MIN_IOU = 0.5


class Tally:
    """Counts for precision-recall curves and confusions. Tallies can be added up.

    Attributes:
        truths: (C,) numbers of true images, objects or pixels.
        counts: (2, C, thresholds) numbers of wrong and of right predictions whose
            confidence is from one threshold to the next.
        confusions: The number of each (true, predicted) pair of classes.
    """

    def __init__(self, classes: int) -> None:
        self.truths = np.zeros(classes, np.int64)
        self.counts = np.zeros((2, classes, len(_THRESHOLDS)), np.int64)
        self.confusions: Counter[tuple[int, int]] = Counter()

    def __add__(self, other: 'Tally') -> 'Tally':
        total = Tally(len(self.truths))
        total.truths, total.counts = (
            self.truths + other.truths,
            self.counts + other.counts,
        )
        total.confusions = self.confusions + other.confusions
        return total

    def add_predictions(self, labels: Any, confidences: Any, right: Any) -> None:
        """Count predictions, given as three arrays that broadcast to one shape."""
        bins = _THRESHOLDS.searchsorted(confidences, 'right').clip(1) - 1
        cells = np.ravel_multi_index((right, labels, bins), self.counts.shape).ravel()
        self.counts += np.bincount(cells, minlength=self.counts.size).reshape(
            self.counts.shape
        )

    def add_classes(self, truth: np.ndarray, predicted: np.ndarray) -> Counter:
        """Count (N,) true and predicted classes, and return their confusions."""
        classes = len(self.truths)
        self.truths += np.bincount(truth, minlength=classes)
        cells, counts = np.unique(
            truth.astype(int) * classes + predicted, return_counts=True
        )
        pairs = (divmod(cell, classes) for cell in cells.tolist())
        found = Counter(dict(zip(pairs, counts.tolist(), strict=True)))
        self.confusions += found
        return found

    def add_boxes(self, found: Boxes, truth: Boxes, threshold: float) -> Counter:
        """Count one image's detections, and return its confusions at `threshold`."""
        from torchvision.ops import box_iou  # slow to import

        right = match(found, truth)[:, 0] > 0
        self.add_predictions(found.labels, found.values, right)
        self.truths += np.bincount(truth.labels, minlength=len(self.truths))
        ious = box_iou(
            *(torch.as_tensor(x.boxes).double() for x in (found, truth))
        ).numpy()
        missed, pairs = np.ones(len(truth.labels), bool), Counter[tuple[int, int]]()
        # Right detections take their objects first.
        for row in np.lexsort((-found.values, ~right)):
            if float(found.values[row]) < threshold:
                continue
            label = int(found.labels[row])
            overlaps = ious[row] * missed * ((truth.labels == label) == right[row])
            if overlaps.max(initial=0) > _MIN_IOU:
                missed[best := overlaps.argmax()] = False
                pairs[int(truth.labels[best]), label] += 1
            else:
                pairs[NOTHING, label] += 1
        pairs.update((label, NOTHING) for label in truth.labels[missed].tolist())
        self.confusions += pairs
        return pairs

    def _from_threshold(self) -> np.ndarray:
        """Return `counts` summed over all confidences from each threshold on."""
        return self.counts[..., ::-1].cumsum(-1)[..., ::-1]

    def curve(self, label: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the recall and precision of a class at each threshold, in percent."""
        wrong, right = self.counts[:, label, ::-1].cumsum(-1)
        wrong, right = wrong[wrong + right > 0], right[wrong + right > 0]
        return 100 * right / max(1, int(self.truths[label])), 100 * right / (
            wrong + right
        )

    def best_threshold(self) -> float:
        """Return the confidence threshold with the best F1 over all classes."""
        wrong, right = self._from_threshold().sum(1)
        f1 = 2 * right / (wrong + right + self.truths.sum()).clip(1)
        return float(_THRESHOLDS[pick_best(f1.tolist())])

    def at_threshold(self, threshold: float) -> np.ndarray:
        """Return (2, C) numbers of predictions from `threshold` on: all, and right."""
        wrong, right = self._from_threshold()[..., _THRESHOLDS.searchsorted(threshold)]
        return np.stack([wrong + right, right])

    def from_confusions(self) -> np.ndarray:
        """Like `at_threshold`, but for the predictions in `confusions`."""
        counts = np.zeros((2, len(self.truths)), np.int64)
        for (true, predicted), count in self.confusions.items():
            if predicted != NOTHING:
                counts[:, predicted] += count, count * (true == predicted)
        return counts


def percent(part: Any, whole: Any) -> float | None:
    """Return `part` as a percentage of `whole`, or None if that is 0."""
    return 100 * int(part) / int(whole) if whole else None
