"""Tuning of glibc's memory allocator for work on a CPU."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h
_reusing = ContextVar('reusing', default=False)


@contextmanager
def reuse_host_memory(device: torch.device) -> Iterator[None]:
    """If `device` is a CPU, make glibc keep freed memory for the next step.

    By default glibc returns each large activation to the kernel, and the resulting page
    faults take 10% of a step or more.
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
