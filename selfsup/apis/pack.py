"""`selfsup pack`."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from selfsup.datasets.io.decode import UNREAD_SUFFIXES, looks_like_image
from selfsup.datasets.sources.build import open_dataset
from selfsup.datasets.sources.files import ImageFiles
from selfsup.datasets.sources.shards import Row, list_shards, write_shards
from selfsup.datasets.sources.skip_unreadable import (
    MAX_UNREADABLE,
    ReadErrors,
    allowed_faults,
    check_listing,
    check_usable,
    print_skipped,
)
from selfsup.distributed.console import print_notes, progress_bar
from selfsup.distributed.ranks import local_ranks
from selfsup.errors import Unreadable, UserError, check_range
from selfsup.fileio import atomic_draft

_READERS = 32  # A network's delay, not the CPU, is what they wait for.


def pack(
    path: str | Path,
    out: str | Path,
    *,
    shard_gb: float = 2.0,
    max_unreadable: float = MAX_UNREADABLE,
) -> Path:
    """Copy the files of a folder or a list, unchanged, into shards in a new folder.

    Args:
        max_unreadable: The fraction of missing or empty files past which it stops.
    """
    check_range('shard_gb', shard_gb, 1e-6, 1000)
    if local_ranks() > 1:
        raise UserError('Shards are written by one process. Run `selfsup pack` alone.')
    faults: ReadErrors = {}
    with atomic_draft(target := Path(out).expanduser()) as draft:
        images = open_dataset(path)
        assert isinstance(images, ImageFiles)
        print_notes(*check_listing(images, max_unreadable))
        draft.mkdir()
        rows = progress_bar(
            _rows(images, faults, max_unreadable), 'Packing', len(images)
        )
        write_shards(rows, images.classes, draft, shard_gb * 1e9)
    print_skipped(faults)
    count = len(list_shards(target))
    packed = len(images) - len(faults)
    line = f'Packed {packed:,} images into {count:,} shard(s) in {target}'
    print(f'{line}; {len(faults):,} could not be read' if faults else line)
    return target


def _rows(
    images: ImageFiles, faults: ReadErrors, max_unreadable: float
) -> Iterator[Row]:
    def row(index: int) -> Row:
        try:
            if not (contents := images.encoded(index, path := images.path(index))):
                raise Unreadable(f'{path} is empty.')
            if path.lower().endswith(UNREAD_SUFFIXES) and not looks_like_image(path):
                faults[index] = f'{path} is of a type that we cannot read.'
        except Unreadable as fault:
            faults[index] = str(fault)
            contents = b''  # It keeps its place, so that a run can move to the shards.
        name = os.fsencode(images.names[index]).decode(errors='backslashreplace')
        return name, contents, int(images.labels[index])

    with ThreadPoolExecutor(_READERS) as pool:
        for first in range(0, len(images), 4 * _READERS):
            yield from pool.map(row, range(len(images))[first : first + 4 * _READERS])
            if len(faults) > allowed_faults(len(images), max_unreadable):
                break
    check_usable(images, faults, max_unreadable)
