"""What a work dir tells of its run. Nothing that it names is imported or run."""

import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from selfsup.checkpoints.formats.selfsup import read_checkpoint, restore_encoder
from selfsup.checkpoints.weights import read_weights, untrained
from selfsup.checkpoints.work_dir import BEST, START, newest_checkpoint
from selfsup.engine.hooks.sample_views import SHEET
from selfsup.engine.initial_weights import initial_weights_of
from selfsup.errors import UserError
from selfsup.models.encoder import Encoder

_PATH_SOURCES = ('ImageFolder', 'ImageList', 'ImageShards')


class Run:
    """A run, finished or not, as of its last checkpoint.

    Attributes:
        curves: Each logged scalar's values by step.
        views: The JPEG sheet of its first batch's views, if it saved one.
        best: The `step` and `top1` of its best checkpoint, if it kept one.
    """

    def __init__(self, work_dir: str | Path, branch: str | None) -> None:
        self.name, self.folder = str(work_dir), Path(work_dir).expanduser()
        if not (last := newest_checkpoint(self.folder)):
            fault = 'holds no checkpoint' if self.folder.is_dir() else 'is no folder'
            raise UserError(
                f'{work_dir} {fault}. Pass the work dir of a run, and other WEIGHTS '
                'with --compare.'
            )
        checkpoint = read_checkpoint(last)
        self.config, self.step = checkpoint['config'], checkpoint['step']
        self._task = checkpoint.get('task')
        self.images = checkpoint['data']['images']
        self.encoder = restore_encoder(checkpoint, branch, last)
        self.curves = _read_curves(self.folder)
        sheets = sorted(self.folder.glob(f'*/{SHEET}'))
        self.views = sheets[-1].read_bytes() if sheets else None
        self.best = None
        if (self.folder / BEST).is_file():
            best = read_checkpoint(self.folder / BEST)
            self.best = dict(best['picked_on'], step=best['step'])

    @property
    def data(self) -> str | None:
        """The images that it trained on, if a path names them."""
        dataset = self.config['train_dataloader'].get('dataset', {})
        return _path_of(dataset)

    @property
    def val_data(self) -> str | None:
        monitor = self.config['default_hooks'].get('monitor') or {}
        return _path_of(monitor.get('val_data'))

    @property
    def supervised(self) -> bool:
        """Tell a run of `eval` or `transfer` from pretraining."""
        return self.config['model']['type'] == 'Classifier' or bool(self._task)

    @property
    def start_name(self) -> str | None:
        """What to call the weights that it started from, if it was given any."""
        if self._task:
            return f'the weights {self._task["weights"]}'
        given = initial_weights_of(self.config)
        return given['type'] if isinstance(given, dict) else given

    def untrained(self) -> Encoder:
        encoder, seed = self.encoder, self.config['randomness']['seed']
        return untrained(encoder.config, encoder.preprocessing, seed, 'untrained')

    def start(self) -> Encoder | None:
        """Return the weights that it started from, unless they are lost."""
        if not self.start_name:
            return self.untrained()
        if self.config['model'].get('frozen'):
            return self.encoder
        path = self.folder / START
        return read_weights(path) if path.is_file() else None

    def last(self, key: str) -> float | None:
        """Return the latest value of a scalar."""
        return next(reversed(self.curves.get(key, {}).values()), None)


def _path_of(dataset: Any) -> str | None:
    """Return the path of a stored data set config, if that alone opens it."""
    if (
        isinstance(dataset, dict)
        and dataset.get('type', 'ImageFolder') in _PATH_SOURCES
    ):
        dataset = dataset.get('root')
    return dataset if isinstance(dataset, str) else None


def _read_curves(work_dir: Path) -> dict[str, dict[int, float]]:
    """Join the logs of all starts. A later one replaces the steps that it repeats."""
    rows: list[dict] = []
    for log in sorted(work_dir.glob('*/vis_data/scalars.json')):
        new = []
        for line in log.read_bytes().splitlines():
            with suppress(ValueError):  # A killed run may leave half a line.
                new.append(json.loads(line))
        if new:
            rows = [row for row in rows if row['step'] < new[0]['step']] + new
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for row in rows:
        for key in row.keys() - {'step'}:
            curves[key][row['step']] = row[key]
    return dict(curves)
