"""A feature pyramid for any backbone: maps of equal width at several strides."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence

from torch import Tensor, nn
from torchvision.models.convnext import LayerNorm2d
from torchvision.ops import FeaturePyramidNetwork

from selfsup.errors import UserError, check_count


class Pyramid(nn.Module):
    """An FPN (Lin et al., 2017), or ViTDet's simple pyramid for a ViT's single map.

    If the backbone has no map at a stride, its nearest map is deconvolved or pooled.

    Args:
        widths: The number of channels of each backbone map, by stride.
        strides: The output strides. Each must be twice the previous one.
        channels: The number of channels of each output map.
    """

    def __init__(
        self, widths: Mapping[int, int], strides: Sequence[int], channels: int
    ) -> None:
        super().__init__()
        check_count('channels', channels)
        allowed = [2**n for n in range(1, 7)]
        if (
            not any(allowed[n : n + len(strides)] == list(strides) for n in range(6))
            or not strides
        ):
            raise UserError(
                f'strides must be consecutive values from {allowed}, not {strides}.'
            )
        self.sources = [
            min(widths, key=lambda stride: max(stride / s, s / stride)) for s in strides
        ]
        pairs = zip(self.sources, strides, strict=True)
        steps, out_widths = zip(
            *(_rescaling(widths[a], a, b) for a, b in pairs), strict=True
        )
        self.rescale = nn.ModuleList(steps)
        self.fpn = (
            FeaturePyramidNetwork(list(out_widths), channels)
            if len(widths) > 1
            else None
        )
        if self.fpn is None:
            for step, width in zip(steps, out_widths, strict=True):
                step.append(nn.Conv2d(width, channels, 1, bias=False))
                step.append(LayerNorm2d(channels))
                step.append(nn.Conv2d(channels, channels, 3, padding=1, bias=False))
                step.append(LayerNorm2d(channels))

    def forward(self, maps: Mapping[int, Tensor]) -> list[Tensor]:
        """Return (N, channels, h, w) maps, finest first, from the backbone's maps."""
        pairs = zip(self.rescale, self.sources, strict=True)
        levels = [step(maps[source]) for step, source in pairs]
        if self.fpn is None:
            return levels
        return list(self.fpn(OrderedDict(enumerate(levels))).values())


def _rescaling(
    width: int, stride: int, target_stride: int
) -> tuple[nn.Sequential, int]:
    """Return layers that convert `stride` to `target_stride`, and the new width."""
    layers = nn.Sequential()
    if target_stride > stride:
        layers.append(nn.MaxPool2d(target_stride // stride))
    while stride > target_stride:
        layers.append(nn.ConvTranspose2d(width, width // 2, 2, 2))
        width, stride = width // 2, stride // 2
        if stride > target_stride:
            layers.extend([LayerNorm2d(width), nn.GELU()])
    return layers, width
