"""Maps of one width at several strides, from any backbone."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence

from torch import Tensor, nn
from torchvision.models.convnext import LayerNorm2d
from torchvision.ops import FeaturePyramidNetwork

from selfsup.errors import UserError, check_count


class Pyramid(nn.Module):
    """An FPN (Lin et al., 2017); on a ViT's one map, ViTDet's simple feature pyramid.

    A stride that the backbone lacks comes from its nearest, deconvolved or pooled.

    Args:
        widths: The channels of the backbone's maps, by stride.
        strides: Each twice the one before.
    """

    def __init__(
        self, widths: Mapping[int, int], strides: Sequence[int], channels: int
    ) -> None:
        super().__init__()
        check_count('channels', channels)
        doubling = [2**n for n in range(1, 7)]
        if (
            not any(doubling[n : n + len(strides)] == list(strides) for n in range(6))
            or not strides
        ):
            raise UserError(f'strides must be a run of {doubling}, not {strides}.')
        self.sources = [
            min(widths, key=lambda own: max(own / s, s / own)) for s in strides
        ]
        pairs = zip(self.sources, strides, strict=True)
        steps, ends = zip(*(_rescaling(widths[a], a, b) for a, b in pairs), strict=True)
        self.rescale = nn.ModuleList(steps)
        self.fpn = (
            FeaturePyramidNetwork(list(ends), channels) if len(widths) > 1 else None
        )
        if self.fpn is None:
            for step, width in zip(steps, ends, strict=True):
                step.append(nn.Conv2d(width, channels, 1, bias=False))
                step.append(LayerNorm2d(channels))
                step.append(nn.Conv2d(channels, channels, 3, padding=1, bias=False))
                step.append(LayerNorm2d(channels))

    def forward(self, maps: Mapping[int, Tensor]) -> list[Tensor]:
        pairs = zip(self.rescale, self.sources, strict=True)
        levels = [step(maps[source]) for step, source in pairs]
        if self.fpn is None:
            return levels
        return list(self.fpn(OrderedDict(enumerate(levels))).values())


def _rescaling(width: int, stride: int, wanted: int) -> tuple[nn.Sequential, int]:
    layers = nn.Sequential()
    if wanted > stride:
        layers.append(nn.MaxPool2d(wanted // stride))
    while stride > wanted:
        layers.append(nn.ConvTranspose2d(width, width // 2, 2, 2))
        width, stride = width // 2, stride // 2
        if stride > wanted:
            layers.extend([LayerNorm2d(width), nn.GELU()])
    return layers, width
