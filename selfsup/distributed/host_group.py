"""CPU communication between ranks, over gloo. It never synchronises with a GPU."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from mmengine.dist import get_rank, get_world_size
from threadpoolctl import threadpool_limits
from torch import Tensor

from selfsup.distributed.limits import usable_cores
from selfsup.distributed.ranks import local_world_size, timeout
from selfsup.errors import UserError

_HEARTBEATS_PER_TIMEOUT = 20


def gather_objects(value: Any) -> list[Any]:
    """All-gather a picklable `value` into a list, in rank order."""
    values = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value, _host_group(dist.group.WORLD))
    return values


@lru_cache(2)
def _host_group(world: object, purpose: str = 'data') -> Any:
    """Return a gloo group, which uses no GPU memory and detects a dead peer.

    The arguments are only cache keys: there is one group per `world` and `purpose`.
    """
    try:
        return dist.new_group(backend='gloo', timeout=timeout())
    except RuntimeError as error:
        error.args = (
            f'{error}\nIf the nodes cannot connect, set '
            'GLOO_SOCKET_IFNAME to the network interface that links them.',
        )
        raise


@contextmanager
def with_heartbeat() -> Iterator[None]:
    """Run a block of any duration on each rank, then wait for all ranks.

    A background thread sends heartbeats, so only a dead rank causes a timeout. It
    cannot be nested.
    """
    if get_world_size() == 1:
        yield
        return
    group, done = _host_group(dist.group.WORLD, 'life'), threading.Event()

    def send_heartbeats() -> None:
        while True:
            all_done = torch.tensor(
                int(done.wait(timeout().total_seconds() / _HEARTBEATS_PER_TIMEOUT))
            )
            dist.all_reduce(all_done, dist.ReduceOp.MIN, group)
            if all_done.numpy():
                return

    with ThreadPoolExecutor(1) as pool:
        heartbeat = pool.submit(send_heartbeats)
        try:
            yield
        finally:
            done.set()
        heartbeat.result()


def stack_host_tensors(value: Tensor) -> Tensor:
    """All-gather the CPU tensor `value` into (R, ...), for R ranks."""
    stacked = value.repeat(get_world_size(), *[1] * value.ndim)
    if get_world_size() > 1:
        dist.all_gather(list(stacked), value, _host_group(dist.group.WORLD))
    return stacked


def collect_rows_(rows: Tensor, bounds: Sequence[int]) -> None:
    """Gather the CPU `rows` of all ranks into rank 0's `rows`, in place.

    Args:
        rows: On rank 0 the full output, and on other ranks only their own rows.
        bounds: R + 1 offsets. Rank r fills `rows[bounds[r]:bounds[r + 1]]` on rank 0.
    """
    for sender in range(1, get_world_size()):
        group, part = _host_group(dist.group.WORLD), slice(*bounds[sender : sender + 2])
        if part.start < part.stop and get_rank() == sender:
            dist.send(rows, 0, group)
        elif part.start < part.stop and get_rank() == 0:
            dist.recv(rows[part], sender, group)


def on_rank0[T](function: Callable[[], T]) -> T:
    """Call `function` on rank 0, with no time limit, and broadcast its result.

    Call it on all ranks. A `UserError` or `OSError` is raised on all of them.
    """
    if get_world_size() == 1:
        return function()
    results: list[Any] = [None]
    with with_heartbeat():
        try:
            results[0] = function() if get_rank() == 0 else None
        except (UserError, OSError) as error:
            results[0] = error
    dist.broadcast_object_list(results, 0, _host_group(dist.group.WORLD))
    if isinstance(results[0], UserError | OSError):
        raise results[0]
    return results[0]


def on_rank0_with_all_cores[T](function: Callable[[], T]) -> T:
    """Like `on_rank0`, but also use the CPU cores of the node's waiting ranks."""

    def with_all_cores() -> T:
        threads = torch.get_num_threads()
        # With more threads than cores, they busy-wait and run many times slower.
        torch.set_num_threads(
            count := min(threads * local_world_size(), usable_cores())
        )
        try:
            with threadpool_limits(count, 'blas'):
                return function()
        finally:
            torch.set_num_threads(threads)

    return on_rank0(with_all_cores if local_world_size() > 1 else function)
