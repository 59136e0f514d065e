"""Moves an algorithm to its devices: replicated with DDP, or sharded with FSDP2."""

import inspect
from functools import partial
from typing import Any

import torch
from mmengine.dist import get_world_size
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from selfsup.distributed.fsdp import shard
from selfsup.engine.plan import Plan
from selfsup.models.algorithms import Algorithm
from selfsup.models.layers.sync_batch_norm import synchronize_batch_norms

# Gives three buckets for a ResNet-50 with its heads. DDP's default, 25, gives seven.
_BUCKET_MB = 64
_CHANNEL_BLOCK = 16  # oneDNN's channel block size with AVX-512.


def place_on_device(algorithm: Algorithm, plan: Plan, device: torch.device) -> None:
    """Move the algorithm to `device`, and set up SyncBN, precision and FSDP."""
    if get_world_size() > 1 and not algorithm.norm_groups:
        synchronize_batch_norms(algorithm)
    _subsample_before_narrow_convolutions(algorithm)
    # FSDP2 supports only contiguous parameters.
    layout = torch.contiguous_format if plan.fsdp else torch.channels_last
    algorithm.to(device, memory_format=layout)  # type: ignore[call-overload]
    branches = algorithm.branches()
    for branch in branches:
        branch.precision = plan.precision
    if plan.fsdp:
        shard(
            algorithm, [b for each in branches for b in each.backbone.blocks()], device
        )


def _subsample_before_narrow_convolutions(model: nn.Module) -> None:
    """Replace the stride of narrow 1×1 convolutions by subsampling their input.

    The result is the same, and it avoids a oneDNN bug. On channels-last inputs with
    fewer channels than one block, oneDNN writes past a buffer, which gives wrong weight
    gradients or a crash. See https://github.com/uxlfoundation/oneDNN/issues/6035.
    """
    for layer in model.modules():
        if (
            isinstance(layer, nn.Conv2d)
            and (layer.kernel_size, layer.padding) == ((1, 1), (0, 0))
            and layer.stride != (1, 1)
            and layer.in_channels // layer.groups < _CHANNEL_BLOCK
        ):
            layer.register_forward_pre_hook(partial(_subsample, layer.stride))
            layer.stride = (1, 1)


def _subsample(stride: tuple[int, ...], layer: nn.Module, inputs: Any) -> Tensor:
    return inputs[0][..., :: stride[0], :: stride[1]]


def with_ddp(model: nn.Module, find_unused_parameters: bool) -> nn.Module:
    """Wrap a model in torch's DDP. MMEngine's wrapper works only with CUDA."""
    # Buffers are not broadcast, because SyncBN keeps them equal. The name of that
    # option depends on the torch version.
    known = inspect.signature(DistributedDataParallel).parameters
    old, new = 'broadcast_buffers', 'forward_sync_buffers'
    options: dict[str, Any] = {new if new in known else old: False}
    return DistributedDataParallel(
        model,
        **options,
        bucket_cap_mb=_BUCKET_MB,
        gradient_as_bucket_view=True,
        find_unused_parameters=find_unused_parameters,
    )
