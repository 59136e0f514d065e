"""Running a function of the loader in worker processes, in order."""

import os
import shutil
import signal
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import cv2
import torch
from torch.utils.data import DataLoader, Dataset

from selfsup.environment import STOP_SIGNALS, local_ranks, usable_cores
from selfsup.errors import UserError, check_count

Job = TypeVar('Job')
Result = TypeVar('Result')

# More workers than this only hold more batches in memory.
_MAX_DEFAULT_WORKERS = 16
_PREFETCH = 2


def resolve_workers(num_workers: int | str) -> int:
    """Turn 'auto' into this rank's share of the node's cores."""
    if num_workers == 'auto':
        return min(usable_cores() // local_ranks(), _MAX_DEFAULT_WORKERS)
    check_count('num_workers', num_workers, least=0)
    return int(num_workers)


def check_shared_memory(workers: int, result_bytes: int) -> None:
    """Refuse to start workers that would die of a bus error, as in a default Docker."""
    if not workers:
        return
    needed = local_ranks() * (workers * _PREFETCH + 2) * result_bytes
    if needed > (free := shutil.disk_usage('/dev/shm').free):
        raise UserError(
            f'The loader needs {needed / 1e9:.2f} GB of shared memory; /dev/shm has '
            f'{free / 1e9:.2f} GB free. Enlarge it (docker run --shm-size), or lower '
            f'num_workers from {workers}; 0 needs none.'
        )


class _Calls(Dataset, Generic[Job, Result]):
    def __init__(self, function: Callable[[Job], Result]) -> None:
        self.function = function

    def __getitem__(self, job: Job) -> Result | UserError:
        try:
            return self.function(job)
        except UserError as error:
            return error  # If raised, torch would paste a traceback into its message.


def _unchanged(result: Any) -> Any:
    return result


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Workers inherit this, and so outlive a signal to the group until it has saved."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _obey_only_the_parent(worker: int) -> None:
    def listen() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()


def map_in_workers(
    function: Callable[[Job], Result],
    jobs: Iterable[Job],
    workers: int,
    pin_memory: bool = False,
) -> Iterator[Result]:
    """Yield `function(job)` for each job. With no workers it runs in this process."""
    # Workers inherit this. OpenCV's own pool only costs time on images this small.
    cv2.setNumThreads(0)
    with warnings.catch_warnings(), _stop_signals_blocked():
        warnings.filterwarnings('ignore', 'This DataLoader will create')
        results = iter(
            DataLoader(
                _Calls(function),
                batch_size=None,
                sampler=jobs,
                collate_fn=_unchanged,
                num_workers=workers,
                pin_memory=pin_memory,
                prefetch_factor=_PREFETCH if workers else None,
                # Forking is what shares the index and the cache.
                multiprocessing_context='fork' if workers else None,
                worker_init_fn=_obey_only_the_parent,
                generator=torch.Generator(),
            )
        )
    for result in results:
        if isinstance(result, UserError):
            raise result
        yield result
