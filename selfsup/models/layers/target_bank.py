"""A moving average of each image's embeddings."""

import torch
from torch import Tensor, nn

from selfsup.ops.collectives import gather_batch


class TargetBank(nn.Module):
    """Holds η ← m·η + (1 − m)·z for each image; its first z starts it off."""

    def __init__(self, size: int, channels: int, momentum: float) -> None:
        super().__init__()
        self.momentum = momentum
        self.targets = nn.Buffer(torch.zeros(size, channels))
        self.seen = nn.Buffer(torch.zeros(size, 1, dtype=torch.bool))

    @torch.no_grad()
    def forward(self, z: Tensor, index: Tensor) -> Tensor:
        """Return the (B, D) averages with `z` folded in. Nothing is stored yet."""
        return z.lerp(self.targets[index], self.momentum * self.seen[index].to(z.dtype))

    def store(self, targets: Tensor, index: Tensor) -> None:
        index = gather_batch(index)
        self.targets[index] = gather_batch(targets)
        self.seen.index_fill_(0, index, True)
