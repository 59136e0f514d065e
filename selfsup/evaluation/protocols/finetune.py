"""`eval finetune`: train all layers, on all labels or on a subset of them."""

import glob
import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.checkpoints.work_dir import newest_checkpoint
from selfsup.datasets import ImageSource
from selfsup.datasets.sources.subset import Subset
from selfsup.distributed.host_group import on_rank0
from selfsup.engine.plan import limit_batch_size
from selfsup.errors import Diverged, UserError, check_count
from selfsup.evaluation.keep_best import KeepBestHook
from selfsup.evaluation.protocols.base import Result, Task, as_list, sweep_values
from selfsup.evaluation.protocols.probe_first import StartFromProbeHook, fit_probe
from selfsup.evaluation.protocols.supervised import TrainValSplit, choose
from selfsup.evaluation.protocols.training import Training, default
from selfsup.metrics.classification import Scores
from selfsup.models import Encoder
from selfsup.models.algorithms import Classifier
from selfsup.models.layers.batch_norm import batch_norms
from selfsup.registry import PROTOCOLS


@PROTOCOLS.register_module('finetune')
@dataclass
class FineTune(Training):
    """Fine-tunes once for each combination of `lr`, `weight_decay` and `epochs`.

    Attributes:
        lr: Defaults to 1e-4 and 1e-3, and also 1e-5 for a backbone without batch norm.
        epochs: The length of a run in epochs, or several lengths to sweep.
        steps: The length of a run in steps. Requires `epochs=None`.
        decay_over_lr: Divide `weight_decay` by `lr`, as BYOL's transfer grid does.
        layer_decay: The factor of layer-wise learning rate decay. 1 turns it off.
        drop_path_rate: For backbones with drop path. Overrides the pretraining value.
        batch_augments: Configs of batch augmentations. Single-label data only.
        bn_by_epoch: Set the batch norm momentum so that the running statistics average
            over a tenth of an epoch, and at least 10 steps, as in BYOL's transfer
            recipe.
        keep_best: Keep the weights that score best on held-out training images during
            the run, instead of the last ones.
        probe_first: Start the head from a logistic regression on the frozen features.
            It does not apply to a head with `norm` or `logit_limit`.
    """

    batch_size: int = 48
    lr: Any = None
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
    keep_best: bool = True
    probe_first: bool = True

    def candidates(self) -> list[dict[str, float]]:
        """Return every combination of the swept settings."""
        if self.epochs is None:
            check_count('steps, if epochs is None,', self.steps)
            length = dict(steps=sweep_values('steps', self.steps or ()))
        elif self.steps is not None:
            raise UserError(
                'Both `epochs` and `steps` are set. Set one of them to None.'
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
            raise UserError(
                'batch_augments need exactly one label per image. Remove them for '
                'multi-label data.'
            )
        if self.lr is None:  # A few steps at 1e-4 destroy DINOv2's features.
            is_robust = batch_norms(task.encoder.backbone)
            self.lr = (1e-4, 1e-3) if is_robust else (1e-5, 1e-4, 1e-3)
        candidates = self.candidates()
        split = self._split(task, sweeps=len(candidates) > 1)
        refits = len(candidates) > 1 and self.refits(task, split)
        held_out = Subset(task.train, split.held_out)
        # A refit has no images to choose an epoch on, so its rivals choose none either.
        monitored = held_out if self.keep_best and not refits else None
        root_dir, train_indices = self.open_work_dir(task), split.fitted
        choice: Result = dict(chosen=candidates[0])
        work_dir, resume = root_dir, task.resume
        self._probe = self._probe_hook(task, Subset(task.train, split.fitted))
        only_loads = len(candidates) > 1 and not refits
        if len(candidates) > 1:
            scores = [
                self._score_candidate(task, split, each, root_dir, monitored)
                for each in candidates
            ]
            choice = choose(candidates, scores, len(held_out))[1]
            if refits:
                train_indices, work_dir = split.labelled, root_dir / 'refit'
            else:  # Resuming a finished run only loads it.
                work_dir, resume = root_dir / _dir_name(choice['chosen']), True
        hook = self._hook(task, monitored)
        tuned = self._finetune(
            task, train_indices, choice['chosen'], work_dir, resume, hook, only_loads
        )
        start = task.encoder
        config = start.config_with_drop_path(self.drop_path_rate)
        parts = config, start.preprocessing, str(root_dir), 'online', start.imports
        encoder = Encoder(tuned.online.backbone, *parts)
        result = self.finish(task, encoder, tuned.heads[0], root_dir)
        return dict(
            result,
            **choice,
            **(hook.result() if hook else {}),
            learned_from=len(train_indices),
            batch_size=limit_batch_size(self.batch_size, len(train_indices)),
            checkpoint=result['model'],
        )

    def _split(self, task: Task, sweeps: bool) -> TrainValSplit:
        """Hold out images for a sweep, or for the best epoch if there are enough."""
        split = self.split_train_val(task, sweeps)
        # With only some of the labels, holding out others would use more than those.
        uses_all = len(split.labelled) == len(task.train)
        if (
            not sweeps
            and self.keep_best
            and uses_all
            and self.holdout
            and not self.refit
        ):
            with suppress(UserError):
                return self.split_train_val(task, sweeps=True)
        return split

    def _probe_hook(self, task: Task, images: ImageSource) -> StartFromProbeHook | None:
        is_linear = (
            self.head.get('type') == 'LinearHead'
            and self.head.get('norm', 'none') == 'none'
            and not self.head.get('logit_limit')
        )
        if not (self.probe_first and is_linear):
            return None
        return StartFromProbeHook(fit_probe(self, task, images))

    def _hook(self, task: Task, held_out: ImageSource | None) -> KeepBestHook | None:
        def measure(runner: Any) -> Scores:
            assert held_out is not None
            return self.score(task, runner.algorithm, held_out, slice(1), False)[0]

        if not held_out:
            return None
        return KeepBestHook(measure, task.metric, len(held_out), bool(self._probe))

    def _score_candidate(
        self,
        task: Task,
        split: TrainValSplit,
        candidate: dict[str, float],
        root_dir: Path,
        monitored: ImageSource | None,
    ) -> float | None:
        """Train one candidate and return its held-out score, or None if it diverged."""
        work_dir, hook = root_dir / _dir_name(candidate), self._hook(task, monitored)
        resume: bool | Path = task.resume
        if resume and len(as_list(self.epochs or self.steps)) == 1:
            resume = on_rank0(lambda: _shorter_run(work_dir, candidate)) or True
        try:
            tuned = self._finetune(
                task, split.fitted, candidate, work_dir, resume, hook
            )
            if hook:
                return hook.best[task.metric]
            held_out = Subset(task.train, split.held_out)
            return self.score(task, tuned, held_out, slice(1))[0][task.metric]
        except Diverged:
            return None

    def _finetune(
        self,
        task: Task,
        indices: np.ndarray,
        candidate: Mapping[str, float],
        work_dir: Path,
        resume: bool | Path,
        hook: KeepBestHook | None,
        quiet: bool = False,
    ) -> Classifier:
        """Fine-tune with one candidate's settings on the images at `indices`."""
        steps_per_epoch = len(indices) // limit_batch_size(
            self.batch_size, len(indices)
        )
        lr, decay = candidate['lr'], candidate['weight_decay']
        decay_divisor = lr if self.decay_over_lr else 1
        backbone = task.encoder.config_with_drop_path(self.drop_path_rate)
        options: dict[str, Any] = {
            'model.backbone': dict(backbone, _delete_=True),
            'model.batch_augments': self.batch_augments,
            'model.bn_momentum': min(10 / steps_per_epoch, 0.1)
            if self.bn_by_epoch
            else None,
            'optim_wrapper.optimizer.lr': lr,
            'optim_wrapper.optimizer.weight_decay': decay / decay_divisor,
            'optim_wrapper.layer_decay': self.layer_decay,
            'train_cfg': dict(
                max_epochs=candidate.get('epochs'), max_iters=candidate.get('steps')
            ),
        }
        if quiet:
            options['log_level'] = 'WARNING'
        return self.train(task, indices, work_dir, resume, options, [self._probe, hook])


def _dir_name(candidate: Mapping[str, float]) -> str:
    return '_'.join(f'{key}{value:g}' for key, value in candidate.items())


def _shorter_run(work_dir: Path, candidate: Mapping[str, float]) -> Path | None:
    """Return the last checkpoint of a shorter run that a new candidate can continue."""
    if newest_checkpoint(work_dir):
        return None
    length = list(candidate.values())[-1]
    stem = work_dir.name.removesuffix(f'{length:g}')
    runs = {}
    for folder in work_dir.parent.glob(f'{glob.escape(stem)}*'):
        with suppress(ValueError):
            runs[float(folder.name.removeprefix(stem))] = newest_checkpoint(folder)
    shorter = [each for each in runs if each < length and runs[each]]
    return runs[max(shorter)] if shorter else None
