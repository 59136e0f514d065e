"""`eval lowshot`: MSN's protocol for classification with few labels."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from selfsup.datasets import ImageSource
from selfsup.datasets.sources.subset import Subset
from selfsup.datasets.splits import Amount, SplitFiles, count_of, draw, draw_labelled
from selfsup.errors import UserError, check_count, check_range
from selfsup.evaluation.protocols.base import Protocol, Result, Task, as_list, labels_of
from selfsup.evaluation.protocols.logistic import Labelled, Regression
from selfsup.evaluation.protocols.supervised import check_can_choose
from selfsup.metrics.classification import SINGLE_LABEL_METRICS
from selfsup.metrics.logistic import Fit
from selfsup.registry import PROTOCOLS

_Splits = dict[str, list[np.ndarray]]


@PROTOCOLS.register_module('lowshot')
@dataclass
class LowShot(Regression, Protocol):
    """Logistic regression on a few images per class, averaged over random splits.

    Attributes:
        shots: Numbers of images per class, or percentages such as '1%'. The default is
            1, 2 and 5, plus 1% if that is more images than 5 per class.
        splits: The number of random splits for each value of `shots`.
        split_files: Files that each list the images of one split, used instead of
            `shots`. Splits of the same size are averaged together.
        max_holdout: The number of training images sampled to select `l2`. Each split's
            own images are excluded from this sample.
        mask_ratio: The fraction of patches to mask in the labelled images.
    """

    l2: float | Sequence[float] = (0.00025, 0.0025, 0.025, 0.075, 0.25, 2.5)
    before_norm: bool = True
    normalize: bool = True
    intercept: bool = False
    max_iter: int = 300
    shots: Amount | Sequence[Amount] | None = None
    splits: int = 3
    split_files: str | Sequence[str] = ()
    max_holdout: int = 5000
    mask_ratio: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count('splits', self.splits)
        check_count('max_holdout', self.max_holdout)
        check_range('mask_ratio', self.mask_ratio, 0, 0.99)
        if not as_list(self.shots):
            raise UserError('shots needs at least one value.')

    def draw(self, train: ImageSource, amount: Amount, seed: object) -> np.ndarray:
        """Return the indices in `train` of one random split of the given size."""
        return draw_labelled(train, amount, seed)

    def choose_splits(self, task: Task) -> _Splits:
        """Return the splits (index arrays) by amount of labels, smallest first."""
        train = task.train
        splits: _Splits = {}
        if self.split_files:
            files = SplitFiles(train)
            for file in as_list(self.split_files):
                name = files.size_of(file)
                splits[name] = [*splits.get(name, []), files.read(file)]
        else:
            amounts = as_list([1, 2, 5] if self.shots is None else self.shots)
            if self.shots is None and count_of(train, '1%') > count_of(train, 5):
                amounts.append('1%')
            for amount in amounts:
                seeds = ([task.seed, split] for split in range(self.splits))
                splits[str(amount)] = [self.draw(train, amount, s) for s in seeds]
        return dict(sorted(splits.items(), key=lambda item: len(item[1][0])))

    def _holdout_pool(self, task: Task) -> np.ndarray:
        """Return the indices of the images that select `l2`; empty without a sweep."""
        count = self.max_holdout if len(self.strengths) > 1 else 0
        return draw(task.train, count, task.seed)

    def images_needed(self, task: Task, train: ImageSource) -> np.ndarray:
        task = replace(task, train=train)
        return _union(self._holdout_pool(task), self.choose_splits(task))

    def run(self, task: Task) -> Result:
        splits, pool = self.choose_splits(task), self._holdout_pool(task)
        if len(pool):
            for indices in chain(*splits.values()):
                held_out = Subset(task.train, np.setdiff1d(pool, indices))
                check_can_choose(held_out, self.max_holdout)
        needed = Subset(task.train, _union(pool, splits))
        extract = self.feature_extractor(task)
        unmasked = train_features = self.prepared(extract(needed, self.before_norm))
        if self.mask_ratio:
            masked = extract.masked(
                needed, self.mask_ratio, task.seed, self.before_norm
            )
            train_features = self.prepared(masked)
        test_features = self.prepared(extract(task.test, self.before_norm))

        def select(features: Tensor, indices: np.ndarray) -> Labelled:
            rows: Any = needed.indices.searchsorted(indices)
            return features[rows], labels_of(needed)[rows]

        def score(indices: np.ndarray) -> Result:
            train = select(train_features, indices)
            choice = self.tune(
                train, select(unmasked, np.setdiff1d(pool, indices)), task
            )
            fit = self.fit(train, choice, task)
            return dict(
                self.score_fit(fit, test_features, labels_of(task.test)),
                **choice['chosen'],
                held_out=choice.get('held_out', 0),
                learned_from=len(indices),
                converged=fit.converged,
            )

        shots = self.on_rank0(
            lambda: {
                name: _average_splits(list(map(score, draws)))
                for name, draws in splits.items()
            }
        )
        largest = list(shots.values())[-1]
        return dict({key: largest[key] for key in SINGLE_LABEL_METRICS}, shots=shots)

    def score_fit(self, fit: Fit, features: Tensor, labels: Tensor) -> Result:
        """Return the result entries of one split, given the (N, D) test features."""
        return fit.score(features, labels)

    def summary(self, result: Result) -> str:
        lines = ['top1 in %, as mean ± standard deviation over splits']
        for name, level in result['shots'].items():
            spread = '' if level['top1_std'] is None else f' ± {level["top1_std"]:.2f}'
            amount = f'{name} per class' if name.isdigit() else name
            lines.append(f'  {amount:>14}  {level["top1"]:.2f}{spread}')
        return '\n'.join(lines)


def _union(pool: np.ndarray, splits: _Splits) -> np.ndarray:
    return np.unique(np.concatenate([pool, *chain(*splits.values())]))


def _average_splits(splits: list[Result]) -> Result:
    """Return the mean and standard deviation of each metric over the splits."""
    level: Result = {}
    for key in SINGLE_LABEL_METRICS:
        values = [split[key] for split in splits]
        level[key] = statistics.fmean(values)
        level[f'{key}_std'] = statistics.stdev(values) if len(values) > 1 else None
    return dict(level, splits=splits)
