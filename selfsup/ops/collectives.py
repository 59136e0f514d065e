"""Reductions over ranks. On one rank each is the identity."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from selfsup.distributed.ranks import timeout
from selfsup.errors import UserError

T = TypeVar('T')
_BEATS = 20  # in the time that a rank waits


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


class _MeanOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        total = value.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total / world_size()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def mean_over_ranks(value: Tensor) -> Tensor:
    """Average over ranks, for a loss term that is then the same on every rank.

    The backward pass is the identity: DDP's own averaging supplies the 1/R, which
    makes the gradient exactly that of the global batch.
    """
    return value if world_size() == 1 else _MeanOverRanks.apply(value)


class _StackRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        stacked = value.new_empty(world_size(), *value.shape)
        dist.all_gather(list(stacked.unbind()), value.contiguous())
        return stacked

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total[rank()]


def stack_ranks(value: Tensor) -> Tensor:
    """Return (R, ...), every rank's `value`. Gradients flow back from all ranks."""
    return value[None] if world_size() == 1 else _StackRanks.apply(value)


def gather_objects(value: Any) -> list[Any]:
    """Return every rank's picklable `value`, without waiting for a device."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value, _host_group(dist.group.WORLD))
    return values


def gather_batch(rows: Tensor) -> Tensor:
    """Return all ranks' rows in the global batch's order, with gradients."""
    return stack_ranks(rows).transpose(0, 1).flatten(0, 1)


def own_rows(rows: Tensor) -> Tensor:
    """Return this rank's share of a global batch: the inverse of `gather_batch`."""
    return rows[rank() :: world_size()]


def sum_over_ranks_(value: Tensor) -> Tensor:
    """Sum in place, without gradients."""
    if world_size() > 1:
        dist.all_reduce(value)
    return value


@torch.library.custom_op('selfsup::sum_over_ranks', mutates_args=())
def sum_over_ranks(value: Tensor) -> Tensor:
    """Sum without gradients, in a form that `torch.compile` can take into a graph.

    It is an opaque operator because Inductor miscompiles a traced `all_reduce` of a
    `torch.stack`: it also overwrites the tensors that were stacked.
    """
    return sum_over_ranks_(value.clone(memory_format=torch.contiguous_format))


sum_over_ranks.register_fake(lambda value: value.new_empty(value.shape))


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
def at_own_pace() -> Iterator[None]:
    """Let each rank work for any time, and then wait for all. It does not nest.

    A thread gives signs of life meanwhile, so only a dead rank trips the timeout.
    """
    if world_size() == 1:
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


def stack_hosts(value: Tensor) -> Tensor:
    """Return (R, ...), every rank's CPU `value`, without waiting for a device."""
    stacked = value.repeat(world_size(), *[1] * value.ndim)
    if world_size() > 1:
        dist.all_gather(list(stacked), value, _host_group(dist.group.WORLD))
    return stacked


def collect_rows_(rows: Tensor, bounds: Sequence[int]) -> None:
    """Fill rank 0's `rows[bounds[r]:bounds[r + 1]]` with rank r's CPU `rows`."""
    for sender in range(1, world_size()):
        group, own = _host_group(dist.group.WORLD), slice(*bounds[sender : sender + 2])
        if own.start < own.stop and rank() == sender:
            dist.send(rows, 0, group)
        elif own.start < own.stop and rank() == 0:
            dist.recv(rows[own], sender, group)


def on_first_rank(function: Callable[[], T]) -> T:
    """Call `function` on rank 0, however long it takes, and share its result."""
    if world_size() == 1:
        return function()
    results: list[Any] = [None]
    with at_own_pace():
        try:
            results[0] = function() if rank() == 0 else None
        except (UserError, OSError) as mistake:
            results[0] = mistake
    dist.broadcast_object_list(results, 0, _host_group(dist.group.WORLD))
    if isinstance(results[0], UserError | OSError):
        raise results[0]
    return results[0]
