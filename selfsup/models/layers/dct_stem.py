"""A fixed first layer that whitens small patches of an image."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_SIZE = 4  # the side of a patch, in pixels
_COLOUR_FREQUENCIES = 2  # along each axis; differences between channels vary slowly
_EPS = 2e-3  # keeps the noise in the weakest frequencies from being amplified


class DCTStem(nn.Module):
    """Maps (N, C, H, W) images to (N, out_channels, H/2, W/2) whitened responses.

    In photographs, the cosine transform of a patch over its rows, columns and channels
    has nearly uncorrelated coefficients. BN then gives them equal variance. Without
    this, the low frequencies dominate, and a short run barely learns from the others.
    The positive and negative parts of a coefficient are separate channels.
    """

    stride = (2, 2)

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        colours, waves = _dct_basis(in_channels), _dct_basis(_SIZE)
        filters = torch.einsum('ac,iy,jx->aijcyx', colours, waves, waves)
        low = slice(_COLOUR_FREQUENCIES)
        kept = [filters[0].flatten(0, 1), filters[1:, low, low].flatten(0, 2)]
        self.filters = nn.Buffer(torch.cat(kept), persistent=False)
        self.norm = nn.BatchNorm2d(len(self.filters), _EPS, affine=False)
        self.out_channels = 2 * len(self.filters)

    def forward(self, images: Tensor) -> Tensor:
        x = self.norm(F.conv2d(images, self.filters, stride=self.stride, padding=1))
        return torch.cat([x, -x], dim=1).relu_()


def _dct_basis(size: int) -> Tensor:
    """Return the orthonormal DCT-II matrix, with one frequency in each row."""
    index = torch.arange(size)
    return F.normalize((math.pi / size * index[:, None] * (index + 0.5)).cos(), dim=1)
