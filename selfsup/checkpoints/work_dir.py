"""List, lock and prune the checkpoints in a work dir.

The latest checkpoint is found from the step numbers in the file names alone.
"""

import fcntl
import re
from contextlib import suppress
from pathlib import Path
from typing import IO

import torch

from selfsup.checkpoints.formats.selfsup import (
    is_intact,
    read_checkpoint,
    restore_encoder,
    write_encoder,
)
from selfsup.errors import UserError
from selfsup.fileio import PARTIAL_SUFFIX, make_work_dir, read_result
from selfsup.models.encoder import Encoder

BEST = 'best.pth'  # the best kNN score on the run's validation images
MODEL = 'model.pth'  # the model that `eval` or `transfer` has trained
RESULT = 'result.json'  # its scores
START = 'init.pth'  # the backbone that the run started from, if it was given one


def checkpoint_path(work_dir: Path, step: int) -> Path:
    """Return the path of the checkpoint saved at `step`."""
    return work_dir / f'step_{step}.pth'


def list_checkpoints(work_dir: Path) -> list[Path]:
    """List a run's checkpoints, oldest first."""
    paths = (p for p in work_dir.glob('*.pth') if re.fullmatch(r'step_\d+', p.stem))
    return sorted(paths, key=step_of)


def step_of(checkpoint: Path) -> int:
    """Return the step number in a checkpoint's file name."""
    return int(checkpoint.stem.removeprefix('step_'))


def newest_checkpoint(work_dir: Path) -> Path | None:
    """Return the checkpoint with the highest step, or None if there is none."""
    return next(reversed(list_checkpoints(work_dir)), None)


def model_in(work_dir: Path) -> Path | None:
    """Return the model that `eval` or `transfer` has left in a work dir, if any."""
    # A pretraining run's folder may hold an export with the same name.
    is_ours = 'model' in (read_result(work_dir / RESULT) or ())
    return work_dir / MODEL if is_ours and (work_dir / MODEL).is_file() else None


def check_no_pretraining_run(work_dir: Path) -> None:
    """Raise `UserError` if a model would hide a pretraining run in `work_dir`."""
    if (
        (newest := newest_checkpoint(work_dir))
        and is_intact(newest)
        and not read_checkpoint(newest).get('task')
    ):
        raise UserError(f'{work_dir} holds a pretraining run. Pass another --work-dir.')


def resumable_checkpoints(work_dir: Path) -> list[Path]:
    """List the checkpoints that a run can resume from, newest first.

    `best.pth` is listed only if there is no other checkpoint.
    """
    best = [work_dir / BEST] if (work_dir / BEST).is_file() else []
    return list_checkpoints(work_dir)[::-1] or best


def holds_other_run(work_dir: Path, resumed: Path | None) -> bool:
    """Return whether the work dir's newest checkpoint differs from `resumed`."""
    return any(newest != resumed for newest in resumable_checkpoints(work_dir)[:1])


def lock(work_dir: Path, last: Path | None) -> IO[str]:
    """Lock the work dir until the returned file is closed or this process exits.

    Partial checkpoint files are deleted once the lock is held.

    Args:
        last: The checkpoint that this run resumes from. If a different one is the
            newest, the work dir counts as in use by another run.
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
    for path in work_dir.glob(f'.*.pth.*{PARTIAL_SUFFIX}'):  # from interrupted saves
        path.unlink()
    return file


def prune(work_dir: Path, keep: int | None, after: int = 0) -> None:
    """Delete old checkpoints.

    Args:
        keep: The number of newest checkpoints to keep. None or 0 keeps all.
        after: Checkpoints up to and including this step are never deleted.
    """
    if not keep:
        return
    for path in list_checkpoints(work_dir)[:-keep]:
        if step_of(path) > after:
            path.unlink()


def save_initial_weights(start: Encoder, path: Path) -> None:
    """Save the weights that a run starts from. Never overwrite an existing file."""
    if not path.exists():
        write_encoder(start, path)
        return
    # A run that died before its first checkpoint may have left these same weights here.
    with suppress(UserError):
        with torch.random.fork_rng(devices=[]):
            existing = restore_encoder(read_checkpoint(path), None, path)
        pairs = zip(existing.parameters(), start.parameters(), strict=False)
        if all(torch.equal(old, new.cpu()) for old, new in pairs):
            return
    raise UserError(
        f'The run would replace {path} with the weights that it starts from. Move that '
        'file, or pass another --work-dir.'
    )


def find_checkpoint(path: Path) -> Path:
    """Return `path` if it is a file, or else the newest checkpoint in that folder."""
    if path.is_file():
        return path
    if newest := newest_checkpoint(path):
        return newest
    problem = 'holds no checkpoint' if path.is_dir() else 'does not exist'
    raise UserError(
        f'{path} {problem}. Pass a work dir, a checkpoint, timm:NAME, hf:NAME or '
        'random:CONFIG.'
    )
