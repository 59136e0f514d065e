"""Batch normalisation over all ranks, and its running statistics."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from selfsup.errors import UserError
from selfsup.ops.collectives import stack_ranks
from selfsup.ops.precision import at_least_fp32

_STATISTICS = ('running_mean', 'running_var', 'num_batches_tracked')


def batch_norms(module: nn.Module) -> list[_BatchNorm]:
    return [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]


@contextmanager
def statistics_kept(module: nn.Module) -> Iterator[None]:
    """Let forward passes update only throw-away copies of the running statistics."""
    kept = [
        (layer, name, getattr(layer, name))
        for layer in batch_norms(module)
        if layer.track_running_stats
        for name in _STATISTICS
    ]
    for layer, name, value in kept:
        setattr(layer, name, value.clone())
    try:
        yield
    finally:
        for layer, name, value in kept:
            setattr(layer, name, value)


class StatisticsBackup:
    """A copy of a module's running statistics, for undoing a step that went wrong."""

    def __init__(self, module: nn.Module) -> None:
        buffers = [b for layer in batch_norms(module) for b in layer.buffers(False)]
        # One list for each type, so that each is copied by one kernel.
        types = {buffer.dtype for buffer in buffers}
        self._live = [[b for b in buffers if b.dtype == dtype] for dtype in types]
        self._copies = [[buffer.clone() for buffer in part] for part in self._live]

    def save(self) -> None:
        for copies, live in zip(self._copies, self._live, strict=True):
            torch._foreach_copy_(copies, live)

    def largest(self) -> Tensor | float:
        """Return the largest statistic, which may overflow while the loss does not."""
        floats = [b for part in self._live for b in part if b.is_floating_point()]
        return torch.cat(floats).abs().max() if floats else 0.0

    def restore(self) -> None:
        for copies, live in zip(self._copies, self._live, strict=True):
            torch._foreach_copy_(live, copies)


class GlooBatchNorm(_BatchNorm):
    """Takes over a layer's tensors and normalises over all ranks, on any device.

    torch's SyncBatchNorm runs on GPUs only. Ranks may hold any numbers of samples.
    """

    def __init__(self, layer: _BatchNorm) -> None:
        super().__init__(
            layer.num_features,
            layer.eps,
            layer.momentum,
            layer.affine,
            layer.track_running_stats,
        )
        for name in ('weight', 'bias', *_STATISTICS):
            setattr(self, name, getattr(layer, name))
        # timm folds the dropout and activation that follow into the layer.
        self.after = nn.Sequential(*layer.children())
        self.train(layer.training)

    def _check_input_dim(self, input: Tensor) -> None:
        """Accept any (N, C, ...)."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training and self.track_running_stats:
            return self.after(super().forward(input))
        x = at_least_fp32(input)
        axes = [0, *range(2, x.ndim)]
        own = x.numel() // x.shape[1]
        local_mean = x.sum(axes, keepdim=True) / max(own, 1)
        centred = x - local_mean
        local_var = centred.square().sum(axes, keepdim=True) / max(own, 1)
        local = torch.stack([local_mean, local_var, torch.full_like(local_var, own)])
        means, variances, counts = stack_ranks(local).unbind(1)
        shares = (counts / counts.sum(0)).detach()
        mean = (shares * means).sum(0)
        var = (shares * (variances + (means - mean).square())).sum(0)
        self._track(mean, var, counts.sum(0).flatten())
        gain = (var + self.eps).rsqrt()
        if self.affine:
            gain = gain * self.weight.view_as(gain)
        offset = (local_mean - mean) * gain
        if self.affine:
            offset = offset + self.bias.view_as(gain)
        return self.after((centred * gain + offset).to(input.dtype))

    @torch.no_grad()
    def _track(self, mean: Tensor, var: Tensor, count: Tensor) -> None:
        if self.running_mean is None or self.running_var is None:
            return
        assert self.num_batches_tracked is not None
        self.num_batches_tracked += 1
        rate = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.flatten(), rate)
        self.running_var.lerp_(var.flatten() * count / (count - 1), rate)


def synchronize_batch_norms(model: nn.Module, device: torch.device) -> None:
    """Make every BN layer in `model` use the statistics of all ranks."""
    from timm.layers import BatchNormAct2d, convert_sync_batchnorm

    known = {_BatchNorm.forward, nn.SyncBatchNorm.forward, BatchNormAct2d.forward}
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if not isinstance(layer, _BatchNorm):
                continue
            if type(layer).forward not in known:
                raise UserError(
                    f'{type(layer).__name__} has a forward of its own, which '
                    "synchronising would drop. Use torch's BN layers, or one rank."
                )
            if device.type == 'cuda':
                # torch's own converter loses the activation inside timm's layers.
                setattr(parent, name, convert_sync_batchnorm(layer))
            else:
                setattr(parent, name, GlooBatchNorm(layer))
