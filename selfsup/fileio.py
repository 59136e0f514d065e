"""Safe output: inputs are never overwritten, and a crash leaves no partial file."""

import csv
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
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from selfsup.errors import Stopped, UserError

PARTIAL_SUFFIX = '.partial'
WORK_DIR_MARK = '.selfsup_work_dir'
_FORMULA = ('=', '+', '-', '@', '\t', '\r', '\n')
# torch and safetensors raise their own error types when a write fails.
_WRITE_FAILED = re.compile(
    r'file write failed|unexpected pos|iostream error|\(os error \d+\)'
)


def prepare_output(path: str | Path, suffix: str, inputs: Iterable[Any] = ()) -> Path:
    """Check an output path and create its folder, so that a bad path fails early.

    Args:
        suffix: The required file extension, such as '.json'.
        inputs: The files and folders that the command reads, which the output must not
            modify. Values that are not paths are ignored.

    Returns:
        `path`, with `~` expanded.
    """
    path = Path(path).expanduser()
    if path.suffix != suffix:  # Also stops a typo from overwriting a checkpoint.
        raise UserError(f'--out must end with {suffix}, but got {path}.')
    if path.is_dir():
        raise UserError(f'{path} is a folder. Pass a file path instead.')
    if (source := _find_containing_input(path, inputs)) and (
        suffix == '.jpg'
        or (suffix == '.json' and path.exists() and not read_result(path))
        or (suffix == '.csv' and path.exists() and not _is_own_table(path))
    ):
        raise UserError(
            f'Writing {path} would change {source}, which is an input. Pass another '
            '--out.'
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise UserError(f'Cannot write in {path.parent}. Choose another folder.')
    return path


def keep_earlier(path: Path) -> None:
    """Move a file at `path` to a new name, so that a new one does not replace it."""
    if path.is_file() and path.stat().st_size:
        print(f'The earlier {path.name} is now {path.rename(unused_name(path))}')


def _is_own_table(path: Path) -> bool:
    """Return whether a CSV file is an output of `predict` or `duplicates`."""
    with path.open('rb') as file:
        return file.read(30).startswith((b'path,label,probability', b'group,path,'))


def _filter_paths(inputs: Iterable[Any]) -> list[Path]:
    groups = (each if isinstance(each, list | tuple) else [each] for each in inputs)
    values = itertools.chain.from_iterable(groups)
    paths = (value for value in values if isinstance(value, str | Path) and value)
    return [Path(value).expanduser() for value in paths]


def _find_containing_input(path: Path, inputs: Iterable[Any]) -> Path | None:
    """Return the input that is or contains `path`, with no work dir in between."""
    path = path.resolve()
    for source in _filter_paths(inputs):
        if path.is_relative_to(root := source.resolve()):
            between = (folder for folder in path.parents if root in folder.parents)
            if not any(map(is_work_dir, between)):
                return source
    return None


def read_result(path: Path) -> dict[str, Any] | None:
    """Return the `eval` or `transfer` result at `path`, or None for any other file."""
    with suppress(OSError, ValueError):
        contents = json.loads(path.read_bytes())
        if isinstance(contents, dict) and 'selfsup' in contents:
            return contents
    return None


def is_work_dir(folder: Path) -> bool:
    """Return whether `folder` holds selfsup's outputs, and so is never read as data."""
    return (
        folder.name == 'work_dirs'
        or (folder / WORK_DIR_MARK).exists()
        # Work dirs written by version 0.1.1 have no marker file.
        or ((folder / '.lock').exists() and any(folder.glob('*/config.py')))
    )


def check_work_dir(work_dir: Path, inputs: Iterable[Any]) -> None:
    """Raise `UserError` if `work_dir` is an input folder or contains input data.

    Datasets skip work dirs, so marking such a folder as one would hide its images.
    """
    for source in _filter_paths(inputs):
        is_nonempty = work_dir.is_dir() and any(work_dir.iterdir())
        if work_dir.resolve() == source.resolve() or (
            is_nonempty
            and not is_work_dir(work_dir)
            and _find_containing_input(work_dir, [source])
        ):
            raise UserError(
                f'The work dir {work_dir} holds data of {source}. Pass a new folder as '
                '--work-dir.'
            )


def make_work_dir(work_dir: Path) -> None:
    """Create `work_dir` and add the marker file that `is_work_dir` looks for."""
    work_dir.mkdir(parents=True, exist_ok=True)
    (work_dir / WORK_DIR_MARK).touch()


def unused_name(path: Path) -> Path:
    """Return the first of `<stem>_1`, `<stem>_2`, ... next to `path` that is free.

    Used to keep an earlier result when a new one takes its name.
    """
    names = (path.with_stem(f'{path.stem}_{number}') for number in itertools.count(1))
    return next(name for name in names if not name.exists())


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, then sync it and rename it to `path`.

    If the block raises, `path` is unchanged. Temporary files that dead processes left
    for `path` are removed first.
    """
    for leftover in path.parent.glob(f'.{glob.escape(path.name)}.*{PARTIAL_SUFFIX}'):
        pid = leftover.suffixes[-2][1:]
        if pid.isdecimal() and not psutil.pid_exists(int(pid)):
            leftover.unlink(missing_ok=True)
    partial = path.with_name(f'.{path.name}.{os.getpid()}{PARTIAL_SUFFIX}')
    try:
        with _explain_write_errors(path):
            yield partial
        _fsync(partial)
        partial.replace(path)
        _fsync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def write_atomic(path: Path, contents: bytes) -> None:
    """Write `contents` to `path`, so that readers see all of it or none of it."""
    with atomic_path(path) as partial:
        partial.write_bytes(contents)


@contextmanager
def csv_writer(path: Path) -> Iterator[Callable[[Iterable[Any]], None]]:
    """Yield a function that writes one row. The file appears when the block ends.

    Text that a spreadsheet would run as a formula gets an apostrophe in front.
    """

    def escaped(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and cell.lstrip(' ').startswith(_FORMULA)
        return f"'{cell}" if is_formula else cell

    with (
        atomic_path(path) as partial,
        partial.open(
            'w', encoding='utf-8', errors='surrogateescape', newline=''
        ) as file,
    ):
        writer = csv.writer(file)
        yield lambda row: writer.writerow(map(escaped, row))


def write_csv(path: Path, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write a table with `csv_writer`."""
    with csv_writer(path) as write_row:
        for row in itertools.chain([header], rows):
            write_row(row)


@contextmanager
def atomic_new_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a new file or folder, then move it to `path`.

    The temporary path has the same base name as `path`, which must not exist yet. If
    the command is killed, the next command that writes `path` removes the draft.
    """
    if path.exists():
        raise UserError(f'{path} exists. Delete it, or pass another path.')
    prepare_output(path, path.suffix)
    (folder := path.with_name(f'.{path.name}{PARTIAL_SUFFIX}')).mkdir(exist_ok=True)
    with (folder / 'lock').open('a') as lock, _raise_on_sigterm():
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError) as error:
            raise UserError(f'Another command is writing {path}.') from error
        try:
            shutil.rmtree(drafts := folder / 'draft', ignore_errors=True)
            drafts.mkdir()
            with _explain_write_errors(path):
                yield drafts / path.name
            for written in drafts.rglob('*'):
                _fsync(written)
            (drafts / path.name).rename(path)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _raise_on_sigterm() -> Iterator[None]:
    def stop(number: int, frame: Any) -> None:
        raise Stopped(number)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


@contextmanager
def _explain_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or not _WRITE_FAILED.search(str(error)):
            raise
        message = f'Cannot write {path}, most likely because the disk is full'
        raise OSError(errno.ENOSPC, message) from error


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
