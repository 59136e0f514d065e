"""A small convolutional network, for recipes that train in minutes."""

from collections.abc import Sequence

from torch import Tensor

from selfsup.errors import UserError
from selfsup.models.backbones.base import ConvBackbone
from selfsup.models.layers.conv_stack import conv_stack
from selfsup.registry import MODELS


@MODELS.register_module()
class ConvNet(ConvBackbone):
    """A stack of [3×3 convolution, BN, ReLU] layers with global average pooling.

    Args:
        channels: The output channels of each layer.
        strides: The stride of each layer.
        dct_stem: Start with a fixed whitening layer of stride 2, which makes a short
            run learn faster.
    """

    can_join_passes = True

    def __init__(
        self,
        channels: Sequence[int],
        strides: Sequence[int],
        in_channels: int = 3,
        dct_stem: bool = False,
    ) -> None:
        super().__init__()
        if len(channels) != len(strides) or not channels:
            raise UserError('channels and strides need one value for each layer.')
        self.layers = conv_stack([in_channels, *channels], strides, dct_stem)
        self.in_channels, self.out_channels = in_channels, channels[-1]

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images).mean((2, 3))

    def feature_maps(self, images: Tensor) -> dict[int, Tensor]:
        maps, stride = {}, 1
        for layer in self.layers:
            stride *= getattr(layer, 'stride', (1,))[0]
            maps[stride] = images = layer(images)
        return maps
