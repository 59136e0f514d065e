"""`eval logistic`: logistic regression on frozen features, as in BYOL's transfer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfsup.datasets.sources.subset import Subset
from selfsup.distributed.console import progress_bar
from selfsup.engine.features import ExtractionOptions
from selfsup.errors import UserError, check_count, check_positive
from selfsup.evaluation.protocols.base import Result, Task, labels_of, sweep_values
from selfsup.evaluation.protocols.classifier_scores import score_classifier
from selfsup.evaluation.protocols.supervised import Supervised, choose
from selfsup.metrics.logistic import Fit, Solver, centre_and_normalize
from selfsup.registry import PROTOCOLS

Labelled = tuple[Tensor, Tensor]  # (N, D) features and their labels
# The limit on images × (feature width + classes). Each takes about 24 solver bytes.
_MAX_ELEMENTS = 10**9


@dataclass
class Regression:
    """The settings of a logistic regression, and methods to tune and fit it.

    Attributes:
        l2: The weight of ½‖W‖², added to the summed loss, or several values to sweep.
        before_norm: Take the features before the backbone's final norm.
        normalize: Subtract each feature vector's own mean, and scale it to unit length.
        intercept: Whether to fit a bias.
        tolerance: The solver's convergence tolerance.
        max_iter: The maximum number of solver iterations in the final fit.
        sweep_iter: The same for each fit of a sweep. These fits run in fp32, and each
            starts from the previous solution.
    """

    l2: float | Sequence[float] = tuple(np.logspace(-6, 5, 45).tolist())
    before_norm: bool = False
    normalize: bool = False
    intercept: bool = True
    tolerance: float = 1e-8
    max_iter: int = 1000
    sweep_iter: int = 100

    def __post_init__(self) -> None:
        check_positive('tolerance', self.tolerance)
        check_count('max_iter', self.max_iter)
        check_count('sweep_iter', self.sweep_iter)
        self.strengths = sweep_values('l2', self.l2)[::-1]
        self.solver = Solver(self.intercept, self.tolerance, self.max_iter)

    def prepared(self, features: Tensor) -> Tensor:
        """Return the (N, D) features, centred and normalised if `normalize` is set."""
        if self.normalize and len(features):
            return centre_and_normalize(features)
        return features

    def tune(self, train: Labelled, held_out: Labelled, task: Task) -> Result:
        """Fit each `l2` on `train` and select the best one on `held_out`.

        Returns:
            The result entries for the selection. The value is at `['chosen']['l2']`.
        """
        if len(self.strengths) == 1:
            return dict(chosen=dict(l2=self.strengths[0]))
        solver = replace(self.solver, max_iter=self.sweep_iter, dtype=torch.float32)
        fits = solver.path(*train, len(task.train.classes), self.strengths)
        progress = progress_bar(fits, 'Choosing l2', len(self.strengths))
        scores = [fit.score(*held_out)[task.metric] for fit in progress]
        candidates = [dict(l2=strength) for strength in self.strengths]
        return choose(candidates, scores, len(held_out[1]))[1]

    def fit(self, train: Labelled, choice: Result, task: Task) -> Fit:
        """Fit the final regression on `train`, with the `l2` that `tune` selected."""
        l2 = [choice['chosen']['l2']]
        return next(self.solver.path(*train, len(task.train.classes), l2))


@PROTOCOLS.register_module('logistic')
@dataclass
class Logistic(Regression, Supervised):
    """Selects `l2` on held-out training images, then refits on all labelled images."""

    def run(self, task: Task) -> Result:
        split = self.split_train_val(task, sweeps=len(self.strengths) > 1)
        needed = Subset(task.train, np.union1d(split.labelled, split.held_out))
        width, classes = task.encoder.out_channels, len(task.train.classes)
        if len(needed) * (width + classes) > _MAX_ELEMENTS:
            raise UserError(
                f'A regression on {len(needed):,} images of {classes:,} classes would '
                'take days on the CPU. Use linear, or --cfg-options labels=10%.'
            )
        extract = self.feature_extractor(task)
        train_features = self.prepared(extract(needed, self.before_norm))

        def select(indices: np.ndarray) -> Labelled:
            rows: Any = needed.indices.searchsorted(indices)
            return train_features[rows], labels_of(needed)[rows]

        def solve() -> tuple[Result, Fit]:
            choice = self.tune(select(split.fitted), select(split.held_out), task)
            return choice, self.fit(select(split.labelled), choice, task)

        choice, fit = self.on_rank0(solve)
        # A LayerNorm as it is initialised subtracts each vector's own mean.
        head = dict(type='LinearHead', norm='layer_l2' if self.normalize else 'none')
        model = self.new_classifier(task, task.encoder, head, self.before_norm)
        model.head.fc.load_state_dict(dict(weight=fit.weight, bias=fit.bias))  # type: ignore[union-attr]
        options = ExtractionOptions(self.batch_size, self.num_workers)
        return dict(
            score_classifier(model, task, options, task.work_dir),
            **choice,
            learned_from=len(split.labelled),
            converged=fit.converged,
        )

    def summary(self, result: Result) -> str:
        suffix = '' if result['converged'] else '; the fit stopped at max_iter'
        return super().summary(result) + suffix
