"""Stochastic depth that depends on the sample, not on the rank or the chunk."""

from collections.abc import Sequence

from torch import Tensor, nn

from selfsup.ops import seeds as random_seeds


class DropPath(nn.Module):
    """Zeroes a residual branch for a share `rate` of the samples.

    `draw_drop_paths` decides for which, before each forward pass in training.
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


def draw_drop_paths(layers: Sequence[DropPath], seeds: Tensor) -> None:
    """Set each layer's (N,) scale from the seeds of the N samples to come."""
    if active := [layer for layer in layers if layer.rate]:
        noise = random_seeds.uniform(seeds, random_seeds.DROP_PATH, len(active))
        for layer, drawn in zip(active, noise.T.contiguous(), strict=True):
            layer.scale = (drawn >= layer.rate) / (1 - layer.rate)


def use_seeded_drop_path(network: nn.Module) -> None:
    """Replace timm's and mmcv's `DropPath` layers with ours.

    Theirs draw from the global generator, so ranks and chunks would change a run.
    """
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            library = type(layer).__module__.partition('.')[0]
            if type(layer).__name__ == 'DropPath' and library in ('timm', 'mmcv'):
                setattr(parent, name, DropPath(float(layer.drop_prob)))  # type: ignore[arg-type]
