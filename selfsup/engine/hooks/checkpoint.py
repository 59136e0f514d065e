"""When to save."""

import math
import time
from pathlib import Path

from mmengine.hooks import Hook

from selfsup.checkpoints.work_dir import checkpoint_path, prune
from selfsup.engine.runner import SelfSupRunner
from selfsup.errors import check_count, check_range
from selfsup.ops.collectives import gather_objects
from selfsup.registry import HOOKS


@HOOKS.register_module()
class CheckpointHook(Hook):
    """Saves every `interval` epochs and at the end.

    Args:
        max_keep_ckpts: Delete older ones once a new one is on disk. None keeps all.
        min_minutes: Pass over a save that would follow the last one sooner than this.
    """

    priority = 'VERY_LOW'

    def __init__(
        self, interval: int = 1, max_keep_ckpts: int | None = 2, min_minutes: float = 0
    ) -> None:
        check_range('min_minutes', min_minutes, 0, math.inf)
        check_count('interval', interval)
        if max_keep_ckpts is not None:
            check_count('max_keep_ckpts', max_keep_ckpts)
        self.interval = interval
        self.max_keep_ckpts = max_keep_ckpts
        self.min_minutes = min_minutes
        self._saved_at = time.monotonic()

    def after_train_epoch(self, runner: SelfSupRunner) -> None:
        last = self.is_last_train_iter(runner)
        if not (last or self.every_n_epochs(runner, self.interval)):
            return
        # Untrained weights must not pass as a result.
        if not runner.train_loop.updates:
            return
        minutes = gather_objects(time.monotonic() - self._saved_at)[0] / 60
        if minutes < self.min_minutes and not last:
            return
        work_dir, step = Path(runner.work_dir), runner.iter + 1
        path = checkpoint_path(work_dir, step)
        runner.save_checkpoint(path, step)
        self._saved_at = time.monotonic()
        if runner.rank == 0:
            prune(work_dir, self.max_keep_ckpts)
        if last:
            runner.logger.info(f'Saved {path}')
