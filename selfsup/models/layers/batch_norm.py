"""Finding batch norm layers, and protecting their running statistics."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

STATISTICS = ('running_mean', 'running_var', 'num_batches_tracked')


def batch_norms(module: nn.Module) -> list[_BatchNorm]:
    return [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]


@contextmanager
def preserve_statistics(module: nn.Module) -> Iterator[None]:
    """Let forward passes update only throw-away copies of the running statistics."""
    kept = [
        (layer, name, getattr(layer, name))
        for layer in batch_norms(module)
        if layer.track_running_stats
        for name in STATISTICS
    ]
    for layer, name, value in kept:
        setattr(layer, name, value.clone())
    try:
        yield
    finally:
        for layer, name, value in kept:
            setattr(layer, name, value)


def checkpointed(network: nn.Module, function: Callable[..., Any], *inputs: Any) -> Any:
    """Call `function` under activation checkpointing.

    The BN layers of `network` track its first pass, and not the recomputation.
    """
    return checkpoint(
        function,
        *inputs,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), preserve_statistics(network)),
    )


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
