"""The checkpoints of a run. Their names alone say which is the last."""

import fcntl
import re
from contextlib import suppress
from pathlib import Path
from typing import IO

import torch

from selfsup.checkpoints.formats.selfsup import (
    read_checkpoint,
    restore_encoder,
    write_encoder,
)
from selfsup.errors import UserError
from selfsup.fileio import PARTIAL_SUFFIX, make_work_dir
from selfsup.models.encoder import Encoder

BEST = 'best.pth'  # by kNN on the run's validation images
START = 'init.pth'  # the backbone that the run started from, if it was given one


def checkpoint_path(work_dir: Path, step: int) -> Path:
    return work_dir / f'step_{step}.pth'


def list_checkpoints(work_dir: Path) -> list[Path]:
    """List a run's checkpoints, oldest first."""
    paths = (p for p in work_dir.glob('*.pth') if re.fullmatch(r'step_\d+', p.stem))
    return sorted(paths, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.stem.removeprefix('step_'))


def newest_checkpoint(work_dir: Path) -> Path | None:
    return next(reversed(list_checkpoints(work_dir)), None)


def resumable(work_dir: Path) -> list[Path]:
    """List what a run can continue from, newest first; with no other, its best."""
    best = [work_dir / BEST] if (work_dir / BEST).is_file() else []
    return list_checkpoints(work_dir)[::-1] or best


def holds_other_run(work_dir: Path, resumed: Path | None) -> bool:
    """Tell whether the work dir's newest checkpoint is another than `resumed`."""
    return any(newest != resumed for newest in resumable(work_dir)[:1])


def lock(work_dir: Path, last: Path | None) -> IO[str]:
    """Keep other runs out until the returned file is closed, or this process dies.

    Args:
        last: The checkpoint that this run resumes. No other may be the newest.
    """
    make_work_dir(work_dir)
    file = (work_dir / '.lock').open('a')
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        taken = holds_other_run(work_dir, last)
    except (BlockingIOError, PermissionError):
        taken = True
    if taken:
        file.close()
        raise UserError(f'Another run is using {work_dir}. Pass another --work-dir.')
    for path in work_dir.glob(f'.*.pth.*{PARTIAL_SUFFIX}'):  # of a killed save
        path.unlink()
    return file


def prune(work_dir: Path, keep: int | None, after: int = 0) -> None:
    """Delete all but the newest `keep` checkpoints, of those past the step `after`."""
    for path in list_checkpoints(work_dir)[:-keep] if keep else ():
        if step_of(path) > after:
            path.unlink()


def save_initial_weights(start: Encoder, path: Path) -> None:
    """Write the weights that a run starts from, but never over another file."""
    if not path.exists():
        write_encoder(start, path)
        return
    with suppress(UserError):  # A start that died before its first checkpoint left it.
        with torch.random.fork_rng(devices=[]):
            kept = restore_encoder(read_checkpoint(path), None, path)
        pairs = zip(kept.parameters(), start.parameters(), strict=False)
        if all(torch.equal(old, new.cpu()) for old, new in pairs):
            return
    raise UserError(
        f'The run would replace {path} with the weights that it starts from. Move that '
        'file, or pass another --work-dir.'
    )


def find_checkpoint(path: Path) -> Path:
    """Return `path` if it is a file, or else its run's last checkpoint."""
    if path.is_file():
        return path
    if newest := newest_checkpoint(path):
        return newest
    fault = 'holds no checkpoint' if path.is_dir() else 'does not exist'
    raise UserError(
        f'{path} {fault}. Pass a work dir, a checkpoint, timm:NAME, hf:NAME or '
        'random:CONFIG.'
    )
