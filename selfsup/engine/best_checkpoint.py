"""Keeps the checkpoint with the best value of a metric, also after resuming."""

import math
import shutil
from pathlib import Path

from selfsup.checkpoints.formats.selfsup import read_checkpoint
from selfsup.distributed.host_group import on_rank0
from selfsup.engine.runner import SelfSupRunner
from selfsup.fileio import unused_name


class BestCheckpoint:
    """Saves a checkpoint whenever a metric improves. All ranks must call its methods.

    A resumed run reads the best score from the best checkpoint itself, because that
    file may be newer than the checkpoint that the run resumes from.

    Args:
        metric: The name of the validation metric.
        pattern: A glob pattern for its checkpoint files in the work dir.
        greater: Whether a greater value is better.
    """

    def __init__(
        self, runner: SelfSupRunner, metric: str, pattern: str, greater: bool = True
    ) -> None:
        assert runner.val_loop is not None
        runner.val_loop.prepare()
        self.runner, self._sign = runner, 1 if greater else -1
        self._picked_on = runner.val_loop.picked_on
        self._key = metric.removeprefix('knn_')  # Checkpoints store it as `top1`.
        self._path: Path | None = None
        self._best = -math.inf
        if runner.resume_from:
            self._path, self._best = on_rank0(lambda: self._find_earlier(pattern))

    def _find_earlier(self, pattern: str) -> tuple[Path | None, float]:
        """Return the path and signed score of the best comparable checkpoint."""
        found: tuple[Path | None, float] = None, -math.inf
        for path in sorted(Path(self.runner.work_dir).glob(pattern)):
            earlier = self._picked_on | read_checkpoint(path)['picked_on']
            same = all(
                earlier.get(k) == self._picked_on.get(k) for k in ('identity', 'by')
            )
            if same and self._sign * earlier[self._key] > found[1]:
                found = path, self._sign * earlier[self._key]
        return found

    def update(self, value: float, path: Path) -> None:
        """If `value` is the best so far, save to `path` and delete the old best."""
        if not self._sign * value > self._best:
            return
        on_rank0(lambda: self._back_up_existing(path))
        picked_on = self._picked_on | {self._key: value}
        self.runner.save_checkpoint(path, picked_on=picked_on)
        if self.runner.rank == 0 and self._path not in (None, path):
            self._path.unlink(missing_ok=True)  # type: ignore[union-attr]
        self._path, self._best = path, self._sign * value

    def _back_up_existing(self, path: Path) -> None:
        """Back up a file at `path` that is not this run's current best checkpoint."""
        if path != self._path and path.exists():
            shutil.copyfile(path, backup := unused_name(path))
            self.runner.logger.info(
                f'{path.name} was selected with other validation images or settings. '
                f'It is kept as {backup.name}.'
            )
