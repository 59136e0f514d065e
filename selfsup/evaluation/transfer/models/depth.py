"""Depth estimation as in BYOL, which follows Laina et al. (2016)."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from selfsup.evaluation.transfer.models.base import DenseTask, Size, conv_bn, resized
from selfsup.ops.collectives import mean_over_ranks, stack_ranks
from selfsup.ops.precision import at_least_fp32
from selfsup.registry import MODELS
from selfsup.structures import Batch


def reverse_huber(predicted: Tensor, truth: Tensor) -> Tensor:
    """Return the mean reverse Huber loss over the pixels where `truth` > 0.

    For an error e, the loss is |e| up to c, and (e² + c²)/2c above c. The threshold c
    is a fifth of the largest error in the global batch, and gets no gradient. Both
    inputs are (N, H, W) depths in metres.
    """
    valid = truth > 0
    error = torch.where(valid, predicted - truth, 0).abs()
    c = (0.2 * stack_ranks(error.detach().max()).max()).clamp_min(1e-6)
    total = torch.where(error > c, (error.square() + c.square()) / (2 * c), error).sum()
    return total / mean_over_ranks(valid.sum().to(total.dtype)).clamp_min(1e-6)


class UpProjection(nn.Module):
    """Doubles the map size: unpooling, then a residual block of 5×5 convolutions."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        # Equivalent to unpooling with zeros and then convolving, for both branches.
        self.both = nn.ConvTranspose2d(
            in_channels, 2 * out_channels, 5, 2, 2, 1, bias=False
        )
        self.norm = nn.BatchNorm2d(2 * out_channels)
        self.second = conv_bn(out_channels, out_channels, 3)

    def forward(self, x: Tensor) -> Tensor:
        """Map (N, in_channels, H, W) to (N, out_channels, 2H, 2W)."""
        main, shortcut = self.norm(self.both(x)).chunk(2, 1)
        return (self.second(main.relu()) + shortcut).relu()


@MODELS.register_module()
class DepthEstimator(DenseTask):
    """Predicts a depth in metres for each pixel, from the last feature map.

    Args:
        channels: The output channels of each up-projection block.
    """

    annotations = 'depth'

    def __init__(
        self,
        backbone: Any,
        frozen: bool = False,
        channels: Sequence[int] = (512, 256, 128, 64),
    ) -> None:
        super().__init__(backbone, frozen)
        widths = [max(self.map_widths().items())[1], *channels]
        self.head = nn.Sequential(*(UpProjection(*pair) for pair in pairwise(widths)))
        self.metres = nn.Conv2d(widths[-1], 1, 3, padding=1)

    def _depth(self, images: Tensor, size: Any) -> Tensor:
        with self.reduced():
            maps = self.maps(images)
            features = self.head(maps[max(maps)])
        # Use full precision: at a depth of 5 m, bf16 has a resolution of only 3 cm.
        return resized(self.metres(at_least_fp32(features)), size)[:, 0]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        truth = torch.stack([target['map'] for target in batch['targets']])
        depth = self._depth(self.images_of(batch), truth.shape[1:])
        return {'loss': reverse_huber(depth, truth)}

    def outputs_for_export(self, image: Tensor) -> tuple[Tensor, ...]:
        return (self._depth(image, image.shape[2:]),)

    def predict(self, image: Tensor, size: Size) -> dict[str, Tensor]:
        return {'map': self._depth(image, size)[0]}
