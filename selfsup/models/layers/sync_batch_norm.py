"""Batch normalisation over all ranks, without device-to-host synchronisation.

torch's SyncBatchNorm runs only on GPUs. It also copies the ranks' sample counts to the
host in every layer, which stalls the GPU and breaks the compiled graph. This layer
makes one all-reduce in the forward pass and one in the backward pass, and
`torch.compile` can trace all of it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from selfsup.errors import UserError
from selfsup.models.layers.batch_norm import STATISTICS, batch_norms
from selfsup.ops.collectives import sum_over_ranks
from selfsup.ops.precision import at_least_fp32


def _split(x: Tensor, passes: int) -> tuple[Tensor, list[int]]:
    """View (P·N, C, ...) as (P, N, C, ...), and list the axes that BN reduces."""
    return x.unflatten(0, (passes, len(x) // passes)), [1, *range(3, x.ndim + 1)]


def _global_statistics(x: Tensor, passes: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the float64 mean, variance and sample count, each (P, 1, C, 1, ...)."""
    parts, axes = _split(at_least_fp32(x), passes)
    if count := parts[0, :, 0].numel():
        var, mean = torch.var_mean(parts, axes, correction=0, keepdim=True)
    else:  # A detection head may get no boxes on one rank.
        var = mean = parts.sum(axes, keepdim=True)
    # In float32, E[x²] − E[x]² would lose a small variance when the mean is large.
    mean = mean.double()
    moments = torch.stack([mean, var + mean.square(), torch.ones_like(mean)])
    sums = sum_over_ranks(count * moments)
    mean, square, total = sums[0] / sums[2], sums[1] / sums[2], sums[2]
    return mean, (square - mean.square()).clamp_min(0), total


class _Normalize(torch.autograd.Function):
    """Normalises with global statistics, and backpropagates through them.

    Like torch's fused kernel, it saves the input as its only activation, in the input's
    dtype.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        inv_std: Tensor,
        count: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, mean, inv_std, count)
        parts, _ = _split(x, len(mean))
        gain = inv_std * weight.view_as(mean[0])
        y = torch.addcmul(bias.view_as(mean[0]) - mean * gain, parts, gain)
        # Detach, because autograd does not allow an in-place activation on a view.
        return y.flatten(0, 1).to(x.dtype).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inv_std, count = ctx.saved_tensors
        (parts, axes), (dy, _) = _split(x, len(mean)), _split(gradient, len(mean))
        d_bias = dy.sum(axes, keepdim=True, dtype=mean.dtype)
        d_weight = (parts - mean).mul_(dy).sum(axes, keepdim=True) * inv_std
        sums = sum_over_ranks(torch.stack([d_bias, d_weight]))
        gain = inv_std * weight.view_as(mean[0])
        slope = -gain * inv_std * sums[1] / count
        offset = -gain * sums[0] / count - slope * mean
        dx = torch.addcmul(offset, parts, slope).addcmul_(dy, gain)
        # The parameter gradients stay local to this rank, because DDP averages them.
        local_grads = d_weight.sum(0).flatten(), d_bias.sum(0).flatten()
        return dx.flatten(0, 1).to(x.dtype), *local_grads, None, None, None


class SyncBatchNorm(_BatchNorm):
    """Batch norm with statistics over all ranks, on any device.

    Ranks may have different numbers of samples.

    Args:
        layer: The BN layer to replace. Its parameters and buffers are reused.

    Attributes:
        passes: The number of equally sized batches that are concatenated in the input.
            Each is normalised, and updates the running statistics, as in a separate
            forward pass.
    """

    def __init__(self, layer: _BatchNorm) -> None:
        super().__init__(
            layer.num_features,
            layer.eps,
            layer.momentum,
            layer.affine,
            layer.track_running_stats,
        )
        for name in ('weight', 'bias', *STATISTICS):
            setattr(self, name, getattr(layer, name))
        # timm's BN layers contain the dropout and activation that follow them.
        self.after = nn.Sequential(*layer.children())
        self.passes = 1
        self.train(layer.training)

    def _check_input_dim(self, input: Tensor) -> None:
        """Accept any (N, C, ...)."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training and self.track_running_stats:
            return self.after(super().forward(input))
        mean, var, count = _global_statistics(input.detach(), self.passes)
        self._update_running_stats(
            mean.flatten(1), (var * count / (count - 1)).flatten(1)
        )
        dtype = torch.promote_types(input.dtype, torch.float32)
        statistics = [x.to(dtype) for x in (mean, (var + self.eps).rsqrt(), count)]
        weight, bias = self.weight, self.bias
        if weight is None:
            weight = input.new_ones(self.num_features, dtype=dtype)
        if bias is None:
            bias = torch.zeros_like(weight)
        return self.after(_Normalize.apply(input, weight, bias, *statistics))

    def _update_running_stats(self, means: Tensor, variances: Tensor) -> None:
        """Update the running statistics once for each row of the (P, C) inputs."""
        if self.running_mean is None or self.running_var is None:
            return
        steps, dtype = self.num_batches_tracked, self.running_mean.dtype
        assert steps is not None
        for mean, var in zip(means.to(dtype), variances.to(dtype), strict=True):
            steps.add_(1)
            rate = 1 / steps.to(dtype) if self.momentum is None else self.momentum
            self.running_mean.lerp_(mean, rate)
            self.running_var.lerp_(var, rate)


def synchronize_batch_norms(model: nn.Module) -> None:
    """Replace every BN layer in `model` with a `SyncBatchNorm`, in place."""
    from timm.layers import BatchNormAct2d

    known = {_BatchNorm.forward, nn.SyncBatchNorm.forward, BatchNormAct2d.forward}
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if not isinstance(layer, _BatchNorm):
                continue
            if type(layer).forward not in known:
                raise UserError(
                    f'{type(layer).__name__} has a forward of its own, which would be '
                    "lost in the conversion to SyncBatchNorm. Use torch's BN layers, "
                    'or train on one rank.'
                )
            setattr(parent, name, SyncBatchNorm(layer))


def can_join_passes(*networks: nn.Module) -> bool:
    """Return whether `joined_passes` saves all-reduces and gives the same results.

    A network declares that the results are the same by setting `can_join_passes`: only
    its BN layers mix samples, and they get the samples in order along the first axis.
    """
    layers = [layer for network in networks for layer in batch_norms(network)]
    return (
        all(getattr(network, 'can_join_passes', False) for network in networks)
        and all(isinstance(layer, SyncBatchNorm) for layer in layers)
        and any(layer.training for layer in layers)
    )


@contextmanager
def joined_passes(network: nn.Module, passes: int) -> Iterator[None]:
    """Make SyncBN treat its input as `passes` concatenated, separate batches.

    One forward pass then replaces several, and needs only the all-reduces of one.
    """
    layers: list[Any] = batch_norms(network)
    for layer in layers:
        layer.passes = passes
    try:
        yield
    finally:
        for layer in layers:
            layer.passes = 1
