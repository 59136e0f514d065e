"""When to save."""

import math
from pathlib import Path

from mmengine.hooks import Hook

from selfsup.checkpoints.work_dir import checkpoint_path, prune
from selfsup.engine.runner import SelfSupRunner
from selfsup.errors import check_count, check_range
from selfsup.registry import HOOKS

_KEPT = 2


@HOOKS.register_module()
class CheckpointHook(Hook):
    """Saves by epoch and by the clock, at the end, and before the run stops early.

    Args:
        interval: Epochs between saves. None saves by the clock alone.
        minutes: The longest time without a save. None saves by epoch alone.
        max_keep_ckpts: Delete older ones once a new one is on disk. None keeps all.
    """

    priority = 'VERY_LOW'

    def __init__(
        self,
        interval: int | None = 1,
        minutes: float | None = 5,
        max_keep_ckpts: int | None = _KEPT,
    ) -> None:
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
        if (before or math.inf) > (now or math.inf):
            self._kept_up_to = checkpoint['step']
            runner.logger.info(
                f'max_keep_ckpts was {before} and is {now}. Earlier checkpoints stay.'
            )

    def before_save_checkpoint(self, runner: SelfSupRunner, checkpoint: dict) -> None:
        checkpoint['kept_up_to'] = self._kept_up_to

    def before_train(self, runner: SelfSupRunner) -> None:
        self._saved_step, self._saved_at = runner.iter, 0.0
        self._saved_updates = runner.train_loop.updates

    def after_train_epoch(self, runner: SelfSupRunner) -> None:
        last = self.is_last_train_iter(runner)
        due = self.interval and self.every_n_epochs(runner, self.interval)
        if last or (due and self._has_news(runner) and _is_sound(runner)):
            self._save(runner, runner.iter + 1, tell=last)

    def between_steps(self, runner: SelfSupRunner) -> None:
        due = runner.train_loop.seconds - self._saved_at >= 60 * self.minutes
        if due and self._has_news(runner) and _is_sound(runner):
            self._save(runner, runner.iter, tell=False)

    def before_stop(self, runner: SelfSupRunner) -> None:
        if self._has_news(runner):
            self._save(runner, runner.iter, tell=True)

    def _has_news(self, runner: SelfSupRunner) -> bool:
        return runner.train_loop.updates > self._saved_updates

    def _save(self, runner: SelfSupRunner, step: int, tell: bool) -> None:
        # Untrained weights must not pass as a result.
        if not runner.train_loop.updates:
            return
        path = checkpoint_path(work_dir := Path(runner.work_dir), step)
        if step != self._saved_step:
            runner.save_checkpoint(path, step)
            self._saved_step, self._saved_at = step, runner.train_loop.seconds
            self._saved_updates = runner.train_loop.updates
            if runner.rank == 0 and _is_sound(runner):
                prune(work_dir, self.max_keep_ckpts, after=self._kept_up_to)
        if tell:
            runner.logger.info(f'Saved {path}')


def _is_sound(runner: SelfSupRunner) -> bool:
    """While steps are being skipped, older checkpoints are worth more than new ones."""
    return runner.train_loop.skips_in_a_row < 2
