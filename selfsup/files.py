"""Writing a file so that a crash leaves the old one or the new one, whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from selfsup.errors import UserError

PARTIAL_SUFFIX = '.partial'


def prepare_output(path: str | Path, suffix: str) -> Path:
    """Make the folder for `path` now, so that a bad path fails before the work."""
    path = Path(path).expanduser()
    if path.suffix != suffix:  # It also keeps a slip from overwriting a checkpoint.
        raise UserError(f'--out must end with {suffix}, unlike {path}.')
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


def write_whole(path: Path, contents: bytes) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(contents)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
