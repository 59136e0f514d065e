"""The hook that publishes a run's values to MMEngine's message hub for other hooks."""

import time
from collections.abc import Mapping
from typing import Any

from mmengine.hooks import Hook
from mmengine.logging import HistoryBuffer

from selfsup.engine.runner import SelfSupRunner
from selfsup.errors import UserError
from selfsup.registry import HOOKS

# Values kept per scalar. MMEngine's default is a million, which it copies every step.
HISTORY = 1000


@HOOKS.register_module()
class MessageHubHook(Hook):
    """Replaces MMEngine's `RuntimeInfoHook` and `IterTimerHook`.

    Every run has this hook. It never synchronises with the device, and its cost per
    step does not grow with the length of the run.
    """

    priority = 'VERY_HIGH'

    def before_run(self, runner: SelfSupRunner) -> None:
        processor = runner.log_processor
        sizes = [each.get('window_size', 1) for each in processor.custom_cfg]
        for size in (processor.window_size, *sizes):
            if not isinstance(size, int) or size > HISTORY:
                raise UserError(
                    f'log_processor: window_size={size!r} is not supported. Only the '
                    f'last {HISTORY:,} values are kept. Use an integer up to that.'
                )
        info = dict(seed=runner.seed, experiment_name=runner.experiment_name)
        runner.message_hub.update_info_dict(info)

    def before_train(self, runner: SelfSupRunner) -> None:
        runner.message_hub.update_info_dict(
            dict(
                loop_stage='train',
                max_epochs=runner.max_epochs,
                max_iters=runner.max_iters,
                dataset_meta=dict(classes=runner.samples.dataset.classes),
            )
        )
        self.before_train_iter(runner)
        self._first_step = runner.iter
        self._started = self._last_time = time.perf_counter()

    def before_train_iter(self, runner: SelfSupRunner, **step: Any) -> None:
        runner.message_hub.update_info_dict(dict(epoch=runner.epoch, iter=runner.iter))

    def after_train_iter(self, runner: SelfSupRunner, **step: Any) -> None:
        now, done = time.perf_counter(), runner.iter + 1
        _publish(runner, 'train', step['outputs'] | dict(time=now - self._last_time))
        seconds_per_step = (now - self._started) / (done - self._first_step)
        runner.message_hub.update_info(
            'eta', seconds_per_step * (runner.max_iters - done)
        )
        self._last_time = now

    def after_val_epoch(self, runner: SelfSupRunner, metrics: Any = None) -> None:
        _publish(runner, 'val', metrics)

    def after_test_epoch(self, runner: SelfSupRunner, metrics: Any = None) -> None:
        _publish(runner, 'test', metrics)


def _publish(runner: SelfSupRunner, mode: str, values: Mapping[str, Any]) -> None:
    hub = runner.message_hub
    for name, value in values.items():
        key = f'{mode}/{name}'
        if not isinstance(value, int | float):
            hub.update_info(key, value)
            continue
        if key not in hub.log_scalars:
            hub.log_scalars[key] = HistoryBuffer(max_length=HISTORY)
        hub.update_scalar(key, value)
