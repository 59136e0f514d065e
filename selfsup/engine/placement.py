"""Putting an algorithm on its devices: whole under DDP, or sharded by FSDP2."""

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

# Three buckets hold a ResNet-50 with its heads; DDP's default of 25 makes seven.
_BUCKET_MB = 64
_CHANNEL_BLOCK = 16  # oneDNN's, with AVX-512


def place(algorithm: Algorithm, plan: Plan, device: torch.device) -> None:
    if get_world_size() > 1 and not algorithm.norm_groups:
        synchronize_batch_norms(algorithm)
    _subsample_before_narrow_convolutions(algorithm)
    # FSDP2 takes only contiguous parameters.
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
    """Compute narrow, strided 1×1 convolutions on subsampled inputs, which is equal.

    On channels-last inputs with less than a block of channels, oneDNN writes past a
    buffer: their weights' gradients are wrong, or the process crashes.
    See https://github.com/uxlfoundation/oneDNN/issues/6035.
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
    """MMEngine's wrapper assumes CUDA."""
    # Synchronised BN keeps buffers alike. The option's name depends on the release.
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
