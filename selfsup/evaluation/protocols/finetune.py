"""`eval finetune`: all layers learn, from all labels or a few."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.checkpoints.work_dir import newest_checkpoint
from selfsup.datasets.sources.subset import Subset
from selfsup.engine.plan import limit_batch_size
from selfsup.errors import Diverged, UserError, check_count
from selfsup.evaluation.protocols.base import Result, Task, sweep_values
from selfsup.evaluation.protocols.supervised import TrainValSplit, choose
from selfsup.evaluation.protocols.training import Training, default
from selfsup.models.algorithms import Classifier
from selfsup.registry import PROTOCOLS


@PROTOCOLS.register_module('finetune')
@dataclass
class FineTune(Training):
    """Makes one run for each combination of `lr`, `weight_decay` and `epochs`.

    Attributes:
        steps: The length of a run, where `epochs` is None.
        decay_over_lr: Divide `weight_decay` by the rate, as BYOL's transfer grid does.
        drop_path_rate: For a backbone that has one. It replaces pretraining's.
        bn_by_epoch: Let BN's statistics follow a tenth of an epoch, and 10 steps at
            least, as in BYOL's transfer recipe.
    """

    batch_size: int = 48
    lr: float | Sequence[float] = (1e-4, 1e-3)
    optimizer: Mapping[str, Any] = default(dict(type='AdamW'))
    auto_scale_lr: Mapping[str, Any] = default(dict(rule='sqrt', base_batch_size=48))
    schedule: Mapping[str, Any] = default(dict(warmup_share=0.1, end=0))
    param_rules: Sequence[Mapping[str, Any]] = default(
        [dict(max_ndim=1, decay_mult=0), dict(name='heads', lr_mult=10)]
    )
    epochs: float | Sequence[float] | None = 10
    steps: int | None = None
    weight_decay: float | Sequence[float] = 0.05
    decay_over_lr: bool = False
    layer_decay: float = 1.0
    drop_path_rate: float = 0.0
    batch_augments: Sequence[Mapping[str, Any]] = ()
    bn_by_epoch: bool = False

    def candidates(self) -> list[dict[str, float]]:
        if self.epochs is None:
            check_count('steps, if epochs is None,', self.steps)
            length = dict(steps=sweep_values('steps', self.steps or ()))
        elif self.steps is not None:
            raise UserError(
                'Give the length as `epochs` or `steps`, and the other as None.'
            )
        else:
            length = dict(epochs=sweep_values('epochs', self.epochs))
        axes = dict(
            lr=sweep_values('lr', self.lr),
            weight_decay=sweep_values('weight_decay', self.weight_decay, zero=True),
            **length,
        )
        grid = itertools.product(*axes.values())
        return [dict(zip(axes, point, strict=True)) for point in grid]

    def run(self, task: Task) -> Result:
        if self.batch_augments and task.train.labels.ndim == 2:
            raise UserError('batch_augments need one label for each image.')
        candidates = self.candidates()
        division = self.divide(task, sweeps=len(candidates) > 1)
        home, learned = self.open_work_dir(task), division.fitted
        choice: Result = dict(chosen=candidates[0])
        work_dir, resume = home, task.resume
        if len(candidates) > 1:
            scores = [self._try(task, division, each, home) for each in candidates]
            choice = choose(candidates, scores, len(division.held_out))[1]
            if self.refits(task, division):
                learned, work_dir = division.labelled, home / 'refit'
            else:  # Resuming a finished run only loads it.
                work_dir, resume = home / _name(choice['chosen']), True
        tuned = self._tune(task, learned, choice['chosen'], work_dir, resume)
        (result,) = self.score(task, tuned, task.test, slice(1))
        return dict(
            result,
            **choice,
            learned_from=len(learned),
            batch_size=limit_batch_size(self.batch_size, len(learned)),
            work_dir=str(home),
            checkpoint=str(newest_checkpoint(work_dir)),
        )

    def _try(
        self,
        task: Task,
        division: TrainValSplit,
        candidate: dict[str, float],
        home: Path,
    ) -> float | None:
        work_dir = home / _name(candidate)
        held_out = Subset(task.train, division.held_out)
        try:
            tuned = self._tune(task, division.fitted, candidate, work_dir, task.resume)
            return self.score(task, tuned, held_out, slice(1))[0][task.metric]
        except Diverged:
            return None

    def _tune(
        self,
        task: Task,
        indices: np.ndarray,
        candidate: Mapping[str, float],
        work_dir: Path,
        resume: bool,
    ) -> Classifier:
        per_epoch = len(indices) // limit_batch_size(self.batch_size, len(indices))
        lr, decay = candidate['lr'], candidate['weight_decay']
        backbone = task.encoder.config_with(self.drop_path_rate)
        options = {
            'model.backbone': dict(backbone, _delete_=True),
            'model.batch_augments': self.batch_augments,
            'model.bn_momentum': min(10 / per_epoch, 0.1) if self.bn_by_epoch else None,
            'optim_wrapper.optimizer.lr': lr,
            'optim_wrapper.optimizer.weight_decay': decay / lr**self.decay_over_lr,
            'optim_wrapper.layer_decay': self.layer_decay,
            'train_cfg': dict(
                max_epochs=candidate.get('epochs'), max_iters=candidate.get('steps')
            ),
        }
        return self.train(task, indices, work_dir, resume, options)


def _name(candidate: Mapping[str, float]) -> str:
    return '_'.join(f'{key}{value:g}' for key, value in candidate.items())
