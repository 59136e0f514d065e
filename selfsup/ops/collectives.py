"""Reductions over ranks. On one rank each is the identity."""

from typing import Any

import torch
import torch.distributed as dist
from mmengine.dist import get_rank, get_world_size
from torch import Tensor


class _MeanOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        total = value.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total / get_world_size()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def mean_over_ranks(value: Tensor) -> Tensor:
    """Average over ranks, for a loss term that is then the same on every rank.

    The backward pass is the identity: DDP's own averaging supplies the 1/R, which
    makes the gradient exactly that of the global batch.
    """
    return value if get_world_size() == 1 else _MeanOverRanks.apply(value)


class _StackRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        stacked = value.new_empty(get_world_size(), *value.shape)
        dist.all_gather(list(stacked.unbind()), value.contiguous())
        return stacked

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total[get_rank()]


def stack_ranks(value: Tensor) -> Tensor:
    """Return (R, ...), every rank's `value`. Gradients flow back from all ranks."""
    return value[None] if get_world_size() == 1 else _StackRanks.apply(value)


def gather_batch(rows: Tensor) -> Tensor:
    """Return all ranks' rows in the global batch's order, with gradients."""
    return stack_ranks(rows).transpose(0, 1).flatten(0, 1)


def own_rows(rows: Tensor) -> Tensor:
    """Return this rank's share of a global batch: the inverse of `gather_batch`."""
    return rows[get_rank() :: get_world_size()]


def sum_over_ranks_(value: Tensor) -> Tensor:
    """Sum in place, without gradients."""
    if get_world_size() > 1:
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
