"""`eval linear`: a linear probe on a frozen backbone, with new crops every epoch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.datasets.sources.subset import Subset
from selfsup.engine.plan import limit_batch_size
from selfsup.errors import UserError
from selfsup.evaluation.protocols.base import Result, Task, sweep_values
from selfsup.evaluation.protocols.supervised import choose
from selfsup.evaluation.protocols.training import Training, default
from selfsup.models.algorithms import Classifier
from selfsup.registry import PROTOCOLS


@PROTOCOLS.register_module('linear')
@dataclass
class Linear(Training):
    """Trains one head per value of `lr`. All heads share one backbone forward pass.

    Attributes:
        before_norm: Take the features before the backbone's final norm.
    """

    lr: float | Sequence[float] = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
    head: Mapping[str, Any] = default(dict(type='LinearHead', norm='batch'))
    epochs: float = 20
    weight_decay: float = 0.0
    before_norm: bool = False

    def run(self, task: Task) -> Result:
        if any('lr_mult' in rule for rule in self.param_rules):
            raise UserError(
                'A linear probe has a single learning rate. Set `lr` in place of '
                'lr_mult.'
            )
        rates = sweep_values('lr', self.lr)
        split = self.split_train_val(task, sweeps=len(rates) > 1)
        work_dir, train_indices = self.open_work_dir(task), split.fitted
        probe, best = self._probe(task, train_indices, rates, work_dir), 0
        choice: Result = dict(chosen=dict(lr=rates[0]))
        if len(rates) > 1:
            held_out = Subset(task.train, split.held_out)
            scores = self.score(task, probe, held_out, slice(None))
            values = [each[task.metric] for each in scores]
            best, choice = choose([dict(lr=r) for r in rates], values, len(held_out))
        if self.refits(task, split):
            train_indices = split.labelled
            probe = self._probe(task, train_indices, [rates[best]], work_dir / 'refit')
            best = 0
        # Score only the chosen head, so that the test set cannot affect the choice.
        result = self.finish(
            task, task.encoder, probe.heads[best], work_dir, self.before_norm
        )
        return dict(
            result,
            **choice,
            learned_from=len(train_indices),
            batch_size=limit_batch_size(self.batch_size, len(train_indices)),
        )

    def _probe(
        self, task: Task, indices: np.ndarray, rates: list[float], work_dir: Path
    ) -> Classifier:
        """Train one head per learning rate, on the training images at `indices`."""
        head_rules = [
            dict(name=f'heads.{index}', lr_mult=rate / rates[-1])
            for index, rate in enumerate(rates)
        ]
        options = {
            'model': dict(frozen=True, copies=len(rates), before_norm=self.before_norm),
            'optim_wrapper.optimizer': dict(
                lr=rates[-1], weight_decay=self.weight_decay
            ),
            'optim_wrapper.param_rules': [*self.param_rules, *head_rules],
            'train_cfg.max_epochs': self.epochs,
        }
        return self.train(task, indices, work_dir, task.resume, options)
