"""A moving average of each image's embeddings."""

import torch
from torch import Tensor, nn

from selfsup.ops.collectives import gather_batch


class TargetBank(nn.Module):
    """Stores a moving average η ← m·η + (1 − m)·z of each image's embedding z.

    An image's first embedding initialises its average.

    Args:
        size, channels: The number of images and the embedding width D.
        momentum: m.
    """

    def __init__(self, size: int, channels: int, momentum: float) -> None:
        super().__init__()
        self.momentum = momentum
        self.targets = nn.Buffer(torch.zeros(size, channels))
        self.seen = nn.Buffer(torch.zeros(size, 1, dtype=torch.bool))

    @torch.no_grad()
    def forward(self, z: Tensor, index: Tensor) -> Tensor:
        """Return the updated (B, D) averages of the images `index`. Store nothing."""
        return z.lerp(self.targets[index], self.momentum * self.seen[index].to(z.dtype))

    def store(self, targets: Tensor, index: Tensor) -> None:
        """Store the (B, D) `targets` of the (B,) images `index` from all ranks."""
        index = gather_batch(index)
        self.targets[index] = gather_batch(targets)
        self.seen.index_fill_(0, index, True)
