"""Classification metrics, in percent.

Labels are (N,) class indices, or (N, C) for multi-label data, with 1 for present, 0 for
absent and −1 for ignored.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

Scores = dict[str, float]
SINGLE_LABEL_METRICS = ('top1', 'top5', 'mean_per_class')
MULTI_LABEL_METRICS = ('mAP', 'mAP_11_points')


def predict(logits: Tensor, multi_label: bool = False) -> Tensor:
    """Reduce (..., C) logits to the predictions that `score` needs.

    Returns:
        The logits themselves if `multi_label`, otherwise the indices of the top five
            classes, best first.
    """
    if multi_label:
        return logits
    # A stable sort breaks ties in the same way on every device.
    return logits.argsort(dim=-1, descending=True, stable=True)[..., :5].clone()


def score(predictions: Tensor, labels: Tensor) -> Scores:
    """Score the output of `predict` against the labels.

    Returns:
        `mAP` and `mAP_11_points` for multi-label data, otherwise `top1`, `top5` and
            `mean_per_class`.
    """
    if labels.ndim == 2:
        means = np.mean(list(class_precisions(predictions, labels).values()), 0)
        return dict(zip(MULTI_LABEL_METRICS, means.tolist(), strict=True))
    hits = predictions == labels[:, None]
    counts = labels.bincount()
    recalls = (labels.bincount(hits[:, 0].double()) / counts)[counts > 0]
    return {
        **{f'top{n}': 100 * int(hits[:, :n].sum()) / len(hits) for n in (1, 5)},
        'mean_per_class': 100 * float(recalls.mean()),
    }


def class_precisions(confidences: Tensor, labels: Tensor) -> dict[int, list[float]]:
    """Return the AP and VOC 2007's 11-point AP of each class that is present.

    Both arguments are (N, C).
    """
    from sklearn.metrics import precision_recall_curve  # slow to import

    scores = {}
    for index in (labels == 1).any(0).nonzero()[:, 0].tolist():
        counted = labels[:, index] >= 0
        precision, recall, _ = precision_recall_curve(
            labels[counted, index], confidences[counted, index]
        )
        # The last point is the threshold at which nothing is predicted.
        area = float(-np.diff(recall) @ precision[:-1])
        scores[index] = [
            100 * area,
            100 * eleven_point_mean(precision[:-1], recall[:-1]),
        ]
    return scores


def eleven_point_mean(precision: np.ndarray, recall: np.ndarray) -> float:
    """Return the mean over r = 0, 0.1, …, 1 of the best precision at recall ≥ r."""
    # Use n / 10: in floating point, 3 * 0.1 is above a recall of exactly 0.3.
    return float(
        np.mean([precision[recall >= n / 10].max(initial=0) for n in range(11)])
    )


def pick_best(values: Sequence[float]) -> int:
    """Return the index of the highest value, or the middle index if several tie.

    On a small validation set, a range of a hyperparameter sweep often ties, and the
    ends of that range are the riskiest choices.
    """
    tied = torch.tensor(values, dtype=torch.float64).eq(max(values)).nonzero()
    return int(tied[len(tied) // 2])
