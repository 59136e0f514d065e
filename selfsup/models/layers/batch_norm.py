"""Find batch norm layers, and protect their running statistics."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

STATISTICS = ('running_mean', 'running_var', 'num_batches_tracked')


def batch_norms(module: nn.Module) -> list[_BatchNorm]:
    """List all batch norm layers in `module`."""
    return [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]


@contextmanager
def preserve_statistics(module: nn.Module) -> Iterator[None]:
    """Keep the BN running statistics unchanged by forward passes in this context.

    The passes update temporary copies instead.
    """
    originals = [
        (layer, name, getattr(layer, name))
        for layer in batch_norms(module)
        if layer.track_running_stats
        for name in STATISTICS
    ]
    for layer, name, value in originals:
        setattr(layer, name, value.clone())
    try:
        yield
    finally:
        for layer, name, value in originals:
            setattr(layer, name, value)


def checkpointed(network: nn.Module, function: Callable[..., Any], *inputs: Any) -> Any:
    """Call `function` with activation checkpointing.

    The BN layers of `network` update their running statistics in the first forward pass
    only, not in the recomputation.
    """
    return checkpoint(
        function,
        *inputs,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), preserve_statistics(network)),
    )


class StatisticsBackup:
    """A copy of a module's BN running statistics, for undoing a failed step."""

    def __init__(self, module: nn.Module) -> None:
        buffers = [b for layer in batch_norms(module) for b in layer.buffers(False)]
        # Group the buffers by dtype, so that one kernel copies each group.
        types = {buffer.dtype for buffer in buffers}
        self._live = [[b for b in buffers if b.dtype == dtype] for dtype in types]
        self._copies = [[buffer.clone() for buffer in part] for part in self._live]

    def save(self) -> None:
        """Copy the current statistics into the backup."""
        for copies, live in zip(self._copies, self._live, strict=True):
            torch._foreach_copy_(copies, live)

    def largest(self) -> Tensor | float:
        """Return the largest absolute value among the current statistics.

        They can overflow while the loss is still finite.
        """
        floats = [b for part in self._live for b in part if b.is_floating_point()]
        return torch.cat(floats).abs().max() if floats else 0.0

    def restore(self) -> None:
        """Copy the backup into the module."""
        for copies, live in zip(self._copies, self._live, strict=True):
            torch._foreach_copy_(live, copies)
