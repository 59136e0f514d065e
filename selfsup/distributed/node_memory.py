"""Memory shared by all ranks and data loader workers on a node."""

import fcntl
import mmap
import os
import socket
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mmengine.dist import get_world_size

from selfsup.distributed.host_group import gather_objects, with_heartbeat
from selfsup.distributed.ranks import local_rank, local_world_size
from selfsup.distributed.shared_memory import memory_file, read_arrays, write_arrays


def _is_node_leader() -> bool:
    return get_world_size() == 1 or local_rank() == 0


def _broadcast_from_leader(value: Any) -> Any:
    # Identify nodes by name, since srun and mpirun may assign ranks round-robin.
    node = socket.gethostname(), os.environ.get('GROUP_RANK')
    values = gather_objects((node, value) if _is_node_leader() else None)
    return value if _is_node_leader() else dict(filter(None, values))[node]


def _node_file(size: int) -> int:
    """Open the same in-memory file on all ranks of a node. Call it on all ranks."""
    address = None
    if _is_node_leader():
        os.ftruncate(file := memory_file(), size)
        address = f'/proc/{os.getpid()}/fd/{file}'
    address = _broadcast_from_leader(address)
    if not _is_node_leader():
        file = os.open(address, os.O_RDWR)
    gather_objects(None)  # Barrier: the path is valid only while the leader holds it.
    return file


class NodeMemory:
    """A zero-filled buffer shared by a node's processes. Create it on all ranks.

    Pages use memory only after they are written.

    Attributes:
        buffer: A writable view of the `size` bytes.
    """

    def __init__(self, size: int) -> None:
        self._file = _node_file(size)
        weakref.finalize(self, os.close, self._file)
        self.buffer = memoryview(mmap.mmap(self._file, 0))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold an exclusive inter-process lock, which is released if its owner dies."""
        fcntl.lockf(self._file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN)


def build_once_per_node[T](build: Callable[[], T]) -> T:
    """Call `build` on the first rank of each node, and return the result on all.

    Call it on all ranks. The ranks of a node share the memory of the result's NumPy
    arrays.
    """
    if max(gather_objects(local_world_size())) == 1 or get_world_size() == 1:
        with with_heartbeat():
            return build()
    with os.fdopen(_node_file(0), 'r+b') as file:
        with with_heartbeat():
            outline = (
                write_arrays(build(), file.fileno()) if _is_node_leader() else None
            )
        return read_arrays(_broadcast_from_leader(outline), mmap.mmap(file.fileno(), 0))
