"""The hook that warns when the embeddings collapse. It needs no labels."""

import math
from collections import defaultdict
from statistics import fmean
from typing import Any

import torch
from mmengine.dist import get_world_size
from mmengine.hooks import Hook
from torch import Tensor

from selfsup.engine.runner import SelfSupRunner
from selfsup.errors import check_count
from selfsup.metrics.collapse import signs_of_collapse
from selfsup.metrics.rank import participation_ratio
from selfsup.ops.collectives import gather_batch
from selfsup.ops.objectives import spread
from selfsup.registry import HOOKS

_MAX_ROWS = 256  # Embeddings to measure, from the global batch.
_MIN_ROWS_FOR_RANK = 16  # Fewer embeddings give no useful estimate of the rank.
_MEASUREMENTS_PER_WINDOW = 5
# An untrained network's embeddings may be nearly equal, so the first steps of a run
# raise no warning.
_MIN_GRACE_STEPS = 500
_MAX_GRACE_FRACTION = 0.1


@HOOKS.register_module()
class CollapseHook(Hook):
    """Warns when the embeddings of the encoder branch collapse, for any method.

    The warning is repeated each time the step count doubles, and at the end of the run.

    Args:
        interval: The steps between two checks. Each check averages the measurements in
            that window.
    """

    priority = 'LOW'

    def __init__(self, interval: int = 50) -> None:
        check_count('interval', interval, minimum=_MEASUREMENTS_PER_WINDOW)
        self.interval = interval
        self._window: dict[str, list[float]] = defaultdict(list)
        self._pending: tuple[Tensor, int, dict[str, float]] | None = None
        self._signs: list[str] = []
        self._warned_at = 0

    def before_train(self, runner: SelfSupRunner) -> None:
        runner.algorithm.start_watching()
        start = runner.setup.plan.progress(0)
        warmup = runner.setup.optim_wrapper.schedules.lr.warmup_steps(start)
        self._grace_steps = min(
            max(warmup, _MIN_GRACE_STEPS), _MAX_GRACE_FRACTION * start.total
        )

    def after_train_iter(
        self, runner: SelfSupRunner, batch_idx: int, data_batch: Any, outputs: Any
    ) -> None:
        watched, step = runner.algorithm.watched(), runner.iter + 1
        if not watched and step == self.interval:
            runner.logger.warning(
                'The collapse alarm has nothing to watch, because the algorithm does '
                'not compute a pooled feature with its encoder branch. Call '
                'self.watch(...) in its loss.'
            )
        self._collect()
        due = (step + 1) % (self.interval // _MEASUREMENTS_PER_WINDOW) == 0
        if watched and due and not runner.train_loop.skips_in_a_row:
            rows = watched[0].embeddings[: math.ceil(_MAX_ROWS / get_world_size())]
            self._measure(gather_batch(rows), outputs)
        if step % self.interval == 0 and self._window:
            means = {key: fmean(values) for key, values in self._window.items()}
            self._window.clear()
            if 'embedding_rank' in means:
                runner.visualizer.add_scalar(
                    'embedding_rank', means['embedding_rank'], step
                )
                if runner.algorithm.expects_low_rank:
                    del means['embedding_rank']
            if step >= self._grace_steps:
                self._update_signs(runner, signs_of_collapse(means), step)

    def _measure(self, rows: Tensor, outputs: dict[str, float]) -> None:
        measures = [spread(rows, over_ranks=False), participation_ratio(rows)]
        # An asynchronous copy. It is complete once the next step has synchronised.
        on_host = torch.stack(measures).to('cpu', non_blocking=True)
        self._pending = on_host, len(rows), outputs

    def _collect(self) -> None:
        """Add the previous step's measurement, if any, to the window."""
        if self._pending is None:
            return
        (measures, rows, outputs), self._pending = self._pending, None
        embedding_spread, rank = measures.numpy().tolist()
        self._window['spread'].append(embedding_spread)
        if rows >= _MIN_ROWS_FOR_RANK:
            self._window['embedding_rank'].append(rank)
            if 'prototypes_used' in outputs:
                self._window['prototypes_used'].append(outputs['prototypes_used'])

    def _update_signs(self, runner: SelfSupRunner, signs: list[str], step: int) -> None:
        if self._signs and not signs:
            runner.logger.warning(f'The collapse has passed, as of step {step:,}.')
        self._signs = signs
        if signs and step >= 2 * self._warned_at:
            self._warned_at = step
            self._warn(runner, f'at step {step:,}')

    def before_save_checkpoint(self, runner: SelfSupRunner, checkpoint: dict) -> None:
        checkpoint['collapse'] = self._signs
        checkpoint['expects_low_rank'] = runner.algorithm.expects_low_rank

    def after_load_checkpoint(self, runner: SelfSupRunner, checkpoint: dict) -> None:
        self._signs = checkpoint.get('collapse', [])

    def after_train(self, runner: SelfSupRunner) -> None:
        if self._signs:
            self._warn(runner, 'at the end of the run')

    def _warn(self, runner: SelfSupRunner, when: str) -> None:
        if runner.rank == 0:
            runner.logger.warning(
                f'COLLAPSE {when}: {"; ".join(self._signs)}. The loss may look good, '
                'but the encoder gives most images nearly the same embedding. '
                f'{runner.algorithm.against_collapse}'
                'Check views.jpg for blank or identical views, and try a lower '
                'learning rate or a larger batch.'
            )
