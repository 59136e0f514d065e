"""Opening a run's data and its work dir."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from mmengine.config import Config

from selfsup.checkpoints.work_dir import START, lock, save_initial_weights
from selfsup.config import values_of
from selfsup.datasets import ImageSource
from selfsup.datasets.sources.archive_paths import data_exists
from selfsup.datasets.sources.build import open_dataset
from selfsup.datasets.sources.in_memory import is_source_list
from selfsup.distributed.host_group import on_rank0
from selfsup.distributed.job import claim_work_dir, job_ids
from selfsup.errors import UserError
from selfsup.fileio import check_work_dir
from selfsup.models import Encoder


def work_dir_of(cfg: Config) -> Path:
    """Return the config's `work_dir`. The default is `work_dirs/<folder>_<file>`."""
    if cfg.get('work_dir'):
        return Path(cfg.work_dir).expanduser()
    if not cfg.filename:
        raise UserError('A config that is not a file must set work_dir.')
    path = Path(cfg.filename).resolve()
    return Path('work_dirs', f'{path.parent.name}_{path.stem}')


def _root_of(dataset: Any) -> Any:
    if isinstance(dataset, Mapping) and 'datasets' in dataset:
        return list(map(_root_of, dataset['datasets']))
    if isinstance(dataset, Mapping):
        return dataset.get('data_root') or dataset.get('root')
    return dataset


def data_roots(cfg: Config) -> list[Any]:
    """Return a config's training and validation data: paths, objects or None."""
    monitor = cfg.default_hooks.get('monitor')
    val_data = monitor.get('val_data') if isinstance(monitor, Mapping) else None
    return [_root_of(cfg.train_dataloader.get('dataset')), _root_of(val_data)]


def open_train_data(cfg: Config) -> ImageSource:
    """Check that the work dir would not hide any images, and open the training set.

    All ranks must call it.
    """
    root, _ = roots = data_roots(cfg)
    check_work_dir(work_dir_of(cfg), roots)
    for each in root if is_source_list(root) else [root]:
        if isinstance(each, str | Path) and not (each and data_exists(each)):
            raise UserError(
                f'There is no data at {str(each)!r}. Pass --data with a folder of '
                'images.'
            )
    return open_dataset(values_of(cfg)['train_dataloader'].get('dataset'))


@contextmanager
def locked_work_dir(
    work_dir: Path, resume_from: Path | None, start: Encoder | None
) -> Iterator[None]:
    """Keep other runs out of the work dir during the block. All ranks call it.

    Args:
        resume_from: The checkpoint that this run continues from, if any.
        start: Initial weights to save in the work dir, if any.
    """
    ids = job_ids()
    with ExitStack() as stack:

        def acquire() -> None:
            stack.enter_context(lock(work_dir, resume_from))
            if start is not None:
                save_initial_weights(start, work_dir / START)
            claim_work_dir(work_dir, ids)

        on_rank0(acquire)
        yield
