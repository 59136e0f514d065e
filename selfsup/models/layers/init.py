"""Weight initialisations that torch does not provide."""

from torch import Tensor, nn


def fan_in_normal_(weight: Tensor) -> None:
    """Fill `weight` from N(0, 1/fan_in), truncated at ±2 std, as Haiku does."""
    std = weight[0].numel() ** -0.5
    nn.init.trunc_normal_(weight, std=std, a=-2 * std, b=2 * std)


def xavier_linears_(network: nn.Module) -> None:
    """Give all linear layers Xavier uniform weights and zero biases, as MAE does."""
    for layer in network.modules():
        if isinstance(layer, nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
