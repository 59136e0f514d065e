"""Showing progress, and recording scalars."""

import logging
import math
import sys
import time
from collections import defaultdict
from datetime import timedelta
from statistics import fmean
from typing import Any

from mmengine.hooks import Hook
from rich.progress import BarColumn, Progress, TextColumn

from selfsup.engine.runner import SelfSupRunner
from selfsup.errors import check_count, check_positive
from selfsup.registry import HOOKS

_RECORDED_ONLY = ('data_time', 'weight_decay')


@HOOKS.register_module()
class LoggerHook(Hook):
    """Logs the means since its last line, and sends them to the visualizer.

    A terminal shows a progress bar in place of the lines, which still go to the file.

    Args:
        interval: The most steps between two lines.
        seconds: Log after this long too, for runs with slow steps.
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
            runner.logger.handlers[0].addFilter(_is_not_progress)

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
        if first:
            self._warm_time = now  # The first step pays for starting and compiling.
        elapsed = now - self._window_time
        due = first or step % self.interval == 0 or elapsed >= self.seconds
        due = due or step == runner.max_iters
        if not (due or self._bar):
            return

        scalars = {key: fmean(values) for key, values in self._window.items()}
        steps = step - self._window_step
        speed = steps * runner.setup.stream.batch_size / elapsed
        waiting = scalars['data_time'] * steps / elapsed
        left = '?'
        if not first:
            pace = (now - self._warm_time) / (step - self._first_step - 1)
            left = str(timedelta(seconds=round(pace * (runner.max_iters - step))))
        where = f'epoch {runner.epoch + 1}/{runner.max_epochs}'
        pace_text = f'{speed:,.1f} img/s  data wait {waiting:.0%}  left {left}'
        if self._bar:
            text = f'{where}  loss {scalars.get("loss", math.nan):.3f}  {pace_text}'
            self._bar.update(self._task, completed=step, description=text)
        if due:
            shown = (
                f'{k} {v:.4g}' for k, v in scalars.items() if k not in _RECORDED_ONLY
            )
            runner.logger.info(
                f'{where}  step {step}/{runner.max_iters}  {pace_text}  '
                + '  '.join(shown),
                extra={'is_progress': True},
            )
            scalars |= dict(
                images_per_s=speed, data_wait=waiting, epoch=runner.epoch + 1
            )
            runner.visualizer.add_scalars(scalars, step=step)
            self._start_window(step)

    def after_run(self, runner: SelfSupRunner) -> None:
        if self._bar:
            self._bar.stop()


def _is_not_progress(record: logging.LogRecord) -> bool:
    return not getattr(record, 'is_progress', False)
