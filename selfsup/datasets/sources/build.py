"""From a config to a source of images: ours, a user's or mmpretrain's."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from selfsup.datasets.sources.base import ImageSource
from selfsup.datasets.sources.lists import LIST_SUFFIXES
from selfsup.datasets.sources.mmpretrain import MMPretrainDataset
from selfsup.datasets.sources.shards import holds_shards
from selfsup.distributed.host_group import gather_objects, with_heartbeat
from selfsup.distributed.node_memory import build_once_per_node
from selfsup.errors import UserError, construct
from selfsup.registry import DATASETS


def open_dataset(cfg: Any) -> ImageSource:
    """Open a path or a config; a source passes through. All ranks call it."""
    if isinstance(cfg, str | Path):
        cfg = dict(type='ImageFolder', root=cfg)
    if isinstance(cfg, Mapping) and cfg.get('type') == 'ImageFolder':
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
    if not isinstance(images, ImageSource):
        raise UserError(
            f'{type(images).__name__} is not a source of images. Use ImageFolder, or '
            'derive from selfsup.datasets.ImageSource.'
        )
    if len(set(gather_objects(images.fingerprint()))) > 1:
        raise UserError(
            'The nodes see different files in the data folder. Give each the same.'
        )
    return images


def _kind_of(root: Any) -> str:
    """Let `--data` be a list or shards where a config expects a folder."""
    path = Path(str(root)).expanduser()
    if path.suffix.lower() in LIST_SUFFIXES and path.is_file():
        return 'ImageList'
    return 'ImageShards' if holds_shards(path) else 'ImageFolder'
