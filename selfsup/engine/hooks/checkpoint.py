"""When to save."""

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

_KEPT = 2


@HOOKS.register_module()
class CheckpointHook(Hook):
    """Saves by epoch and by the clock, at the end, and before the run stops early.

    Args:
        interval: Epochs between saves. None or -1 saves only by the clock.
        minutes: The longest time without a save. None saves by epoch alone.
        max_keep_ckpts: Delete older ones once a new one is on disk. None or -1 keeps
            all.
        by_epoch: If False, `interval` counts steps.
        save_best: One or more validation metrics, or 'auto' for `knn_top1`. The best
            checkpoint by each is kept as `best_<metric>_epoch_<N>.pth`.
        rule: 'greater' or 'less' for each, where the metric's name does not tell.
        save_last: Must be True: a run always saves its result.
    """

    priority = 'VERY_LOW'

    def __init__(
        self,
        interval: int | None = 1,
        minutes: float | None = 5,
        max_keep_ckpts: int | None = _KEPT,
        by_epoch: bool = True,
        save_best: str | Sequence[str] | None = None,
        rule: str | Sequence[str] | None = None,
        save_last: bool = True,
    ) -> None:
        if not save_last:
            raise UserError('save_last=False is not supported: the run would be lost.')
        interval, max_keep_ckpts = (
            None if n == -1 else n for n in (interval, max_keep_ckpts)
        )
        self.by_epoch, self._rules = by_epoch, _rules_of(save_best, rule)
        self._best: dict[str, BestCheckpoint] = {}
        self.minutes = math.inf if minutes is None else minutes
        check_range('minutes', self.minutes, 0, math.inf)
        for name, count in dict(
            interval=interval, max_keep_ckpts=max_keep_ckpts
        ).items():
            check_count(name, 1 if count is None else count)
        self.interval, self.max_keep_ckpts = interval, max_keep_ckpts
        self._kept_up_to = 0  # An earlier start chose to keep the steps up to this one.

    def after_load_checkpoint(self, runner: SelfSupRunner, checkpoint: dict) -> None:
        self._kept_up_to = checkpoint.get('kept_up_to', 0)
        hook = checkpoint['config']['default_hooks'].get('checkpoint') or {}
        before, now = hook.get('max_keep_ckpts', _KEPT), self.max_keep_ckpts
        if runner.mode == 'train' and (math.inf if before in (None, -1) else before) > (
            now or math.inf
        ):
            self._kept_up_to = checkpoint['step']
            runner.logger.info(
                f'max_keep_ckpts was {before} and is {now}. Earlier checkpoints stay.'
            )

    def before_save_checkpoint(self, runner: SelfSupRunner, checkpoint: dict) -> None:
        checkpoint['kept_up_to'] = self._kept_up_to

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
        return (
            f'best_{metric.replace("/", "_")}_{"epoch" if self.by_epoch else "iter"}_'
        )

    def after_val_epoch(self, runner: SelfSupRunner, metrics: dict[str, Any]) -> None:
        if runner.mode != 'train' or not metrics:
            return
        epochs = math.ceil(runner.iter / len(runner.setup.stream))
        for metric, best in self._best.items():
            check_choice('metric for save_best:', metric, metrics)
            name = f'{self._best_prefix(metric)}{epochs if self.by_epoch else runner.iter}.pth'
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
        # Untrained weights must not pass as a result.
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


def _rules_of(save_best: Any, rule: Any) -> dict[str, str]:
    """Return 'greater' or 'less' for each metric, inferred as MMEngine infers it."""
    metrics = [save_best] if isinstance(save_best, str) else list(save_best or ())
    metrics = ['knn_top1' if name == 'auto' else name for name in metrics]
    if not metrics:
        return {}
    stock = hooks.CheckpointHook(save_best=metrics, rule=rule)
    return dict(zip(metrics, stock.rules, strict=True))


def _is_healthy(runner: SelfSupRunner) -> bool:
    """While steps are being skipped, older checkpoints are worth more than new ones."""
    return runner.train_loop.skips_in_a_row < 2
