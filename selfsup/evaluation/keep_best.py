"""Validate during supervised training, and keep the weights of the best step."""

import math
from collections.abc import Callable
from typing import Any

import torch
from mmengine.hooks import Hook

from selfsup.engine import SelfSupRunner
from selfsup.errors import Diverged

_MAX_POINTS = 10
_TRAINED_PER_VALIDATED = 3  # images, which keeps validation to about a tenth of a run


class KeepBestHook(Hook):
    """Scores held-out images at even intervals, and ends with the best weights.

    Checkpoints hold the curve and those weights, so a resumed run chooses the same.

    Args:
        measure: Returns the scores of the runner's algorithm, on all ranks.
        metric: The score that decides. Of equal ones, the last wins.
        images: The number of held-out images.
        scores_start: Whether the weights before the first step may win too.

    Attributes:
        curve: The `step` and the scores of each validation.
    """

    priority = 'LOW'

    def __init__(
        self,
        measure: Callable[[SelfSupRunner], dict[str, Any]],
        metric: str,
        images: int,
        scores_start: bool = False,
    ) -> None:
        self.scores_start = scores_start
        self.measure, self.metric, self.images = measure, metric, images
        self.curve: list[dict[str, Any]] = []
        self._weights: dict[str, torch.Tensor] = {}

    @property
    def best(self) -> dict[str, Any]:
        """The best point of the curve."""
        return max(reversed(self.curve), key=lambda point: point[self.metric] or 0)

    def _remember_weights(self, runner: SelfSupRunner) -> None:
        state = runner.algorithm.state_dict()
        self._weights = {k: v.to('cpu', copy=True) for k, v in state.items()}

    def before_save_checkpoint(self, runner: SelfSupRunner, checkpoint: dict) -> None:
        is_current = self.curve and self.best['step'] == checkpoint['step']
        weights = {} if is_current else self._weights
        checkpoint['validation'] = dict(curve=self.curve, best_weights=weights)

    def after_load_checkpoint(self, runner: SelfSupRunner, checkpoint: dict) -> None:
        stored = checkpoint.get('validation', dict(curve=[], best_weights={}))
        self.curve = stored['curve']
        self._weights = {k: v.clone() for k, v in stored['best_weights'].items()}
        if self.curve and not self._weights:
            self._remember_weights(runner)

    def before_train(self, runner: SelfSupRunner) -> None:
        if self.scores_start and not runner.iter:
            self._validate(runner, 0)

    def after_train_iter(self, runner: SelfSupRunner, **_: Any) -> None:  # type: ignore[override]
        step, steps = runner.train_loop.finished_steps, runner.max_iters
        batches = self.images / runner.setup.stream.batch_size
        interval = math.ceil(max(steps / _MAX_POINTS, _TRAINED_PER_VALIDATED * batches))
        if step % interval == 0 and steps - step >= interval / 2:
            try:
                self._validate(runner, step)
            except Diverged as error:  # Early BN statistics may overflow in fp16.
                runner.logger.warning(f'No validation after step {step:,}. {error}')
        elif step == steps:
            self._validate(runner, step)

    def _validate(self, runner: SelfSupRunner, step: int) -> None:
        runner.algorithm.eval()
        try:
            with torch.compiler.set_stance('force_eager'):
                scores = self.measure(runner)
        finally:
            runner.algorithm.train()
        self.curve.append(dict(scores, step=step))
        if self.best['step'] == step:
            self._remember_weights(runner)
        value = scores[self.metric] or 0.0
        runner.visualizer.add_scalars({f'val_{self.metric}': value}, step=step)
        runner.logger.info(
            f'Validation after step {step:,}: {self.metric} {value:.1f}% on '
            f'{self.images:,} held-out training images'
        )

    def after_train(self, runner: SelfSupRunner) -> None:
        if not self.curve or self.curve[-1]['step'] != runner.iter:
            self._validate(runner, runner.iter)
        runner.algorithm.load_state_dict(self._weights)

    def result(self) -> dict[str, Any]:
        """Return the entries for the result of the run."""
        about = dict(
            metric=self.metric, images=self.images, best_step=self.best['step']
        )
        return dict(validation=dict(about, curve=self.curve))
