"""A quick score of features, for choosing among a few encoders."""

import statistics

import numpy as np
import torch
from torch import Tensor

from selfsup.metrics.knn import KNN
from selfsup.metrics.logistic import Solver, centre_and_normalize

_SHOTS, _DRAWS, _L2, _NEIGHBOURS = 5, 10, 0.025, 20


def selection_score(features: Tensor, labels: Tensor) -> float:
    """Return the mean of five-shot and of kNN accuracy, in percent.

    Both are means over the classes, and every call draws the same labelled images.

    Args:
        features: (N, D) features.
        labels: (N,) class indices from 0, with at least two images of each class.
    """
    classes, unit = int(labels.max()) + 1, centre_and_normalize(features)
    members = [np.flatnonzero(labels == label) for label in range(classes)]
    solver = Solver(intercept=False, tolerance=1e-3, max_iter=100, dtype=torch.float32)
    generator, few_shot = np.random.default_rng(0), []
    for _ in range(_DRAWS):
        known = torch.zeros(len(labels), dtype=torch.bool)
        for rows in members:
            drawn = generator.permutation(rows)[: min(_SHOTS, len(rows) // 2)]
            known[torch.from_numpy(drawn)] = True
        (fit,) = solver.path(unit[known], labels[known], classes, [_L2])
        few_shot.append(fit.score(unit[~known], labels[~known])['mean_per_class'])
    knn = KNN(min(_NEIGHBOURS, len(labels) - 1)).score(features, labels)
    return (statistics.fmean(few_shot) + knn['mean_per_class']) / 2
