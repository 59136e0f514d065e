"""`selfsup pack`."""

import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from selfsup.datasets.build import open_dataset
from selfsup.datasets.faults import tell_left_out
from selfsup.datasets.files import ImageFiles
from selfsup.datasets.shards import Row, list_shards, write_shards
from selfsup.distributed.ranks import local_ranks
from selfsup.engine.process import with_bar
from selfsup.errors import Unreadable, UserError, check_range
from selfsup.files import PARTIAL_SUFFIX, prepare_output

_READERS = 32  # A network's delay, not the CPU, is what they wait for.


def pack(path: str | Path, out: str | Path, *, shard_gb: float = 2.0) -> Path:
    """Copy the files of a folder or a list, unchanged, into shards in a new folder."""
    check_range('shard_gb', shard_gb, 1e-6, 1000)
    if local_ranks() > 1:
        raise UserError('Shards are written by one process. Run `selfsup pack` alone.')
    if (target := Path(out).expanduser()).exists():
        raise UserError(f'{target} exists. Delete it, or pass another --out.')
    images = open_dataset(path)
    assert isinstance(images, ImageFiles)
    prepare_output(target, target.suffix)
    with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, '.', target.parent) as scratch:
        (draft := Path(scratch, target.name)).mkdir()
        rows = with_bar(_rows(images), 'Packing', len(images))
        write_shards(rows, images.classes, draft, shard_gb * 1e9)
        draft.rename(target)
    count = len(list_shards(target))
    print(f'Packed {len(images):,} images into {count:,} shard(s) in {target}')
    return target


def _rows(images: ImageFiles) -> Iterator[Row]:
    def row(index: int) -> Row:
        try:
            contents = images.encoded(index, images.path(index))
        except Unreadable as fault:
            tell_left_out({index: str(fault)})
            contents = b''  # It keeps its place, so that a run can move to the shards.
        name = os.fsencode(images.names[index]).decode(errors='backslashreplace')
        return name, contents, int(images.labels[index])

    with ThreadPoolExecutor(_READERS) as pool:
        for first in range(0, len(images), 4 * _READERS):
            yield from pool.map(row, range(len(images))[first : first + 4 * _READERS])
