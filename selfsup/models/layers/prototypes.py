"""Prototypes: the vectors that embeddings are scored against."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Prototypes(nn.Linear):
    """Computes the cosine similarity of the input with each row of the weight.

    This equals a weight-normalised linear layer on inputs of unit length.

    Args:
        learn_gain: Whether each prototype has a learned length, which starts at 1.
    """

    def __init__(self, in_channels: int, count: int, learn_gain: bool = False) -> None:
        super().__init__(in_channels, count, bias=False)
        # It has two dimensions, as in torch's `weight_norm`, so weight decay applies.
        self.gain = nn.Parameter(torch.ones(count, 1)) if learn_gain else None

    def vectors(self) -> Tensor:
        """Return the (K, D) prototypes at their length."""
        if self.gain is None:
            return F.normalize(self.weight, dim=1)
        return torch._weight_norm(self.weight, self.gain)

    def forward(self, input: Tensor) -> Tensor:
        return F.normalize(input, dim=-1) @ self.vectors().T
