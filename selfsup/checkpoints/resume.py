"""Choose the work dir and the checkpoint to resume from.

The public functions must be called on all ranks.
"""

import glob
import hashlib
import json
import sys
import time
from pathlib import Path
from typing import Any

from selfsup.checkpoints.formats.selfsup import is_intact, read_checkpoint
from selfsup.checkpoints.work_dir import find_checkpoint, resumable_checkpoints
from selfsup.distributed.host_group import gather_objects, on_rank0
from selfsup.distributed.job import is_restart, job_ids
from selfsup.errors import UserError


def job_dir(name: str, job: Any, resume: bool) -> Path:
    """Return the work dir of a job, named after a hash of its settings.

    Args:
        name: The prefix of the folder name.
        job: The job's settings, as JSON-serialisable data.
        resume: Return the job's latest work dir, if there is one, instead of a new one.
            A job that torchrun or Slurm restarts always gets its earlier work dir.
    """
    digest = hashlib.sha256(json.dumps(job, sort_keys=True).encode()).hexdigest()
    stem, marks = f'{name}_{digest[:8]}_', job_ids()

    def pick() -> Path:
        for earlier in sorted(Path('work_dirs').glob(f'{glob.escape(stem)}*'))[::-1]:
            # The runs of a sweep are in subfolders.
            if resume or any(
                is_restart(d, marks) for d in (earlier, *earlier.glob('*/'))
            ):
                return earlier
        return Path('work_dirs', stem + time.strftime('%Y%m%d_%H%M%S'))

    return on_rank0(pick)


def checkpoint_to_resume(work_dir: Path, resume: bool | str | Path) -> Path | None:
    """Return the checkpoint to resume from, or None to start a new run.

    A job that torchrun or Slurm restarts resumes from its work dir even if `resume` is
    False.

    Args:
        resume: True or 'auto' for the last intact checkpoint in the work dir, or a
            path.
    """
    if not isinstance(resume, bool | str | Path):
        raise UserError(
            f"resume must be True, False, 'auto' or a path, not {resume!r}."
        )
    marks = job_ids()

    def pick() -> Path | None:
        has_run = bool(resumable_checkpoints(work_dir))
        if resume in (True, 'auto') or (has_run and is_restart(work_dir, marks)):
            return _last_intact(work_dir) if has_run else None
        return _named_checkpoint(Path(str(resume)), work_dir) if resume else None

    last = on_rank0(pick)
    if not all(gather_objects(last is None or last.is_file())):
        raise UserError(
            f'Not all nodes can see {last}. Put the work dir on a shared file system.'
        )
    return last


def _named_checkpoint(path: Path, work_dir: Path) -> Path:
    """Check that the run can resume from the checkpoint that the user named."""
    path = find_checkpoint(path.expanduser())
    if not is_intact(path):
        raise UserError(f'{path} is truncated, damaged or not a checkpoint.')
    if 'optimizer' not in read_checkpoint(path):
        raise UserError(
            f'{path} contains only a backbone, so a run cannot resume from it. Pass it '
            'as --init.'
        )
    if existing := resumable_checkpoints(work_dir):
        newest = existing[0]
        if not newest.samefile(path):
            raise UserError(
                f'{work_dir} already contains {newest.name}, which resuming from '
                f'{path} would replace. Pass --resume without a path to continue from '
                f'{newest.name}, or pass another --work-dir.'
            )
        return newest
    return path


def _last_intact(work_dir: Path) -> Path:
    """Return the newest intact checkpoint, and rename newer ones to *.damaged."""
    paths = resumable_checkpoints(work_dir)
    if not (last := next(filter(is_intact, paths), None)):
        raise UserError(
            f'Every checkpoint in {work_dir} is truncated or damaged: '
            f'{", ".join(path.name for path in paths)}. Restore one, or start a new '
            'run in another --work-dir.'
        )
    for path in paths[: paths.index(last)]:
        renamed = path.replace(path.with_name(f'{path.name}.damaged'))
        print(
            f'{path} is truncated or damaged, and was renamed to {renamed.name}. '
            f'Resuming from {last.name}.',
            file=sys.stderr,
        )
    return last
