"""Read a run from its work dir, without importing or running code that it names."""

import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from selfsup.checkpoints.formats.selfsup import read_checkpoint, restore_encoder
from selfsup.checkpoints.weights import read_weights, untrained
from selfsup.checkpoints.work_dir import BEST, START, newest_checkpoint
from selfsup.engine.hooks.sample_views import VIEWS_FILE
from selfsup.engine.initial_weights import initial_weights_of
from selfsup.errors import UserError
from selfsup.metrics.collapse import signs_of_collapse
from selfsup.models.encoder import Encoder

_PATH_SOURCES = (
    'ImageFolder',
    'ImageList',
    'ImageShards',
    'ImageArchives',
    'ImageParquet',
    'ConcatDataset',
)


class Run:
    """A finished or unfinished run, as of its last checkpoint.

    Attributes:
        name: The work dir as the user gave it.
        config: The config stored in the checkpoint.
        step: The step of the checkpoint.
        images: The number of training images.
        encoder: The checkpoint's encoder, from the requested `branch`.
        curves: The values of each logged scalar, by step.
        views: A JPEG of the first batch's augmented views, if the run saved one.
        blend: The `fraction` and `message` of its `BlendHook`, once that has chosen.
        best: The `step` and `top1` of the best checkpoint, if the run kept one.
    """

    def __init__(self, work_dir: str | Path, branch: str | None) -> None:
        self.name, self.folder = str(work_dir), Path(work_dir).expanduser()
        if not (last := newest_checkpoint(self.folder)):
            raise UserError(f'{work_dir} holds no checkpoint.')
        checkpoint = read_checkpoint(last)
        self.config, self.step = checkpoint['config'], checkpoint['step']
        self._task = checkpoint.get('task')
        self.images = checkpoint['data']['images']
        self.encoder = restore_encoder(checkpoint, branch, last)
        self.curves = _read_curves(self.folder)
        sheets = sorted(self.folder.glob(f'*/{VIEWS_FILE}'))
        self.views = sheets[-1].read_bytes() if sheets else None
        self._expects_low_rank = checkpoint.get('expects_low_rank')
        self.blend = checkpoint.get('blend')
        self.best = None
        if (self.folder / BEST).is_file():
            best = read_checkpoint(self.folder / BEST)
            self.best = dict(best['picked_on'], step=best['step'])

    @property
    def data(self) -> str | list[str] | None:
        """The paths of the training images, or None if paths cannot describe them."""
        dataset = self.config['train_dataloader'].get('dataset', {})
        return _path_of(dataset)

    @property
    def val_data(self) -> str | list[str] | None:
        """The path of the monitor hook's validation images, or None."""
        monitor = self.config['default_hooks'].get('monitor') or {}
        return _path_of(monitor.get('val_data'))

    @property
    def supervised(self) -> bool:
        """Whether this is an `eval` or `transfer` run rather than pretraining."""
        return self.config['model']['type'] == 'Classifier' or bool(self._task)

    @property
    def start_name(self) -> str | None:
        """A display name for the initial weights, or None if they were random."""
        if self._task:
            return f'the weights {self._task["weights"]}'
        given = initial_weights_of(self.config)
        return given['type'] if isinstance(given, dict) else given

    def untrained(self) -> Encoder:
        """Return the same backbone, randomly initialised with the run's seed."""
        encoder, seed = self.encoder, self.config['randomness']['seed']
        return untrained(encoder.config, encoder.preprocessing, seed, 'untrained')

    def start(self) -> Encoder | None:
        """Return the run's initial encoder with the run's test view, if it is kept."""
        if not self.start_name:
            return self.untrained()
        if self.config['model'].get('frozen'):
            return self.encoder
        if not (path := self.folder / START).is_file():
            return None
        start, view = read_weights(path), self.encoder.preprocessing
        keys = ('resize', 'crop', 'interpolation', 'squash')
        geometry = {key: getattr(view, key) for key in keys}
        start.preprocessing = start.preprocessing.changed(geometry)
        return start

    def signs_of_collapse(self) -> list[str]:
        """Describe each last logged scalar that indicates a collapse."""
        ignored = {'embedding_rank'} if self._expects_low_rank else set()
        keys = self.curves.keys() - ignored
        return signs_of_collapse({key: self.last(key) for key in keys})

    def last(self, key: str) -> float | None:
        """Return the last logged value of a scalar, or None if it was never logged."""
        return next(reversed(self.curves.get(key, {}).values()), None)


def _path_of(dataset: Any) -> Any:
    """Return a dataset config's path, if the path alone is enough to open it."""
    if (
        isinstance(dataset, dict)
        and dataset.get('type', 'ImageFolder') in _PATH_SOURCES
    ):
        dataset = dataset.get('datasets') or dataset.get('root')
    if isinstance(dataset, list | tuple):
        paths = list(map(_path_of, dataset))
        return paths if paths and all(paths) else None
    return dataset if isinstance(dataset, str) else None


def _read_curves(work_dir: Path) -> dict[str, dict[int, float]]:
    """Merge the logs of all (re)starts. For repeated steps, the later log wins."""
    rows: list[dict] = []
    for log in sorted(work_dir.glob('*/vis_data/scalars.json')):
        new = []
        for line in log.read_bytes().splitlines():
            with suppress(ValueError):  # A killed run may leave a partial line.
                new.append(json.loads(line))
        if new:
            rows = [row for row in rows if row['step'] < new[0]['step']] + new
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for row in rows:
        for key in row.keys() - {'step'}:
            curves[key][row['step']] = row[key]
    return dict(curves)
