"""Writing a file so that a crash leaves the old one or the new one, whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from selfsup.errors import UserError

PARTIAL_SUFFIX = '.partial'


def prepare_output(path: str | Path) -> Path:
    """Make the folder for `path` now, so that a bad path fails before the work."""
    path = Path(path)
    if path.is_dir():
        raise UserError(f'{path} is a folder. Name a file to write.')
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise UserError(f'Cannot write in {path.parent}. Choose another folder.')
    return path


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` once it is safely on disk."""
    partial = path.with_name(f'.{path.name}.{os.getpid()}{PARTIAL_SUFFIX}')
    try:
        yield partial
        _flush(partial)
        partial.replace(path)
        _flush(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
