"""Build a selfsup, custom or mmpretrain dataset from a config."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from selfsup.datasets.sources.archive_paths import find_archives
from selfsup.datasets.sources.base import ImageSource
from selfsup.datasets.sources.concat import ConcatDataset
from selfsup.datasets.sources.files import ImageFiles
from selfsup.datasets.sources.in_memory import as_data, is_source_list
from selfsup.datasets.sources.lists import LIST_SUFFIXES
from selfsup.datasets.sources.mmpretrain import MMPretrainDataset
from selfsup.datasets.sources.shards import contains_shards
from selfsup.distributed.host_group import gather_objects, with_heartbeat
from selfsup.distributed.node_memory import build_once_per_node
from selfsup.errors import UserError, check_choice, check_instance, construct
from selfsup.registry import DATASETS

_PACKED_TYPES = ('ImageArchives', 'ImageParquet')
_CONCAT_OPTIONS = ('type', 'datasets', 'weights', 'root', 'short_side')


def open_dataset(cfg: Any) -> ImageSource:
    """Build a dataset from a path, a config or a Python object. Call on all ranks."""
    if isinstance(cfg, str | Path) or is_source_list(cfg):
        cfg = dict(type='ImageFolder', root=cfg)
    if isinstance(cfg, Mapping) and (parts := _parts_of(cfg)) is not None:
        return ConcatDataset(list(map(open_dataset, parts)), cfg.get('weights'))
    if not isinstance(cfg, Mapping):
        cfg = as_data(cfg, 'data')
    elif cfg.get('type') in _PACKED_TYPES:
        pass  # Their root may be a list of files.
    elif not isinstance(cfg.get('root'), str | Path | None):
        cfg = _from_object_root(cfg)
    if isinstance(cfg, Mapping) and cfg.get('type', 'ImageFolder') == 'ImageFolder':
        cfg = dict(cfg, type=_dataset_type(cfg.get('root')))
    library, _, name = str(isinstance(cfg, Mapping) and cfg.get('type')).partition('.')
    if isinstance(cfg, ImageSource):
        images = cfg
    elif library == 'mmpretrain':
        # Build on every rank, because some of these datasets wait for all ranks.
        options = {key: value for key, value in cfg.items() if key != 'type'}
        with with_heartbeat():
            images = construct(partial(MMPretrainDataset, name), options, 'dataset')
    else:
        images = build_once_per_node(lambda: DATASETS.build(cfg))
    check_instance(images, ImageSource, 'selfsup.datasets')
    if len(set(gather_objects(images.fingerprint()))) > 1:
        raise UserError(
            'The nodes see different files in the data folder. Make sure that every '
            'node has the same files.'
        )
    return images


def _parts_of(cfg: Mapping[str, Any]) -> list[Any] | None:
    """Return the config of each source if `cfg` names several, or else None."""
    root, kind = cfg.get('root'), str(cfg.get('type', 'ImageFolder'))
    shared = {key: value for key, value in cfg.items() if key != 'weights'}
    if kind.removeprefix('mmengine.') != 'ConcatDataset':
        is_list = kind not in _PACKED_TYPES and is_source_list(root)
        return [dict(shared, root=each) for each in root or ()] if is_list else None
    # `root` is inherited from the recipe, and `short_side` may be.
    for key in cfg:
        check_choice('option of ConcatDataset', key, _CONCAT_OPTIONS)
    options = {key: cfg[key] for key in cfg.keys() & {'short_side'}}
    return [
        options | (dict(each) if isinstance(each, Mapping) else dict(root=each))
        for each in cfg.get('datasets', ())
    ]


def _from_object_root(cfg: Mapping[str, Any]) -> ImageSource:
    """Wrap the Python object given as `root`, and apply the config's `short_side`."""
    images = copy.copy(as_data(cfg['root'], 'data'))
    if isinstance(images, ImageFiles) and cfg.get('short_side'):
        images.short_side = cfg['short_side']
    return images


def _dataset_type(root: Any) -> str:
    """Return the dataset type for `root`, which `--data` takes in any form."""
    path = Path(str(root)).expanduser()
    if path.suffix.lower() in LIST_SUFFIXES and path.is_file():
        return 'ImageList'
    if contains_shards(path):
        return 'ImageShards'
    if files := find_archives(path)[0]:
        return packed_type(files)
    return 'ImageFolder'


def packed_type(files: Sequence[Path]) -> str:
    """Return the dataset type that reads these archives."""
    is_parquet = all(file.suffix.lower() == '.parquet' for file in files)
    return 'ImageParquet' if is_parquet else 'ImageArchives'
