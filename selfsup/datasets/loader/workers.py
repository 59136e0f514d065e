"""Map a function over jobs in worker processes, keeping the results in order."""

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
from typing import Any

import cv2
import torch
from torch.utils.data import DataLoader, Dataset

from selfsup.distributed.limits import cores_per_rank
from selfsup.distributed.ranks import STOP_SIGNALS, timeout
from selfsup.distributed.shared_memory import (
    PickledValue,
    memory_file,
    read_arrays,
    write_arrays,
)
from selfsup.errors import LoaderFailed, UserError, check_count

_MAX_DEFAULT_WORKERS = 16


def resolve_workers(num_workers: int | str) -> int:
    """Return the worker count. 'auto' means this rank's cores, up to 16."""
    if num_workers == 'auto':
        return min(cores_per_rank(), _MAX_DEFAULT_WORKERS)
    check_count('num_workers', num_workers, minimum=0)
    return int(num_workers)


class _ResultFiles:
    """A pool of in-memory files that carry results from the workers.

    A file is reused once all arrays that point into it have been freed.
    """

    def __init__(self, count: int) -> None:
        self._free = [memory_file() for _ in range(count)]
        for file in self._free:
            weakref.finalize(self, os.close, file)

    def take(self) -> int | None:
        """Return a free file, or None to send the result through a pipe instead.

        The pool runs out only if the caller keeps more results than it declared.
        """
        return self._free.pop() if self._free else None

    def read(self, file: int | None, outline: PickledValue) -> Any:
        """Rebuild a result without copying its arrays out of `file`."""
        if file is None:
            return pickle.loads(outline.pickled)
        weakref.finalize(memory := mmap.mmap(file, 0), self._free.append, file)
        return read_arrays(outline, memory)


class _JobDataset[Job](Dataset):
    """A torch dataset that runs `function` on a job and writes the result to a file."""

    def __init__(self, function: Callable[[Job], Any]) -> None:
        self.function = function

    def __getitem__(
        self, request: tuple[Job, int | None]
    ) -> tuple[int | None, PickledValue]:
        job, file = request
        try:
            result = self.function(job)
        except UserError as error:
            # Return the error: if raised, torch would add a traceback to its message.
            result = error
        return file, write_arrays(result, file)


def _identity(result: Any) -> Any:
    return result


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Block the stop signals while workers are forked.

    Workers inherit the signal mask, so they survive a signal to the process group until
    the main process has saved a checkpoint.
    """
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _start_worker(worker: int) -> None:
    def exit_on_parent_sigterm() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=exit_on_parent_sigterm, daemon=True).start()
    # Garbage-collecting inherited objects would copy their pages and free CUDA tensors.
    gc.freeze()


def map_in_workers[Job, Result](
    function: Callable[[Job], Result],
    jobs: Iterable[Job],
    workers: int,
    prefetch: int = 2,
    kept: int = 1,
) -> Iterator[Result]:
    """Yield `function(job)` for each job, in order.

    Args:
        workers: The number of worker processes. With 0, jobs run in this process.
        prefetch: The number of jobs that each worker may run ahead.
        kept: The number of results that the caller keeps in memory at a time.

    Raises:
        LoaderFailed: If a worker times out.
    """
    # Workers inherit this. OpenCV's thread pool only slows down such small images.
    cv2.setNumThreads(0)
    if not workers:
        yield from map(function, jobs)
        return
    files = _ResultFiles(workers * prefetch + kept + 2)
    # Time out before the other ranks do, so that this rank can report the cause.
    seconds = timeout().total_seconds() / 2
    existing = set(multiprocessing.active_children())
    with warnings.catch_warnings(), _stop_signals_blocked():
        warnings.filterwarnings('ignore', 'This DataLoader will create')
        outlines = iter(
            DataLoader(
                _JobDataset(function),
                batch_size=None,
                sampler=((job, files.take()) for job in jobs),
                collate_fn=_identity,
                num_workers=workers,
                prefetch_factor=prefetch,
                timeout=seconds,
                # Fork, to share the index, the cache and the result files.
                multiprocessing_context='fork',
                worker_init_fn=_start_worker,
                generator=torch.Generator(),
            )
        )
    processes = set(multiprocessing.active_children()) - existing
    try:
        for file, outline in outlines:
            if isinstance(result := files.read(file, outline), UserError):
                raise result
            yield result
    except RuntimeError as error:
        if not str(error).startswith('DataLoader timed out'):
            raise
        for process in processes:
            with suppress(RuntimeError):  # torch reports the killed worker.
                process.kill()
                process.join(1)
        raise LoaderFailed(
            f'A loader worker has returned no images for {seconds:g} s. A disk or '
            'network mount may have stalled, or a transform may never return. If it is '
            f'only slow, raise SELFSUP_TIMEOUT from {2 * seconds:g}.'
        ) from error
