"""Detecting whether a process is a restart of an earlier job or a new job."""

import json
import os
from pathlib import Path

from selfsup.distributed.host_group import gather_objects
from selfsup.fileio import write_atomic

_JOB_FILE = '.job'


def job_ids() -> list[str]:
    """Return IDs that survive a restart: of each node's torchrun, and the Slurm job.

    Call it on all ranks.
    """
    marks = []
    if error_file := os.environ.get('TORCHELASTIC_ERROR_FILE'):
        # Each torchrun invocation creates a new folder at this level.
        marks.append(f'torchrun {Path(error_file).parents[2]}')
    if job := os.environ.get('SLURM_JOB_ID'):
        marks.append(f'slurm {job}')
    return sorted({mark for rank_marks in gather_objects(marks) for mark in rank_marks})


def claim_work_dir(work_dir: Path, marks: list[str]) -> None:
    """Record that the job with `marks` owns `work_dir`.

    Call it only on rank 0, while holding the lock on the work dir.
    """
    if marks:
        write_atomic(work_dir / _JOB_FILE, json.dumps([os.getpid(), marks]).encode())


def is_restart(work_dir: Path, marks: list[str]) -> bool:
    """Return whether the job with `marks` claimed `work_dir` before a restart.

    The restart count alone is not enough: the first attempt may have been denied the
    work dir.
    """
    if not (work_dir / _JOB_FILE).is_file():
        return False
    earlier_pid, earlier_marks = json.loads((work_dir / _JOB_FILE).read_bytes())
    requeued = int(os.environ.get('SLURM_RESTART_COUNT', 0)) > 0
    launchers = {mark.split()[0] for mark in set(marks) & set(earlier_marks)}
    return ('slurm' in launchers and requeued) or (
        'torchrun' in launchers and earlier_pid != os.getpid()
    )
