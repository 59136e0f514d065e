"""The neck for methods that use the backbone's feature directly."""

from torch import nn

from selfsup.registry import MODELS


@MODELS.register_module()
class NoNeck(nn.Identity):
    """Returns its (N, in_channels) input unchanged."""

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.out_channels = in_channels
