"""Putting an algorithm on its devices: whole under DDP, or sharded by FSDP2."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from selfsup.engine.plan import Plan
from selfsup.models.algorithms import Algorithm
from selfsup.models.layers import Branch
from selfsup.models.layers.batch_norm import synchronize_batch_norms
from selfsup.ops.collectives import world_size

# One function is compiled for each view's shape, with and without gradients.
_COMPILED_VARIANTS = 64


def place(algorithm: Algorithm, plan: Plan, device: torch.device) -> None:
    if world_size() > 1 and not algorithm.norm_groups:
        synchronize_batch_norms(algorithm, device)
    # FSDP2 takes only contiguous parameters.
    layout = torch.contiguous_format if plan.fsdp else torch.channels_last
    algorithm.to(device, memory_format=layout)  # type: ignore[call-overload]
    branches = [part for part in algorithm.modules() if isinstance(part, Branch)]
    for branch in branches:
        branch.precision, branch.micro_batch = plan.precision, plan.micro_batch
        if plan.compile:
            _compile(branch.backbone.blocks())
    if plan.fsdp:
        _shard(
            algorithm, [b for each in branches for b in each.backbone.blocks()], device
        )


def _compile(blocks: list[nn.Module]) -> None:
    torch._dynamo.config.cache_size_limit = _COMPILED_VARIANTS
    # Blocks already overlap with DDP's reduction. Splitting them further would give a
    # chunk's recomputation, which runs outside DDP, another graph than its first pass.
    torch._dynamo.config.optimize_ddp = False
    for block in blocks:
        block.compile(dynamic=False)


def _shard(algorithm: Algorithm, blocks: list[nn.Module], device: torch.device) -> None:
    """Gather each block only while it runs, and all else for the whole step."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (world_size(),))
    for module in (*blocks, algorithm):
        fully_shard(module, mesh=mesh)


def with_ddp(model: nn.Module, find_unused_parameters: bool) -> nn.Module:
    """MMEngine's wrapper assumes CUDA."""
    # Synchronised BN keeps buffers alike. The option's name depends on the release.
    known = inspect.signature(DistributedDataParallel).parameters
    old, new = 'broadcast_buffers', 'forward_sync_buffers'
    options: dict[str, Any] = {new if new in known else old: False}
    return DistributedDataParallel(
        model,
        **options,
        gradient_as_bucket_view=True,
        find_unused_parameters=find_unused_parameters,
    )
