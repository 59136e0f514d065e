"""FSDP2 sharding, and conversion between shards and the full tensors in checkpoints."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.dist import get_rank, get_world_size
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map


def is_sharded(value: Any) -> bool:
    """Return whether `value` is a `DTensor`."""
    return hasattr(value, 'full_tensor')  # Avoids the 1 s import of DTensor.


def full_tensor(value: Any) -> Any:
    """All-gather a sharded tensor, or return any other value. Call it on all ranks."""
    return value.full_tensor() if is_sharded(value) else value


def local_tensors(tensors: Sequence[Any]) -> list[Tensor]:
    """Return this rank's shard of each tensor, for in-place updates."""
    return [
        tensor._local_tensor if is_sharded(tensor) else tensor for tensor in tensors
    ]


def gather_state(state: Any) -> Any:
    """Gather the sharded tensors in a nested `state` to the CPU of rank 0.

    Call it on all ranks. Tensors are gathered one at a time, and the other ranks get
    None for each of them.
    """

    def gather(value: Any) -> Any:
        if not is_sharded(value):
            return value
        full = value.full_tensor()
        return full.cpu() if get_rank() == 0 else None

    return (
        tree_map(gather, state) if any(map(is_sharded, tree_leaves(state))) else state
    )


@torch.no_grad()
def copy_with_layout(like: Any, value: Tensor) -> Tensor:
    """Copy the full tensor `value` to the device, strides and sharding of `like`.

    Fused optimizers need a parameter and its state to have the same memory layout.
    """
    if not is_sharded(like):
        return torch.empty_like(like).copy_(value)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(
        value.to(like.device).contiguous(), like.device_mesh, like.placements
    )


def shard(model: nn.Module, blocks: Sequence[nn.Module], device: torch.device) -> None:
    """Shard `model` in place with FSDP2.

    Each of `blocks` is gathered only while it runs. The remaining parameters stay
    gathered for the full step.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (get_world_size(),))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
