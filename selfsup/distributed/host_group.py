"""Communication between the ranks' hosts, over gloo. It never waits for a GPU."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from mmengine.dist import get_rank, get_world_size
from threadpoolctl import threadpool_limits
from torch import Tensor

from selfsup.distributed.limits import usable_cores
from selfsup.distributed.ranks import local_ranks, timeout
from selfsup.errors import UserError

T = TypeVar('T')


_BEATS = 20  # in the time that a rank waits


def gather_objects(value: Any) -> list[Any]:
    """Return every rank's picklable `value`, without waiting for a device."""
    values = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value, _host_group(dist.group.WORLD))
    return values


@lru_cache(2)
def _host_group(world: object, purpose: str = 'data') -> Any:
    """Connect the ranks' hosts: it takes no GPU memory, and notices a dead peer."""
    try:
        return dist.new_group(backend='gloo', timeout=timeout())
    except RuntimeError as error:
        error.args = (
            f'{error}\nIf the nodes never meet, set '
            'GLOO_SOCKET_IFNAME to the network interface that joins them.',
        )
        raise


@contextmanager
def with_heartbeat() -> Iterator[None]:
    """Let each rank work for any time, and then wait for all. It does not nest.

    A thread gives signs of life meanwhile, so only a dead rank trips the timeout.
    """
    if get_world_size() == 1:
        yield
        return
    group, done = _host_group(dist.group.WORLD, 'life'), threading.Event()

    def beat() -> None:
        while True:
            all_done = torch.tensor(int(done.wait(timeout().total_seconds() / _BEATS)))
            dist.all_reduce(all_done, dist.ReduceOp.MIN, group)
            if all_done.numpy():
                return

    with ThreadPoolExecutor(1) as pool:
        beating = pool.submit(beat)
        try:
            yield
        finally:
            done.set()
        beating.result()


def stack_host_tensors(value: Tensor) -> Tensor:
    """Return (R, ...), every rank's CPU `value`, without waiting for a device."""
    stacked = value.repeat(get_world_size(), *[1] * value.ndim)
    if get_world_size() > 1:
        dist.all_gather(list(stacked), value, _host_group(dist.group.WORLD))
    return stacked


def collect_rows_(rows: Tensor, bounds: Sequence[int]) -> None:
    """Fill rank 0's `rows[bounds[r]:bounds[r + 1]]` with rank r's CPU `rows`."""
    for sender in range(1, get_world_size()):
        group, own = _host_group(dist.group.WORLD), slice(*bounds[sender : sender + 2])
        if own.start < own.stop and get_rank() == sender:
            dist.send(rows, 0, group)
        elif own.start < own.stop and get_rank() == 0:
            dist.recv(rows[own], sender, group)


def on_rank0(function: Callable[[], T]) -> T:
    """Call `function` on rank 0, however long it takes, and share its result."""
    if get_world_size() == 1:
        return function()
    results: list[Any] = [None]
    with with_heartbeat():
        try:
            results[0] = function() if get_rank() == 0 else None
        except (UserError, OSError) as mistake:
            results[0] = mistake
    dist.broadcast_object_list(results, 0, _host_group(dist.group.WORLD))
    if isinstance(results[0], UserError | OSError):
        raise results[0]
    return results[0]


def on_rank0_with_all_cores(function: Callable[[], T]) -> T:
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

    return on_rank0(with_all_cores if local_ranks() > 1 else function)
