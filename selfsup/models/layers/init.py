"""Initialisations that torch does not have."""

from torch import Tensor, nn


def fan_in_normal_(weight: Tensor) -> None:
    """Draw from N(0, 1/fan_in), cut off at two deviations, as Haiku does."""
    std = weight[0].numel() ** -0.5
    nn.init.trunc_normal_(weight, std=std, a=-2 * std, b=2 * std)
