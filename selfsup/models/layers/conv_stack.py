"""Plain convolutions, the cheapest way to features at low resolution."""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn


def conv_stack(channels: Sequence[int], strides: Sequence[int]) -> nn.Sequential:
    """Return one [3×3 convolution, BN, ReLU] for each stride, from `channels[0]` on."""
    layers = nn.Sequential()
    for (before, after), stride in zip(pairwise(channels), strides, strict=True):
        conv = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        layers.extend([conv, nn.BatchNorm2d(after), nn.ReLU(inplace=True)])
    return layers
