"""The MLP that all methods use as their projector and predictor."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from selfsup.errors import check_choice, check_count, check_positive
from selfsup.models.layers.init import fan_in_normal_
from selfsup.registry import MODELS

_ACTIVATIONS = {'ReLU': nn.ReLU, 'GELU': nn.GELU}


@MODELS.register_module()
class MLPNeck(nn.Module):
    """An MLP that maps (N, in_channels) to (N, out_channels).

    Each hidden layer is [linear, BN, activation]. The output layer is linear.

    Args:
        hidden_channels: The width of each hidden layer.
        out_channels: Defaults to `in_channels`, which is what a predictor needs.
        activation: 'ReLU' or 'GELU'.
        hidden_norm: Whether the hidden layers have BN.
        hidden_bias, out_bias: Whether the hidden and output linear layers have a bias.
        out_norm: Adds BN to the output. 'plain' has no parameters, 'scale' learns only
            γ, and 'affine' learns γ and β.
        init: None keeps torch's default. A number is the std of normally distributed
            weights, and 'fan_in' uses a std of 1/√fan_in. Both set the biases to zero.
    """

    can_join_passes = True

    def __init__(
        self,
        in_channels: int,
        hidden_channels: Sequence[int],
        out_channels: int | None = None,
        activation: str = 'ReLU',
        hidden_norm: bool = True,
        hidden_bias: bool = True,
        out_norm: str | None = None,
        out_bias: bool = True,
        init: float | str | None = None,
    ) -> None:
        super().__init__()
        check_choice('activation', activation, _ACTIVATIONS)
        self.out_channels = in_channels if out_channels is None else out_channels
        widths = [in_channels, *hidden_channels]
        for width in (*widths, self.out_channels):
            check_count('a width', width)
        self.layers = nn.Sequential()
        for in_features, out_features in pairwise(widths):
            self.layers.append(_linear(in_features, out_features, hidden_bias, init))
            if hidden_norm:
                self.layers.append(nn.BatchNorm1d(out_features))
            self.layers.append(_ACTIVATIONS[activation]())
        self.layers.append(_linear(widths[-1], self.out_channels, out_bias, init))
        if out_norm is not None:
            check_choice('out_norm', out_norm, ['plain', 'scale', 'affine'])
            norm = nn.BatchNorm1d(self.out_channels, affine=out_norm != 'plain')
            if out_norm == 'scale':
                norm.bias.requires_grad_(False)
            self.layers.append(norm)

    def forward(self, features: Tensor) -> Tensor:
        return self.layers(features)


def _linear(
    in_features: int, out_features: int, bias: bool, init: float | str | None
) -> nn.Linear:
    layer = nn.Linear(in_features, out_features, bias)
    if init is None:
        return layer
    if init == 'fan_in':
        fan_in_normal_(layer.weight)
    else:
        check_positive("init, unless it is 'fan_in',", init)
        nn.init.normal_(layer.weight, std=float(init))
    if bias:
        nn.init.zeros_(layer.bias)
    return layer
