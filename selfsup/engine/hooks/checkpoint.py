"""The hook that saves checkpoints and deletes old ones."""

import glob
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine import hooks
from mmengine.hooks import Hook

from selfsup.checkpoints.work_dir import checkpoint_path, prune
from selfsup.engine.best_checkpoint import BestCheckpoint
from selfsup.engine.runner import SelfSupRunner
from selfsup.errors import UserError, check_choice, check_count, check_range
from selfsup.registry import HOOKS

_DEFAULT_MAX_KEEP = 2


@HOOKS.register_module()
class CheckpointHook(Hook):
    """Saves checkpoints by epoch, by time, at the end, and before an early stop.

    Args:
        interval: The epochs between saves. With None or -1, only `minutes` applies.
        minutes: The longest time between saves. With None, only `interval` applies.
        max_keep_ckpts: How many checkpoints to keep. Older ones are deleted after a new
            one is on disk. None or -1 keeps all.
        by_epoch: If False, `interval` counts steps.
        save_best: One or more validation metrics, or 'auto' for `knn_top1`. The best
            checkpoint for each is kept as `best_<metric>_epoch_<N>.pth`.
        rule: 'greater' or 'less' for each metric. By default it is inferred from the
            metric's name.
        save_last: Must be True, because a run always saves its result.
    """

    priority = 'VERY_LOW'

    def __init__(
        self,
        interval: int | None = 1,
        minutes: float | None = 5,
        max_keep_ckpts: int | None = _DEFAULT_MAX_KEEP,
        by_epoch: bool = True,
        save_best: str | Sequence[str] | None = None,
        rule: str | Sequence[str] | None = None,
        save_last: bool = True,
    ) -> None:
        if not save_last:
            raise UserError(
                'save_last=False is not supported: the final weights would be lost. '
                'Remove the option.'
            )
        interval, max_keep_ckpts = (
            None if n == -1 else n for n in (interval, max_keep_ckpts)
        )
        self.by_epoch, self._rules = by_epoch, _infer_rules(save_best, rule)
        self._best: dict[str, BestCheckpoint] = {}
        self.minutes = math.inf if minutes is None else minutes
        check_range('minutes', self.minutes, 0, math.inf)
        if interval is not None:
            check_count('interval', interval)
        if max_keep_ckpts is not None:
            check_count('max_keep_ckpts', max_keep_ckpts)
        self.interval, self.max_keep_ckpts = interval, max_keep_ckpts
        # Checkpoints up to this step are never deleted: an earlier launch saved them
        # with a larger `max_keep_ckpts`.
        self._kept_up_to = 0

    def after_load_checkpoint(self, runner: SelfSupRunner, checkpoint: dict) -> None:
        self._kept_up_to = checkpoint.get('kept_up_to', 0)
        hook = checkpoint['config']['default_hooks'].get('checkpoint') or {}
        before = (hook | checkpoint).get('max_keep_ckpts', _DEFAULT_MAX_KEEP)
        now = self.max_keep_ckpts
        old_limit = math.inf if before in (None, -1) else before
        if runner.mode == 'train' and old_limit > (now or math.inf):
            self._kept_up_to = checkpoint['step']
            runner.logger.info(
                f'max_keep_ckpts was {before} and is {now}. Earlier checkpoints are '
                'kept.'
            )

    def before_save_checkpoint(self, runner: SelfSupRunner, checkpoint: dict) -> None:
        checkpoint['kept_up_to'] = self._kept_up_to
        checkpoint['max_keep_ckpts'] = self.max_keep_ckpts

    def before_train(self, runner: SelfSupRunner) -> None:
        self._saved_step, self._saved_at = runner.iter, 0.0
        self._saved_updates = runner.train_loop.updates
        for metric, rule in self._rules.items():
            if runner.val_loop is None:
                raise UserError('save_best needs validation. Pass --val-data.')
            runner.val_loop.check_metric(metric, 'save_best')
            pattern = f'{glob.escape(self._best_prefix(metric))}*.pth'
            self._best[metric] = BestCheckpoint(
                runner, metric, pattern, rule == 'greater'
            )

    def _best_prefix(self, metric: str) -> str:
        unit = 'epoch' if self.by_epoch else 'iter'
        return f'best_{metric.replace("/", "_")}_{unit}_'

    def after_val_epoch(self, runner: SelfSupRunner, metrics: dict[str, Any]) -> None:
        if runner.mode != 'train' or not metrics:
            return
        epochs = math.ceil(runner.iter / len(runner.setup.stream))
        position = epochs if self.by_epoch else runner.iter
        for metric, best in self._best.items():
            check_choice('metric for save_best:', metric, metrics)
            name = f'{self._best_prefix(metric)}{position}.pth'
            best.update(metrics[metric], Path(runner.work_dir, name))

    def after_train_epoch(self, runner: SelfSupRunner) -> None:
        last = self.is_last_train_iter(runner)
        due = (
            self.by_epoch
            and self.interval
            and self.every_n_epochs(runner, self.interval)
        )
        if last or (due and self._has_new_updates(runner) and _is_healthy(runner)):
            self._save(runner, announce=last)

    def between_steps(self, runner: SelfSupRunner) -> None:
        due = runner.train_loop.seconds - self._saved_at >= 60 * self.minutes
        if self.interval and not self.by_epoch:
            due = due or runner.iter % self.interval == 0
        if due and self._has_new_updates(runner) and _is_healthy(runner):
            self._save(runner, announce=False)

    def before_stop(self, runner: SelfSupRunner) -> None:
        if self._has_new_updates(runner):
            self._save(runner, announce=True)

    def _has_new_updates(self, runner: SelfSupRunner) -> bool:
        return runner.train_loop.updates > self._saved_updates

    def _save(self, runner: SelfSupRunner, announce: bool) -> None:
        # Never save untrained weights, which could be mistaken for a result.
        if not runner.train_loop.updates:
            return
        step = runner.train_loop.finished_steps
        path = checkpoint_path(work_dir := Path(runner.work_dir), step)
        if step != self._saved_step:
            runner.save_checkpoint(path)
            self._saved_step, self._saved_at = step, runner.train_loop.seconds
            self._saved_updates = runner.train_loop.updates
            if runner.rank == 0 and _is_healthy(runner):
                prune(work_dir, self.max_keep_ckpts, after=self._kept_up_to)
        if announce:
            runner.logger.info(f'Saved {path}')


def _infer_rules(save_best: Any, rule: Any) -> dict[str, str]:
    """Return 'greater' or 'less' for each metric, using MMEngine's inference."""
    metrics = [save_best] if isinstance(save_best, str) else list(save_best or ())
    metrics = ['knn_top1' if name == 'auto' else name for name in metrics]
    if not metrics:
        return {}
    mmengine_hook = hooks.CheckpointHook(save_best=metrics, rule=rule)
    return dict(zip(metrics, mmengine_hook.rules, strict=True))


def _is_healthy(runner: SelfSupRunner) -> bool:
    """Return False after two or more skipped steps in a row.

    The run may then be diverging, so older checkpoints are worth more than new ones.
    """
    return runner.train_loop.skips_in_a_row < 2
