"""`selfsup pack`: copy images into a few large shards."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from selfsup.datasets.io.decode import UNSUPPORTED_SUFFIXES, looks_like_image
from selfsup.datasets.sources.build import open_dataset
from selfsup.datasets.sources.files import ImageFiles
from selfsup.datasets.sources.shards import Row, list_shards, write_shards
from selfsup.datasets.sources.skip_unreadable import (
    MAX_UNREADABLE,
    ReadErrors,
    check_listing,
    check_usable,
    max_read_errors,
    print_skipped,
)
from selfsup.distributed.console import print_notes, progress_bar
from selfsup.distributed.ranks import local_world_size
from selfsup.errors import Unreadable, UserError, check_range
from selfsup.fileio import atomic_new_path

_READERS = 32  # Reader threads wait on network latency, not on the CPU.


def pack(
    path: str | Path,
    out: str | Path,
    *,
    shard_gb: float = 2.0,
    max_unreadable: float = MAX_UNREADABLE,
) -> Path:
    """Copy image files, without re-encoding, into shards, and return their folder.

    Args:
        path: A folder of images, or a list file.
        out: The output folder, which must not exist yet.
        shard_gb: The size of each shard in GB.
        max_unreadable: Fail if more than this fraction of files is missing or empty.
    """
    check_range('shard_gb', shard_gb, 1e-6, 1000)
    if local_world_size() > 1:
        raise UserError(
            'Shards are written by one process. Run `selfsup pack` without a launcher.'
        )
    read_errors: ReadErrors = {}
    with atomic_new_path(target := Path(out).expanduser()) as draft:
        images = open_dataset(path)
        if not isinstance(images, ImageFiles):
            raise UserError('Pack each source on its own.')
        if images.labels.ndim == 2:
            raise UserError(
                f'{path} has several labels per image, which shards cannot hold.'
            )
        print_notes(*check_listing(images, max_unreadable))
        draft.mkdir()
        rows = progress_bar(
            _rows(images, read_errors, max_unreadable), 'Packing', len(images)
        )
        write_shards(rows, images.classes, draft, shard_gb * 1e9)
    print_skipped(read_errors)
    count = len(list_shards(target))
    packed = len(images) - len(read_errors)
    line = f'Packed {packed:,} images into {count:,} shard(s) in {target}'
    print(f'{line}; {len(read_errors):,} could not be read' if read_errors else line)
    return target


def _rows(
    images: ImageFiles, read_errors: ReadErrors, max_unreadable: float
) -> Iterator[Row]:
    def row(index: int) -> Row:
        try:
            if not (contents := images.encoded(index, path := images.path(index))):
                raise Unreadable(f'{path} is empty.')
            if path.lower().endswith(UNSUPPORTED_SUFFIXES) and not looks_like_image(
                path
            ):
                read_errors[index] = f'{path} is of a type that selfsup cannot read.'
        except Unreadable as error:
            read_errors[index] = str(error)
            contents = b''  # Keep its index, so that a run can resume on the shards.
        name = os.fsencode(images.names[index]).decode(errors='backslashreplace')
        return name, contents, int(images.labels[index])

    with ThreadPoolExecutor(_READERS) as pool:
        for first in range(0, len(images), 4 * _READERS):
            yield from pool.map(row, range(len(images))[first : first + 4 * _READERS])
            if len(read_errors) > max_read_errors(len(images), max_unreadable):
                break
    check_usable(images, read_errors, max_unreadable)
