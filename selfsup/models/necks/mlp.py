"""The one MLP behind every method's projector and predictor."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from selfsup.errors import check_choice, check_count
from selfsup.registry import MODELS

_ACTIVATIONS = {'ReLU': nn.ReLU, 'GELU': nn.GELU}


@MODELS.register_module()
class MLPNeck(nn.Module):
    """Hidden layers of [linear, BN, activation], then a linear one: (N, in) → (N, out).

    Args:
        hidden_channels: The width of each hidden layer.
        init_std: Draw weights from N(0, init_std²) and zero the biases. None keeps
            torch's default.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: Sequence[int],
        out_channels: int,
        activation: str = 'ReLU',
        hidden_norm: bool = True,
        init_std: float | None = None,
    ) -> None:
        super().__init__()
        check_choice('activation', activation, _ACTIVATIONS)
        widths = [in_channels, *hidden_channels]
        for width in (*widths, out_channels):
            check_count('a width', width)
        self.out_channels = out_channels
        self.layers = nn.Sequential()
        for before, after in pairwise(widths):
            self.layers.append(nn.Linear(before, after))
            if hidden_norm:
                self.layers.append(nn.BatchNorm1d(after))
            self.layers.append(_ACTIVATIONS[activation]())
        self.layers.append(nn.Linear(widths[-1], out_channels))
        for layer in self.layers:
            if init_std is not None and isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=init_std)
                nn.init.zeros_(layer.bias)

    def forward(self, features: Tensor) -> Tensor:
        return self.layers(features)
