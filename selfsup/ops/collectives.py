"""Collective operations over the R ranks. With one rank they do not communicate."""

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
    """Average `value` over ranks, for a loss term that is equal on every rank.

    The backward pass is the identity. DDP's gradient averaging supplies the factor 1/R,
    so the gradient is exactly that of the global batch.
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
    """Stack every rank's `value` into (R, ...). Gradients flow back from all ranks."""
    return value[None] if get_world_size() == 1 else _StackRanks.apply(value)


def gather_batch(rows: Tensor) -> Tensor:
    """All-gather (B, ...) rows into (B·R, ...), with gradients.

    The result is in global batch order: row i of rank r becomes row i·R + r.
    """
    return stack_ranks(rows).transpose(0, 1).flatten(0, 1)


def own_rows(rows: Tensor) -> Tensor:
    """Return this rank's (B, ...) rows of (B·R, ...). It inverts `gather_batch`."""
    return rows[get_rank() :: get_world_size()]


def sum_over_ranks_(value: Tensor) -> Tensor:
    """Sum `value` over ranks in place, without gradients, and return it."""
    if get_world_size() > 1:
        dist.all_reduce(value)
    return value


@torch.library.custom_op('selfsup::sum_over_ranks', mutates_args=())
def sum_over_ranks(value: Tensor) -> Tensor:
    """Sum `value` over ranks, without gradients or a `torch.compile` graph break.

    It is a custom operator because Inductor miscompiles a traced `all_reduce` of a
    `torch.stack`: it also overwrites the tensors that were stacked.
    """
    return sum_over_ranks_(value.clone(memory_format=torch.contiguous_format))


sum_over_ranks.register_fake(lambda value: value.new_empty(value.shape))
