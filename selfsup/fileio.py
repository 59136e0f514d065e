"""Writing outputs: never over an input, and so that a crash leaves no partial one."""

import errno
import fcntl
import glob
import itertools
import json
import os
import re
import shutil
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from selfsup.errors import Stopped, UserError

PARTIAL_SUFFIX = '.partial'
WORK_DIR_MARK = '.selfsup_work_dir'
# torch and safetensors report a failed write by errors of their own.
_WRITE_FAILED = re.compile(r'file write failed|unexpected pos|\(os error \d+\)')


def prepare_output(path: str | Path, suffix: str, inputs: Iterable[Any] = ()) -> Path:
    """Make the folder for `path` now, so that a bad path fails before the work.

    Args:
        inputs: The files and folders that the command reads. Other values are ignored.
    """
    path = Path(path).expanduser()
    if path.suffix != suffix:  # It also keeps a slip from overwriting a checkpoint.
        raise UserError(f'--out must end with {suffix}, unlike {path}.')
    if path.is_dir():
        raise UserError(f'{path} is a folder. Name a file to write.')
    if (source := _input_holding(path, inputs)) and (
        suffix == '.jpg'
        or (suffix == '.json' and path.exists() and not read_result(path))
    ):
        raise UserError(
            f'Writing {path} would change {source}, which is an input. Pass another '
            '--out.'
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise UserError(f'Cannot write in {path.parent}. Choose another folder.')
    return path


def _paths_among(inputs: Iterable[Any]) -> list[Path]:
    paths = (each for each in inputs if isinstance(each, str | Path) and each)
    return [Path(each).expanduser() for each in paths]


def _input_holding(path: Path, inputs: Iterable[Any]) -> Path | None:
    path = path.resolve()
    for source in _paths_among(inputs):
        if path.is_relative_to(root := source.resolve()):
            between = (folder for folder in path.parents if root in folder.parents)
            if not any(map(is_work_dir, between)):
                return source
    return None


def read_result(path: Path) -> dict[str, Any] | None:
    """Return the result that `eval` or `transfer` wrote at `path`, if it is one."""
    with suppress(OSError, ValueError):
        contents = json.loads(path.read_bytes())
        if isinstance(contents, dict) and 'selfsup' in contents:
            return contents
    return None


def is_work_dir(folder: Path) -> bool:
    """Tell whether `folder` holds our outputs, which must never be taken for data."""
    return (
        folder.name == 'work_dirs'
        or (folder / WORK_DIR_MARK).exists()
        # Work dirs of 0.1.1 have no mark.
        or ((folder / '.lock').exists() and any(folder.glob('*/config.py')))
    )


def check_work_dir(work_dir: Path, inputs: Iterable[Any]) -> None:
    """Refuse a work dir that is, or would hide, a folder of the data."""
    for source in _paths_among(inputs):
        in_use = work_dir.is_dir() and any(work_dir.iterdir())
        if work_dir.resolve() == source.resolve() or (
            in_use and not is_work_dir(work_dir) and _input_holding(work_dir, [source])
        ):
            raise UserError(
                f'The work dir {work_dir} holds data of {source}. Pass a new folder as '
                '--work-dir.'
            )


def make_work_dir(work_dir: Path) -> None:
    work_dir.mkdir(parents=True, exist_ok=True)
    (work_dir / WORK_DIR_MARK).touch()


def unused_name(path: Path) -> Path:
    """Return where to keep a finished result that another is to take the name of."""
    names = (path.with_stem(f'{path.stem}_{number}') for number in itertools.count(1))
    return next(name for name in names if not name.exists())


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` once it is safely on disk."""
    for stale in path.parent.glob(f'.{glob.escape(path.name)}.*{PARTIAL_SUFFIX}'):
        writer = stale.suffixes[-2][1:]
        if writer.isdecimal() and not psutil.pid_exists(int(writer)):
            stale.unlink(missing_ok=True)
    partial = path.with_name(f'.{path.name}.{os.getpid()}{PARTIAL_SUFFIX}')
    try:
        with _write_errors(path):
            yield partial
        _flush(partial)
        partial.replace(path)
        _flush(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def write_atomic(path: Path, contents: bytes) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(contents)


@contextmanager
def atomic_draft(path: Path) -> Iterator[Path]:
    """Yield a place of the same name for a new file or folder, and then move it.

    The draft that a killed command leaves is removed by the next one for `path`.
    """
    if path.exists():
        raise UserError(f'{path} exists. Delete it, or pass another --out.')
    prepare_output(path, path.suffix)
    (folder := path.with_name(f'.{path.name}{PARTIAL_SUFFIX}')).mkdir(exist_ok=True)
    with (folder / 'lock').open('a') as lock, _sigterm_raises():
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError) as error:
            raise UserError(f'Another command is writing {path}.') from error
        try:
            shutil.rmtree(drafts := folder / 'draft', ignore_errors=True)
            drafts.mkdir()
            with _write_errors(path):
                yield drafts / path.name
            for written in drafts.rglob('*'):
                _flush(written)
            (drafts / path.name).rename(path)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _sigterm_raises() -> Iterator[None]:
    def stop(number: int, frame: Any) -> None:
        raise Stopped(number)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextmanager
def _write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or not _WRITE_FAILED.search(str(error)):
            raise
        message = f'Cannot write {path}, most likely because the disk is full'
        raise OSError(errno.ENOSPC, message) from error


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
