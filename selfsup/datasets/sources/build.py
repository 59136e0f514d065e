"""From a config to a source of images: ours, a user's or mmpretrain's."""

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
from selfsup.datasets.sources.shards import holds_shards
from selfsup.distributed.host_group import gather_objects, with_heartbeat
from selfsup.distributed.node_memory import build_once_per_node
from selfsup.errors import UserError, check_instance, construct
from selfsup.registry import DATASETS


def open_dataset(cfg: Any) -> ImageSource:
    """Open a path, a config or a Python object. All ranks call it."""
    if isinstance(cfg, str | Path):
        cfg = dict(type='ImageFolder', root=cfg)
    elif not isinstance(cfg, Mapping):
        cfg = as_data(cfg, 'data')
    elif not isinstance(cfg.get('root'), str | Path | None):
        cfg = _in_place_of_folder(cfg)
    if isinstance(cfg, Mapping) and cfg.get('type', 'ImageFolder') == 'ImageFolder':
        cfg = dict(cfg, type=_kind_of(cfg.get('root')))
    library, _, name = str(isinstance(cfg, Mapping) and cfg.get('type')).partition('.')
    if isinstance(cfg, ImageSource):
        images = cfg
    elif library == 'mmpretrain':  # on every rank, because some wait for the others
        options = {key: value for key, value in cfg.items() if key != 'type'}
        with with_heartbeat():
            images = construct(partial(MMPretrainDataset, name), options, 'dataset')
    else:
        images = build_once_per_node(lambda: DATASETS.build(cfg))
    check_instance(images, ImageSource, 'selfsup.datasets')
    if len(set(gather_objects(images.fingerprint()))) > 1:
        raise UserError(
            'The nodes see different files in the data folder. Give each the same.'
        )
    return images


def _in_place_of_folder(cfg: Mapping[str, Any]) -> ImageSource:
    """Open an object that is a config's `root`, with that config's `short_side`."""
    images = copy.copy(as_data(cfg['root'], 'data'))
    if isinstance(images, ImageFiles) and cfg.get('short_side'):
        images.short_side = cfg['short_side']
    return images


def _kind_of(root: Any) -> str:
    """Let `--data` be a list or shards where a config expects a folder."""
    path = Path(str(root)).expanduser()
    if path.suffix.lower() in LIST_SUFFIXES and path.is_file():
        return 'ImageList'
    return 'ImageShards' if holds_shards(path) else 'ImageFolder'
