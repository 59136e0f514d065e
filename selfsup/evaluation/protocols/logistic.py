"""`eval logistic`: BYOL's transfer protocol on frozen features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfsup.datasets.sources.subset import Subset
from selfsup.distributed.console import progress_bar
from selfsup.distributed.host_group import on_rank0_with_all_cores
from selfsup.errors import UserError, check_count, check_positive
from selfsup.evaluation.protocols.base import Result, Task, labels_of, sweep_values
from selfsup.evaluation.protocols.supervised import Supervised, choose
from selfsup.metrics.logistic import Fit, Solver, centre_and_normalize
from selfsup.registry import PROTOCOLS

Labelled = tuple[Tensor, Tensor]  # features and labels
# Images × (width + classes). The solver holds about 24 bytes for each.
_MAX_NUMBERS = 10**9


@dataclass
class Regression:
    """The settings of a logistic regression.

    Attributes:
        l2: The weight of ½‖W‖² beside the summed loss, or several to choose from.
        before_norm: Take the feature before the backbone's final norm.
        normalize: Centre each feature by its own mean, and scale it to unit length.
        sweep_iter: `max_iter` for each fit of a sweep, which starts from the last
            and is made in fp32.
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
        if self.normalize and len(features):
            return centre_and_normalize(features)
        return features

    def tune(self, fitted: Labelled, held_out: Labelled, task: Task) -> Result:
        """Choose `l2` on the held-out images."""
        if len(self.strengths) == 1:
            return dict(chosen=dict(l2=self.strengths[0]))
        solver = replace(self.solver, max_iter=self.sweep_iter, dtype=torch.float32)
        fits = solver.path(*fitted, len(task.train.classes), self.strengths)
        shown = progress_bar(fits, 'Choosing l2', len(self.strengths))
        scores = [fit.score(*held_out)[task.metric] for fit in shown]
        candidates = [dict(l2=strength) for strength in self.strengths]
        return choose(candidates, scores, len(held_out[1]))[1]

    def fit(self, known: Labelled, choice: Result, task: Task) -> Fit:
        l2 = [choice['chosen']['l2']]
        return next(self.solver.path(*known, len(task.train.classes), l2))


@PROTOCOLS.register_module('logistic')
@dataclass
class Logistic(Regression, Supervised):
    """Chooses `l2` on held-out training images, then fits all the labelled ones."""

    def run(self, task: Task) -> Result:
        division = self.divide(task, sweeps=len(self.strengths) > 1)
        needed = Subset(task.train, np.union1d(division.labelled, division.held_out))
        width, classes = task.encoder.out_channels, len(task.train.classes)
        if len(needed) * (width + classes) > _MAX_NUMBERS:
            raise UserError(
                f'A regression on {len(needed):,} images of {classes:,} classes would '
                'take days on the CPU. Use linear, or --cfg-options labels=10%.'
            )
        extract = self.features_of(task)
        known, scored = (
            self.prepared(extract(images, self.before_norm))
            for images in (needed, task.test)
        )

        def part(indices: np.ndarray) -> Labelled:
            rows: Any = needed.indices.searchsorted(indices)
            return known[rows], labels_of(needed)[rows]

        def solve() -> Result:
            choice = self.tune(part(division.fitted), part(division.held_out), task)
            fit = self.fit(part(division.labelled), choice, task)
            return dict(
                fit.score(scored, labels_of(task.test)),
                **choice,
                learned_from=len(division.labelled),
                converged=fit.converged,
            )

        return on_rank0_with_all_cores(solve)

    def summary(self, result: Result) -> str:
        stopped = '; the fit stopped at max_iter' * (not result['converged'])
        return super().summary(result) + stopped
