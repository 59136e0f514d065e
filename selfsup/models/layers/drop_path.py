"""Stochastic depth that is seeded per sample, independent of ranks and chunks."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from selfsup.ops import seeds as random_seeds

# Below this rate, copying the kept samples costs more than skipping the others saves.
_MIN_RATE_TO_SKIP = 0.05


class DropPath(nn.Module):
    """Zeroes a residual branch for a fraction `rate` of the samples.

    In training, `draw_drop_paths` chooses the samples before each forward pass.
    """

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.scale: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.scale is None:
            return x
        scale = self.scale
        if len(x) != len(scale):  # A network may fold its windows into the batch.
            scale = scale.repeat_interleave(len(x) // len(scale))
        return x * scale.view(-1, *[1] * (x.ndim - 1))

    def add_branch(
        self, x: Tensor, branch: Callable[..., Tensor], *inputs: Tensor
    ) -> Tensor:
        """Return `x + self(branch(*inputs))`, for tensors with one row per sample.

        On a CPU, `branch` runs only on the kept samples. Elsewhere it runs on all: a
        GPU would have to wait for their number, and compile a graph for each number.
        """
        if (
            not (self.training and x.is_cpu and self.rate >= _MIN_RATE_TO_SKIP)
            or self.scale is None
            or torch.compiler.is_compiling()
        ):
            return x + self(branch(*inputs))
        kept = self.scale.nonzero()[:, 0]
        output = branch(*(each.index_select(0, kept) for each in inputs))
        return x.index_add(0, kept, output.to(x.dtype), alpha=1 / (1 - self.rate))


def draw_drop_paths(layers: Sequence[DropPath], seeds: Tensor) -> None:
    """Set each layer's (N,) scale from the (N,) seeds of the next input's samples."""
    if active := [layer for layer in layers if layer.rate]:
        noise = random_seeds.uniform(seeds, random_seeds.DROP_PATH, len(active))
        for layer, drawn in zip(active, noise.T.contiguous(), strict=True):
            layer.scale = (drawn >= layer.rate) / (1 - layer.rate)


def use_seeded_drop_path(network: nn.Module) -> None:
    """Replace timm's and mmcv's `DropPath` layers with the seeded `DropPath`.

    Their layers use the global RNG, so results would depend on the number of ranks and
    chunks.
    """
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            library = type(layer).__module__.partition('.')[0]
            if type(layer).__name__ == 'DropPath' and library in ('timm', 'mmcv'):
                setattr(parent, name, DropPath(float(layer.drop_prob)))  # type: ignore[arg-type]
