"""What the classifiers of a report get wrong: by class, by pair and by image."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from selfsup.datasets import ImageSource
from selfsup.evaluation.report.accuracy import Predictions
from selfsup.transforms import Preprocess
from selfsup.visualization.pictures import encode

_CONFUSIONS, _IMAGES = 10, 12


def class_accuracies(
    images: ImageSource, hits: Sequence[np.ndarray], chosen: int
) -> list[dict[str, Any]]:
    """Return each class's `name`, `images` and top-1 `scores`, the hardest first.

    Args:
        hits: Each encoder's (splits, images) bool array of correct predictions.
        chosen: The index of the encoder that sets the order.
    """
    counts = np.bincount(images.labels)
    right = np.array([np.bincount(images.labels, each.mean(0)) for each in hits])
    rows = [
        dict(
            name=images.classes[n],
            images=counts[n],
            scores=100 * right[:, n] / counts[n],
        )
        for n in np.flatnonzero(counts)
    ]
    return sorted(rows, key=lambda row: row['scores'][chosen])


def confusions(images: ImageSource, predicted: np.ndarray) -> list[dict[str, Any]]:
    """Return the commonest (`truth`, `predicted`) pairs of (splits, images) classes.

    `percent` is the fraction of the true class's images that get the wrong class.
    """
    truth = np.broadcast_to(images.labels, predicted.shape)
    wrong = predicted != truth
    pairs, counts = np.unique(
        [truth[wrong], predicted[wrong]], axis=1, return_counts=True
    )
    percent = 100 * counts / np.bincount(truth.ravel())[pairs[0]]
    return [
        dict(
            truth=images.classes[pairs[0, n]],
            predicted=images.classes[pairs[1, n]],
            percent=percent[n],
        )
        for n in np.argsort(-percent, kind='stable')[:_CONFUSIONS]
    ]


def worst_mistakes(
    images: ImageSource, predictions: Predictions, level: int, view: Preprocess
) -> list[dict[str, Any]]:
    """Return the images that get a wrong class most often and most confidently."""
    classes, confidence, hits = (each[level] for each in predictions)
    severity = np.where(hits, 0, confidence).sum(0)
    cells = []
    for index in np.argsort(-severity, kind='stable')[:_IMAGES].tolist():
        if not len(wrong := classes[~hits[:, index], index]):
            break
        pixels = images.read_reduced(index, view.max_downscale)
        cells.append(
            dict(
                picture=encode(view.thumbnail(pixels)),
                name=images.path(index),
                truth=images.classes[images.labels[index]],
                predicted=images.classes[np.bincount(wrong).argmax()],
            )
        )
    return cells
