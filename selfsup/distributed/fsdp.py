"""Between whole tensors, which checkpoints hold, and FSDP2's shards of them."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.dist import get_rank, get_world_size
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map


def is_sharded(value: Any) -> bool:
    return hasattr(value, 'full_tensor')  # Importing DTensor takes a second.


def full_tensor(value: Any) -> Any:
    """Put a sharded tensor together. All ranks call it."""
    return value.full_tensor() if is_sharded(value) else value


def local_tensors(tensors: Sequence[Any]) -> list[Tensor]:
    """Return this rank's parts, for changing them in place."""
    return [each._local_tensor if is_sharded(each) else each for each in tensors]


def gather_state(state: Any) -> Any:
    """Put shards together on rank 0's host, one tensor at a time."""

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
    """Copy a whole `value` to the device, strides and shard of `like`.

    Fused optimizers walk a parameter's and its state's memory side by side.
    """
    if not is_sharded(like):
        return torch.empty_like(like).copy_(value)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(
        value.to(like.device).contiguous(), like.device_mesh, like.placements
    )


def shard(model: nn.Module, blocks: Sequence[nn.Module], device: torch.device) -> None:
    """Shard with FSDP2. A block is gathered while it runs, the rest for a whole step."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (get_world_size(),))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
