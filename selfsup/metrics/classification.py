"""Classification scores, in percent.

Labels are (N,) class numbers, or (N, C) where an image may show several classes: 1 for
present, 0 for absent, and −1 for a case that does not count.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

Scores = dict[str, float]
SINGLE_LABEL_METRICS = ('top1', 'top5', 'mean_per_class')
MULTI_LABEL_METRICS = ('mAP',)


def predict(logits: Tensor, multi_label: bool = False) -> Tensor:
    """Keep what `score` needs of (..., C) logits: all, or the top five classes."""
    if multi_label:
        return logits
    # Stable, so that ties fall the same way on every device.
    return logits.argsort(dim=-1, descending=True, stable=True)[..., :5].clone()


def score(predictions: Tensor, labels: Tensor) -> Scores:
    """Compare the result of `predict` with the labels."""
    if labels.ndim == 2:
        shown = (labels == 1).any(0)
        pairs = zip(predictions.T[shown], labels.T[shown], strict=True)
        each = [eleven_point_precision(p[t >= 0], t[t >= 0]) for p, t in pairs]
        return {'mAP': 100 * float(np.mean(each))}
    hits = predictions == labels[:, None]
    counts = labels.bincount()
    recalls = (labels.bincount(hits[:, 0].double()) / counts)[counts > 0]
    return {
        **{f'top{n}': 100 * int(hits[:, :n].sum()) / len(hits) for n in (1, 5)},
        'mean_per_class': 100 * float(recalls.mean()),
    }


def eleven_point_precision(confidence: Tensor, present: Tensor) -> float:
    """Return VOC 2007's AP of one class."""
    from sklearn.metrics import precision_recall_curve  # slow to import

    precision, recall, _ = precision_recall_curve(present, confidence)
    return eleven_point_mean(precision[:-1], recall[:-1])  # The last predicts nothing.


def eleven_point_mean(precision: np.ndarray, recall: np.ndarray) -> float:
    """Return the mean best precision at recalls ≥ 0, 0.1, …, 1."""
    # Not n · 0.1, which a recall of exactly 0.3 would miss.
    return float(
        np.mean([precision[recall >= n / 10].max(initial=0) for n in range(11)])
    )


def pick_best(values: Sequence[float]) -> int:
    """Return the place of the highest value; of several, the middle one.

    A small held-out set ties over a range of a sweep, whose ends are the riskiest.
    """
    tied = torch.tensor(values, dtype=torch.float64).eq(max(values)).nonzero()
    return int(tied[len(tied) // 2])
