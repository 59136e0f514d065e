"""The neck of a method that uses the backbone's feature as it is."""

from torch import nn

from selfsup.registry import MODELS


@MODELS.register_module()
class NoNeck(nn.Identity):
    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.out_channels = in_channels
