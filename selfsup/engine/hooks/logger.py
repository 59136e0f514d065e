"""The hook that shows progress and records scalars."""

import math
import sys
import time
from collections import defaultdict
from datetime import timedelta
from statistics import fmean
from typing import Any

from mmengine.hooks import Hook
from rich.progress import BarColumn, Progress, TextColumn

from selfsup.engine.logs import on_console
from selfsup.engine.runner import SelfSupRunner
from selfsup.errors import check_count, check_positive
from selfsup.registry import HOOKS

_NOT_PRINTED = ('data_time', 'weight_decay')


@HOOKS.register_module()
class LoggerHook(Hook):
    """Logs each scalar's mean since the last log line, and sends it to the visualizer.

    In a terminal, a progress bar replaces these lines. Elsewhere the console
    gets only the loss. The log file always gets every scalar.

    Args:
        interval: The maximum number of steps between two log lines.
        seconds: Also log after this many seconds, for runs with slow steps.
    """

    priority = 'BELOW_NORMAL'

    def __init__(self, interval: int = 50, seconds: float = 30.0) -> None:
        check_count('interval', interval)
        check_positive('seconds', seconds)
        self.interval = interval
        self.seconds = seconds
        self._bar: Progress | None = None

    def before_train(self, runner: SelfSupRunner) -> None:
        self._first_step = runner.iter
        self._start_window(runner.iter)
        if runner.rank == 0 and sys.stdout.isatty():
            self._bar = Progress(BarColumn(None), TextColumn('{task.description}'))
            self._task = self._bar.add_task(
                'starting', total=runner.max_iters, completed=runner.iter
            )
            self._bar.start()

    def _start_window(self, step: int) -> None:
        self._window: dict[str, list[float]] = defaultdict(list)
        self._window_step, self._window_time = step, time.perf_counter()

    def after_train_iter(
        self, runner: SelfSupRunner, batch_idx: int, data_batch: Any, outputs: Any
    ) -> None:
        if runner.rank != 0:
            return
        for key, value in outputs.items():
            if math.isfinite(value):
                self._window[key].append(value)
        step, now = runner.iter + 1, time.perf_counter()
        first = step == self._first_step + 1
        if first:  # It includes start-up and compilation, so the ETA leaves it out.
            self._first_step_end = now
        elapsed = now - self._window_time
        due = first or step % self.interval == 0 or elapsed >= self.seconds
        due = due or step == runner.max_iters
        if not (due or self._bar):
            return

        scalars = {key: fmean(values) for key, values in self._window.items()}
        steps = step - self._window_step
        speed = steps * runner.setup.stream.batch_size / elapsed
        data_wait = scalars['data_time'] * steps / elapsed
        eta = ''
        if not first:
            seconds_per_step = (now - self._first_step_end) / (
                step - self._first_step - 1
            )
            eta = str(
                timedelta(seconds=round(seconds_per_step * (runner.max_iters - step)))
            )
        epoch_text = f'epoch {runner.epoch + 1}/{runner.max_epochs}'
        speed_text = f'{speed:,.1f} img/s  data wait {data_wait:.0%}'
        if eta:
            speed_text += f'  left {eta}'
        if self._bar:
            text = (
                f'{epoch_text}  loss {scalars.get("loss", math.nan):.3f}  {speed_text}'
            )
            self._bar.update(self._task, completed=step, description=text)
        if due:
            shown = (
                f'{k} {v:.4g}' for k, v in scalars.items() if k not in _NOT_PRINTED
            )
            line = f'{epoch_text}  step {step}/{runner.max_iters}  {speed_text}'
            short = f'{line}  loss {scalars.get("loss", math.nan):.4g}'
            runner.logger.info(
                '  '.join([line, *shown]), **on_console('' if self._bar else short)
            )
            scalars |= dict(
                images_per_s=speed, data_wait=data_wait, epoch=runner.epoch + 1
            )
            runner.visualizer.add_scalars(scalars, step=step)
            self._start_window(step)

    def after_run(self, runner: SelfSupRunner) -> None:
        if self._bar:
            self._bar.stop()
