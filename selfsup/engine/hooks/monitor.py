"""The hook that validates the encoder during training."""

import math
from pathlib import Path
from typing import Any

from mmengine.hooks import Hook

from selfsup.checkpoints.work_dir import BEST
from selfsup.engine.best_checkpoint import BestCheckpoint
from selfsup.engine.runner import SelfSupRunner
from selfsup.engine.val_loop import ValLoop, ValOptions
from selfsup.errors import check_count, construct
from selfsup.registry import HOOKS

# For interval='auto': images to train on per image that a validation embeds.
_TRAINED_PER_EMBEDDED = {'labelled': 2, 'unlabelled': 20}


@HOOKS.register_module()
class MonitorHook(Hook):
    """Runs the `ValLoop` during training, and saves the best kNN result as best.pth.

    It runs after the step's checkpoint is saved, so a failed validation loses no
    training. A resumed run repeats a validation that came after its checkpoint.

    Args:
        interval: The epochs between two validations. 'auto' chooses an interval that
            keeps their cost small.
        by_epoch: If False, `interval` and `begin` count steps.
        begin: The first epoch or step after which to validate.
        options: The fields of `ValOptions`.
    """

    priority = 'LOWEST'

    def __init__(
        self,
        interval: int | str = 'auto',
        by_epoch: bool = True,
        begin: int = 1,
        **options: Any,
    ) -> None:
        if interval != 'auto':
            check_count("interval, unless it is 'auto',", interval)
        check_count('begin', begin, minimum=0)
        self.interval, self.by_epoch, self.begin = interval, by_epoch, begin
        self.options = construct(ValOptions, options, 'options')
        self._validated_step = 0

    def before_run(self, runner: SelfSupRunner) -> None:
        if runner.mode != 'train':
            return
        assert runner.val_loop is not None
        self._loop: ValLoop = runner.val_loop
        embedded, labelled = self._loop.prepare(), self._loop.images is not None
        if self.options.probe:
            self._loop.start_probe()
        self._steps_per_unit = len(runner.setup.stream) if self.by_epoch else 1
        if isinstance(self.interval, int):
            self._interval_steps = self.interval * self._steps_per_unit
        else:
            ratio = _TRAINED_PER_EMBEDDED['labelled' if labelled else 'unlabelled']
            epochs = math.ceil(ratio * embedded / len(runner.samples.dataset))
            self._interval_steps = epochs * len(runner.setup.stream)
        self._best = BestCheckpoint(runner, 'knn_top1', BEST) if labelled else None

    def before_train(self, runner: SelfSupRunner) -> None:
        if self._best and runner.iter == 0:
            # The first point of the curve. It calls no hooks, so it does not count for
            # the best checkpoint or for early stopping.
            self._loop.measure()
        elif runner.iter != self._validated_step:
            self.between_steps(runner)

    def after_train_iter(
        self, runner: SelfSupRunner, batch_idx: int, data_batch: Any, outputs: Any
    ) -> None:
        if self._loop.probe and not runner.train_loop.skips_in_a_row:
            self._loop.probe.learn(data_batch)

    def between_steps(self, runner: SelfSupRunner) -> None:
        step = runner.iter
        due = (
            step % self._interval_steps == 0
            and step >= self.begin * self._steps_per_unit
        )
        if (due or step == runner.max_iters) and runner.train_loop.updates:
            self._loop.run()
            self._validated_step = step

    def after_val_epoch(self, runner: SelfSupRunner, metrics: dict[str, Any]) -> None:
        if runner.mode == 'train' and self._best and metrics:
            self._best.update(metrics['knn_top1'], Path(runner.work_dir, BEST))

    def before_save_checkpoint(self, runner: SelfSupRunner, checkpoint: dict) -> None:
        checkpoint['validated_step'] = self._validated_step
        if runner.val_loop and runner.val_loop.probe:
            checkpoint['online_probe'] = runner.val_loop.probe.state_dict()

    def after_load_checkpoint(self, runner: SelfSupRunner, checkpoint: dict) -> None:
        self._validated_step = checkpoint.get('validated_step', checkpoint['step'])
        if runner.val_loop and runner.val_loop.probe and 'online_probe' in checkpoint:
            runner.val_loop.probe.load_state_dict(checkpoint['online_probe'])
