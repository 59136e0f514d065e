"""Saying in words when a run has collapsed. It needs no labels."""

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

_ROWS, _LEAST_ROWS = 256, 16  # of the global batch; fewer tell no rank
_LOOKS = 5  # in each window
# An untrained network's embeddings may be nearly alike, so the start is not judged.
_MOST_GRACE_SHARE, _LEAST_GRACE_STEPS = 0.1, 500


@HOOKS.register_module()
class CollapseHook(Hook):
    """Watches the encoder branch's embeddings, whatever the method.

    The alarm repeats whenever the run's length has doubled, and at its end.

    Args:
        interval: The steps that one judgement is made over.
    """

    priority = 'LOW'

    def __init__(self, interval: int = 50) -> None:
        check_count('interval', interval, least=_LOOKS)
        self.interval = interval
        self._window: dict[str, list[float]] = defaultdict(list)
        self._last_look: tuple[Tensor, int, dict[str, float]] | None = None
        self._signs: list[str] = []
        self._told_at = 0

    def before_train(self, runner: SelfSupRunner) -> None:
        runner.algorithm.start_watching()
        start = runner.setup.plan.progress(0)
        warmup = start.opening(
            runner.setup.optim_wrapper.schedules.warmup_epochs(start)
        )
        self._grace = min(
            max(warmup, _LEAST_GRACE_STEPS), _MOST_GRACE_SHARE * start.total
        )

    def after_train_iter(
        self, runner: SelfSupRunner, batch_idx: int, data_batch: Any, outputs: Any
    ) -> None:
        watched, step = runner.algorithm.watched(), runner.iter + 1
        if not watched and step == self.interval:
            runner.logger.warning(
                'The collapse alarm has nothing to watch, because the algorithm pools no '
                'feature of its encoder branch. Call self.watch(...) in its loss.'
            )
        self._collect()
        looks = (step + 1) % (self.interval // _LOOKS) == 0
        if watched and looks and not runner.train_loop.skips_in_a_row:
            rows = watched[0].embeddings[: math.ceil(_ROWS / get_world_size())]
            self._look(gather_batch(rows), outputs)
        if step % self.interval == 0 and self._window:
            means = {key: fmean(values) for key, values in self._window.items()}
            self._window.clear()
            if 'embedding_rank' in means:
                runner.visualizer.add_scalar(
                    'embedding_rank', means['embedding_rank'], step
                )
            if step >= self._grace:
                self._judge(runner, signs_of_collapse(means), step)

    def _look(self, rows: Tensor, outputs: dict[str, float]) -> None:
        measures = [spread(rows, over_ranks=False), participation_ratio(rows)]
        # Not waited for: it is complete after the next step's read from the device.
        on_host = torch.stack(measures).to('cpu', non_blocking=True)
        self._last_look = on_host, len(rows), outputs

    def _collect(self) -> None:
        if self._last_look is None:
            return
        (measures, rows, outputs), self._last_look = self._last_look, None
        width, rank = measures.numpy().tolist()
        self._window['spread'].append(width)
        if rows >= _LEAST_ROWS:
            self._window['embedding_rank'].append(rank)
            if 'prototypes_used' in outputs:
                self._window['prototypes_used'].append(outputs['prototypes_used'])

    def _judge(self, runner: SelfSupRunner, signs: list[str], step: int) -> None:
        if self._signs and not signs:
            runner.logger.warning(f'The collapse has passed, as of step {step:,}.')
        self._signs = signs
        if signs and step >= 2 * self._told_at:
            self._told_at = step
            self._tell(runner, f'at step {step:,}')

    def before_save_checkpoint(self, runner: SelfSupRunner, checkpoint: dict) -> None:
        checkpoint['collapse'] = self._signs

    def after_load_checkpoint(self, runner: SelfSupRunner, checkpoint: dict) -> None:
        self._signs = checkpoint.get('collapse', [])

    def after_train(self, runner: SelfSupRunner) -> None:
        if self._signs:
            self._tell(runner, 'at the end of the run')

    def _tell(self, runner: SelfSupRunner, when: str) -> None:
        if runner.rank == 0:
            runner.logger.warning(
                f'COLLAPSE {when}: {"; ".join(self._signs)}. The loss may look good, '
                f'but the encoder tells few images apart. '
                f'{runner.algorithm.against_collapse}'
                'Look at views.jpg for blank or equal views, and try a lower learning '
                'rate or a larger batch.'
            )
