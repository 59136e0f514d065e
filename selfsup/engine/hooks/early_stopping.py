"""MMEngine's early stopping hook, extended to save its state in checkpoints."""

from typing import Any

from mmengine import hooks

from selfsup.engine.runner import SelfSupRunner
from selfsup.errors import UserError, check_choice
from selfsup.registry import HOOKS


@HOOKS.register_module()
class EarlyStoppingHook(hooks.EarlyStoppingHook):
    """Stops the run when a validation metric, such as `knn_top1`, stops improving.

    It takes the options of MMEngine's hook. A resumed run stops at the same step as an
    uninterrupted one. Monitoring a metric that is never computed is an error.
    """

    def before_run(self, runner: SelfSupRunner) -> None:
        if runner.mode != 'train':
            return
        if runner.val_loop is None:
            raise UserError('EarlyStoppingHook needs validation. Pass --val-data.')
        runner.val_loop.check_metric(self.monitor, 'EarlyStoppingHook')

    def after_val_epoch(self, runner: SelfSupRunner, metrics: dict[str, Any]) -> None:
        if runner.mode == 'train' and metrics:
            check_choice('metric for EarlyStoppingHook:', self.monitor, metrics)
            super().after_val_epoch(runner, metrics)

    def before_save_checkpoint(self, runner: SelfSupRunner, checkpoint: dict) -> None:
        state = [self.best_score, self.wait_count, runner.train_loop.stop_training]
        checkpoint.setdefault('early_stopping', {})[self.monitor] = state

    def after_load_checkpoint(self, runner: SelfSupRunner, checkpoint: dict) -> None:
        state = checkpoint.get('early_stopping', {}).get(self.monitor)
        if state and runner.mode == 'train':
            self.best_score, self.wait_count, stopped = state
            runner.train_loop.stop_training |= stopped
