"""How a rank uses its host while it works: memory, cores and the terminal."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import torch
from threadpoolctl import threadpool_limits

from selfsup.distributed.limits import usable_cores
from selfsup.distributed.ranks import local_ranks
from selfsup.ops.collectives import on_first_rank

T = TypeVar('T')

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h
_reusing = ContextVar('reusing', default=False)


@contextmanager
def memory_reused(device: torch.device) -> Iterator[None]:
    """On a CPU, have glibc keep freed memory for the next step.

    It otherwise returns each large activation to the kernel, and faulting the pages in
    again takes a tenth of a step or more.
    """
    if device.type != 'cpu' or _reusing.get():
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    _reusing.set(True)
    try:
        yield
    finally:
        _reusing.set(False)
        libc.mallopt(_M_MMAP_MAX, 65536)  # glibc's defaults
        libc.mallopt(_M_TRIM_THRESHOLD, 128 * 1024)
        libc.malloc_trim(0)


def alone(function: Callable[[], T]) -> T:
    """Call `function` on rank 0, with the cores of the node's waiting ranks."""

    def with_all_cores() -> T:
        threads = torch.get_num_threads()
        # More threads than cores spin, and are many times slower.
        torch.set_num_threads(count := min(threads * local_ranks(), usable_cores()))
        try:
            with threadpool_limits(count, 'blas'):
                return function()
        finally:
            torch.set_num_threads(threads)

    return on_first_rank(with_all_cores if local_ranks() > 1 else function)
