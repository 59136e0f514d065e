"""Telling a restart of the same job from a new one."""

import json
import os
from pathlib import Path

from selfsup.distributed.host_group import gather_objects
from selfsup.fileio import write_atomic

_JOB = '.job'


def job_marks() -> list[str]:
    """Name what outlives a restart: each node's torchrun, and Slurm's job."""
    marks = []
    if error_file := os.environ.get('TORCHELASTIC_ERROR_FILE'):
        # That folder is new for each torchrun.
        marks.append(f'torchrun {Path(error_file).parents[2]}')
    if job := os.environ.get('SLURM_JOB_ID'):
        marks.append(f'slurm {job}')
    return sorted({mark for each in gather_objects(marks) for mark in each})


def claim(work_dir: Path, marks: list[str]) -> None:
    """Note whose the work dir is. Only rank 0 calls this, holding the lock."""
    if marks:
        write_atomic(work_dir / _JOB, json.dumps([os.getpid(), marks]).encode())


def is_restart(work_dir: Path, marks: list[str]) -> bool:
    """A restart count alone would not do: the first try may have been refused."""
    if not (work_dir / _JOB).is_file():
        return False
    process, earlier = json.loads((work_dir / _JOB).read_bytes())
    requeued = int(os.environ.get('SLURM_RESTART_COUNT', 0)) > 0
    kinds = {mark.split()[0] for mark in set(marks) & set(earlier)}
    return ('slurm' in kinds and requeued) or (
        'torchrun' in kinds and process != os.getpid()
    )
