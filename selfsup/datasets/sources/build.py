"""Build a selfsup, custom or mmpretrain dataset from a config."""

import copy
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from selfsup.datasets.sources.base import ImageSource
from selfsup.datasets.sources.files import ImageFiles
from selfsup.datasets.sources.in_memory import as_data
from selfsup.datasets.sources.lists import LIST_SUFFIXES
from selfsup.datasets.sources.mmpretrain import MMPretrainDataset
from selfsup.datasets.sources.shards import contains_shards
from selfsup.distributed.host_group import gather_objects, with_heartbeat
from selfsup.distributed.node_memory import build_once_per_node
from selfsup.errors import UserError, check_instance, construct
from selfsup.registry import DATASETS


def open_dataset(cfg: Any) -> ImageSource:
    """Build a dataset from a path, a config or a Python object. Call on all ranks."""
    if isinstance(cfg, str | Path):
        cfg = dict(type='ImageFolder', root=cfg)
    elif not isinstance(cfg, Mapping):
        cfg = as_data(cfg, 'data')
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


def _from_object_root(cfg: Mapping[str, Any]) -> ImageSource:
    """Wrap the Python object given as `root`, and apply the config's `short_side`."""
    images = copy.copy(as_data(cfg['root'], 'data'))
    if isinstance(images, ImageFiles) and cfg.get('short_side'):
        images.short_side = cfg['short_side']
    return images


def _dataset_type(root: Any) -> str:
    """Return the dataset type for `root`, so `--data` also accepts lists and shards."""
    path = Path(str(root)).expanduser()
    if path.suffix.lower() in LIST_SUFFIXES and path.is_file():
        return 'ImageList'
    return 'ImageShards' if contains_shards(path) else 'ImageFolder'
