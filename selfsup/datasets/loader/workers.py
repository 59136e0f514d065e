"""Running a function of the loader in worker processes, in order."""

import gc
import mmap
import multiprocessing
import os
import pickle
import signal
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

import cv2
import torch
from torch.utils.data import DataLoader, Dataset

from selfsup.distributed.limits import cores_per_rank
from selfsup.distributed.ranks import STOP_SIGNALS, timeout
from selfsup.distributed.shared_memory import (
    Outline,
    memory_file,
    read_arrays,
    write_arrays,
)
from selfsup.errors import LoaderFailed, UserError, check_count

Job = TypeVar('Job')
Result = TypeVar('Result')

_MAX_DEFAULT_WORKERS = 16


def resolve_workers(num_workers: int | str) -> int:
    """Turn 'auto' into this rank's part of the node's cores."""
    if num_workers == 'auto':
        return min(cores_per_rank(), _MAX_DEFAULT_WORKERS)
    check_count('num_workers', num_workers, least=0)
    return int(num_workers)


class _ResultFiles:
    """Memory files for results, each reused once the arrays in it are dropped."""

    def __init__(self, count: int) -> None:
        self._free = [memory_file() for _ in range(count)]
        for file in self._free:
            weakref.finalize(self, os.close, file)

    def take(self) -> int | None:
        """If the caller keeps more results than it said, others go through a pipe."""
        return self._free.pop() if self._free else None

    def read(self, file: int | None, outline: Outline) -> Any:
        if file is None:
            return pickle.loads(outline.pickled)
        weakref.finalize(memory := mmap.mmap(file, 0), self._free.append, file)
        return read_arrays(outline, memory)


class _Calls(Dataset, Generic[Job]):
    def __init__(self, function: Callable[[Job], Any]) -> None:
        self.function = function

    def __getitem__(self, order: tuple[Job, int | None]) -> tuple[int | None, Outline]:
        job, file = order
        try:
            result = self.function(job)
        except UserError as error:
            result = error  # If raised, torch would paste a traceback into its message.
        return file, write_arrays(result, file)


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


def _start_worker(worker: int) -> None:
    def obey_only_the_parent() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=obey_only_the_parent, daemon=True).start()
    # Collecting the parent's objects would copy their pages, and free CUDA tensors.
    gc.freeze()


def map_in_workers(
    function: Callable[[Job], Result],
    jobs: Iterable[Job],
    workers: int,
    prefetch: int = 2,
    kept: int = 1,
) -> Iterator[Result]:
    """Yield `function(job)` for each job. With no workers it runs in this process.

    Args:
        prefetch: The jobs that each worker may be ahead by.
        kept: How many results the caller holds at a time.
    """
    # Workers inherit this. OpenCV's own pool only costs time on images this small.
    cv2.setNumThreads(0)
    if not workers:
        yield from map(function, jobs)
        return
    files = _ResultFiles(workers * prefetch + kept + 2)
    # The other ranks must still be waiting when this one names the cause.
    seconds = timeout().total_seconds() / 2
    others = set(multiprocessing.active_children())
    with warnings.catch_warnings(), _stop_signals_blocked():
        warnings.filterwarnings('ignore', 'This DataLoader will create')
        outlines = iter(
            DataLoader(
                _Calls(function),
                batch_size=None,
                sampler=((job, files.take()) for job in jobs),
                collate_fn=_unchanged,
                num_workers=workers,
                prefetch_factor=prefetch,
                timeout=seconds,
                # Forking is what shares the index, the cache and the result files.
                multiprocessing_context='fork',
                worker_init_fn=_start_worker,
                generator=torch.Generator(),
            )
        )
    processes = set(multiprocessing.active_children()) - others
    try:
        for file, outline in outlines:
            if isinstance(result := files.read(file, outline), UserError):
                raise result
            yield result
    except RuntimeError as error:
        if not str(error).startswith('DataLoader timed out'):
            raise
        for process in processes:
            with suppress(RuntimeError):  # torch's report that a worker was killed
                process.kill()
                process.join(1)
        raise LoaderFailed(
            f'A loader worker has given no images for {seconds:g} s. A disk or network '
            'mount may have stalled, or a transform may never return. If it is only '
            f'slow, raise SELFSUP_TIMEOUT from {2 * seconds:g}.'
        ) from error
