"""A stack of plain convolutions, a cheap way to get low-resolution features."""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from selfsup.errors import check_flag
from selfsup.models.layers.dct_stem import DCTStem


def conv_stack(
    channels: Sequence[int], strides: Sequence[int], dct_stem: bool = False
) -> nn.Sequential:
    """Return one [3×3 convolution, BN, ReLU] for each stride.

    Args:
        channels: The input channels, then the output channels of each convolution.
        dct_stem: Start with a `DCTStem`, which has stride 2.
    """
    check_flag('dct_stem', dct_stem)
    layers = nn.Sequential()
    if dct_stem:
        layers.append(stem := DCTStem(channels[0]))
        channels = [stem.out_channels, *channels[1:]]
    for (in_channels, out_channels), stride in zip(
        pairwise(channels), strides, strict=True
    ):
        conv = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        layers.extend([conv, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)])
    return layers
