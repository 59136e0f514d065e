"""Which work dir and checkpoint a start continues from. All ranks call these."""

import glob
import hashlib
import json
import sys
import time
from pathlib import Path
from typing import Any

from selfsup.checkpoints.formats.selfsup import is_intact
from selfsup.checkpoints.work_dir import resumable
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


def checkpoint_to_resume(work_dir: Path, resume: bool) -> Path | None:
    """Return the work dir's last whole checkpoint, if its run may be continued."""
    marks = job_marks()

    def pick() -> Path | None:
        if not resumable(work_dir):
            return None
        if not (resume or is_restart(work_dir, marks)):
            raise UserError(
                f'{work_dir} already holds a run. Pass --resume to continue it, or '
                'another --work-dir.'
            )
        return _last_intact(work_dir)

    last = on_rank0(pick)
    if not all(gather_objects(last is None or last.is_file())):
        raise UserError(
            f'Not all nodes see {last}. Put the work dir on a file system that they '
            'share.'
        )
    return last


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
