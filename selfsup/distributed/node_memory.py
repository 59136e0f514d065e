"""Memory that all ranks and workers of a node share."""

import fcntl
import mmap
import os
import socket
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from mmengine.dist import get_world_size

from selfsup.distributed.host_group import gather_objects, with_heartbeat
from selfsup.distributed.ranks import local_rank, local_ranks
from selfsup.distributed.shared_memory import memory_file, read_arrays, write_arrays

T = TypeVar('T')


def _leads_node() -> bool:
    return get_world_size() == 1 or local_rank() == 0


def _from_leader(value: Any) -> Any:
    # By name, since srun and mpirun may deal ranks out to the nodes in turn.
    node = socket.gethostname(), os.environ.get('GROUP_RANK')
    offers = gather_objects((node, value) if _leads_node() else None)
    return value if _leads_node() else dict(filter(None, offers))[node]


def _node_file(size: int) -> int:
    """Open one memory file on all ranks of a node. All ranks must call it."""
    address = None
    if _leads_node():
        os.ftruncate(file := memory_file(), size)
        address = f'/proc/{os.getpid()}/fd/{file}'
    address = _from_leader(address)
    if not _leads_node():
        file = os.open(address, os.O_RDWR)
    gather_objects(None)  # The address is valid only while the leader holds it.
    return file


class NodeMemory:
    """`size` zero bytes that take up room only once written. All ranks must call it."""

    def __init__(self, size: int) -> None:
        self._file = _node_file(size)
        weakref.finalize(self, os.close, self._file)
        self.buffer = memoryview(mmap.mmap(self._file, 0))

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
    if max(gather_objects(local_ranks())) == 1 or get_world_size() == 1:
        with with_heartbeat():
            return build()
    with os.fdopen(_node_file(0), 'r+b') as file:
        with with_heartbeat():
            outline = write_arrays(build(), file.fileno()) if _leads_node() else None
        return read_arrays(_from_leader(outline), mmap.mmap(file.fileno(), 0))
