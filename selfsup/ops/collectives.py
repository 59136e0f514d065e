"""Reductions over ranks. On one rank each is the identity."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from selfsup.errors import UserError

T = TypeVar('T')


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
    """Return every rank's picklable `value`."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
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


@lru_cache(1)
def _host_group(world: object) -> Any:
    """Connect the ranks' hosts: it takes no GPU memory, and notices a dead peer."""
    return dist.new_group(backend='gloo', timeout=timedelta(days=20))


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
    group = _host_group(dist.group.WORLD)
    results: list[Any] = [None]
    if rank() == 0:
        try:
            results[0] = function()
        except UserError as mistake:
            results[0] = mistake
    dist.broadcast_object_list(results, 0, group)
    if isinstance(results[0], UserError):
        raise results[0]
    return results[0]
