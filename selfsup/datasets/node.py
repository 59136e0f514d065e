"""Memory that all ranks and workers of a node share."""

import ctypes
import fcntl
import mmap
import os
import pickle
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any, TypeVar

from selfsup.environment import local_rank, local_ranks
from selfsup.ops.collectives import at_own_pace, gather_objects, rank, world_size

T = TypeVar('T')


def _nameless_file() -> int:
    """Call libc itself, since conda's Python is built without `os.memfd_create`."""
    close_on_exec = 1
    file = ctypes.CDLL(None, use_errno=True).memfd_create(b'selfsup', close_on_exec)
    if file < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return file


def _leads_node() -> bool:
    return world_size() == 1 or local_rank() == 0


def _from_leader(value: Any) -> Any:
    return gather_objects(value)[rank() - local_rank()] if world_size() > 1 else value


class NodeMemory:
    """`size` zero bytes that take up room only once written. All ranks must call it.

    The file behind it has no name, so not even a killed run leaves it behind, and it
    does not count against /dev/shm.
    """

    def __init__(self, size: int) -> None:
        address = None
        if _leads_node():
            self._file = _nameless_file()
            os.ftruncate(self._file, size)
            address = f'/proc/{os.getpid()}/fd/{self._file}'
        address = _from_leader(address)
        if not _leads_node():
            self._file = os.open(address, os.O_RDWR)
        weakref.finalize(self, os.close, self._file)
        self.buffer = memoryview(mmap.mmap(self._file, 0))
        gather_objects(None)  # The address is valid only while the leader holds it.

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out. The lock dies with its holder."""
        fcntl.lockf(self._file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN)


def build_once_per_node(build: Callable[[], T]) -> T:
    """Call `build` on each node's first rank, and share the result's NumPy arrays."""
    if max(gather_objects(local_ranks())) == 1 or world_size() == 1:
        with at_own_pace():
            return build()
    arrays: list[pickle.PickleBuffer] = []
    outline = b''
    with at_own_pace():
        if _leads_node():
            outline = pickle.dumps(build(), protocol=5, buffer_callback=arrays.append)
    outline, sizes = _from_leader((outline, [array.raw().nbytes for array in arrays]))
    bounds = [0, *accumulate(-(-size // 64) * 64 for size in sizes)]  # aligned
    memory = NodeMemory(bounds[-1] + 1)
    slots = [
        memory.buffer[a:b][:n]
        for (a, b), n in zip(pairwise(bounds), sizes, strict=True)
    ]
    for slot, array in zip(slots, arrays, strict=False):  # Only the leader has arrays.
        slot[:] = array.raw()
    gather_objects(None)
    return pickle.loads(outline, buffers=slots)
