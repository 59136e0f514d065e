"""A stack of plain convolutions, a cheap way to get low-resolution features."""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn


def conv_stack(channels: Sequence[int], strides: Sequence[int]) -> nn.Sequential:
    """Return one [3×3 convolution, BN, ReLU] for each stride.

    Args:
        channels: The input channels, then the output channels of each convolution.
    """
    layers = nn.Sequential()
    for (in_channels, out_channels), stride in zip(
        pairwise(channels), strides, strict=True
    ):
        conv = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        layers.extend([conv, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)])
    return layers
