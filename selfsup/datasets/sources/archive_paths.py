"""Find the tar, zip or parquet files that a data path refers to."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from selfsup.datasets.io.decode import ALL_IMAGE_SUFFIXES
from selfsup.datasets.sources.class_names import split_role
from selfsup.datasets.sources.folder import is_hidden
from selfsup.errors import UserError
from selfsup.fileio import is_work_dir

COMPRESSED_TAR = ('.tar.gz', '.tgz', '.tar.xz', '.tar.bz2', '.tar.zst')
_SUFFIXES = ('.tar', '.zip', '.parquet', *COMPRESSED_TAR)
_NUMBER_RANGE = re.compile(r'\{(\d+)\.\.(\d+)\}')


def _is_archive(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def find_archives(path: Path) -> tuple[list[Path], str]:
    """Return the archives that `path` names, and a folder inside them or ''.

    `path` is an archive, a folder in one such as `data.zip/train`, a pattern such as
    `train-{000..042}.tar` or `train-*.tar`, or a folder with archives and no images.
    For any other path the list is empty.
    """
    if path.is_dir():
        return _archives_in(path), ''
    for file in (path, *path.parents):
        if _is_archive(file.name) and file.is_file():
            return [file], '/'.join(path.relative_to(file).parts)
    return list(_expand(path)) if _is_archive(path.name) else [], ''


def data_exists(path: str | Path) -> bool:
    """Return whether `path` is a file, a folder, or anything `find_archives` finds."""
    path = Path(path).expanduser()
    return path.exists() or bool(find_archives(path)[0])


def role_of_archive(file: Path, root: Path) -> str | None:
    """Return the split that an archive's path below `root` names, if any."""
    parts = file.with_suffix('').relative_to(root).parts
    return next(filter(None, map(split_role, reversed(parts))), None)


def _expand(pattern: Path) -> Iterator[Path]:
    if not (match := _NUMBER_RANGE.search(name := pattern.name)):
        yield from sorted(pattern.parent.glob(name))
        return
    for number in range(int(match[1]), int(match[2]) + 1):
        file = pattern.with_name(name.replace(match[0], f'{number:0{len(match[1])}}'))
        if not file.is_file():
            raise UserError(f'{pattern} includes {file}, which does not exist.')
        yield file


def _archives_in(root: Path) -> list[Path]:
    """List the archives below `root`, or none if it has an image or a linked folder."""
    found, folders = [], [root]
    while folders:
        with os.scandir(folders.pop()) as entries:
            for entry in entries:
                if is_hidden(entry.name):
                    continue
                if entry.name.lower().endswith(ALL_IMAGE_SUFFIXES):
                    return []
                if not (path := Path(entry)).is_dir():
                    found += [path] if _is_archive(entry.name) else []
                elif entry.is_symlink():
                    return []
                elif not is_work_dir(path):
                    folders.append(path)
    return sorted(found)
