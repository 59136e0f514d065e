"""Which work dir and checkpoint a start continues from. All ranks call these."""

import glob
import hashlib
import json
import sys
import time
from pathlib import Path
from typing import Any

from selfsup.checkpoints.formats.selfsup import is_intact, read_checkpoint
from selfsup.checkpoints.work_dir import find_checkpoint, resumable
from selfsup.distributed.host_group import gather_objects, on_rank0
from selfsup.distributed.job import is_restart, job_marks
from selfsup.errors import UserError


def job_dir(name: str, job: Any, resume: bool) -> Path:
    """Name a new work dir after a job's settings; to resume, find the job's latest."""
    digest = hashlib.sha256(json.dumps(job, sort_keys=True).encode()).hexdigest()
    stem, marks = f'{name}_{digest[:8]}_', job_marks()

    def pick() -> Path:
        for earlier in sorted(Path('work_dirs').glob(f'{glob.escape(stem)}*'))[::-1]:
            # A sweep's runs lie one folder down.
            if resume or any(
                is_restart(d, marks) for d in (earlier, *earlier.glob('*/'))
            ):
                return earlier
        return Path('work_dirs', stem + time.strftime('%Y%m%d_%H%M%S'))

    return on_rank0(pick)


def checkpoint_to_resume(work_dir: Path, resume: bool | str | Path) -> Path | None:
    """Return the checkpoint that this start continues from, if there is one.

    A job that torchrun or Slurm restarts continues its own work dir without `resume`.

    Args:
        resume: True or 'auto' for the work dir's last intact checkpoint, or a path.
    """
    if not isinstance(resume, bool | str | Path):
        raise UserError(
            f"resume must be True, False, 'auto' or a path, not {resume!r}."
        )
    marks = job_marks()

    def pick() -> Path | None:
        has_run = bool(resumable(work_dir))
        if resume in (True, 'auto') or (has_run and is_restart(work_dir, marks)):
            return _last_intact(work_dir) if has_run else None
        return _named_checkpoint(Path(str(resume)), work_dir) if resume else None

    last = on_rank0(pick)
    if not all(gather_objects(last is None or last.is_file())):
        raise UserError(
            f'Not all nodes see {last}. Put the work dir on a file system that they '
            'share.'
        )
    return last


def _named_checkpoint(path: Path, work_dir: Path) -> Path:
    path = find_checkpoint(path.expanduser())
    if not is_intact(path):
        raise UserError(f'{path} is cut short, damaged or not a checkpoint.')
    if 'optimizer' not in read_checkpoint(path):
        raise UserError(f'{path} holds only a backbone. Pass it as --init.')
    for newest in resumable(work_dir)[:1]:
        if not newest.samefile(path):
            raise UserError(
                f'{work_dir} holds {newest.name}, which resuming from {path} would '
                'replace. Pass --resume alone to continue that, or another --work-dir.'
            )
        return newest
    return path


def _last_intact(work_dir: Path) -> Path:
    paths = resumable(work_dir)
    if not (last := next(filter(is_intact, paths), None)):
        raise UserError(
            f'Every checkpoint in {work_dir} is cut short or damaged: '
            f'{", ".join(path.name for path in paths)}. Restore one, or start a new '
            'run in another --work-dir.'
        )
    for path in paths[: paths.index(last)]:
        aside = path.replace(path.with_name(f'{path.name}.damaged'))
        print(
            f'{path} is cut short or damaged, and is now {aside.name}. Resuming from '
            f'{last.name}.',
            file=sys.stderr,
        )
    return last
